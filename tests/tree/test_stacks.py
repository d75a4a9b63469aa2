"""A stack of layers behaves as a list of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from helpers import close, f32, f64, once, random_like, slow
from meshes import collectives, make_mesh, on_shards, place

shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)


@pytest.mark.slow
@given(
    st.lists(shapes, min_size=1, max_size=2),
    st.integers(2, 4),
    st.sampled_from([0, -1]),
    st.sampled_from([None, "flows/0"]),
    st.sampled_from(
        [
            lambda **k: oc.clip_by_subtree_norm(1.0, "flows/*", **k),
            lambda **k: oc.clip_by_subtree_norm({"flows/1": 0.1, "*": 2.0}, oc.LEAF, ord=1, **k),
            lambda **k: oc.clip_by_global_norm(1.0, ord="inf", **k),
            lambda **k: oc.clip_by_block_rms(0.5, **k),
            lambda **k: oc.adaptive_grad_clip({"flows/1": 0.1, "*": 1.0}, **k),
            lambda **k: oc.clip_by_value({"flows/1": 0.1, "*": 1.0}, **k),
        ]
    ),
    st.integers(0, 2**16),
)
def test_stacked_equals_listed(layer, count, axis, exclude, make, seed):
    def stack(tree):
        return tree | {"flows": jax.tree.map(lambda *xs: jnp.stack(xs, axis), *tree["flows"])}

    listed = {"flows": [layer] * count, "prior": (2,)}
    grads, params = random_like(listed, seed), random_like(listed, seed + 1)
    expected, expected_state = once(make(exclude=exclude), grads, params)
    updates, state = once(
        make(exclude=exclude, stacked={"flows": axis}), stack(grads), stack(params)
    )
    close(updates, stack(expected))
    close(oc.metrics(state), oc.metrics(expected_state))


def test_a_healthy_layer_does_not_shrink():
    grads = {"w": jnp.array([[10, 10], [0.5, 0.5]])}
    close(once(oc.clip_by_block_rms(1.0, stacked="w"), grads)[0], {"w": [[1, 1], [0.5, 0.5]]})


def test_the_whole_tree_can_be_a_stack():
    close(oc.tree_norm({"w": f32(3, 5), "b": f32(4, 12)}, per="*", stacked="/"), {"0": 5, "1": 13})


EXPERTS = {"per": ["layers/*/experts/*", "layers/*/router"]}


def mixture(outer, inner):
    """Three layers of four experts: as lists, and as arrays with the stacks on those axes."""

    def stack(trees, axis):
        return jax.tree.map(lambda *xs: jnp.stack(xs, axis), *trees)

    def stacked(tree):
        layers = [x | {"experts": stack(x["experts"], inner)} for x in tree["layers"]]
        return tree | {"layers": stack(layers, outer)}

    layer = {"experts": [{"w": (2, 5), "b": (5,)}] * 4, "router": (2, 4)}
    listed = {"layers": [layer] * 3, "head": (2,)}
    return random_like(listed, 1), random_like(listed, 2), stacked


@pytest.mark.parametrize(
    ("make", "outer", "inner"),
    [
        (lambda **k: oc.clip_by_subtree_norm({"2/experts/1": 0.1, "*": 3}, **EXPERTS, **k), 1, 0),
        (lambda **k: oc.clip_by_value({"1/experts/2": 0.1, "*": 1}, exclude="0/*/3", **k), 0, -1),
        slow(lambda **k: oc.clip_by_leaf_norm(2.0, ord=1, exclude="experts/2", **k), 0, 0),
        slow(lambda **k: oc.adaptive_grad_clip({"layers/1": 0.1, "*": 1.0}, **k), -1, 0),
        slow(lambda **k: oc.clip_by_subtree_norm(3, {"third": "experts/2"}, **k), 0, 1),
        slow(lambda **k: oc.stabilize(optax.sgd(1.0), monitor=oc.monitor(**k), **k), 0, 0),
    ],
)
def test_nested_equals_listed(make, outer, inner):
    grads, params, stack = mixture(outer, inner)
    expected, expected_state = jax.jit(once, static_argnums=0)(make(), grads, params)
    tx = make(stacked={"layers": outer, "layers/*/experts": inner})
    updates, state = jax.jit(once, static_argnums=0)(tx, stack(grads), stack(params))
    close(updates, stack(expected))
    close(oc.metrics(state), oc.metrics(expected_state))


def test_a_scan_of_scans_of_scans():
    tree = random_like({"s": (2, 3, 4, 5)})
    norms = oc.tree_norm(tree, per="s/*/*/*", stacked={"s/*/*": -1, "s": 1, "s/*": 0})
    expected = np.linalg.norm(f64(tree["s"]), axis=2).transpose(1, 0, 2)
    close(norms, {f"s/{i}/{j}/{k}": x for (i, j, k), x in np.ndenumerate(expected)})


@pytest.mark.parametrize("stacked", ["*", ["a", "b"], ["b", "/a", "/a/"]])
def test_the_pattern_of_an_outermost_stack_does_not_nest(stacked):
    tree = {"a": {"b": jnp.ones((1, 2))}, "b": jnp.ones(1)}
    assert list(oc.tree_norm(tree, per=oc.LEAF, stacked=stacked)) == ["a/0/b", "b/0"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
def test_experts_and_layers_split_over_devices(axis_type):
    grads, specs = random_like({"s": (4, 6, 8)}), {"s": P("x", None, "y")}
    options = {"per": "s/*/*", "stacked": {"s": 2, "s/*": 0}}
    norms = np.linalg.norm(f64(grads["s"]), axis=1, keepdims=True)
    if axis_type == "shard_map":
        step = on_shards(
            lambda g: oc.clip_grad_norm(g, 2, **options, specs=specs), (specs,), (specs, P())
        )
    else:
        grads = place(grads, make_mesh("2d", axis_type), specs)
        step = jax.jit(lambda g: oc.clip_grad_norm(g, 2, **options))
    clipped, found = step(grads)
    close(clipped["s"], f64(grads["s"]) * np.minimum(1, 2 / norms))
    close(found["s/7/1"], norms[1, 0, 7])
    assert collectives(step, grads)[0] == []


def test_a_sharded_stack_of_scalars():
    gains = place(f32(1, 2, 3, 4), make_mesh("2d", AxisType.Explicit), P("x"))
    close(oc.clip_grad_norm(gains, 2, per=oc.LEAF, stacked="/")[0], [1, 2, 2, 2])
