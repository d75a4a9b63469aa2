"""The measurements of docs/rewind.md."""

import pathlib

import numpy as np
import pytest

import rewinding

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def test_the_manual_shows_the_saved_results(capsys, monkeypatch):
    monkeypatch.delattr("multiprocessing.get_context")  # No run may be missing.
    rewinding.main(["--results", str(DOCS / "rewind.jsonl")])
    for table in capsys.readouterr().out.strip().split("\n\n"):
        assert table in (DOCS / "rewind.md").read_text()


@pytest.mark.slow
def test_a_lost_flow_ends_near_the_tuned_loss():
    """Untrained, it has 6.8, and tuned, 2.2."""
    row = rewinding.lost("flow", "SGD", 1.0, rewinding.ON, 10)
    assert np.median(np.array(row["losses"], float)) < 2.8 and min(row["rewinds"]) > 0


@pytest.mark.slow
def test_a_rare_reward_with_stray_nans_never_goes_back():
    rate = rewinding.tuned_rates()["rare rewards"]
    assert rewinding.healthy("rare rewards", rate, rewinding.ON)["rewinds"] == [0] * 5
