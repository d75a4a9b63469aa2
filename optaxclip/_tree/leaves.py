"""A tree as selection and grouping see it: whole shapes, and one path for each stacked layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._tree import checks, mesh, patterns
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, flatten, show
from optaxclip._tree.patterns import Matcher, Pattern, as_patterns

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
    by_leaf = zip(entries, patterns.broadcast(specs, entries, "specs"), strict=True)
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


def refuse_duplicates(tree: Any, leaves: list[Leaf], chosen: set[Path]) -> None:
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


_Cut = tuple[int, int]  # The depth of a stack's node in a layer's path, and its pattern's index.


def parse_stacked(stacked: Stacked) -> dict[Pattern, int]:
    given = checks.plain(stacked)
    expected = "a pattern, a list of patterns or a {pattern: axis} dict"
    if isinstance(given, Mapping):
        patterns = as_patterns(list(given), "stacked", expected)
        return {pattern: checks.integer(given[pattern], "stacked") for pattern in patterns}
    return dict.fromkeys([] if given is None else as_patterns(given, "stacked", expected), 0)


def unstack(leaves: list[Leaf], stacked: dict[Pattern, int]) -> list[Leaf]:
    """A pattern that names an outermost stack names no inner one, though it may match there too."""
    if not stacked:
        return leaves
    matcher = Matcher(list(stacked), "stacked", [leaf.path for leaf in leaves])
    cuts, outer = {}, set()
    for position, leaf in enumerate(leaves):
        if matches := matcher.matches(leaf.path):
            cuts[position] = matches[0]
            outer |= {index for depth, index in matches if depth == matches[0][0]}
    leaves = _cut(leaves, cuts, list(stacked.values()))
    inner = {key: stacked[key] for index, key in enumerate(stacked) if index not in outer}
    return _nest(leaves, inner, cuts) if inner else leaves


def _nest(leaves: list[Leaf], stacked: dict[Pattern, int], cuts: dict[int, _Cut]) -> list[Leaf]:
    """Cuts on below `cuts`, one level at a time. A pattern cuts a leaf at most once."""
    paths = [path for leaf in leaves for path in leaf.layers]
    matcher = Matcher(list(stacked), "stacked", paths)
    used: set[tuple[int, int]] = set()

    def next_cut(position: int, path: Path, above: int) -> _Cut | None:
        within = (cut for cut in matcher.matches(path) if cut[0] > above)
        return next((cut for cut in within if (position, cut[1]) not in used), None)

    for path in paths:  # So that an error can suggest any of them.
        matcher.matches(path)
    while cuts:
        earlier, cuts = cuts, {}
        for position, (depth, _) in earlier.items():
            choices = {next_cut(position, path, depth) for path in leaves[position].layers}
            if len(choices) > 1:
                raise ValueError(
                    f"`stacked` cuts the layers of {show(leaves[position].path)} differently, but "
                    'they are one array. Cover them all, as "layers/*/experts" does.'
                )
            if choices and (cut := choices.pop()):
                cuts[position] = cut
        leaves = _cut(leaves, cuts, list(stacked.values()))
        used.update((position, index) for position, (_, index) in cuts.items())
    matcher.require_all_matched()
    return leaves


def _cut(leaves: list[Leaf], cuts: dict[int, _Cut], axes: list[int]) -> list[Leaf]:
    stacks: dict[tuple[Path, int], list[int]] = {}
    for position, (depth, index) in cuts.items():
        stacks.setdefault((leaves[position].layers[0][:depth], axes[index]), []).append(position)
    result = list(leaves)
    for (node, axis), positions in stacks.items():
        length, depth = _length(node, [leaves[position] for position in positions], axis), len(node)
        for position in positions:
            leaf = leaves[position]
            layers = ((*x[:depth], str(i), *x[depth:]) for x in leaf.layers for i in range(length))
            layer_axes = (*leaf.layer_axes, leaf.own_axes[axis]) if leaf.shape else ()
            result[position] = dataclasses.replace(
                leaf, layers=tuple(layers), layer_axes=layer_axes
            )
    return result


def _length(node: Path, members: list[Leaf], axis: int) -> int:
    lengths: dict[int, str] = {}
    for leaf in members:
        if leaf.dtype is None:
            continue
        name, shape = show(leaf.layers[0]), leaf.layer_shape
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"`stacked` puts layers on axis {axis} of {name}, which has shape {shape}. "
                "Narrow the pattern or name another axis."
            )
        lengths.setdefault(shape[axis], name)
    if len(lengths) > 1:
        found = " but ".join(f"{name} has {length}" for length, name in lengths.items())
        raise ValueError(
            f"The leaves of the `stacked` node {show(node)} disagree on the number of layers "
            f"along axis {axis}: {found}. Narrow the pattern or name another axis."
        )
    return next(iter(lengths), 1)
