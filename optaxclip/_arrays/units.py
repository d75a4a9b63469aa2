"""Moving small arrays between leaves and units.

Off a mesh, the units of all leaves are packed into the rows of one table, so that what is worked
out for them is compiled only once. On a mesh, that would gather them, so each leaf stays apart.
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

from optaxclip._arrays import xla
from optaxclip._arrays.routing import GroupRouting, Reduction, Slot, take

_WIDTH = 64


class Rows(NamedTuple):
    """For each row of a `Table`. The last three are positions in the flat vector."""

    leaf: np.ndarray
    layer: np.ndarray  # Within the leaf.
    start: np.ndarray  # Of that layer.
    end: np.ndarray
    first: np.ndarray  # Of the row itself.


@dataclasses.dataclass(frozen=True)
class Table:
    """A part for each leaf, laid out in rows. Each layer starts a row, and zeros fill its last.

    It is packed from one flat vector, which holds the flattened parts in the given `order`.
    """

    groups: GroupRouting
    shapes: tuple[tuple[int, ...], ...]  # Of the parts.
    order: tuple[int, ...]

    @classmethod
    def of(
        cls,
        groups: GroupRouting,
        leaves: Sequence[jax.Array],
        reductions: Sequence[Reduction],
        order: Sequence[int] = (),
    ) -> "Table":
        shapes = (
            tuple(1 if axis in over.axes else n for axis, n in enumerate(x.shape))
            for x, over in zip(leaves, reductions, strict=True)
        )
        return cls(groups, tuple(shapes), tuple(order or range(len(leaves))))

    @functools.cached_property
    def units(self) -> list[int]:
        """In one layer of each leaf."""
        pairs = zip(self.shapes, self.groups.slots, strict=True)
        return [math.prod(shape[axis] for axis in slot.own_axes) for shape, slot in pairs]

    @functools.cached_property
    def width(self) -> int:
        return min(_WIDTH, max(1, *self.units))

    @functools.cached_property
    def rows(self) -> Rows:
        rows, start = [], 0
        for leaf in self.order:
            for layer in range(len(self.groups.slots[leaf].groups)):
                end = start + self.units[leaf]
                firsts = range(start, max(end, start + 1), self.width)
                rows += [(leaf, layer, start, end, first) for first in firsts]
                start = end
        return Rows(*np.array(sorted(rows), np.int32).reshape(-1, 5).T)

    @functools.cached_property
    def routing(self) -> GroupRouting:
        """The table as a stacked leaf, whose layers are its rows."""
        pairs = zip(self.rows.leaf, self.rows.layer, strict=True)
        ids = tuple(self.groups.slots[leaf].groups[layer] for leaf, layer in pairs)
        slot = Slot(ids, 2, (0,), (len(ids),), ((),))
        return GroupRouting((Reduction((1,)),), False, (slot,), self.groups.count)

    def places(self) -> tuple[jax.Array, jax.Array]:
        """Each cell's position in the flat vector, and whether it holds a unit at all."""
        first, end = self.rows.first[:, None], self.rows.end[:, None]
        index = first + lax.broadcasted_iota(jnp.int32, (len(first), self.width), 1)
        return index, index < end

    def pack(self, flat: jax.Array) -> jax.Array:
        if set(self.units) == {1}:
            return take(flat, self.rows.first[:, None])
        index, is_unit = self.places()
        return take(flat, jnp.where(is_unit, index, len(flat)))

    def unpack(self, table: jax.Array) -> list[jax.Array]:
        starts = np.searchsorted(self.rows.leaf, range(len(self.shapes))).astype(np.uint32)
        alike: dict[Any, list[int]] = {}
        for leaf, (shape, slot) in enumerate(zip(self.shapes, self.groups.slots, strict=True)):
            alike.setdefault((shape, slot.layer_axes), []).append(leaf)
        parts: dict[int, jax.Array] = {}
        for key, leaves in alike.items():
            cut = xla.pick_each(functools.partial(_cut, *key, table), list(starts[leaves]))
            parts.update(zip(leaves, cut, strict=True))
        return [parts[leaf] for leaf in sorted(parts)]


def flatten(part: jax.Array, slot: Slot) -> jax.Array:
    """By layer and then by unit. Axes beyond the leaf's own stay last."""
    first = lax.transpose(part, [*slot.layer_axes, *slot.own_axes, *range(slot.rank, part.ndim)])
    return first.reshape(math.prod(part.shape[: slot.rank]), *part.shape[slot.rank :])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cut(
    shape: tuple[int, ...], layer_axes: tuple[int, ...], table: jax.Array, start: jax.Array
) -> jax.Array:
    lead, own = [shape[i] for i in layer_axes], np.delete(shape, layer_axes).astype(int).tolist()
    layers, units, width = math.prod(lead), math.prod(own), table.shape[1]
    each = -(-units // width)
    rows = lax.dynamic_slice_in_dim(table, start, layers * each).reshape(layers, each * width)
    part = lax.slice_in_dim(rows, 0, units, axis=1).reshape(lead + own)
    return jnp.moveaxis(part, range(len(lead)), layer_axes) if lead else part


@dataclasses.dataclass(frozen=True)
class UnitRouting:
    """No unit spans two parts, so the results are the parts: in one table, or as they are."""

    reductions: tuple[Reduction, ...]
    groups: GroupRouting
    table: Table | None

    @property
    def is_split(self) -> bool:
        return self.groups.is_split

    @functools.cached_property
    def to_groups(self) -> GroupRouting:
        """The routing whose leaves are the results of this one."""
        if self.table:
            return self.table.routing
        between = (
            Reduction(leaf.axes, tuple(axis for axis in leaf.across if axis not in unit.across))
            for leaf, unit in zip(self.groups.reductions, self.reductions, strict=True)
        )
        return dataclasses.replace(self.groups, reductions=tuple(between))

    def collect(self, parts: Sequence[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        if not (table := self.table):
            return list(parts)

        def pack(*arrays: jax.Array) -> jax.Array:
            layouts = (slot.layout for slot in self.groups.slots)
            return table.pack(jnp.concatenate(list(map(flatten, arrays, layouts))))

        return [jax.tree.map(pack, *parts)]

    def spread_results(self, results: Sequence[Any]) -> list[Any]:
        return self.table.unpack(results[0]) if self.table else list(results)


Routing = UnitRouting | GroupRouting
