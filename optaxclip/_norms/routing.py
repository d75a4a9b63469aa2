"""Moving small arrays between leaves and groups.

A routing is static and hashable. Measuring a leaf gives its *part*: one number, or one for each
layer, with the leaf's rank. `gather` and `pool` take parts to groups, and `spread` goes back.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._compat import xla
from optaxclip._tree import mesh
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.plan import LEFT_OUT, Plan


class Reduction(NamedTuple):
    """The array axes that a norm runs over, and the mesh axes that split those."""

    axes: tuple[int, ...]
    across: mesh.Axes = ()
    split: mesh.Split = ()  # Of the leaf, for a sum whose terms depend on their place.

    @classmethod
    def of(cls, leaf: Leaf, axes: tuple[int, ...]) -> "Reduction":
        kept = set(range(len(leaf.shape))) - set(axes)
        across = mesh.union(a for i, a in enumerate(leaf.split) if i not in kept)
        return cls(axes, across, leaf.split)


# From a leaf to its part, or to a tree of them. A part may have further axes after the leaf's.
Measure = Callable[[jax.Array, Reduction], Any]


class Slot(NamedTuple):
    """Where one leaf belongs: the group of each of its layers, or `LEFT_OUT`."""

    groups: tuple[int, ...]  # In the order in which the array holds them.
    rank: int
    layer_axes: tuple[int, ...] = ()  # Ascending. The next two have an entry for each.
    lengths: tuple[int, ...] = ()
    split: mesh.Split = ()

    @classmethod
    def of(cls, leaf: Leaf, groups: tuple[int, ...]) -> "Slot":
        if not leaf.layer_axes:
            return cls(groups, len(leaf.shape))
        axes = tuple(sorted(leaf.layer_axes))
        table = np.reshape(groups, leaf.stack_shape).transpose(np.argsort(leaf.layer_axes))
        split = tuple(map(leaf.split_at, axes))
        return cls(tuple(table.ravel().tolist()), len(leaf.shape), axes, table.shape, split)

    @property
    def layout(self) -> "Slot":
        """What leaves of one shape have in common, so that a function of it is traced once."""
        return self._replace(groups=())

    @property
    def own_axes(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.layer_axes]


class Routing(Protocol):
    """A way to cut leaves into the pieces that each get a norm: groups, or AGC's units.

    Lists that are not by leaf have an array for each batch of pieces. All groups are one batch.
    """

    @property
    def reductions(self) -> tuple[Reduction, ...]: ...

    @property
    def filled(self) -> jax.Array | None:
        """If the pieces are gathered into one table, which of its cells hold any."""

    def gather(self, measure: Measure, leaves: Sequence[jax.Array]) -> list[Any]:
        """The leaves' parts, in as few arrays as may be."""

    def pool(self, gathered: list[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        """An entry for each piece. See `by_group` for `reduce`."""

    def spread_batches(self, batches: Sequence[jax.Array]) -> list[jax.Array]:
        """For each leaf, its pieces' entries, shaped to broadcast against it."""


@dataclasses.dataclass(frozen=True)
class GroupRouting:
    reductions: tuple[Reduction, ...]
    slots: tuple[Slot, ...]
    count: int
    filled = None

    @classmethod
    def of(cls, plan: Plan) -> "GroupRouting":
        mesh.require_bound(plan.mesh_axes)
        reductions = tuple(Reduction.of(leaf, leaf.own_axes) for leaf in plan.chosen)
        slots = tuple(map(Slot.of, plan.chosen, plan.groups.values()))
        return cls(reductions, slots, len(plan.names))

    @property
    def rows(self) -> list[range]:
        """Where `gather` puts each leaf's layers."""
        ends = itertools.accumulate(len(slot.groups) for slot in self.slots)
        return [range(end - len(x.groups), end) for x, end in zip(self.slots, ends, strict=True)]

    def gather(self, measure: Measure, leaves: Sequence[jax.Array]) -> list[Any]:
        """One array, with a row for each layer of each leaf."""
        (flat, order), rows = gather_flat(measure, leaves, self.reductions, self.slots), self.rows
        index = np.argsort([row for leaf in order for row in rows[leaf]])
        return [jax.tree.map(functools.partial(take, index=index), flat)]

    def pool(self, gathered: list[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        groups = [group for slot in self.slots for group in slot.groups]
        return [by_group(gathered[0], groups, self.count, reduce)]

    def spread_batches(self, batches: Sequence[jax.Array]) -> list[jax.Array]:
        return self.spread(batches[0], 1)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def spread(self, vectors: Any, fill: float) -> list[Any]:
        """For each leaf, its groups' entries of a tree of vectors, shaped to broadcast against it.

        Layers that are left out get `fill`.
        """
        plain = sorted({slot.groups[0] for slot in self.slots if not slot.layer_axes})
        picked = xla.pick_each(functools.partial(_entry, vectors), list(np.array(plain, np.uint32)))
        entries = dict(zip(plain, picked, strict=True))
        return [
            jax.tree.map(functools.partial(_own_layers, slot=slot, fill=fill), vectors)
            if slot.layer_axes
            else entries[slot.groups[0]]
            for slot in self.slots
        ]

    def restore_left_out(self, new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
        """`new`, with `old` in the layers that belong to no group."""
        return [
            jnp.where(_own_layers(jnp.ones(self.count, bool), slot, False), after, before)
            if LEFT_OUT in slot.groups
            else after
            for slot, after, before in zip(self.slots, new, old, strict=True)
        ]


def gather_flat(
    measure: Measure, leaves: Sequence[jax.Array], over: Sequence[Reduction], slots: Sequence[Slot]
) -> tuple[Any, list[int]]:
    """The leaves' parts, flattened and end to end, and the order in which the leaves come there.

    A CPU takes three kernels for a tiny leaf's sum. So those are stacked with their like, or 2000
    of them would take a third longer to compile.
    """
    ways = list(zip(over, (slot.layout for slot in slots), strict=True))
    alike: dict[Any, list[int]] = {}
    for i, x in enumerate(leaves):
        joins = x.size < xla.TINY and not mesh.is_on_mesh(x)
        alike.setdefault((jax.typeof(x), ways[i]) if joins else i, []).append(i)
    blocks = [_rows([leaves[i] for i in x], measure, *ways[x[0]]) for x in alike.values()]
    flat = jax.tree.map(lambda *xs: xla.concatenate_to_sum(xs), *blocks)
    return flat, list(itertools.chain(*alike.values()))


def total(x: jax.Array, over: Reduction) -> jax.Array:
    return lax.psum(lax.expand_dims(lax.reduce_sum(x, over.axes), over.axes), over.across)


def add_up(routing: Routing, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """The sum of each piece."""
    return routing.pool(routing.gather(total, leaves), lambda rows: rows.sum(1))


def by_group(rows: Any, groups: Sequence[int], count: int, reduce: Callable[[Any], Any]) -> Any:
    """From a tree of arrays whose rows belong to those `groups`, to a row for each group.

    `reduce` gets matrices with a row for each group, filled up with zeros, and removes axis 1.
    A scatter-add would be shorter, but it sums one by one on a CPU, which loses precision
    over many leaves, and in no fixed order on a GPU.
    """
    members: list[list[int]] = [[] for _ in range(count)]
    for position, group in enumerate(groups):
        if group != LEFT_OUT:
            members[group].append(position)
    by_size: dict[int, list[int]] = {}  # Within a factor of 64.
    for group, positions in enumerate(members):
        by_size.setdefault(len(positions).bit_length() // 6, []).append(group)
    blocks = []
    for alike in by_size.values():
        index = np.full((len(alike), max(len(members[group]) for group in alike)), LEFT_OUT)
        for row, group in zip(index, alike, strict=True):
            row[: len(members[group])] = members[group]
        blocks.append(reduce(jax.tree.map(functools.partial(take, index=index), rows)))
    order = np.argsort(np.concatenate(list(by_size.values())))
    return jax.tree.map(lambda *xs: take(jnp.concatenate(xs), order), *blocks)


def take(x: jax.Array, index: Any, fill: float = 0) -> jax.Array:
    """`x[index]`, and `fill` where the index is `len(x)` or, in a NumPy array, `LEFT_OUT`."""
    if isinstance(index, np.ndarray):
        if np.array_equal(index.ravel(), np.arange(len(x))):
            return x.reshape(index.shape + x.shape[1:])
        index = (index % (len(x) + 1)).astype(np.int32)
    padded = lax.pad(x, x.dtype.type(fill), [(0, 1, 0)] + [(0, 0, 0)] * (x.ndim - 1))
    return padded.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _flatten(part: jax.Array, slot: Slot) -> jax.Array:
    """By layer, and then by whatever else is left of the leaf's axes. Further axes stay last."""
    first = lax.transpose(part, [*slot.layer_axes, *slot.own_axes, *range(slot.rank, part.ndim)])
    return first.reshape(math.prod(part.shape[: slot.rank]), *part.shape[slot.rank :])


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rows(alike: list[jax.Array], measure: Measure, over: Reduction, slot: Slot) -> Any:
    """The parts of leaves of one shape, one after another."""

    def of_one(leaf: jax.Array) -> Any:
        return jax.tree.map(lambda part: _all_layers(part, slot), measure(leaf, over))

    if len(alike) == 1:
        return of_one(alike[0])
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), jax.vmap(of_one)(jnp.stack(alike)))


def _all_layers(part: jax.Array, slot: Slot) -> jax.Array:
    """A part with its layers on axis 0, whole on every device, however it was split."""
    if not (any(slot.split) or (slot.layer_axes and mesh.is_on_mesh(part))):
        return _flatten(part, slot)
    local, extra = lax.squeeze(part, slot.own_axes), part.shape[slot.rank :]
    starts = [*map(mesh.offset, local.shape, slot.split), *[0] * len(extra)]
    whole = xla.pad_with_zeros(local, starts, slot.lengths + extra)
    return lax.psum(whole, mesh.union(slot.split)).reshape(math.prod(slot.lengths), *extra)


def _own_layers(vector: jax.Array, slot: Slot, fill: float) -> jax.Array:
    layers = take(vector, np.reshape(slot.groups, slot.lengths), fill)
    return lax.expand_dims(mesh.own_piece(layers, slot.split), slot.own_axes)


@jax.jit
def _entry(vectors: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), vectors)
