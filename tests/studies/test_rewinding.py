"""The measurements of studies/results/rewinding.md."""

import numpy as np
import pytest

from studies import rewinding

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]


def test_the_manual_shows_the_saved_results(check_tables):
    check_tables(rewinding)


def test_a_lost_flow_ends_near_the_tuned_loss():
    """Untrained, it has 6.8, and tuned, 2.2."""
    row = rewinding.lost("flow", "SGD", 1.0, rewinding.ON, 10)
    assert np.median(np.array(row["losses"], float)) < 2.8 and min(row["rewinds"]) > 0


def test_a_rare_reward_with_stray_nans_never_goes_back():
    rate = rewinding.tuned_rates()["rare rewards"]
    assert rewinding.healthy("rare rewards", rate, rewinding.ON)["rewinds"] == [0] * 5
