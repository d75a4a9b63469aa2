"""Every transformation on eight CPU devices gives the one-device answer."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from catalog import CATALOG, each, make_params
from helpers import NAN, close, norm64, once, run, same_bits
from meshes import collectives, make_mesh, on_shards, place

SPECS = {
    "1d": {
        "flows_0": {"kernel": P("x"), "bias": P()},
        "flows_1": {"kernel": P(None, "x"), "bias": P("x")},
        "stack": {"kernel": P("x"), "bias": P(None, "x")},
        "gain": P(),
    },
    "2d": {
        "flows_0": {"kernel": P("x", "y"), "bias": P("y")},
        "flows_1": {"kernel": P("y"), "bias": P()},
        "stack": {"kernel": P(("y", "x")), "bias": P("y", "x")},
        "gain": P(),
    },
}


def grad_specs(entry, kind):
    return jax.tree.map(lambda spec: P(None, *spec) if entry.per_example else spec, SPECS[kind])


@functools.cache
def _reference(entry):
    steps = entry.steps()
    steps[3]["flows_0"]["kernel"] = steps[3]["flows_0"]["kernel"].at[..., -1, -1].set(NAN)
    steps[6] = optax.tree.scale(1e25, steps[6])
    updates, state = run(entry.tx, steps, make_params())
    return steps, jax.device_get(updates), jax.device_get(oc.metrics(state))


def assert_matches_one_device(entry, update, state):
    """The steps include a NaN on one shard, and squares that overflow."""
    steps, expected, report = _reference(entry)
    for index, grads in enumerate(steps):
        updates, state = update(grads, state)
        wanted = jax.tree.map(lambda x, index=index: x[index], expected)
        close(updates, wanted, 1e-4, entry.atol(1e-6))
    for key, value in jax.jit(oc.metrics)(state).items():  # Each device's own, and not one fetch.
        for shard in value.addressable_shards:
            close(shard.data, np.broadcast_to(report[key], shard.data.shape), 1e-4)
    return updates


def check_jit(entry, kind, axis_type):
    mesh, tx = make_mesh(kind, axis_type), entry.tx
    params = place(make_params(), mesh, SPECS[kind])
    shard = functools.partial(place, mesh=mesh, specs=grad_specs(entry, kind))
    _reference(entry)  # Cached now, so that it is computed outside the mesh.
    with jax.set_mesh(mesh):
        update, state = jax.jit(tx.update), tx.init(params)
        updates = assert_matches_one_device(entry, lambda g, s: update(shard(g), s, params), state)
        moves, _ = collectives(tx.update, shard(entry.grads()), state, params)
        assert entry.multiplies or moves == []
    for leaf, like in zip(jax.tree.leaves(updates), jax.tree.leaves(params), strict=True):
        assert leaf.sharding.is_equivalent_to(like.sharding, like.ndim)


@each(costly=True)
def test_explicit_axes(entry):
    check_jit(entry, "2d", AxisType.Explicit)


@each(only_a_rule=False, costly=True)
def test_automatic_axes(entry):
    check_jit(entry, "2d", AxisType.Auto)


@pytest.mark.slow
@each(typical=True)
def test_one_axis(entry):
    check_jit(entry, "1d", AxisType.Auto)


@pytest.mark.slow
@each(measures=True, only_a_rule=False)
def test_explicit_axes_need_no_context_mesh(entry):
    mesh, tx = make_mesh("2d", AxisType.Explicit), entry.tx
    params = place(make_params(), mesh, SPECS["2d"])
    update = jax.jit(tx.update)
    assert_matches_one_device(
        entry,
        lambda g, s: update(place(g, mesh, grad_specs(entry, "2d")), s, params),
        tx.init(params),
    )


@pytest.mark.usefixtures("standard_promotion")
@each(measures=True, one_all_reduce=True, only_a_rule=False, costly=True)
@pytest.mark.parametrize("kind", ["1d", "2d"])
def test_no_more_all_reduces_than_optax(entry, kind):
    params = place(make_params(), make_mesh(kind), SPECS[kind])
    tx, peer = entry.tx, optax.clip_by_global_norm(1.0)
    _, most = collectives(peer.update, params, peer.init(params))
    assert (
        1
        <= collectives(
            tx.update, params, tx.init(params), place(entry.grads(), make_mesh(kind), SPECS[kind])
        )[1]
        <= most
    )


def check_shard_map(entry, kind, check_vma):
    specs, params = SPECS[kind], make_params()
    tx = entry.build(specs=grad_specs(entry, kind))
    state = tx.init(params)
    state_specs = optax.tree_map_params(
        tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )
    update = jax.jit(
        jax.shard_map(
            tx.update,
            mesh=make_mesh(kind),
            in_specs=(grad_specs(entry, kind), state_specs, specs),
            out_specs=(specs, state_specs),
            check_vma=check_vma,
        )
    )
    assert_matches_one_device(entry, lambda grads, state: update(grads, state, params), state)


@each(costly=True)
def test_shard_map(entry):
    check_shard_map(entry, "2d", check_vma=True)


@pytest.mark.slow
@each(typical=True)
def test_shard_map_unchecked(entry):
    check_shard_map(entry, "2d", check_vma=False)


@pytest.mark.slow
@each(only_a_rule=False)
def test_pmap(entry):
    def split(tree, specs):
        def pieces(x, spec):
            return np.stack(np.split(x, 8, list(spec).index("x")) if "x" in spec else [x] * 8)

        return jax.tree.map(pieces, jax.device_get(tree), specs)

    def join(x, spec):
        return np.concatenate(x, list(spec).index("x")) if "x" in spec else x[0]

    pmap = functools.partial(jax.pmap, axis_name="x", devices=jax.devices("cpu"))
    tx, params = entry.build(specs=grad_specs(entry, "1d")), split(make_params(), SPECS["1d"])
    mapped = pmap(tx.update)

    def update(grads, state):
        updates, state = mapped(split(grads, grad_specs(entry, "1d")), state, params)
        return jax.tree.map(join, jax.device_get(updates), SPECS["1d"]), state

    assert_matches_one_device(entry, update, pmap(tx.init)(params))


def test_examples_split_over_devices():
    entry = CATALOG["per_example"]
    sharded = entry.build(specs=P("x"))
    step = on_shards(lambda g: once(sharded, g, make_params()), P("x"), P())
    close(step(entry.grads()), once(entry.tx, entry.grads(), make_params()), atol=1e-7)


@each(measures=True)
def test_varying_gradients_need_specs(entry):
    specs = tuple(tree | {"stack": P()} for tree in (grad_specs(entry, "1d"), SPECS["1d"]))
    step = on_shards(functools.partial(once, entry.tx), specs, P())
    with pytest.raises(ValueError, match="Pass `specs`"):
        step(entry.grads(), make_params())


@pytest.mark.usefixtures("standard_promotion")
def test_a_state_saved_on_one_mesh_restores_on_another(through_orbax):
    entry = CATALOG["zclip"]
    tx, steps = optax.chain(entry.tx, optax.adam(0.1)), entry.steps()

    def advance(state, steps, kind):
        for grads in steps:
            updates, state = jax.jit(tx.update)(place(grads, make_mesh(kind), SPECS[kind]), state)
        return updates, state

    _, saved = advance(tx.init(make_params()), steps[:5], "1d")
    _, target = advance(tx.init(make_params()), steps[:1], "2d")
    restored = through_orbax(saved, target)
    same_bits(restored, saved)
    close(advance(restored, steps[5:], "2d"), advance(saved, steps[5:], "1d"), 1e-4, 1e-6)
    upgraded = oc.upgrade_state(saved, target)
    assert jax.tree.map(lambda x: x.sharding, upgraded) == jax.tree.map(
        lambda x: x.sharding, target
    )
    assert norm64(upgraded[1][0].mu) == norm64(saved[1][0].mu)


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="few operations take such arrays")
@each(only_a_rule=False, costly=True)
def test_gradients_and_weights_whose_sharding_has_reduced_axes(entry):
    def specs(like):
        return jax.tree.map(lambda spec: spec.update(reduced={"y"}), like)

    steps, expected, _ = _reference(entry)
    with jax.set_mesh(make_mesh("2d", AxisType.Explicit)):

        @jax.jit
        def first_steps(steps):
            params = jax.sharding.reshard(make_params(), specs(SPECS["1d"]))
            state = entry.tx.init(params)
            for grads in jax.sharding.reshard(steps, [specs(grad_specs(entry, "1d"))] * 2):
                updates, state = entry.tx.update(grads, state, params)
            assert jax.tree.map(jax.typeof, updates) == jax.tree.map(jax.typeof, params)
            return jax.sharding.reshard(updates, P())

        updates = first_steps(jax.device_get(steps[:2]))
    close(updates, jax.tree.map(lambda x: x[1], expected), 1e-4, entry.atol(1e-6))
