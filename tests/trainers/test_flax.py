"""`TrainState`, and batch statistics in NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import dynamic_scale, train_state

import optaxclip as oc
from helpers import INF, NAN, close, f32, same_bits
from optaxclip.flax import TrainState

pytestmark = pytest.mark.usefixtures("standard_promotion")

GOOD = f32([2], [6])
# The last one's variance overflows, and it may then have a finite loss and gradient.
BAD = [f32([NAN], [6]), f32([INF], [6]), f32([-3e19], [3e19])]
PARAMS, GRADS = {"w": f32(1, 2)}, {"w": f32(3, 4)}


def create(tx, params=PARAMS, kind=TrainState, **fields):
    return kind.create(apply_fn=None, params=params, tx=tx, **fields)


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.scale(-0.1), oc.stabilize(optax.adam(0.1))])
def test_without_more_it_steps_as_flaxs_own(tx):
    ours, theirs = (
        create(tx, kind=kind).apply_gradients(grads=GRADS).apply_gradients(grads=GRADS)
        for kind in (TrainState, train_state.TrainState)
    )
    assert (ours.step, ours.tx, ours.batch_stats) == (2, tx, None)
    same_bits((ours.params, ours.opt_state), (theirs.params, theirs.opt_state))


def test_the_loss_brakes_and_an_optimizer_that_takes_none_is_spared_it():
    run = create(oc.with_clipping(optax.sgd(1.0), None, brake=True))
    close(run.apply_gradients(grads=GRADS, value=25.0).params["w"], [0.7, 1.6])
    close(create(optax.scale(-1.0)).apply_gradients(grads=GRADS, value=25.0).params["w"], [-2, -2])


def test_other_keywords_reach_the_step():
    run = create(oc.with_clipping(optax.sgd(1.0), None, accumulate=9, weight_by="tokens"))
    run = run.apply_gradients(grads=GRADS, extra_args={"tokens": 3})
    run = run.apply_gradients(grads={"w": f32(-2, 0)}, extra_args={"tokens": 1, "flush": True})
    close(run.params["w"], [1 - 7 / 4, 2 - 3])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_batch_cannot_spoil_linens_statistics(accumulate):
    model, traces = nn.BatchNorm(use_running_average=False, momentum=0.5), []

    @jax.jit
    def step(run, x):
        def loss_of(params):
            variables = {"params": params, "batch_stats": run.batch_stats}
            y, new = model.apply(variables, x, mutable="batch_stats")
            return jnp.mean((y - 1) ** 2), new

        traces.append(x)
        (loss, new), grads = jax.value_and_grad(loss_of, has_aux=True)(run.params)
        return run.apply_gradients(grads=grads, value=loss, **new)

    tx = oc.with_clipping(optax.adam(0.1), 1.0, accumulate=accumulate)
    run = create(tx, **model.init(jax.random.key(0), GOOD)).replace(step=jnp.int32(0))
    for batch in (GOOD, *BAD, GOOD):
        run = step(run, batch)
    close(run.batch_stats, {"mean": [3], "var": [3.25]})
    assert (run.step, len(traces)) == (5, 1)


def test_a_subclass_has_fields_that_advance_at_a_bad_batch():
    class Scaled(TrainState):
        batch_stats: jax.Array  # As a subclass of Flax's own has to.
        scaler: dynamic_scale.DynamicScale

    scaler, tx = dynamic_scale.DynamicScale(scale=8.0), oc.with_clipping(optax.sgd(1.0), 1.0)
    run = create(tx, kind=Scaled, scaler=scaler, batch_stats=f32(1))
    scaler, _, loss, grads = scaler.value_and_grad(lambda x: INF * x["w"].sum())(PARAMS)
    run = run.apply_gradients(grads=grads, value=loss, scaler=scaler, batch_stats=f32(2))
    assert isinstance(run, Scaled) and (run.scaler.scale, run.batch_stats) == (4, 1)
    same_bits(run.params, PARAMS)


def test_fp8_scales_are_overwritten_unless_the_batch_is_bad():
    key = nn.fp8_ops.OVERWRITE_WITH_GRADIENT
    run = create(oc.with_clipping(optax.sgd(1.0), None), {"params": PARAMS, key: f32(1)})
    for grads, scale in ((GRADS, 5), ({"w": f32(NAN, 0)}, 9)):
        run = run.apply_gradients(grads={"params": grads, key: f32(scale)})
    close(run.params, {"params": {"w": [-2, -2]}, key: [5]})


def test_a_checkpoint_of_flaxs_own_state_upgrades_whole(through_orbax):
    old = create(optax.adam(0.1), kind=train_state.TrainState).apply_gradients(grads=GRADS)
    fresh = create(oc.stabilize(optax.adam(0.1)))
    from_bytes = flax.serialization.msgpack_restore(flax.serialization.to_bytes(old))
    for saved in (from_bytes, through_orbax(old)):
        run = oc.upgrade_state(saved, fresh)
        close((run.step, run.params, run.opt_state.opt_state), (1, old.params, old.opt_state))
    same_bits(flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(run)), run)


def test_mistakes():
    run = create(oc.with_clipping(optax.sgd(1.0), 1.0))
    with pytest.raises(TypeError, match=r"`tokens` is no field.*extra_args=\{'tokens'"):
        run.apply_gradients(grads=GRADS, tokens=3)
    with pytest.raises(ValueError, match="first ones to `create`"):
        run.apply_gradients(grads=GRADS, batch_stats=f32(1))


@pytest.mark.parametrize("copy", [nnx.clone, lambda state: state], ids=["cloned", "shared"])
def test_nnx_statistics_need_a_copy(copy):
    @nnx.jit
    def step(model, optimizer, x):
        old = copy(nnx.state(model, nnx.BatchStat))
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
        optimizer.update(model, grads, value=loss)
        new = nnx.state(model, nnx.BatchStat)
        nnx.update(model, oc.unless_skipped(optimizer.opt_state, new, old))

    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, oc.with_clipping(optax.adam(0.1), 1.0), wrt=nnx.Param)
    if copy is not nnx.clone:
        with pytest.raises(ValueError, match=r"in place.*nnx\.clone"):
            step(model, optimizer, GOOD)
        return
    for batch in (GOOD, *BAD, GOOD):
        step(model, optimizer, batch)
    close([model.mean[...], model.var[...]], [[3], [3.25]])


def test_equinoxs_statistics():
    model, first = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="ema")
    tx = oc.with_clipping(optax.sgd(0.0), 1.0)

    @eqx.filter_jit
    def step(stats, x):
        def loss_of(model):
            layer = jax.vmap(model, (0, None), (0, None), axis_name="batch")
            y, new = layer(x, stats)
            return jnp.mean((y - 1) ** 2), new

        grads, new = eqx.filter_grad(loss_of, has_aux=True)(model)
        return oc.unless_skipped(tx.update(grads, tx.init(grads))[1], new, stats)

    good = step(first, GOOD)
    assert any((x == 4).all() for x in jax.tree.leaves(good))
    same_bits(step(good, BAD[0]), good)
