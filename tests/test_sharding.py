"""Every transformation on eight CPU devices gives the one-device answer."""

import functools
import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import optaxclip as oc
from catalog import CATALOG, each, make_params
from helpers import INF, NAN, close, f32, norm64, once, run, same_bits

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


def make_mesh(kind, axis_type=AxisType.Auto):
    shape, names = {"1d": ((8,), ("x",)), "2d": ((4, 2), ("x", "y"))}[kind]
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def grad_specs(entry, kind):
    return jax.tree.map(lambda spec: P(None, *spec) if entry.per_example else spec, SPECS[kind])


@functools.cache
def _reference(entry):
    steps = entry.steps()
    steps[3]["flows_0"]["kernel"] = steps[3]["flows_0"]["kernel"].at[..., -1, -1].set(NAN)
    steps[6] = optax.tree.scale(1e25, steps[6])
    updates, state = run(entry.build(), steps, make_params())
    return steps, jax.device_get(updates), jax.device_get(oc.metrics(state))


def assert_matches_one_device(entry, update, state):
    """The steps include a NaN on one shard, and squares that overflow."""
    steps, expected, report = _reference(entry)
    for index, grads in enumerate(steps):
        updates, state = update(grads, state)
        close(updates, jax.tree.map(lambda x, index=index: x[index], expected), 1e-4, 1e-6)
    for key, value in oc.metrics(state).items():
        for shard in value.addressable_shards:
            close(shard.data, np.broadcast_to(report[key], shard.data.shape), 1e-4)
    return updates


def collectives(function, *args):
    """In the whole program, and the all-reduces outside its conditionals."""
    text = jax.jit(function).lower(*args).compile().as_text()
    moves = re.findall(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", text)
    return moves, len(re.findall(r" all-reduce(?:-start)?\(", text[text.index("\nENTRY ") :]))


@each()
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("kind", ["1d", "2d"])
def test_jit(entry, kind, axis_type):
    mesh, tx = make_mesh(kind, axis_type), entry.build()
    params = place(make_params(), mesh, SPECS[kind])
    shard = functools.partial(place, mesh=mesh, specs=grad_specs(entry, kind))
    _reference(entry)  # Cached now, so that it is computed outside the mesh.
    with jax.set_mesh(mesh):
        update, state = jax.jit(tx.update), tx.init(params)
        updates = assert_matches_one_device(entry, lambda g, s: update(shard(g), s, params), state)
        assert collectives(tx.update, shard(entry.grads()), state, params)[0] == []
    for leaf, like in zip(jax.tree.leaves(updates), jax.tree.leaves(params), strict=True):
        assert leaf.sharding.is_equivalent_to(like.sharding, like.ndim)


@each("global", "subtree", "agc", "accumulating")
def test_explicit_axes_need_no_context_mesh(entry):
    mesh, tx = make_mesh("2d", AxisType.Explicit), entry.build()
    params = place(make_params(), mesh, SPECS["2d"])
    update = jax.jit(tx.update)
    assert_matches_one_device(
        entry, lambda g, s: update(place(g, mesh, SPECS["2d"]), s, params), tx.init(params)
    )


@pytest.mark.usefixtures("standard_promotion")
@each(but=["value", "clip", "agc", "unscale", "per_example", "with_clipping", "accumulating"])
@pytest.mark.parametrize("kind", ["1d", "2d"])
def test_no_more_all_reduces_than_optax(entry, kind):
    params = place(make_params(), make_mesh(kind), SPECS[kind])
    tx, peer = entry.build(), optax.clip_by_global_norm(1.0)
    _, most = collectives(peer.update, params, peer.init(params))
    assert (
        1
        <= collectives(
            tx.update, params, tx.init(params), place(entry.grads(), make_mesh(kind), SPECS[kind])
        )[1]
        <= most
    )


def test_all_reduces_do_not_grow_with_the_groups():
    tree = [place(jnp.ones((8, 2)), make_mesh("1d"), P("x")) for _ in range(100)]
    assert collectives(functools.partial(once, oc.clip_by_leaf_norm(1.0)), tree) == ([], 1)


@each()
@pytest.mark.parametrize(("kind", "check_vma"), [("1d", True), ("2d", True), ("2d", False)])
def test_shard_map(entry, kind, check_vma):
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


@each()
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


def on_shards(function, in_specs, out_specs, **options):
    mesh = make_mesh("2d")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


@pytest.mark.parametrize(("p", "expected"), [(2, 13), (1, 19), (INF, 12), (3, 1819 ** (1 / 3))])
def test_each_element_counts_once(p, expected):
    specs, tree = {"a": P("y"), "b": P()}, {"a": f32(3, 4), "b": f32(12)}
    norm = on_shards(lambda tree: oc.tree_norm(tree, p, specs=specs), (specs,), P())
    close(norm(tree), expected)
    close(jax.grad(norm)(tree), jax.grad(lambda tree: oc.tree_norm(tree, p))(tree))


def test_an_empty_spec_uses_what_is_on_the_device():
    local = on_shards(lambda x: once(oc.adagc(specs=P()), x)[0], P("y"), P("y"))
    close(local(f32(3, 4, 0.3, 0.4)), [0.6, 0.8, 0.3, 0.4])


def test_examples_split_over_devices():
    entry = CATALOG["per_example"]
    sharded = entry.build(specs=P("x"))
    step = on_shards(lambda g: once(sharded, g, make_params()), P("x"), P())
    close(step(entry.grads()), once(entry.build(), entry.grads(), make_params()), atol=1e-7)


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


@each(but=["value", "clip", "unscale"])
def test_varying_gradients_need_specs(entry):
    specs = tuple(tree | {"stack": P()} for tree in (grad_specs(entry, "1d"), SPECS["1d"]))
    step = on_shards(functools.partial(once, entry.build()), specs, P())
    with pytest.raises(ValueError, match="Pass `specs`"):
        step(entry.grads(), make_params())


def test_bad_specs():
    with pytest.raises(ValueError, match="mesh axis 'z'"):
        on_shards(lambda x: oc.tree_norm(x, specs=P("z")), P("x"), P())(jnp.ones(4))
    with pytest.raises(ValueError, match="under plain jit, leave `specs` out"):
        oc.tree_norm(jnp.ones(4), specs=P("x"))
    with pytest.raises(ValueError, match="`specs` splits axis 1"):
        oc.tree_norm(jnp.ones(4), specs=P(None, "x"))
    with pytest.raises(ValueError, match="`specs` has no entry for b"):
        oc.tree_norm({"a": 1.0, "b": 1.0}, specs={"a": P()})
    with pytest.raises(TypeError, match="`specs` must be a PartitionSpec"):
        oc.clip_by_global_norm(1.0, specs="x")


@pytest.mark.usefixtures("standard_promotion")
def test_a_state_saved_on_one_mesh_restores_on_another(through_orbax):
    entry = CATALOG["zclip"]
    tx, steps = optax.chain(entry.build(), optax.adam(0.1)), entry.steps()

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


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        str(pathlib.Path(__file__).with_name("distributed_worker.py")),
        str(port),
    ]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        subprocess.Popen([*command, "0"], **options) as first,
        subprocess.Popen([*command, "1"], **options) as second,
    ):
        try:
            outputs = [worker.communicate(timeout=600)[0] for worker in (first, second)]
        finally:
            first.kill()
            second.kill()
    for output in outputs:
        assert f"{len(CATALOG)} transformations agree" in output, output
