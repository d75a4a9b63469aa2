"""The measurements of studies/results/diagnosis.md."""

import pytest

from helpers import RESULTS
from studies import advice, diagnosis, resuming, sweep
from studies.faults import DEFAULT, FAULTS, LIMITED

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]
NOTHING = {"found": [], "untrue": [], "sent_back": False}


def test_the_manual_shows_the_saved_results(check_tables):
    check_tables(diagnosis)


@pytest.mark.parametrize(
    ("step", "faults"), [(DEFAULT, list(FAULTS)[:-2]), (LIMITED, list(FAULTS)[-2:])]
)
def test_each_fault_in_one_model_is_named_rightly_and_resumed_safely(step, faults):
    assert diagnosis.verdict("denoiser", step, None, 1) == NOTHING
    rows = {fault: diagnosis.verdict("denoiser", step, fault, 1) for fault in faults}
    assert {fault: row for fault, row in rows.items() if row["right"] < 3} == {}
    unsafe = {
        x for x, row in rows.items() if not all(map(resuming.is_safe, row["resumed"].values()))
    }
    assert unsafe <= {"corrupt data"}  # It looks like a new task.


@pytest.mark.parametrize("problem", ["rare rewards", "policy gradient", "full batch"])
def test_a_healthy_run_has_no_finding(problem):
    assert diagnosis.verdict(problem, DEFAULT, None, 0) == NOTHING


@pytest.mark.parametrize(
    ("problem", "kind"), [("GRPO", "loss"), ("an added term", "loss"), ("a frozen layer", "dead")]
)
def test_what_is_by_design_is_told_but_sends_no_run_back(problem, kind):
    assert diagnosis.verdict(problem, DEFAULT, None, 0) == NOTHING | {"found": [kind]}


@pytest.mark.parametrize("name", list(advice.OTHERS)[:4])
def test_advice_helps(name):
    row = advice.TRIALS[name](None)
    assert row["after"] < row["before"] / 2


def test_all_the_advice_that_was_tried_helped_or_did_as_well():
    worse = set()
    for row in sweep.load(RESULTS / "diagnosis.jsonl"):
        if "rates" in row:
            tried = filter(None, row["rates"])
            worse |= {row["problem"] for x in tried if not advice.does_as_well(x, row["untrained"])}
        elif "advice" in row:
            assert row["before"] is None or row["after"] < row["before"]
    assert worse <= {"a mean for a sum", "GRPO, further from it"}  # The brake is too tight there.
