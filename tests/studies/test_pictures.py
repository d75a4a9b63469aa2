"""The scripts that draw the manual's pictures."""

import math
import re

import pytest

from studies import blow_up, finetune

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_blow_up(tmp_path):
    results = blow_up.main(["--folder", str(tmp_path), "--steps", "150", "--lr", "30"])
    (lost, why), (bits, advice) = results["plain"], results["stabilized"]
    assert math.isnan(lost) and "so it diverged" in why.findings[0]
    assert bits < 3 and advice.findings[0].kind == "rate"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain.png", "stabilized.png"]
    healthy = blow_up.main(["--folder", str(tmp_path), "--steps", "100", "--lr", "0.003"])
    assert [report.findings for _, report in healthy.values()] == [(), ()]


def test_only_the_brake_fine_tunes_at_100_times_the_rate(tmp_path, capsys):
    picture = tmp_path / "finetune.png"
    tuned, limited, braked = finetune.main(["--steps", "30", "--plot", str(picture)])
    printed = capsys.readouterr().out
    untrained = float(re.search(r"went from ([\d.]+)", printed)[1])
    assert limited > untrained and braked < (tuned + untrained) / 2 < untrained < 5.5
    assert "the brake set the pace" in printed and picture.read_bytes().startswith(b"\x89PNG")
