"""Lookahead, SAM and schedule-free, in the wrong order and in the manual's."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once

pytestmark = pytest.mark.usefixtures("standard_promotion")

GRADS = {"w": f32(3, 4)}
BOTH = optax.LookaheadParams.init_synced(GRADS)
LOOKAHEAD = optax.lookahead(optax.sgd(1.0), 5, 0.5)
refused = functools.partial(pytest.raises, ValueError, match="Put lookahead outside")


@pytest.mark.parametrize(
    "tx", [oc.with_clipping(LOOKAHEAD, oc.clip_by_leaf_norm(1)), oc.stabilize(LOOKAHEAD)]
)
def test_a_step_with_groups_refuses_lookahead_at_init(tx):
    with refused():
        tx.init(BOTH)


@pytest.mark.parametrize(
    "clipper", [oc.clip_by_leaf_norm(1), oc.adaptive_grad_clip(per=oc.GLOBAL), oc.monitor()]
)
def test_a_chain_refuses_it_at_the_first_update(clipper):
    with refused():
        once(optax.chain(clipper, LOOKAHEAD), GRADS, BOTH)


def test_a_global_limit_works_around_lookahead():
    close(once(oc.with_clipping(LOOKAHEAD, 1.0), GRADS, BOTH)[0].fast, {"w": [-0.6, -0.8]})


def sam_after(calls, second=None):
    """The weight, from 0. Given the `second` gradient, SAM is opaque."""
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    descent = oc.with_clipping(optax.sgd(1.0), 1.0)
    tx = oc.with_clipping(optax.contrib.sam(descent, ascent, opaque_mode=second is not None), None)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0], grad_fn=lambda *_: f32(second))
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (f32(0), tx.init(f32(0))), jnp.array(calls)[:, None])[0][0]


def test_sam_in_the_manuals_order_survives_either_gradient():
    close(sam_after([NAN, 900.0], second=500.0), [-1])
    close(sam_after([900.0], second=NAN), [0])
    close(sam_after([NAN, 900.0, NAN, 500.0]), [-1])


def test_schedule_free_gives_its_weights_for_evaluation():
    tx = oc.stabilize(optax.contrib.schedule_free_adamw(0.1), max_change=None)

    def step(run, _):
        updates, state = tx.update(f32(1, 100) * (run[0] - 3), run[1], run[0])
        return (run[0] + updates, state), None

    (params, state), _ = jax.lax.scan(step, (f32(0, 0), tx.init(f32(0, 0))), length=1000)
    own = optax.tree.get(state, "ScheduleFreeState")
    close(optax.contrib.schedule_free_eval_params(own, params), [3, 3], atol=0.05)
