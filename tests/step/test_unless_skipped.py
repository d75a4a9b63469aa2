"""`unless_skipped`, around each kind of guard."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, once, same_bits

SGD = optax.sgd(0.1)


def kept(tx, grads, **extra):
    """For each call, whether the new value was taken."""

    def call(state, inputs):
        _, state = tx.update(inputs[0], state, 1.0, **inputs[1])
        return state, oc.unless_skipped(state, True, False)

    return jax.lax.scan(call, tx.init(1.0), (f32(*grads), extra))[1].tolist()


@pytest.mark.parametrize(
    "tx",
    [
        oc.stabilize(SGD),
        oc.skip_bad_steps(SGD),
        oc.with_clipping(SGD, 1.0, accumulate=3),
        optax.chain(oc.monitor(), oc.with_clipping(SGD, None)),
        oc.with_logging(oc.with_clipping(SGD, None), lambda *_: None),
    ],
)
def test_only_the_bad_calls_keep_the_old_value(tx):
    assert kept(tx, [1, NAN, 1, 1, INF, NAN, 1]) == [True, False, True, True, False, False, True]


def test_a_loss_that_is_not_finite_and_a_skip_on_request_are_bad():
    told = {"value": f32(1, NAN, 1, 1), "skip": jnp.array([False, False, True, False])}
    assert kept(oc.with_clipping(SGD, 1.0), [1] * 4, **told) == [True, False, False, True]


def test_the_micro_batches_after_a_skipped_step_are_good():
    tx = oc.with_clipping(SGD, None, accumulate=2, skip_above=5.0)
    assert kept(tx, [1, 99, 1, 1]) == [True, False, True, True]


def test_an_inner_guard_counts_only_at_a_call_that_reached_it():
    inner = oc.skip_bad_steps(SGD, max_norm=5.0, name="inner")
    assert kept(oc.with_clipping(inner, None, accumulate=2), [1, 99, 1, 1]) == [1, 0, 1, 1]
    assert kept(oc.skip_bad_steps(inner), [1, 99, 1]) == [True, False, True]


def test_a_call_must_be_good_for_every_guard():
    good, bad = (once(oc.with_clipping(SGD, 1.0), f32(x))[1] for x in (1, NAN))
    assert oc.unless_skipped((good, good), 1, 2) == 1
    assert oc.unless_skipped({"critic": bad, "generator": good}, 1, 2) == 2


@pytest.mark.parametrize(("var", "is_taken"), [(4, True), (INF, False), (NAN, False)])
def test_a_statistic_that_overflows_keeps_the_whole_old_tree(var, is_taken):
    state = once(oc.skip_bad_steps(SGD), f32(1))[1]
    old = {"mean": f32(0), "var": f32(1), "count": jnp.int32(3), "peak": f32(-INF, 0)}
    new = {"mean": f32(1e20), "var": f32(var), "count": jnp.int32(4), "peak": f32(-INF, 2)}
    same_bits(jax.jit(oc.unless_skipped)(state, new, old), new if is_taken else old)


def test_each_run_of_a_vmap_has_its_own_answer():
    states = jax.vmap(lambda x: once(oc.with_clipping(SGD, 1.0), x)[1])(f32(1, NAN))
    close(jax.vmap(oc.unless_skipped)(states, f32(5, 6), f32(7, 8)), [5, 8])
    with pytest.raises(ValueError, match="inside your vmap"):
        oc.unless_skipped(states, f32(5, 6), f32(7, 8))


def test_mistakes():
    state = oc.skip_bad_steps(SGD).init(1.0)
    with pytest.raises(ValueError, match="has no guard"):
        oc.unless_skipped(optax.adam(0.1).init(1.0), 1.0, 2.0)
    with pytest.raises(ValueError, match="must be alike"):
        oc.unless_skipped(state, {"batch_stats": {"mean": 1.0}}, {"mean": 2.0})
    with pytest.raises(ValueError, match=r"changed from \(2,\) to \(8, 2\)"):
        oc.unless_skipped(state, jnp.ones((8, 2)), jnp.ones(2))
