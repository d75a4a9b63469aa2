"""Paths: one spelling for a leaf's place, whichever library built the tree."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optaxclip._tree.floats import is_inexact

Path = tuple[str, ...]


def is_hole(node: Any) -> bool:
    """A place that Equinox or `optax.masked` emptied. Patterns may still name it."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_variable(node: Any) -> bool:
    """An NNX `Variable`, recognised without importing Flax."""
    return hasattr(type(node), "get_metadata")


def _is_box(node: Any) -> bool:
    """That, or a Linen `AxisMetadata`."""
    return is_variable(node) or hasattr(type(node), "unbox")


def instances(tree: Any, kind: Any) -> list[Any]:
    """The outermost nodes of that type."""
    return [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def map_nodes(function: Callable[[Any], Any], tree: Any, chosen: Callable[[Any], bool]) -> Any:
    """`tree`, with `function` applied to the outermost nodes that are `chosen`."""
    return jax.tree.map(lambda x: function(x) if chosen(x) else x, tree, is_leaf=chosen)


def unboxed(tree: Any) -> Any:
    """`tree` with each box replaced by the one array in it."""
    return map_nodes(lambda x: jax.tree.leaves(x)[0], tree, _is_box)


def _path(keys: Sequence[Any]) -> Path:
    """Flattened dicts and Haiku pack several levels into one key; each counts as a level."""
    path: list[str] = []
    for entry in keys:
        if isinstance(key := getattr(entry, "key", None), tuple):
            path += map(str, key)
        else:
            path += jax.tree_util.keystr((entry,), simple=True).split("/")
    return tuple(path)


def children(node: Any) -> list[tuple[Path, Any]]:
    """One level of a tree. A leaf gives itself, with an empty path."""
    level = jax.tree.leaves_with_path(node, lambda x: x is not node)
    return [(_path(keys), child) for keys, child in level]


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = is_hole) -> list[tuple[Path, Any]]:
    """Each leaf with its path, in the order of `jax.tree.leaves(tree, is_leaf)`."""
    entries = []
    for keys, node in jax.tree.leaves_with_path(tree, lambda x: is_leaf(x) or _is_box(x)):
        path = _path(keys)
        if _is_box(node):
            contents = children(node)
            for key, content in contents:
                here = path if len(contents) == 1 else path + key
                entries += [(here + below, leaf) for below, leaf in flatten(content, is_leaf)]
        else:
            entries.append((path, node))
    return entries


def records(tree: Any, above: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each named tuple with its path, and then those within it. States are of that kind."""
    for path, node in flatten(tree, _is_record):
        if _is_record(node):
            yield above + path, node
            yield from records(node._asdict(), above + path)


def _is_record(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def inexact_shapes(tree: Any) -> list[tuple[Path, tuple[int, ...]]]:
    """The path and shape of each float or complex leaf."""
    return [(path, np.shape(leaf)) for path, leaf in flatten(tree) if is_inexact(leaf)]


def show(path: Path) -> str:
    return "/".join(path) or "_root"


def nodes(path: Path) -> list[Path]:
    """Every node from the root down to `path`."""
    return [path[:depth] for depth in range(len(path) + 1)]


def is_within(path: Path, places: set[Path]) -> bool:
    return not places.isdisjoint(nodes(path))


def natural_order(name: str) -> tuple[bool, list[Any], str]:
    """A sort key that puts `flows_2` before `flows_10`, and `_rest` last.

    The rows of every stored state are in this order, so it must never change.
    """
    parts = re.split(r"([0-9]+)", name)
    return name == "_rest", [int(p) if i % 2 else p for i, p in enumerate(parts)], name


def abridge(names: Sequence[str], most: int = 6) -> str:
    more = f", ... ({len(names)} in all)" if len(names) > most else ""
    return ", ".join(names[:most]) + more
