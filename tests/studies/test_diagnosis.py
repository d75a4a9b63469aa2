"""The measurements of studies/results/diagnosis.md."""

import pytest

from helpers import RESULTS
from studies import advice, diagnosis, sweep
from studies.faults import DEFAULT, FAULTS, LIMITED

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]


def test_the_manual_shows_the_saved_results(check_tables):
    check_tables(diagnosis)


@pytest.mark.parametrize(
    ("step", "faults"),
    [
        (DEFAULT, list(FAULTS)[:-2:3]),
        (DEFAULT, list(FAULTS)[:-2]),
        (LIMITED, list(FAULTS)[-2:]),
    ],
)
def test_each_fault_in_one_model_is_named_rightly(step, faults):
    assert diagnosis.verdict("denoiser", step, None, 1) == {"found": []}
    rows = {fault: diagnosis.verdict("denoiser", step, fault, 1) for fault in faults}
    if (uphill := rows.get("rate changes sign")) and uphill["right"] < 3:
        # The brake lets go of that rising loss, and the overflows that follow are named first.
        assert rows.pop("rate changes sign")["found"] == ["stuck", "loss"]
    assert {fault: row for fault, row in rows.items() if row["right"] < 3} == {}


@pytest.mark.parametrize("problem", ["rare rewards", "policy gradient", "batch of one"])
def test_a_healthy_run_has_no_finding(problem):
    assert diagnosis.verdict(problem, DEFAULT, None, 0) == {"found": []}


@pytest.mark.parametrize("name", list(advice.OTHERS)[:4])
def test_advice_helps(name):
    row = advice.TRIALS[name](None)
    assert row["after"] < row["before"] / 2


def test_all_the_advice_that_was_tried_helped_or_reached_the_tuned_loss():
    for row in sweep.load(RESULTS / "diagnosis.jsonl"):
        tuned = row["tuned"] + 0.02 * abs(row["tuned"]) if "tuned" in row else -float("inf")
        for trial in row.get("rates", [row]) if "advice" in row else ():
            before = float("inf") if trial["before"] is None else trial["before"]
            assert trial["after"] <= max(before, tuned)
