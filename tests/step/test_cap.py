"""The cap of `stabilize`: how it tightens, and which weights count."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, close, f32, norm64, once, run

WEIGHT = f32(100)


def capped(**options):
    return oc.stabilize(optax.identity(), spike_ratio=None, **options)


@pytest.mark.parametrize(
    ("asked", "limit"), [(1.9, 2), (2.5, 2 * 0.8**3), (4, 0.5), (1e15, 0.5)], ids=str
)
def test_it_tightens_for_good_as_the_optimizer_asks_for_more(asked, limit):
    updates, state = run(capped(), f32([asked], [0.1], [1.9]), WEIGHT)
    close(updates[:, 0], [min(asked, limit), 0.1, min(1.9, limit)])
    close(oc.metrics(state)["update/limit"], limit)


@pytest.mark.parametrize(("loss", "loose"), [(1e9, 50), (-1, 0)])
def test_under_the_brake_it_stays_loose_for_fifty_steps(loss, loose):
    updates, _ = run(capped(), np.full((60, 1), 9, "f4"), WEIGHT, value=np.full(60, loss, "f4"))
    close(updates[:, 0], [2] * loose + [0.5] * (60 - loose))


def test_a_number_is_a_fixed_cap():
    close(run(capped(max_change=0.02), f32([9], [9]), WEIGHT)[0], [[2], [2]])


@pytest.mark.parametrize("max_change", ["auto", 0.005])
@pytest.mark.parametrize("frozen", [1e4, -INF])
def test_weights_that_do_not_move_do_not_count(frozen, max_change):
    params, grads = (
        {"adapter": WEIGHT, "base": f32(frozen, 0)},
        {"adapter": f32(9), "base": f32(0, 0)},
    )
    updates, state = once(capped(max_change=max_change), grads, params)
    close(updates, {"adapter": [0.5], "base": [0, 0]})
    assert not oc.report(state).findings


def test_nor_do_the_frozen_layers_of_a_stack_or_a_mask_that_is_trained():
    params = {"stack": f32([1e4], [100]), "mask": f32(-INF, 0)}
    grads = {"stack": f32([0], [9]), "mask": f32(0, 1)}
    close(norm64(once(capped(stacked="stack"), grads, params)[0]), 0.5)


def test_a_running_job_moves_between_a_number_and_auto():
    _, fixed = run(capped(max_change=0.01), f32([9], [9]), WEIGHT)
    auto = oc.upgrade_state(fixed, capped().init(WEIGHT))
    assert oc.metrics(auto)["update/clip_rate"] == 1
    close(run(capped(), jnp.ones((1, 1)), WEIGHT, auto)[0], [[1]])
