"""A short run of each example."""

import json
import math
import re

import jax
import numpy as np
import pytest

import blow_up
import data
import finetune
import flow
import flow_study
import gan
import language_model
import resnet
from helpers import close, random_like, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_the_splits_do_not_overlap():
    train, validation, test = ({row.tobytes() for row in split.pixels} for split in data.digits())
    assert [len(train | validation | test), len(validation), len(test)] == [1797, 300, 300]


def test_the_flows_log_determinant_is_its_jacobians():
    model, x = flow.Flow(3), random_like((1, 6))
    shapes = jax.tree.map(np.shape, model.init(jax.random.key(0), x))
    params = random_like(shapes, scale=0.3)
    jacobian = jax.jacobian(lambda row: model.apply(params, row[None])[0][0])(x[0])
    close(model.apply(params, x)[1][0], np.linalg.slogdet(jacobian)[1], atol=1e-5)


@pytest.mark.parametrize("clip", [x if x == "per-flow" else slow(x) for x in flow.CLIPPERS])
def test_flow(clip, tmp_path, capsys):
    picture = tmp_path / "flow.png"
    bits = flow.main(
        [*f"--clip {clip} --depth 4 --steps 60 --lr 0.01 --plot".split(), str(picture)]
    )
    assert bits < math.log2(data.LEVELS)
    rate = "-" if clip == "value" else r"[\d.]+%"
    printed = capsys.readouterr().out
    assert len(re.findall(rf"flows_\d +[\d.]+ +{rate}", printed)) == 4
    assert "No findings." in printed
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_study_resumes(tmp_path, capsys):
    results = tmp_path / "study.jsonl"
    argv = ["--results", str(results), "--methods", "per-flow 1"]
    argv += ["--depths", "2", "--optimizers", "SGD", "--steps", "20", "--seeds", "2"]
    flow_study.main(argv)
    table, whole = capsys.readouterr().out, results.read_text()
    assert re.search(r"\| 2 \| per-flow 1 \| \d\.\d+ ± ", table)
    results.write_text(whole[:-20])
    flow_study.main(argv)
    assert capsys.readouterr().out == table
    again, first = results.read_text().removeprefix(whole[:-20] + "\n"), whole.splitlines()[-1]
    assert json.loads(again) | {"seconds": 0} == json.loads(first) | {"seconds": 0}
    assert json.loads(whole.splitlines()[-1])["seed"] == 1


def test_the_flow_studys_page_shows_the_saved_results(check_tables):
    check_tables(flow_study)


def test_the_study_chooses_its_rate_on_validation_data():
    def runs(validation, test, diverged=False):
        return [{"validation": validation, "test": test, "diverged": diverged, "clip_rate": 0.5}]

    row = flow_study.summarize({1: runs(3, 1), 2: runs(2, 4), 3: runs(1, 1, True)})
    assert row == ["4.000 ± 0.000", "2", "50%", "1.000", "33% (0 0 1)"]


@pytest.mark.slow
def test_resnet(capsys):
    accuracy = resnet.main(["--depth", "2", "--steps", "80", "--seeds", "1", "--lr", "1"])
    assert accuracy["agc"][0] > 0.7 > accuracy["none"][0]
    assert "No findings." in capsys.readouterr().out


@pytest.fixture
def two_devices(monkeypatch):
    """Eight would repeat the optimizer's work eight times over."""
    monkeypatch.setattr(jax, "device_count", lambda: 2)


def trains(test):
    """Here running takes longer than compiling, so optimized code pays."""
    return pytest.mark.slow(pytest.mark.full_compiler(test))


@trains
def test_the_language_model_resumes(tmp_path, capsys, two_devices):
    argv = ["--methods", "zclip", "--steps", "80"]
    unbroken = language_model.main(argv)
    assert unbroken["zclip"][0] < 5
    # Of 79 good micro-batches, the last is alone in its window.
    printed = capsys.readouterr().out
    assert "40 steps, 1 skipped" in printed
    assert "At call 70, the gradient had its first NaN" in printed
    assert "At call 60, the gradient spiked" in printed
    argv += ["--checkpoints", str(tmp_path)]
    language_model.main([*argv, "--stop", "55"])
    close(language_model.main(argv), unbroken)
    assert "resuming after micro-batch 55" in capsys.readouterr().out


@trains
def test_qk_clip_holds_muons_logits(two_devices):
    found = language_model.main(["--methods", "muon", "qk-clip", "--steps", "200"])
    assert found["qk-clip"][1] < 1.2 * language_model.MAX_LOGIT < found["muon"][1]
    assert found["qk-clip"][0] < 4


@pytest.mark.slow
def test_gan(capsys):
    before, after = gan.main(["--steps", "300"])
    assert after < before
    printed = capsys.readouterr().out
    assert "generator/clip_rate/params/Dense_0" in printed and printed.count("No findings.") == 2


@trains
def test_the_language_model_is_healthy_on_clean_text(capsys, two_devices):
    language_model.main(["--methods", "zclip", "--steps", "80", "--clean"])
    assert "No findings." in capsys.readouterr().out


@pytest.mark.slow
def test_blow_up(tmp_path):
    results = blow_up.main(["--folder", str(tmp_path), "--steps", "150", "--lr", "30"])
    (lost, why), (bits, advice) = results["plain"], results["stabilized"]
    assert math.isnan(lost) and "the run diverged" in why.findings[0]
    assert bits < 3 and advice.findings[0].kind == "rate"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain.png", "stabilized.png"]
    healthy = blow_up.main(["--folder", str(tmp_path), "--steps", "100", "--lr", "0.003"])
    assert [report.findings for _, report in healthy.values()] == [(), ()]


@pytest.mark.slow
def test_only_the_brake_fine_tunes_at_100_times_the_rate(tmp_path, capsys):
    picture = tmp_path / "finetune.png"
    tuned, limited, braked = finetune.main(["--steps", "30", "--plot", str(picture)])
    printed = capsys.readouterr().out
    untrained = float(re.search(r"went from ([\d.]+)", printed)[1])
    assert limited > untrained and braked < (tuned + untrained) / 2 < untrained < 5.5
    assert "the brake set the pace" in printed and picture.read_bytes().startswith(b"\x89PNG")
