"""Meshes of eight CPU devices."""

import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

old_pmap = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="pmap hides its axis")


def make_mesh(kind, axis_type=AxisType.Auto):
    shape, names = {"1d": ((8,), ("x",)), "2d": ((4, 2), ("x", "y"))}[kind]
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def on_shards(function, in_specs, out_specs, **options):
    mesh = make_mesh("2d")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


def collectives(function, *args):
    """In the whole program, and the all-reduces outside its conditionals."""
    text = jax.jit(function).lower(*args).compile().as_text()
    moves = re.findall(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", text)
    return moves, len(re.findall(r" all-reduce(?:-start)?\(", text[text.index("\nENTRY ") :]))
