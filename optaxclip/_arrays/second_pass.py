"""Safe sums on a CPU, where the plain sum of a large leaf is much the quickest.

So that one is taken first, and a layer is read again only if its sum may have left the float range.
A layer of zeros looks just like one of underflows. It is read again, but no other layer is.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._arrays import sums, xla
from optaxclip._arrays.routing import GroupRouting, Reduction, Slot, take
from optaxclip._arrays.units import Routing, Table, flatten

# In elements. Below these, a second pass costs more to compile or to start than it saves.
LARGE_LEAF, LARGE_LAYER = 2**15, 2**12


def safe_sums(
    leaves: Sequence[jax.Array], routing: Routing, safe: sums.Safe, floor: jax.Array
) -> jax.Array:
    """For each group or unit. The sum of a unit whose norm is below `floor` may be inexact."""
    groups = routing if isinstance(routing, GroupRouting) else routing.groups
    table = Table.of(groups, leaves, routing.reductions)
    layouts = [(over, x.layout) for over, x in zip(routing.reductions, groups.slots, strict=True)]
    large: list[int] = []
    alike: dict[Any, list[int]] = {}  # Tiny leaves are summed together, which compiles faster.
    for leaf, (x, slot) in enumerate(zip(leaves, groups.slots, strict=True)):
        costly = x.size >= LARGE_LEAF or isinstance(safe, sums.AtThreeScales)
        if costly and x.size >= LARGE_LAYER * max(len(slot.groups), 1):
            large.append(leaf)
        else:
            key = (x.shape, x.dtype, layouts[leaf]) if x.size < LARGE_LAYER else leaf
            alike.setdefault(key, []).append(leaf)

    pieces = [_sum_small(safe, *layouts[b[0]], [leaves[i] for i in b]) for b in alike.values()]
    if large:
        plain = [_sum_plainly(safe, *layouts[leaf], leaves[leaf]) for leaf in large]
        pieces.append(safe.of_plain(jnp.concatenate(plain)))
    table = table.in_order([leaf for batch in (*alike.values(), large) for leaf in batch])
    flat = jnp.concatenate(pieces)
    if large:
        unsure = _unsure(table.pack(flat[:, flat.shape[1] // 2]), table, safe, floor)
        flat = _redo(flat, unsure, table, safe, {i: (*layouts[i], leaves[i]) for i in large})
    packed = table.pack(xla.concatenate_to_sum([flat]))
    return groups.combine(packed[:, 0], lambda x: x.sum(1)) if routing is groups else packed


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sum_small(safe: sums.Safe, over: Reduction, slot: Slot, leaves: list[jax.Array]) -> jax.Array:
    if len(leaves) == 1:
        return flatten(safe.of_leaf(leaves[0], over), slot)
    joined = jnp.concatenate([x if x.ndim else x[None] for x in leaves])
    each = jax.vmap(lambda x: flatten(safe.of_leaf(x, over), slot))
    return lax.collapse(each(joined.reshape(len(leaves), *leaves[0].shape)), 0, 2)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sum_plainly(safe: sums.Safe, over: Reduction, slot: Slot, x: jax.Array) -> jax.Array:
    return flatten(sums.plain(x, over, safe.p, safe.dtype), slot)


def _unsure(first: jax.Array, table: Table, safe: sums.Safe, floor: jax.Array) -> jax.Array:
    """The rows that hold an overflow, or a sum so low that it could matter what was flushed."""
    low = sums.least_sure(safe.dtype)
    totals = table.routing.combine(first.sum(1), lambda rows: rows.sum(1))
    matters = take(totals, np.array(table.routing.slots[0].groups)) < low
    matters |= floor < (2 * low) ** (1 / safe.p)
    is_low = (first < low) & table.places()[1] & matters[:, None]
    return (is_low | (first == math.inf)).any(1)


def _redo(
    flat: jax.Array, unsure: jax.Array, table: Table, safe: sums.Safe, large: dict[int, Any]
) -> jax.Array:
    """`flat`, with safe sums for each layer of a `large` leaf that has an `unsure` row."""
    most, rows = max(table.units[leaf] for leaf in large), table.rows
    branches = [functools.partial(_sum_layer, safe, most, *args) for args in large.values()]
    branch = np.searchsorted(list(large), rows.leaf)
    jobs = jnp.asarray(np.stack([branch, rows.layer, rows.start, rows.end], axis=1), jnp.int32)

    def one_layer(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        left, flat = carry
        which, layer, start, end = jobs[lax.argmax(left, 0, np.int32)]
        old = lax.dynamic_slice_in_dim(flat, start, most)
        inside = lax.broadcasted_iota(np.int32, old.shape, 0) < end - start
        new = jnp.where(inside, lax.switch(which, branches, layer), old)
        return left & (rows.start != start), lax.dynamic_update_slice_in_dim(flat, new, start, 0)

    left = xla.in_any_run(unsure & np.isin(rows.leaf, list(large)))
    with_room = left, _pad(flat, len(flat) + most - 1)
    return lax.while_loop(lambda carry: carry[0].any(), one_layer, with_room)[1][: len(flat)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _sum_layer(
    safe: sums.Safe, length: int, over: Reduction, slot: Slot, x: jax.Array, layer: jax.Array
) -> jax.Array:
    for axis, count in zip(slot.layer_axes[::-1], slot.lengths[::-1], strict=True):
        layer, index = lax.div(layer, np.int32(count)), lax.rem(layer, np.int32(count))
        x = lax.dynamic_slice_in_dim(x, index, 1, axis)
    return _pad(flatten(safe.of_leaf(x, over), slot), length)


def _pad(flat: jax.Array, length: int) -> jax.Array:
    return lax.pad(flat, flat.dtype.type(0), [(0, length - len(flat), 0), (0, 0, 0)])
