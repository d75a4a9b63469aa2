"""Moving small arrays between leaves and groups.

A routing is static and hashable. Measuring a leaf gives its *part*: one number, or one for each
layer or unit, with the leaf's rank. `collect` reduces parts to results and `spread` goes back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._arrays import mesh, xla

LEFT_OUT = -1


class Reduction(NamedTuple):
    """The array axes that a norm runs over, and the mesh axes that split those."""

    axes: tuple[int, ...]
    across: mesh.Axes = ()


class Slot(NamedTuple):
    """Where one leaf belongs: the group of each of its layers, or `LEFT_OUT`."""

    groups: tuple[int, ...]  # In the order in which the array holds them.
    rank: int
    layer_axes: tuple[int, ...] = ()  # Ascending. The next two have an entry for each.
    lengths: tuple[int, ...] = ()
    split: mesh.Split = ()

    @property
    def layout(self) -> "Slot":
        """What leaves of one shape have in common, so that a function of it is traced once."""
        return self._replace(groups=())

    @property
    def own_axes(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.layer_axes]


@dataclasses.dataclass(frozen=True)
class GroupRouting:
    """The parts make one result: a vector with an entry for each group."""

    reductions: tuple[Reduction, ...]
    is_split: bool  # Whether `specs` splits any leaf over devices.
    slots: tuple[Slot, ...]
    count: int

    def restore_left_out(self, new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
        """`new`, with `old` in the layers that belong to no group."""
        return [
            jnp.where(_own_layers(jnp.ones(self.count, bool), slot, False), after, before)
            if LEFT_OUT in slot.groups
            else after
            for slot, after, before in zip(self.slots, new, old, strict=True)
        ]

    @functools.cached_property
    def bundles(self) -> list[list[int]]:
        """The leaves whose parts can be added as they are: those of one group, stacks apart."""
        found: dict[int, list[int]] = {}
        for leaf, slot in enumerate(self.slots):
            found.setdefault(~leaf if slot.layer_axes else slot.groups[0], []).append(leaf)
        return list(found.values())

    @functools.cached_property
    def bundled(self) -> "GroupRouting":
        """The routing that has the first leaf of each bundle in place of them all."""
        reductions = tuple(self.reductions[first] for first, *_ in self.bundles)
        slots = tuple(self.slots[first] for first, *_ in self.bundles)
        return GroupRouting(reductions, self.is_split, slots, self.count)

    def collect(self, parts: Sequence[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        """Parts may be trees of arrays, and may have further axes after the leaf's."""

        def join(*arrays: jax.Array) -> jax.Array:
            layouts = (slot.layout for slot in self.slots)
            return xla.concatenate_to_sum(list(map(_all_layers, arrays, layouts)))

        return [self.combine(jax.tree.map(join, *parts), reduce)]

    def combine(self, layers: Any, reduce: Callable[[Any], Any]) -> Any:
        """From an entry for each layer of each leaf, to one for each group.

        `reduce` gets matrices with a row for each group, filled up with zeros, and removes axis 1.
        A scatter-add would be shorter, but it sums one by one on a CPU, which loses precision
        over many leaves, and in no fixed order on a GPU.
        """
        members: list[list[int]] = [[] for _ in range(self.count)]
        for position, group in enumerate(group for slot in self.slots for group in slot.groups):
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
            blocks.append(reduce(jax.tree.map(functools.partial(take, index=index), layers)))
        order = np.argsort(np.concatenate(list(by_size.values())))
        return jax.tree.map(lambda *xs: take(jnp.concatenate(xs), order), *blocks)

    def spread_results(self, results: Sequence[Any]) -> list[Any]:
        return self.spread(results[0], 1)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def spread(self, vectors: Any, fill: float) -> list[Any]:
        """For each leaf, its groups' entries of a tree of vectors, shaped to broadcast against it.

        Layers that are left out get `fill`.
        """
        plain = sorted({slot.groups[0] for slot in self.slots if not slot.layer_axes})
        picked = xla.pick_each(functools.partial(_entry, vectors), list(np.array(plain, np.uint32)))
        entries = dict(zip(plain, picked, strict=True))
        return [
            entries[slot.groups[0]]
            if not slot.layer_axes
            else jax.tree.map(functools.partial(_own_layers, slot=slot, fill=fill), vectors)
            for slot in self.slots
        ]


def take(x: jax.Array, index: Any, fill: float = 0) -> jax.Array:
    """`x[index]`, and `fill` where the index is `len(x)` or, in a NumPy array, `LEFT_OUT`."""
    if isinstance(index, np.ndarray):
        if np.array_equal(index.ravel(), np.arange(len(x))):
            return x.reshape(index.shape + x.shape[1:])
        index = (index % (len(x) + 1)).astype(np.int32)
    padded = lax.pad(x, x.dtype.type(fill), [(0, 1, 0)] + [(0, 0, 0)] * (x.ndim - 1))
    return padded.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=1)
def _all_layers(part: jax.Array, slot: Slot) -> jax.Array:
    """A part with its layers on axis 0, whole on every device, however it was split."""
    local, extra = lax.squeeze(part, slot.own_axes), part.shape[slot.rank :]
    if any(slot.split) or (slot.layer_axes and mesh.is_on_mesh(part)):
        starts = [*map(mesh.offset, local.shape, slot.split), *[0] * len(extra)]
        whole = xla.pad_with_zeros(local, starts, slot.lengths + extra)
        local = mesh.psum(whole, mesh.union(slot.split))
    return local.reshape(math.prod(slot.lengths), *extra)


def _own_layers(vector: jax.Array, slot: Slot, fill: float) -> jax.Array:
    layers = take(vector, np.reshape(slot.groups, slot.lengths), fill)
    return lax.expand_dims(mesh.own_piece(layers, slot.split), slot.own_axes)


@jax.jit
def _entry(vectors: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), vectors)
