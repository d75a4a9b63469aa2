"""Optimizers that a stage would spoil. tests/contract/test_optimizers.py runs all of Optax's."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once, random_like, run, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")

GRADS = {"w": f32(3, 4)}
BOTH = optax.LookaheadParams.init_synced(GRADS)
LOOKAHEAD = optax.lookahead(optax.sgd(1.0), 5, 0.5)
refused = functools.partial(pytest.raises, ValueError, match="Put lookahead outside")


@pytest.mark.parametrize(
    "step",
    [
        functools.partial(oc.with_clipping, clipper=oc.adaptive_grad_clip(0.1), monitor=True),
        slow(functools.partial(oc.stabilize, per="*", exclude="b", max_change=None)),
    ],
)
def test_a_step_around_lookahead_equals_lookahead_around_the_step(step):
    """But it accumulates, and a bad call does not count in the period."""

    def train(tx, sequence):
        def one(run, grads):
            updates, state = tx.update(grads, run[1], run[0])
            return (optax.apply_updates(run[0], updates), state), None

        params = optax.LookaheadParams.init_synced({"w": f32(3, 4), "b": f32(1, 2)})
        return jax.lax.scan(one, (params, tx.init(params)), {"w": sequence, "b": sequence})[0][0]

    adam, grads = optax.adam(0.1), 2 + random_like((11, 2), scale=0.3)
    spoiled = jnp.insert(grads.repeat(2, 0), 9, NAN, 0)
    around = step(optax.lookahead(adam, 5, 0.5), accumulate=2)
    close(train(around, spoiled), train(optax.lookahead(step(adam), 5, 0.5), grads))


def test_an_update_that_is_not_finite_reaches_neither_of_lookaheads_copies():
    updates, _ = once(oc.stabilize(optax.lookahead(optax.sgd(NAN), 1, 0.5)), GRADS, BOTH)
    close(updates, optax.tree.zeros_like(BOTH))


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
    tx = oc.stabilize(optax.contrib.schedule_free_adamw(0.1))

    def step(run, _):
        updates, state = tx.update(f32(1, 100) * (run[0] - 3), run[1], run[0])
        return (run[0] + updates, state), None

    (params, state), _ = jax.lax.scan(step, (f32(0, 0), tx.init(f32(0, 0))), length=1000)
    close(optax.contrib.schedule_free_eval_params(state.opt_state, params), [3, 3], atol=0.05)


def descend(tx, loss, start, calls, *keywords):
    """The weights before each call."""

    def step(run, _):
        value, grad = jax.value_and_grad(loss)(run[0])
        known = {"value": value, "grad": grad, "value_fn": loss}
        updates, state = tx.update(grad, run[1], run[0], **{x: known[x] for x in keywords})
        return (run[0] + updates, state), run[0]

    start = jnp.asarray(start, float)
    return jax.lax.scan(step, (start, tx.init(start)), length=calls)[1]


ASCENT = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))
FREE = optax.contrib.schedule_free_adamw(2.0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.sam(optax.sgd(0.01), ASCENT),
        FREE,
        slow(optax.inject_hyperparams(optax.contrib.schedule_free_sgd)(0.26)),
        slow(optax.partition({"own": FREE, "other": optax.sgd(0.1)}, "own")),
    ],
)
def test_steps_that_the_brake_or_the_cap_would_shorten_stay_whole(optimizer):
    bare = descend(optimizer, jnp.square, 1.0, 12)
    assert abs(jnp.diff(bare)).max() >= 0.5
    close(descend(oc.stabilize(optimizer), jnp.square, 1.0, 12, "value"), bare, atol=1e-5)


def test_sam_reaches_the_optimum():
    tx = oc.stabilize(optax.contrib.sam(optax.sgd(0.01), ASCENT))
    assert abs(descend(tx, jnp.square, 1.0, 401, "value")[-1]) < 0.011


def test_mechanic_takes_steps_that_the_cap_would_shorten():
    mechanic = optax.contrib.mechanize(optax.sgd(1.0), s_init=0.01)
    bare, wrapped = (
        descend(tx, lambda w: jnp.hypot(w - 500, 1), 0.0, 25)
        for tx in (mechanic, oc.stabilize(mechanic))
    )
    assert jnp.diff(bare).max() > 1
    close(wrapped, bare)


def test_opaque_sam_keeps_the_cap():
    tx = oc.stabilize(optax.contrib.sam(optax.sgd(100.0), ASCENT, opaque_mode=True))
    close(once(tx, f32(1), f32(1), grad_fn=lambda w, _: w)[0], [-0.15])


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30)),
        slow(optax.lbfgs()),
    ],
)
def test_a_line_search_sees_gradients_that_swing(optimizer):
    def rosenbrock(w):
        return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

    bare, wrapped = (
        descend(tx, rosenbrock, jnp.full(8, -2.0), 25, "value", "grad", "value_fn")
        for tx in (optimizer, oc.stabilize(optimizer))
    )
    close(wrapped, bare, atol=0.01)


def test_under_dp_sgd_no_example_sways_another():
    private = optax.contrib.differentially_private_aggregate(1.0, 0.1, jax.random.key(0))
    dpsgd = optax.chain(private, optax.sgd(0.1))
    examples = jnp.ones((9, 2, 1)).at[6, 0].set(1e4)
    updates, _ = run(oc.stabilize(dpsgd), examples, f32(0), value=jnp.full(9, 0.01))
    close(updates, run(dpsgd, examples, f32(0))[0])
