"""Norms over devices, and `specs`."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
import trees
from helpers import INF, clip64, close, every_form, f32, f64, once, random_like, slow
from meshes import collectives, make_mesh, on_shards, place


def test_all_reduces_do_not_grow_with_the_groups():
    tree = [place(jnp.ones((8, 2)), make_mesh("1d"), P("x")) for _ in range(100)]
    assert collectives(functools.partial(once, oc.clip_by_leaf_norm(1.0)), tree) == ([], 1)


@pytest.mark.parametrize(("p", "expected"), [(2, 13), (1, 19), (INF, 12), (3, 1819 ** (1 / 3))])
def test_each_element_counts_once(p, expected):
    specs, tree = {"a": P("y"), "b": P()}, {"a": f32(3, 4), "b": f32(12)}
    norm = on_shards(lambda tree: oc.tree_norm(tree, p, specs=specs), (specs,), P())
    close(norm(tree), expected)
    close(jax.grad(norm)(tree), jax.grad(lambda tree: oc.tree_norm(tree, p))(tree))


def test_an_empty_spec_uses_what_is_on_the_device():
    local = on_shards(lambda x: once(oc.adagc(specs=P()), x)[0], P("y"), P("y"))
    close(local(f32(3, 4, 0.3, 0.4)), [0.6, 0.8, 0.3, 0.4])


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


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("kind", "spec"), [("1d", P("x")), slow("1d", P(None, "x")), slow("2d", P("y", "x"))]
)
@every_form
def test_large_leaves_are_not_gathered_in_any_platforms_form(kind, spec, axis_type, form):
    x = random_like((1024, 256), scale=1e25)
    sharded = place(x, make_mesh(kind, axis_type), spec)
    for tx, expected in (
        (oc.clip_by_global_norm(1.0), clip64(x, 1.0)),
        (oc.adaptive_grad_clip(0.25), f64(x) / 4),
    ):
        clip = jax.jit(lambda x, tx=tx: once(tx, x, x)[0])
        close(clip(sharded), expected)
        assert collectives(clip, sharded)[0] == []


@pytest.mark.parametrize("clue", ["context", "accelerators"])
def test_a_mesh_that_only_in_shardings_names_is_not_gathered(clue, monkeypatch):
    mesh, tree = make_mesh("1d"), {"s": (8, 128, 128), "a": (32, 32), "b": (32, 32)}
    if clue == "accelerators":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for tx in (oc.clip_by_leaf_norm(1.0, stacked="s"), oc.adaptive_grad_clip(stacked="s")):
        clip = jax.jit(
            lambda x, tx=tx: once(tx, x, x), in_shardings=jax.NamedSharding(mesh, P("x"))
        )
        with jax.set_mesh(mesh) if clue == "context" else contextlib.nullcontext():
            text = clip.lower(trees.outline(tree)).compile().as_text()
        found = re.findall(r" (all-[\w-]+|collective-permute)\(", text)
        assert set(found) == {"all-reduce"}
