"""`clip_by_median`, against its formula in float64."""

import numpy as np
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, run
from optaxclip._selfcheck.reference.rules import median64

RECURRING = oc.clip_by_median(recurring=4)


@pytest.mark.parametrize(
    ("ratio", "window", "max_norm", "recurring"),
    [
        *[(2.0, 50, INF, None), (0.5, 4, 3.0, None), (3, 1, 9, None)],
        *[(2.0, 50, INF, 4), (0.5, 6, 30.0, 1), (150.0, 20, INF, 1), (2.0, 3, INF, 3)],
    ],
)
def test_matches_the_formula(ratio, window, max_norm, recurring):
    tx = oc.clip_by_median(ratio, window=window, recurring=recurring, max_norm=max_norm, per="*")
    rng = np.random.default_rng(window)
    for scale in (1.0, 1e-20, 1e20):
        norms = np.float32(scale * rng.lognormal(0, 3, (2, 150)))
        norms[rng.random(norms.shape) < 0.15] = 0
        norms[rng.random(norms.shape) < 0.1] = NAN
        updates, _ = run(tx, {"a": norms[0], "b": norms[1]})
        expected = [median64(x, ratio, window, max_norm, recurring) for x in norms]
        close([updates["a"], updates["b"]], expected)


@pytest.mark.parametrize(
    ("earlier", "limit"),
    [
        ([9] * 3, 2),
        ([9] * 4, 18),
        ([70] * 4, 100),
        ([1e4] * 5, 2),
        ([1e4] * 6, 100),
        ([9, 1e4] * 2, 2),
    ],
    ids=str,
)
def test_high_norms_become_ordinary_once_they_recur(earlier, limit):
    norms = f32(*[1] * (49 - len(earlier)), *earlier, 1, 1e6)
    close(run(RECURRING, norms)[0][-1], limit)


@pytest.mark.parametrize("wild", [1e-30, 1e30])
def test_one_wild_norm_does_not_move_the_limit(wild):
    close(run(oc.clip_by_median(), f32(1, 1, 1, wild, 1.5, 50))[0][-2:], [1.5, 2])


def test_it_follows_a_lasting_rise_within_half_a_window():
    updates, _ = run(oc.clip_by_median(recurring=None), np.repeat(f32(1, 1000), [60, 30]))
    close(updates[60:], [2] * 26 + [1000] * 4)


def test_without_a_ratio_only_max_norm_is_left():
    close(run(oc.clip_by_median(None, max_norm=20.0), f32(1, 10, 100))[0], [1, 10, 20])


@pytest.mark.parametrize(
    "given",
    [
        *({"ratio": x} for x in (0, -1, NAN)),
        {"window": 0},
        *({"recurring": x} for x in (0, 1.5, 51, "always")),
    ],
)
def test_a_bad_option_is_named(given):
    with pytest.raises(ValueError, match=f"`{next(iter(given))}`"):
        oc.clip_by_median(**given)
