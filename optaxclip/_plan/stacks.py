"""`stacked`: cutting leaves into layers, and those layers into the layers of a stack within."""

import dataclasses
from collections.abc import Mapping

from optaxclip._base import checks
from optaxclip._base.containers import plain
from optaxclip._base.paths import Path, show
from optaxclip._base.patterns import Matcher, Pattern, as_patterns
from optaxclip._plan.leaves import Leaf, Stacked

_Cut = tuple[int, int]  # The depth of a stack's node in a layer's path, and its pattern's index.


def parse_stacked(stacked: Stacked) -> dict[Pattern, int]:
    expected, given = "a pattern, a list of patterns or a {pattern: axis} dict", plain(stacked)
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
