"""Prefix trees (masks, labels and specs), matched by path so that Flax's boxes do not matter."""

from collections.abc import Sequence
from typing import Any

import jax

from optaxclip._base.dtypes import is_inexact
from optaxclip._base.paths import Path, flatten, is_hole, nodes, show
from optaxclip._base.patterns import nearest


def evaluate(tree_or_function: Any, tree: Any) -> Any:
    """Calls a function on `tree`. An Equinox mask is callable too, but has the tree's own type."""
    is_function = callable(tree_or_function) and type(tree_or_function) is not type(tree)
    return tree_or_function(tree) if is_function else tree_or_function


def broadcast(prefix: Any, entries: Sequence[tuple[Path, Any]], argument: str) -> list[Any]:
    """The value that `prefix` gives to each of a flattened tree's entries."""
    given = dict(flatten(prefix, lambda x: is_hole(x) or isinstance(x, jax.P)))
    known = {node for path, _ in entries for node in nodes(path)}
    holes = {path for path, leaf in entries if is_hole(leaf)}
    for path, value in given.items():
        if path not in known and not is_hole(value) and holes.isdisjoint(nodes(path)):
            raise ValueError(
                f"`{argument}` has an entry for {show(path)}, which is not in the tree. "
                f"Nearest: {nearest(show(path), known)}."
            )
    values = []
    for path, leaf in entries:
        node = next((node for node in nodes(path) if node in given), None)
        if node is None and is_inexact(leaf):
            raise ValueError(
                f"`{argument}` has no entry for {show(path)}. Add one for it or for a node above."
            )
        values.append(None if node is None else given[node])
    return values
