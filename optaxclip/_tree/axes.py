"""The `axis` option: which axes of a weight are its inputs, for all leaves or by pattern."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from optaxclip._tree import checks
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.paths import show
from optaxclip._tree.patterns import Matcher, as_patterns
from optaxclip._tree.plan import Plan

OneAxis = int | Sequence[int] | None
Axis = OneAxis | Mapping[Any, OneAxis]
T = TypeVar("T")


class InputAxes:
    """The checked option. It counts the axes of one layer, and leaves scalars and vectors alone."""

    def __init__(self, axis: Axis):
        axis = checks.plain(axis)
        by_pattern = axis if isinstance(axis, Mapping) else {}
        self._patterns = as_patterns(list(by_pattern), "axis", "a dict with patterns for keys")
        self._choices = [_parse(value) for value in by_pattern.values()]
        self._fallback = None if isinstance(axis, Mapping) else _parse(axis)

    def by_leaf(self, plan: Plan, default: Callable[[Leaf], T]) -> list[tuple[int, ...] | T]:
        """For each selected leaf, those axes of its array, or else `default(leaf)`."""
        paths = [path for leaf in plan.leaves for path in leaf.layers]
        matcher = Matcher(self._patterns, "axis", paths)
        found = {path: matcher.first(path) for path in paths}
        if plan.groups:
            matcher.require_all_matched()
        result = []
        for leaf in plan.chosen:
            indices = {found[path] for path in leaf.layers}
            given = [self._fallback if i is None else self._choices[i] for i in indices]
            axes, *others = {
                default(leaf) if one is None or len(leaf.own_axes) <= 1 else _resolve(leaf, one)
                for one in given
            }
            if others:
                raise ValueError(
                    f"`axis` gives the layers of {show(leaf.path)} different axes, but they are "
                    'one array. Use a pattern that covers them all, such as "layers/*/kernel".'
                )
            result.append(axes)
        return result


def _resolve(leaf: Leaf, given: tuple[int, ...]) -> tuple[int, ...]:
    own = leaf.own_axes
    axes = {own[axis] for axis in given if -len(own) <= axis < len(own)}
    if len(axes) != len(given):
        raise ValueError(
            f"`axis` {given} does not name distinct axes of {show(leaf.path)}, which has shape "
            f"{leaf.layer_shape}. Give axes by leaf with a {{pattern: axes}} dict."
        )
    return tuple(sorted(axes))


def _parse(axis: OneAxis) -> tuple[int, ...] | None:
    if axis is None:
        return None
    return tuple(
        checks.integer(a, "axis") for a in (axis if isinstance(axis, Sequence) else [axis])
    )
