"""Safe sums on a CPU, where the plain sum of a large leaf is much the quickest.

So that one is taken first, and a group is read again only if its sum may have left the float range.
A group of zeros looks just like one of underflows. It is read again, but no other group is.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._arrays import sums, xla
from optaxclip._arrays.routing import LEFT_OUT, GroupRouting, Reduction, Slot, take
from optaxclip._arrays.units import Routing, Table, flatten
from optaxclip._base import versions

# In elements. Below these, a second pass costs more to compile or to start than it saves.
_LARGE_LEAF, _LARGE_LAYER = 2**15, 2**12
_TINY_LEAF = 2**12  # Below this, XLA needs three kernels for a sum.
_MOST_BRANCHES = 64  # The time to compile a switch grows faster than their square.


class _Leaf(NamedTuple):
    over: Reduction
    slot: Slot
    array: jax.Array


def safe_sums(
    arrays: Sequence[jax.Array], routing: Routing, safe: sums.Safe, floor: jax.Array
) -> jax.Array:
    """For each group or unit. The sum of a unit whose norm is below `floor` may be inexact."""
    groups = routing if isinstance(routing, GroupRouting) else routing.groups
    leaves = list(map(_Leaf, routing.reductions, (slot.layout for slot in groups.slots), arrays))
    large, small = _by_size(leaves, groups, safe)
    pieces = [_sum_small(safe, *leaves[b[0]][:2], [arrays[i] for i in b]) for b in small]
    if large:
        plain = [_sum_plainly(safe, *leaves[i]) for bundle in large for i in bundle]
        pieces.append(safe.of_plain(lax.concatenate(plain, 0)))
    order = [i for some in (*small, *large) for i in some]
    flat, table = lax.concatenate(pieces, 0), Table.of(groups, arrays, routing.reductions, order)
    if large:
        unscaled = table.pack(flat[:, flat.shape[1] // 2])
        unsure = _unsure(unscaled, table, safe, floor)
        for at in range(0, len(large), _MOST_BRANCHES):
            flat = _redo(flat, unsure, table, safe, leaves, large[at : at + _MOST_BRANCHES])
    packed = table.pack(xla.concatenate_to_sum([flat]))
    return groups.combine(packed[:, 0], lambda x: x.sum(1)) if routing is groups else packed


def _by_size(
    leaves: list[_Leaf], groups: GroupRouting, safe: sums.Safe
) -> tuple[list[list[int]], list[list[int]]]:
    """The large leaves by bundle, and the others in lists that are summed at once. Tiny ones of
    one shape share a list, which compiles faster."""
    least = _LARGE_LEAF if isinstance(safe, sums.InFloat64) else _LARGE_LAYER
    large: dict[int, list[int]] = {}
    small: dict[Any, list[int]] = {}
    for number, bundle in enumerate(groups.bundles):
        for i in bundle:
            over, slot, x = leaves[i]
            if x.size >= max(least, _LARGE_LAYER * math.prod(slot.lengths)):
                # Where XLA stores the float64 squares, it should hold only one leaf's at a time.
                large.setdefault(number if versions.FUSES_SUMS else i, []).append(i)
            else:
                key = (x.shape, x.dtype, over, slot) if x.size < _TINY_LEAF else i
                small.setdefault(key, []).append(i)
    return list(large.values()), list(small.values())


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
    groups = np.array(table.routing.slots[0].groups)
    matters = take(totals, groups) < low
    matters |= floor < (2 * low) ** (1 / safe.p)
    is_low = (first < low) & table.places()[1] & matters[:, None]
    return (is_low | (first == math.inf)).any(1) & (groups != LEFT_OUT)


def _redo(
    flat: jax.Array,
    unsure: jax.Array,
    table: Table,
    safe: sums.Safe,
    leaves: list[_Leaf],
    bundles: list[list[int]],
) -> jax.Array:
    """`flat`, with safe sums for each bundle, or layer of a stack, that has an `unsure` row."""
    jobs = _jobs(table, bundles)
    *_, starts, ends = jobs.T
    most = int((ends - starts).max())
    own = lax.pad(unsure, False, [(1, 0, 0)])  # Under vmap, the other runs keep their sums.
    due = xla.in_any_run(own)

    def sum_bundle(bundle: list[int], layer: jax.Array) -> jax.Array:
        return _pad(lax.concatenate([_sum_layer(safe, *leaves[i], layer) for i in bundle], 0), most)

    def next_job(done: Any) -> jax.Array:
        """Of the jobs that are due and end after the position `done`, the first; or else 0."""
        left = lax.select(due & (ends > done), ends, np.full_like(ends, 2**31 - 1))
        return lax.argmin(left, 0, np.int32)

    def one_job(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        job, flat = carry
        branch, layer, start, end = lax.dynamic_index_in_dim(jobs, job, keepdims=False)
        old = lax.dynamic_slice_in_dim(flat, start, most)
        # The idle branch never runs. Without it, XLA may move work out of the loop.
        branches: list[Any] = [lambda _: old, *(functools.partial(sum_bundle, b) for b in bundles)]
        inside = lax.broadcasted_iota(np.int32, old.shape, 0) < end - start
        inside &= (own & (ends == end)).any()
        new = lax.select(inside, lax.switch(branch, branches, layer), old)
        return next_job(end), lax.dynamic_update_slice_in_dim(flat, new, start, 0)

    with_room = next_job(np.int32(0)), _pad(flat, len(flat) + most - 1)
    return lax.while_loop(lambda carry: carry[0] > 0, one_job, with_room)[1][: len(flat)]


def _jobs(table: Table, bundles: list[list[int]]) -> np.ndarray:
    """A job of zeros, and then each row's: its branch, layer, and span in the flat vector."""
    rows = table.rows
    jobs = np.zeros((1 + len(rows.leaf), 4), np.int32)
    for branch, bundle in enumerate(bundles, 1):
        at = np.isin(rows.leaf, bundle)
        start = rows.start[at] if len(bundle) == 1 else rows.start[at].min()
        end = start + sum(table.units[i] for i in bundle)
        jobs[1:][at] = np.stack(np.broadcast_arrays(branch, rows.layer[at], start, end), axis=1)
    return jobs


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sum_layer(
    safe: sums.Safe, over: Reduction, slot: Slot, x: jax.Array, layer: jax.Array
) -> jax.Array:
    for axis, count in zip(slot.layer_axes[::-1], slot.lengths[::-1], strict=True):
        layer, index = lax.div(layer, np.int32(count)), lax.rem(layer, np.int32(count))
        x = lax.dynamic_slice_in_dim(x, index, 1, axis)
    return flatten(safe.of_leaf(x, over), slot)


def _pad(flat: jax.Array, length: int) -> jax.Array:
    return lax.pad(flat, flat.dtype.type(0), [(0, length - len(flat), 0), (0, 0, 0)])
