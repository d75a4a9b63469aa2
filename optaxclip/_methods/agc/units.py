"""A norm for each unit: the weights that feed one output. Each leaf or layer is a group.

Off a mesh, the units of all leaves are packed into the rows of one table, so that what is worked
out for them is compiled only once. On a mesh, that would gather them, so each leaf stays apart.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._clip.clip_state import Outcome
from optaxclip._clip.driver import Scope, View
from optaxclip._clip.measured import Measured
from optaxclip._compat import xla
from optaxclip._norms.norms import measure
from optaxclip._norms.rescale import Verdict
from optaxclip._norms.routing import (
    GroupRouting,
    Measure,
    Reduction,
    Slot,
    add_up,
    gather_flat,
    take,
)
from optaxclip._norms.sums import Form, Norm
from optaxclip._tree import mesh
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options
from optaxclip._tree.plan import Plan

_WIDTH = 64

Reductions = Callable[[Plan], tuple[Reduction, ...]]  # What one unit of each leaf spans.


def each_unit(reductions: Reductions) -> Scope:
    return Scope(functools.partial(_UnitView, reductions), check=reductions, has_limit=False)


class _UnitView(View):
    routing: "_UnitRouting"
    scales_whole = False

    def __init__(self, spans: Reductions, options: Options, grads: Measured, params: Any, _: Any):
        plan = options.plan(grads.tree)
        self.reductions, self.idle = spans(plan), not plan.groups
        super().__init__(options, plan, grads, params)

    def route(self) -> "_UnitRouting":
        self.weights = [] if self.idle else self.plan.take_params(self.params, self.leaves)
        groups, arrays = GroupRouting.of(self.plan), (*self.leaves, *self.weights)
        if self.plan.mesh_axes or any(map(mesh.is_on_mesh, arrays)):
            return _UnitRouting(self.reductions, groups, None)
        shapes = (
            tuple(1 if axis in over.axes else n for axis, n in enumerate(x.shape))
            for x, over in zip(self.leaves, self.reductions, strict=True)
        )
        return _UnitRouting(self.reductions, groups, _Table(groups, tuple(shapes)))

    def measure(self, grads: Measured) -> list[Norm]:
        if self.idle:
            return []
        form = Form.of(self.options.p, self.leaves)
        sums = grads.sum(self.plan, self.routing, form)
        norms, by_layer = _norms(sums, self.routing, form)
        if by_layer is not None:
            grads.keep(self.plan, form, by_layer)
        return list(map(grads.unscale, norms))

    def clip(self, *args: Any) -> tuple[list[jax.Array], list[Verdict]]:
        self.param_norms = measure(self.weights, self.routing, self.options.p)
        clipped, verdicts = super().clip(*args)
        return self.routing.groups.restore_left_out(clipped, self.leaves), verdicts

    def param_norm(self, batch: int) -> jax.Array:
        return as_float(self.param_norms[batch].value)

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        return self.routing.to_groups.spread(by_group, 1)

    def summarize(self, verdicts: list[Verdict]) -> Outcome:
        return _summarize(verdicts, self.routing, self.options.p, self.options.zero_nonfinite)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _norms(sums: list[Any], units: "_UnitRouting", form: Form) -> tuple[list[Norm], Any]:
    """And for L2, which a guard needs too, the sums of each layer."""
    routing, by_layer = units.to_groups, None
    if form.p == 2:
        (by_layer,) = add_up(routing, sums)
    return list(map(form.norm, sums)), by_layer


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _summarize(verdicts: list[Verdict], units: "_UnitRouting", p: float, zeroed: bool) -> Outcome:
    """Units that were `zeroed` are left out of their group's figures, unless all were."""
    routing, is_unit = units.to_groups, True if units.filled is None else units.filled
    norms, counts = [], []
    for verdict in lax.stop_gradient(verdicts):
        norm, finite = verdict.norm.value, verdict.finite
        sizes = [norm, verdict.norm_after]
        if zeroed:
            sizes.append(jnp.where(finite, norm, 0))
        flags = [finite & is_unit, ~finite & is_unit, verdict.clipped]
        norms.append(jnp.stack(sizes, -1))
        counts.append(as_float(jnp.stack(flags, -1)))
    before, after, *rest = jax.vmap(lambda each: measure(each, routing, p)[0].value, -1)(norms)
    finite, spoiled, clipped = add_up(routing, counts)[0].T
    before = jnp.where(finite > 0, rest[0], before) if zeroed else before
    share = clipped / jnp.maximum(finite, 1)
    return Outcome(before, after, None, spoiled == 0, share, finite > 0 if zeroed else None)


@dataclasses.dataclass(frozen=True)
class _UnitRouting:
    """No unit spans two parts, so the batches are the parts: in one table, or as they are."""

    reductions: tuple[Reduction, ...]
    groups: GroupRouting
    table: "_Table | None"

    @property
    def filled(self) -> jax.Array | None:
        return self.table.places()[1] if self.table else None

    @functools.cached_property
    def to_groups(self) -> GroupRouting:
        """The routing whose leaves are the batches of this one."""
        if self.table:
            return self.table.routing
        between = (
            Reduction(leaf.axes, tuple(axis for axis in leaf.across if axis not in unit.across))
            for leaf, unit in zip(self.groups.reductions, self.reductions, strict=True)
        )
        return dataclasses.replace(self.groups, reductions=tuple(between))

    def gather(self, measure: Measure, leaves: Sequence[jax.Array]) -> list[Any]:
        if not self.table:
            return list(map(measure, leaves, self.reductions))
        flat, order = gather_flat(measure, leaves, self.reductions, self.groups.slots)
        return [jax.tree.map(functools.partial(self.table.pack, order), flat)]

    def pool(self, gathered: list[Any], reduce: Callable[[Any], Any]) -> list[Any]:
        return gathered

    def spread_batches(self, batches: Sequence[jax.Array]) -> list[jax.Array]:
        return self.table.unpack(batches[0]) if self.table else list(batches)


@dataclasses.dataclass(frozen=True)
class _Table:
    """A part for each leaf, laid out in rows. Each layer starts a row, and zeros fill its last."""

    groups: GroupRouting
    shapes: tuple[tuple[int, ...], ...]  # Of the parts.

    @functools.cached_property
    def units(self) -> list[int]:
        """In one layer of each leaf."""
        pairs = zip(self.shapes, self.groups.slots, strict=True)
        return [math.prod(shape[axis] for axis in slot.own_axes) for shape, slot in pairs]

    @functools.cached_property
    def width(self) -> int:
        return min(_WIDTH, max(1, *self.units))

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """Each row's leaf and group, and among that leaf's units, its first and its layer's end."""
        rows = []
        for leaf, (slot, units) in enumerate(zip(self.groups.slots, self.units, strict=True)):
            for layer, group in enumerate(slot.groups):
                firsts = range(layer * units, layer * units + max(units, 1), self.width)
                rows += [(leaf, group, first, (layer + 1) * units) for first in firsts]
        return np.array(rows, np.int32).T

    @functools.cached_property
    def routing(self) -> GroupRouting:
        """The table as a stacked leaf, whose layers are its rows."""
        ids = tuple(self.rows[1].tolist())
        slot = Slot(ids, 2, (0,), (len(ids),), ((),))
        return GroupRouting((Reduction((1,)),), (slot,), self.groups.count)

    def places(self) -> tuple[jax.Array, jax.Array]:
        """Each cell's position among its leaf's units, and whether it holds one at all."""
        first, end = self.rows[2:, :, None]
        index = first + lax.broadcasted_iota(jnp.int32, (len(first), self.width), 1)
        return index, index < end

    def pack(self, order: list[int], flat: jax.Array) -> jax.Array:
        """`flat` holds the units of one leaf after another, in that `order`."""
        sizes = [self.units[leaf] * len(self.groups.slots[leaf].groups) for leaf in order]
        starts = (np.cumsum(sizes) - sizes)[np.argsort(order)].astype(np.int32)
        index, is_unit = self.places()
        return take(flat, jnp.where(is_unit, index + starts[self.rows[0], None], len(flat)))

    def unpack(self, table: jax.Array) -> list[jax.Array]:
        starts = np.searchsorted(self.rows[0], range(len(self.shapes))).astype(np.uint32)
        alike: dict[Any, list[int]] = {}
        for leaf, (shape, slot) in enumerate(zip(self.shapes, self.groups.slots, strict=True)):
            alike.setdefault((shape, slot.layer_axes), []).append(leaf)
        parts: dict[int, jax.Array] = {}
        for key, leaves in alike.items():
            cut = xla.pick_each(functools.partial(_cut, *key, table), list(starts[leaves]))
            parts.update(zip(leaves, cut, strict=True))
        return [parts[leaf] for leaf in sorted(parts)]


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
