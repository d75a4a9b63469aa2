"""No default may harm a healthy run, except where the manual says that it does."""

import pytest

from helpers import RESULTS, close
from studies import healthy, sweep

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]

SAVED = {(row["problem"], row["method"]): row for row in sweep.load(RESULTS / "healthy.jsonl")}


def test_the_manual_shows_the_saved_results(check_tables):
    check_tables(healthy)


@pytest.mark.parametrize("kind", ["labels", "counts", "rewards"])
def test_stabilize_fits_the_rate_of_a_rare_signal(kind):
    close(healthy.fitted_rates(kind, "stabilize", [0.1, 0.15, 0.3]), [1, 1, 1], rtol=0.25)


@pytest.mark.parametrize("method", ["stabilize", "brake"])
@pytest.mark.parametrize("problem", healthy.PROBLEMS)
def test_stabilize_does_no_more_harm_than_is_stated(problem, method):
    saved = SAVED[problem, method]
    now = healthy.harm(problem, method, saved["rate"])
    assert now <= 1.15 * max(saved["ratio"], 1)


@pytest.mark.parametrize("method", list(healthy.DEFAULTS)[2:])
def test_the_saved_results_are_those_of_todays_defaults(method):
    saved = SAVED["skewed noise", method]
    close(healthy.harm("skewed noise", method, saved["rate"]), saved["ratio"], rtol=0.05)
