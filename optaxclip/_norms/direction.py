"""Which way each group points, in a few numbers and without reading its large leaves.

A group's smallest leaves are projected on fixed random signs, which keeps angles to within about
ten degrees. The projection is a sum, so it crosses devices as a norm does, and has one size
whatever the tree.
"""

import collections
import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._norms.routing import GroupRouting, Reduction, total
from optaxclip._tree import mesh
from optaxclip._tree.floats import as_float, quotient
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.plan import LEFT_OUT, Plan

WIDTH = 32  # One sign for each bit of a hash.
_SMALL = 4096  # Elements: the most in a layer that is read, and about the most for a group.


def directions(tree: Any, plan: Plan, blank: Collection[int] = ()) -> jax.Array:
    """A unit vector for each group, or zeros. The leaves at the positions in `blank` are zeros."""
    small = _smallest(plan, blank)
    if not small.groups:
        return jnp.zeros((len(plan.names), WIDTH), float)
    return _directions(lax.stop_gradient(small.take(tree)), GroupRouting.of(small))


def _smallest(plan: Plan, blank: Collection[int]) -> Plan:
    def size(leaf: Leaf) -> int:
        return math.prod(leaf.layer_shape)

    taken, chosen = collections.Counter[int](), set()
    for position in sorted(
        plan.groups.keys() - set(blank), key=lambda i: (size(plan.leaves[i]), i)
    ):
        groups, leaf = [x for x in plan.groups[position] if x != LEFT_OUT], plan.leaves[position]
        if 0 < size(leaf) <= _SMALL and any(taken[group] < _SMALL for group in groups):
            chosen.add(position)
            for group in groups:
                taken[group] += size(leaf)
    groups_of = {position: x for position, x in plan.groups.items() if position in chosen}
    return Plan(plan.names, plan.leaves, groups_of, plan.has_specs)


@functools.partial(jax.jit, static_argnums=1)
def _directions(leaves: list[jax.Array], routing: GroupRouting) -> jax.Array:
    (rows,) = routing.gather(_project, leaves)
    # Layers of one shape have met the same signs, so each gets further ones of its own.
    own = _signs(~jnp.arange(len(rows), dtype=jnp.uint32))
    (sums,) = routing.pool([rows * own], lambda rows: rows.sum(1))
    sums = jnp.where(jnp.isfinite(sums).all(1, keepdims=True), sums, 0)
    largest = abs(sums).max(1, keepdims=True)
    shares = quotient(sums, jnp.where(largest > 0, largest, 1))
    return shares / jnp.maximum(jnp.linalg.norm(shares, axis=1, keepdims=True), 1)


def _project(x: jax.Array, over: Reduction) -> jax.Array:
    """An element's signs follow from its place in the whole layer, however that is split."""
    place = jnp.zeros((1,) * x.ndim, jnp.uint32)
    for axis in over.axes:
        axes = over.split[axis] if axis < len(over.split) else ()
        along = [x.shape[axis] if i == axis else 1 for i in range(x.ndim)]
        index = lax.broadcasted_iota(jnp.int32, along, axis) + mesh.offset(x.shape[axis], axes)
        place = place * np.uint32(_SMALL + 1) + index.astype(jnp.uint32)
    return total(as_float(x.real)[..., None] * _signs(place), over)


def _signs(places: jax.Array) -> jax.Array:
    """1 or -1, on a new last axis, from the bits of MurmurHash3's finalizer."""
    mixed = places + np.uint32(1)
    for shift, factor in np.array([[16, 0x85EBCA6B], [13, 0xC2B2AE35], [16, 1]], np.uint32):
        mixed = (mixed ^ (mixed >> shift)) * factor
    bits = lax.broadcasted_iota(jnp.uint32, (1,) * places.ndim + (WIDTH,), places.ndim)
    return 1 - 2 * as_float((mixed[..., None] >> bits) & np.uint32(1))
