"""No default may harm a healthy run or let a fault in, except where the manual says so."""

import pytest

from helpers import RESULTS, close
from studies import constants, corrupt, healthy, larger, rare, sweep, trials

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]

SAVED = {(row["problem"], row["method"]): row for row in sweep.load(RESULTS / "healthy.jsonl")}


@pytest.mark.parametrize("script", [healthy, rare, corrupt, constants, larger])
def test_the_manual_shows_the_saved_results(script, check_tables):
    check_tables(script)


@pytest.mark.parametrize("kind", ["labels, from the prior", "summed, from the prior", "weighted"])
def test_stabilize_fits_the_rate_of_a_rare_signal(kind):
    close(rare.run(kind, "stabilize")["fitted"], [1] * 4, rtol=0.25)


def test_stabilize_keeps_codes_out_in_every_seed():
    scores = corrupt.run("Codes, AdamW", "stabilize")["scores"]
    assert max(max(x) for case, x in scores.items() if not case.endswith("0.01")) < 1.02


def test_stabilize_does_not_harm_ppo():
    """Its runs are chaotic: the mean of 24 seeds varies by a third."""
    runs = (healthy.on_problem("PPO", method) for method in ("stabilize", trials.BARE))
    ours, bare = (trials.scores(x, 240, SAVED["PPO", "stabilize"]["rate"]).mean() for x in runs)
    assert ours <= 1.25 * bare


@pytest.mark.parametrize("problem", [x for x in healthy.EVERY if x != "PPO"])
def test_stabilize_does_no_more_harm_than_is_stated(problem):
    saved = SAVED[problem, "stabilize"]
    now = healthy.harm(problem, "stabilize", saved["rate"])
    assert now <= 1.15 * max(saved["ratio"], 1)


@pytest.mark.parametrize("method", trials.CLIPPERS)
def test_the_saved_results_are_those_of_todays_defaults(method):
    saved = SAVED["skewed noise", method]
    close(healthy.harm("skewed noise", method, saved["rate"]), saved["ratio"], rtol=0.05)
