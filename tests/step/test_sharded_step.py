"""The guard and the accumulator inside `shard_map`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optaxclip as oc
from helpers import NAN, close, f32, once, random_like, run, slow
from meshes import collectives, make_mesh, old_pmap, on_shards, place
from optaxclip._compat.versions import make_varying


def test_one_replica_with_a_nan_loss_stops_all():
    tx = oc.skip_bad_steps(optax.sgd(1.0))
    step = on_shards(lambda g, loss: once(tx, g, value=loss[0])[0], (P(), P("x")), P())
    close(step(f32(1), f32(1, 2, 3, 4)), [-1])
    close(step(f32(1), f32(1, NAN, 3, 4)), [0])


@pytest.mark.usefixtures("standard_promotion")
def test_a_guarded_adam_runs_inside_shard_map():
    tx = oc.with_clipping(
        optax.adam(0.1), oc.clip_by_global_norm(1.0, specs=P("x")), accumulate=2, specs=P("x")
    )
    plain = oc.with_clipping(optax.adam(0.1), oc.clip_by_global_norm(1.0), accumulate=2)
    steps = jnp.arange(16.0).reshape(4, 4).at[1, 2].set(NAN)
    close(
        on_shards(lambda g: run(tx, g)[0], P(None, "x"), P(None, "x"))(steps), run(plain, steps)[0]
    )


def test_replicas_agree_on_flags_and_weights():
    tx = oc.with_clipping(optax.identity(), None, accumulate=3, weight_by="n")

    def two_calls(grads, n, skip, flush):
        return run(tx, grads, n=n[0], skip=skip[0], flush=flush[0])[0]

    step = on_shards(two_calls, (P(), P("x"), P("x"), P("x")), P())
    n, never = jnp.array([[1.0, 0], [1, 0], [0, 0], [0, 6]]), jnp.zeros((4, 2), bool)
    flush = never.at[2, 1].set(True)
    close(step(f32(4, 8), n, never, flush), [0, 7])
    close(step(f32(4, 8), n, never.at[3, 0].set(True), flush), [0, 8])
    close(step(f32(4, 8), n.at[0, 1].set(-1), never, flush), [0, 4])


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("accumulate", [1, slow(2)])
def test_independent_replicas_skip_on_their_own(accumulate):
    tx = oc.with_clipping(optax.adam(0.1), 1.0, accumulate=accumulate, specs=P())

    def own_run(steps):
        state = make_varying(tx.init(jnp.zeros(2)), ("x",))
        return run(tx, steps[0], state=state)[0][None]

    runs = random_like((4, 4, 2)).at[1, 2, 0].set(NAN)
    close(on_shards(own_run, P("x"), P("x"))(runs), jax.vmap(lambda x: run(tx, x)[0])(runs))


@pytest.mark.parametrize("clipper", [oc.clip_by_global_norm(1e30, specs=P()), optax.scale(1.0)])
def test_an_overflow_on_one_shard_stops_all(clipper):
    tx = oc.with_clipping(optax.identity(), clipper, specs=P("x"))
    step = on_shards(lambda g: once(tx, g)[0], P("x"), P("x"))
    close([step(f32(1, 2, 3, 4)), step(f32(1, 2, 1e20, 4))], [[1, 2, 3, 4], [0] * 4])


@pytest.mark.parametrize(
    "guard",
    [
        lambda specs: oc.skip_bad_steps(optax.identity(), specs=specs),
        lambda specs: oc.with_clipping(optax.identity(), optax.scale(1.0), specs=specs),
        lambda specs: oc.with_clipping(optax.identity(), None, accumulate=2, specs=specs),
    ],
)
def test_a_replicated_leaf_beside_a_split_one_counts_once(guard):
    specs = {"split": P("x"), "whole": P()}

    def norm(grads):
        return oc.metrics(once(guard(specs), grads, flush=True)[1])["skip/norm"]

    close(on_shards(norm, (specs,), P())({"split": f32(0, 3, 4, 0), "whole": f32(12)}), 13)


def test_an_excluded_leaf_may_be_split():
    tx = oc.with_clipping(optax.identity(), 1.0, exclude="base", specs=P("x"))
    grads = {"base": f32(9, 9, 9, 9), "lora": f32(0, 3, 4, 0)}
    updates = on_shards(lambda g: once(tx, g)[0], P("x"), P("x"))(grads)
    close(updates, {"base": [9] * 4, "lora": [0, 0.6, 0.8, 0]})


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(("accumulate", "most"), [(1, 2), (4, 3)])
def test_all_reduces_in_the_whole_program(accumulate, most):
    params = place(
        random_like({"a": (8, 4), "b": (16,)}), make_mesh("1d"), {"a": P("x"), "b": P("x")}
    )
    tx = oc.with_clipping(optax.adamw(0.1), 1.0, accumulate=accumulate)
    text = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    assert 1 <= len(re.findall(r" all-reduce(?:-start)?\(", text)) <= most


def by_pmap(function):
    return jax.pmap(function, "x", devices=jax.devices("cpu")[:4])


def unchecked(function):
    def on_one(*args):
        return function(*jax.tree.map(lambda x: x[0], args))[None]

    return on_shards(on_one, P("x"), P("x"), check_vma=False)


@pytest.mark.parametrize("spread", [pytest.param(by_pmap, marks=old_pmap), unchecked])
@pytest.mark.parametrize(
    "guard", [oc.skip_bad_steps, functools.partial(oc.stabilize, max_change=None)]
)
def test_without_types_replicas_skip_together_and_separate_runs_alone(spread, guard):
    tx = guard(optax.sgd(1.0), specs=P())
    step = spread(lambda grads, loss, skip: once(tx, grads, value=loss, skip=skip)[0])
    same, own, second = f32(1, 1, 1, 1), f32(1, 2, 3, 4), np.arange(4) == 1
    close(step(same, own, second & False), [-1] * 4)
    for loss, skip in ((own, second), (f32(1, NAN, 1, 1), second & False)):
        close(step(same, loss, skip), [0] * 4)
        close(step(own, loss, skip), [-1, 0, -3, -4])


def test_without_types_replicas_agree_on_weights_and_flushes():
    tx = oc.with_clipping(optax.identity(), None, accumulate=3, weight_by="n", specs=P())
    step = unchecked(lambda grads, n, flush: run(tx, grads, n=n, flush=flush)[0])
    n, flush = f32([1, 0], [1, 0], [0, 0], [0, 6]), np.arange(8).reshape(4, 2) == 5
    close(step(f32(*[[4, 8]] * 4), n, flush), [[0, 7]] * 4)


def test_without_specs_no_device_waits_for_another():
    tx = oc.skip_bad_steps(optax.sgd(1.0))
    step = unchecked(lambda grads, loss: once(tx, grads, value=loss)[0])
    assert collectives(step, jnp.ones(4), jnp.ones(4)) == ([], 0)


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="few operations take such arrays")
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("accumulate", [1, slow(2)])
def test_momentum_may_have_reduced_axes(accumulate):
    tx = oc.stabilize(optax.sgd(0.01, 0.9), accumulate=accumulate)
    params, *steps = random_like([(8,)] * 5)
    steps[0] *= 1e6

    @jax.jit
    def last_update(params, steps):
        params, *steps = jax.sharding.reshard([params, *steps], P("x", reduced={"y"}))
        state = tx.init(params)
        for grads in steps:
            updates, state = tx.update(grads, state, params)
        return jax.sharding.reshard(updates, P())

    expected = run(tx, steps, params)[0][-1]
    with jax.set_mesh(make_mesh("2d", jax.sharding.AxisType.Explicit)):
        close(last_update(*jax.device_get((params, steps))), expected)
