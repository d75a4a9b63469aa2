"""A tree as selection and grouping see it: whole shapes, and one path for each stacked layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._arrays import mesh
from optaxclip._base.dtypes import is_inexact
from optaxclip._base.paths import Path, flatten, show
from optaxclip._base.patterns import Pattern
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
    layer_axes: tuple[int, ...] = ()  # The outermost stack's first. The last varies fastest.

    @property
    def own_axes(self) -> tuple[int, ...]:
        """The axes of one layer."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.layer_axes)

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.own_axes)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.layer_axes)

    def split_at(self, axis: int) -> mesh.Axes:
        return self.split[axis] if axis < len(self.split) else ()


def describe_leaves(entries: Sequence[tuple[Path, Any]], specs: Any) -> list[Leaf]:
    by_leaf = zip(entries, prefix.broadcast(specs, entries, "specs"), strict=True)
    return [_leaf(path, value, mesh.split_of(spec)) for (path, value), spec in by_leaf]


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


def refuse_sparse_duplicates(tree: Any, leaves: list[Leaf], chosen: set[Path]) -> None:
    """The stored values of a sparse array are its elements only if no index comes twice."""

    def is_sparse(node: Any) -> bool:
        return hasattr(type(node), "todense")

    if not any(map(is_sparse, jax.tree.leaves(tree, is_sparse))):
        return
    for path, node in flatten(tree, is_sparse):
        if is_sparse(node) and not getattr(node, "unique_indices", False):
            inside = (leaf for leaf in leaves if leaf.path[: len(path)] == path)
            if any(not chosen.isdisjoint(leaf.layers) for leaf in inside):
                raise ValueError(
                    f"{show(path)} is a sparse array that may hold an index twice, so its stored "
                    "values are not its elements. Call a BCOO's sum_duplicates(nse=...), or build "
                    "it with unique_indices=True if that is so, or call todense(), or exclude it."
                )
