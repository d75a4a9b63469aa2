"""A tree as selection and grouping see it: whole shapes, and one path for each stacked layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from optaxclip._arrays import mesh
from optaxclip._base import checks
from optaxclip._base.dtypes import is_inexact
from optaxclip._base.paths import Path, show
from optaxclip._base.patterns import Matcher, Pattern, as_patterns
from optaxclip._plan import prefix

Stacked = Pattern | Sequence[Pattern] | Mapping[Any, int] | None


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One entry of the flattened tree. `dtype` is None for those that are never clipped."""

    path: Path
    layers: tuple[Path, ...]  # Just `path`, unless the leaf is stacked.
    dtype: Any = None
    shape: tuple[int, ...] = ()  # Of the whole array, not of this device's piece.
    split: mesh.Split = ()
    layer_axis: int | None = None

    @property
    def own_axes(self) -> tuple[int, ...]:
        """The axes of one layer."""
        return tuple(axis for axis in range(len(self.shape)) if axis != self.layer_axis)

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.own_axes)


def parse_stacked(stacked: Stacked) -> dict[Pattern, int]:
    expected = "a pattern, a list of patterns or a {pattern: axis} dict"
    if isinstance(stacked, Mapping):
        patterns = as_patterns(list(stacked), "stacked", expected)
        return {pattern: checks.integer(stacked[pattern], "stacked") for pattern in patterns}
    return dict.fromkeys([] if stacked is None else as_patterns(stacked, "stacked", expected), 0)


def describe_leaves(
    entries: Sequence[tuple[Path, Any]], stacked: dict[Pattern, int], specs: Any
) -> list[Leaf]:
    leaves = [
        _leaf(path, value, mesh.split_of(spec))
        for (path, value), spec in zip(
            entries, prefix.broadcast(specs, entries, "specs"), strict=True
        )
    ]
    return _unstack(leaves, stacked) if stacked else leaves


def _leaf(path: Path, value: Any, split: mesh.Split) -> Leaf:
    if not is_inexact(value):
        return Leaf(path, (path,))
    shape = tuple(getattr(value, "shape", ()))
    # Under pmap, a vector that is split arrives as one scalar on each device.
    if any(split[max(len(shape), 1) :]):
        raise ValueError(
            f"`specs` splits axis {len(split) - 1} of {show(path)}, which has shape {shape}. "
            "Give that leaf a spec of its own."
        )
    pieces = [mesh.shards(axes) for axes in split] + [1] * len(shape)
    whole = tuple(length * count for length, count in zip(shape, pieces, strict=False))
    return Leaf(path, (path,), jnp.result_type(value), whole, split)


def _unstack(leaves: list[Leaf], stacked: dict[Pattern, int]) -> list[Leaf]:
    patterns = list(stacked)
    matcher = Matcher(patterns, "stacked")
    stacks: dict[tuple[Path, int], list[int]] = {}
    seen, outermost = set(), set()
    for position, leaf in enumerate(leaves):
        if matches := matcher.matches(leaf.path):
            top, first = matches[0]
            stacks.setdefault((leaf.path[:top], stacked[patterns[first]]), []).append(position)
            seen |= {index for _, index in matches}
            outermost |= {index for depth, index in matches if depth == top}
    matcher.require_all_matched()
    if nested := seen - outermost:
        raise ValueError(
            f"`stacked` pattern {patterns[min(nested)]!r} lies inside another stack, and stacks "
            "do not nest. Name only one of the two."
        )

    result = list(leaves)
    for (node, axis), positions in stacks.items():
        length = _length(node, [leaves[position] for position in positions], axis)
        for position in positions:
            leaf = leaves[position]
            below = leaf.path[len(node) :]
            result[position] = dataclasses.replace(
                leaf,
                layers=tuple((*node, str(layer), *below) for layer in range(length)),
                layer_axis=axis % len(leaf.shape) if leaf.shape else None,
            )
    return result


def _length(node: Path, members: list[Leaf], axis: int) -> int:
    lengths: dict[int, Leaf] = {}
    for leaf in members:
        if leaf.dtype is None:
            continue
        if not -len(leaf.shape) <= axis < len(leaf.shape):
            raise ValueError(
                f"`stacked` puts layers on axis {axis} of {show(leaf.path)}, which has shape "
                f"{leaf.shape}. Narrow the pattern or name another axis."
            )
        lengths.setdefault(leaf.shape[axis], leaf)
    if len(lengths) > 1:
        found = " but ".join(f"{show(leaf.path)} has {n}" for n, leaf in lengths.items())
        raise ValueError(
            f"The leaves of the `stacked` node {show(node)} disagree on the number of layers "
            f"along axis {axis}: {found}. Narrow the pattern or name another axis."
        )
    return next(iter(lengths), 1)
