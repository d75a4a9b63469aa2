"""`clip_by_update_ratio`, against its formula in float64."""

import jax
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, clip64, close, f32, norm64, once, random_like, same_bits
from optaxclip._selfcheck.reference.arrays import update_ratio64


@pytest.mark.parametrize("size", [0.0, 0.01, 30.0])
@pytest.mark.parametrize("p", [2.0, 1.0])
def test_matches_the_formula(size, p):
    shapes = {"a": {"w": (3, 4), "b": (4,)}, "b": (5,)}
    params, steps = random_like(shapes, 0, size), random_like(shapes, 1)
    tx = oc.clip_by_update_ratio({"a": 0.02, "b": 0.5}, min_param_norm=0.25, per="*", ord=p)
    updates, state = once(tx, steps, params)
    for group, ratio in (("a", 0.02), ("b", 0.5)):
        floored = max(norm64(params[group], p), 0.25)
        close(updates[group], clip64(steps[group], ratio * floored, p))
        close(oc.metrics(state)[f"update/ratio/{group}"], norm64(steps[group], p) / floored)


def test_zero_weights_without_a_floor():
    tx = oc.clip_by_update_ratio(min_param_norm=0.0, per="*")
    updates, state = once(tx, [f32(1), f32(0)], [f32(0), f32(0)])
    close(updates, [[0], [0]])
    close([oc.metrics(state)[f"update/ratio/{group}"] for group in "01"], [np.inf, 0])


def test_no_limit_still_reports_the_ratio():
    updates, state = once(oc.clip_by_update_ratio(None), f32(30, 40), f32(0, 10))
    same_bits(updates, f32(30, 40))
    close(oc.metrics(state)["update/ratio"], 5)


def test_the_ratio_is_that_of_the_latest_call():
    tx = oc.clip_by_update_ratio()
    assert oc.metrics(tx.init(f32(2)))["update/ratio"] == 0
    _, state = tx.update(f32(NAN), once(tx, f32(1), f32(2))[1], f32(2))
    assert np.isnan(oc.metrics(state)["update/ratio"])


def walk(tx, start, direction, steps):
    def step(carry, _):
        updates, state = tx.update(direction, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), updates

    return jax.lax.scan(step, (start, tx.init(start)), length=steps)[1]


@pytest.mark.parametrize("start", [(0, 0), (3, -4), (-30, -40)])
@pytest.mark.parametrize("allow_growth", [False, True])
def test_the_allowance_is_what_the_weights_grew(start, allow_growth):
    expected = update_ratio64([[3.0, 4.0]] * 60, start, 0.01, allow_growth)
    tx = oc.clip_by_update_ratio(allow_growth=allow_growth)
    close(walk(tx, f32(*start), f32(3, 4), 60), expected, rtol=1e-3)


def test_weights_that_are_swapped_in_earn_no_more_than_the_last_step():
    tx = oc.clip_by_update_ratio(allow_growth=True)
    _, state = once(tx, f32(1e6), f32(2))
    close(tx.update(f32(1e6), state, f32(1000))[0], [10.02])


def test_errors_name_the_fix():
    tx = oc.clip_by_update_ratio()
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(f32(1), tx.init(f32(1)))
    for given in ({"max_ratio": -1}, {"min_param_norm": -1}, {"allow_growth": "yes"}):
        with pytest.raises(ValueError, match=f"`{next(iter(given))}`"):
            oc.clip_by_update_ratio(**given)


def test_a_config_builds_it():
    tx = oc.from_config({"algorithm": "update-ratio", "max_ratio": "0.5", "allow_growth": "True"})
    close(walk(tx, f32(2), f32(100), 2), [[1], [2.5]])
