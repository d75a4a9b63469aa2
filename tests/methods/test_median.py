"""`clip_by_median`, against its formula in float64."""

import numpy as np
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, run


def reference(norms, ratio, window, max_norm=INF):
    seen, clipped = [], []
    for norm in np.float64(norms):
        recent = sorted(seen[-window:])
        limit = min(max_norm, ratio * recent[(len(recent) - 1) // 2] if recent else INF)
        clipped.append(min(norm, limit) if np.isfinite(norm) else NAN)
        seen += [norm] if 0 < norm < INF else []
    return np.array(clipped)


@pytest.mark.parametrize(
    ("ratio", "window", "max_norm"), [(2.0, 50, INF), (0.5, 4, 3.0), (3, 1, 9)]
)
def test_matches_the_formula(ratio, window, max_norm):
    tx = oc.clip_by_median(ratio, window=window, max_norm=max_norm, per="*")
    rng = np.random.default_rng(window)
    for scale in (1.0, 1e-20, 1e20):
        norms = np.float32(scale * rng.lognormal(0, 2, (2, 150)))
        norms[rng.random(norms.shape) < 0.15] = 0
        norms[rng.random(norms.shape) < 0.1] = NAN
        updates, _ = run(tx, {"a": norms[0], "b": norms[1]})
        close([updates["a"], updates["b"]], [reference(x, ratio, window, max_norm) for x in norms])


@pytest.mark.parametrize("wild", [1e-30, 1e30])
def test_one_wild_norm_does_not_move_the_limit(wild):
    close(run(oc.clip_by_median(), f32(1, 1, 1, wild, 1.5, 50))[0][-2:], [1.5, 2])


def test_it_follows_a_lasting_rise_within_half_a_window():
    updates, _ = run(oc.clip_by_median(), np.repeat(f32(1, 1000), [60, 30]))
    close(updates[60:], [2] * 26 + [1000] * 4)


def test_without_a_ratio_only_max_norm_is_left():
    close(run(oc.clip_by_median(None, max_norm=20.0), f32(1, 10, 100))[0], [1, 10, 20])


@pytest.mark.parametrize("given", [{"ratio": 0}, {"ratio": -1}, {"ratio": NAN}, {"window": 0}])
def test_a_bad_option_is_named(given):
    with pytest.raises(ValueError, match=f"`{next(iter(given))}`"):
        oc.clip_by_median(**given)
