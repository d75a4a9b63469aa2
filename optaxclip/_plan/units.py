"""Which axes of a leaf make up one unit: the weights that feed one output."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax

from optaxclip._arrays import mesh
from optaxclip._arrays.routing import Reduction
from optaxclip._arrays.units import Table, UnitRouting
from optaxclip._base import checks
from optaxclip._base.containers import plain
from optaxclip._base.paths import show
from optaxclip._base.patterns import Matcher, as_patterns
from optaxclip._plan.leaves import Leaf
from optaxclip._plan.plan import Plan, reduction

OneAxis = int | Sequence[int] | None
Axis = OneAxis | Mapping[Any, OneAxis]
Layout = Literal["out_last", "out_first"]


class UnitAxes:
    """The checked `axis` and `layout` options."""

    def __init__(self, axis: Axis, layout: Layout):
        checks.word(layout, "layout", Layout)
        self._out_last, axis = layout == "out_last", plain(axis)
        by_pattern = axis if isinstance(axis, Mapping) else {}
        self._patterns = as_patterns(list(by_pattern), "axis", "a dict with patterns for keys")
        self._choices = [_parse(value) for value in by_pattern.values()]
        self._fallback = None if isinstance(axis, Mapping) else _parse(axis)

    def reductions(self, plan: Plan) -> tuple[Reduction, ...]:
        paths = [path for leaf in plan.leaves for path in leaf.layers]
        matcher = Matcher(self._patterns, "axis", paths)
        found = {path: matcher.first(path) for path in paths}
        if plan.groups:
            matcher.require_all_matched()
        reductions = []
        for leaf in plan.chosen:
            indices = {found[path] for path in leaf.layers}
            given = [self._fallback if i is None else self._choices[i] for i in indices]
            axes, *others = {self._axes(leaf, one) for one in given}
            if others:
                raise ValueError(
                    f"`axis` gives the layers of {show(leaf.path)} different axes, but they are "
                    'one array. Use a pattern that covers them all, such as "layers/*/kernel".'
                )
            reductions.append(reduction(leaf, axes))
        return tuple(reductions)

    def routing(self, plan: Plan, grads: list[jax.Array], weights: list[jax.Array]) -> UnitRouting:
        reductions, groups = self.reductions(plan), plan.routing
        if groups.is_split or any(map(mesh.is_on_mesh, (*grads, *weights))):
            return UnitRouting(reductions, groups, None)
        return UnitRouting(reductions, groups, Table.of(groups, grads, reductions))

    def _axes(self, leaf: Leaf, given: tuple[int, ...] | None) -> tuple[int, ...]:
        own, shape = leaf.own_axes, leaf.layer_shape
        if len(own) <= 1:
            return own
        if given is not None:
            axes = {own[axis] for axis in given if -len(own) <= axis < len(own)}
            if len(axes) != len(given):
                raise ValueError(
                    f"`axis` {given} does not name distinct axes of {show(leaf.path)}, which has "
                    f"shape {shape}. Give axes by leaf with a {{pattern: axes}} dict."
                )
            return tuple(sorted(axes))
        if not self._out_last:
            return own if _is_padded_bias(leaf) else own[1:]
        if sum(length > 1 for length in shape) <= 1:
            return own
        return own[:1] if len(own) <= 3 else own[:-1]


def _is_padded_bias(leaf: Leaf) -> bool:
    """Equinox gives a convolution's bias the shape (out, 1, ...), which a weight can have too."""
    name, rest = leaf.path[-1:], leaf.layer_shape[1:]
    return set(rest) == {1} and (name == ("bias",) or (len(rest) > 1 and name != ("weight",)))


def _parse(axis: OneAxis) -> tuple[int, ...] | None:
    if axis is None:
        return None
    return tuple(
        checks.integer(a, "axis") for a in (axis if isinstance(axis, Sequence) else [axis])
    )
