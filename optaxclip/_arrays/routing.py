"""Moving small arrays between leaves and groups.

A routing is static and hashable. Measuring a leaf gives its *part*: one number, or one for each
layer or unit, with the leaf's rank. `collect` reduces parts to results and `spread` goes back.
"""

import dataclasses
import functools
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
    def own_axes(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.layer_axes]


@dataclasses.dataclass(frozen=True)
class UnitRouting:
    """Parts stay as they are. Those of one batch are stacked, to share the work done on them."""

    reductions: tuple[Reduction, ...]
    is_split: bool  # Whether `specs` splits any leaf over devices.
    batches: tuple[tuple[int, ...], ...]

    def collect(self, parts: Sequence[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        """No unit spans two parts, so there is nothing to `reduce`."""
        return self.stack(parts)

    def stack(self, parts: Sequence[Any]) -> list[Any]:
        return [
            jax.tree.map(lambda *xs: jnp.stack(xs), *(parts[leaf] for leaf in batch))
            for batch in self.batches
        ]

    def spread_results(self, results: Sequence[Any]) -> list[Any]:
        parts: dict[int, Any] = {}
        for batch, result in zip(self.batches, results, strict=True):
            parts.update(zip(batch, _entries(result, list(range(len(batch)))), strict=True))
        return [parts[leaf] for leaf in sorted(parts)]


@dataclasses.dataclass(frozen=True)
class GroupRouting:
    """The parts make one result: a vector with an entry for each group."""

    reductions: tuple[Reduction, ...]
    is_split: bool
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

    def collect(self, parts: Sequence[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        """`reduce` gets matrices with a row for each group, and removes their last axis.

        A scatter-add would be shorter, but it sums one by one on a CPU, which loses precision
        over many leaves, and in no fixed order on a GPU.
        """
        flat, groups = jax.tree.map(lambda *xs: self._concatenate(xs), *parts), self._group_ids()
        members: list[list[int]] = [[] for _ in range(self.count)]
        for position, group in enumerate(groups):
            if group != LEFT_OUT:
                members[group].append(position)
        by_size: dict[int, list[int]] = {}
        for group, positions in enumerate(members):
            by_size.setdefault(len(positions), []).append(group)
        blocks = [
            reduce(_take(flat, np.array([members[group] for group in alike])))
            for alike in by_size.values()
        ]
        joined = jax.tree.map(lambda *xs: jnp.concatenate(xs), *blocks)
        return [_take(joined, np.argsort(np.concatenate(list(by_size.values()))))]

    def _group_ids(self) -> list[int]:
        plain_first = sorted(self.slots, key=lambda slot: bool(slot.layer_axes))
        return [group for slot in plain_first for group in slot.groups]

    def _concatenate(self, parts: Sequence[jax.Array]) -> jax.Array:
        pairs = list(zip(parts, self.slots, strict=True))
        plain = [lax.reshape(part, (1,)) for part, slot in pairs if not slot.layer_axes]
        stacks = [_all_layers(part, slot) for part, slot in pairs if slot.layer_axes]
        return xla.concatenate_to_sum(plain + stacks)

    def spread_results(self, results: Sequence[Any]) -> list[Any]:
        return self.spread(results[0], 1)

    def spread(self, vectors: Any, fill: float) -> list[Any]:
        """For each leaf, its groups' entries of a tree of vectors, shaped to broadcast against it.

        Layers that are left out get `fill`.
        """
        plain = sorted({slot.groups[0] for slot in self.slots if not slot.layer_axes})
        entries = dict(zip(plain, _entries(vectors, plain), strict=True))
        return [
            entries[slot.groups[0]]
            if not slot.layer_axes
            else jax.tree.map(functools.partial(_own_layers, slot=slot, fill=fill), vectors)
            for slot in self.slots
        ]


Routing = UnitRouting | GroupRouting


def _take(tree: Any, index: np.ndarray) -> Any:
    def take(x: jax.Array) -> jax.Array:
        if np.array_equal(index.ravel(), np.arange(len(x))):
            return x.reshape(index.shape + x.shape[1:])
        return x.at[index % len(x)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take, tree)


def _all_layers(part: jax.Array, slot: Slot) -> jax.Array:
    """A stacked leaf's part as a vector that is whole on every device, however it was split."""
    local = lax.squeeze(part, slot.own_axes)
    starts = list(map(mesh.offset, local.shape, slot.split))
    whole = xla.pad_with_zeros(local, starts, slot.lengths)
    return mesh.psum(whole, mesh.union(slot.split)).ravel()


def _own_layers(vector: jax.Array, slot: Slot, fill: float) -> jax.Array:
    padded = jnp.pad(vector, (0, 1), constant_values=fill)
    layers = _take(padded, np.reshape(slot.groups, slot.lengths))
    return lax.expand_dims(mesh.own_piece(layers, slot.split), slot.own_axes)


def _entries(vectors: Any, wanted: list[int]) -> list[Any]:
    return xla.pick_each(functools.partial(_entry, vectors), list(np.array(wanted, np.uint32)))


@jax.jit
def _entry(vectors: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), vectors)
