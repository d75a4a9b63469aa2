"""Giving our states their types and names back, in a checkpoint that was restored without a target.

NNX stores arrays alone, so the names are gone. They are then guessed from the checkpoint's own
paths, and a guess counts only if it has the state's checksum.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.windows import Window
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._report.readings import KINDS
from optaxclip._step.accumulate import WeightedState
from optaxclip._step.guard import SkipState
from optaxclip._step.monitor import MonitorState
from optaxclip._tree.paths import Path, inexact_shapes, natural_order, nodes, show, unboxed
from optaxclip._tree.plan import WHOLE

# Each with the fields without which a dict is not taken for it.
_MARKED: dict[Any, set[str]] = {state: {kind.marker} for state, kind in KINDS.items()}
_MARKED |= {
    WeightedState: {"acc_weight"},
    UpdateRatioState: set(UpdateRatioState._fields),
    Window: set(Window._fields),
}
# The arrays of Optax's accumulator are also fields of ours.
_ORDER = sorted(_MARKED, key=lambda state: state is not optax.MultiStepsState)
FIELD_NAMES = frozenset(field for state in _MARKED for field in state._fields)
_DEFAULT_NAMES = {
    ClipState: ["clip", "update"],
    MonitorState: ["monitor"],
    SkipState: ["skip", "micro_batch"],
}
UNNAMED = "group "  # Before the number of a row whose name is lost.

_Leaves = list[tuple[Path, tuple[int, ...]]]  # With their shapes.


def revive(tree: Any) -> Any:
    def typed(node: Any) -> Any:
        if (state := _type_of(node)) is None:
            return node
        found = state(*(walk(_bare(node.get(field))) for field in state._fields))
        return _named(found, tree) if state in _DEFAULT_NAMES and not found.prefix else found

    def walk(node: Any) -> Any:
        return jax.tree.map(typed, node, is_leaf=lambda x: _type_of(x) is not None)

    return walk(tree)


def _type_of(node: Any) -> Any:
    keys = set(node) if isinstance(node, Mapping) else set()
    return next((state for state in _ORDER if _MARKED[state] <= keys <= set(state._fields)), None)


def _bare(field: Any) -> Any:
    """Without the box in which NNX keeps an array."""
    is_box = isinstance(field, Mapping) and list(field) == ["value"]
    return field["value"] if is_box else unboxed(field)


def _named(state: Any, tree: Any) -> Any:
    signature, names = np.ravel(state.signature)[0], _DEFAULT_NAMES[type(state)]
    if isinstance(state, SkipState):
        name = next((x for x in names if clip_state.checksum(x) == signature), names[0])
        return state._replace(prefix=clip_state.store_prefix(name))
    rows = np.shape(state.norm_before if isinstance(state, ClipState) else state.latest_norm)[-1]
    guesses = ((name, groups) for groups in _groupings(tree, rows) for name in names)
    unknown = names[0], [WHOLE] if rows == 1 else [f"{UNNAMED}{row}" for row in range(rows)]
    name, groups = next(
        (x for x in guesses if clip_state.checksum(x[0], *x[1]) == signature), unknown
    )
    keys = {f"/{group}": () for group in groups if group != WHOLE}
    return state._replace(prefix=clip_state.store_prefix(name), groups=keys)


def _groupings(tree: Any, rows: int) -> Iterator[list[str]]:
    """Of that many groups: all as one, and the leaves of any subtree, with at most one stack."""
    if rows == 1:
        yield [WHOLE]
    leaves = inexact_shapes(tree)
    boxed = [(path[:-1], shape) for path, shape in leaves if path[-1:] == ("value",)]
    for subtree in (x for own in (boxed, leaves) for x in _subtrees(own) if len(x) <= rows):
        for stack in (None, *{node for path, _ in subtree for node in nodes(path)}):
            names = list(itertools.islice(_leaf_names(subtree, stack), rows + 1))
            if len(names) == rows:
                yield sorted(names, key=natural_order)


def _subtrees(leaves: _Leaves) -> list[_Leaves]:
    """The largest first, since the model is most often among those."""
    below: dict[Path, _Leaves] = {}
    for path, shape in leaves:
        for node in nodes(path):
            below.setdefault(node, []).append((path[len(node) :], shape))
    return sorted(below.values(), key=len, reverse=True)


def _leaf_names(leaves: _Leaves, stack: Path | None) -> Iterator[str]:
    for path, shape in leaves:
        if stack is None or path[: len(stack)] != stack or not shape:
            yield show(path)
        else:
            yield from (show((*stack, str(i), *path[len(stack) :])) for i in range(shape[0]))
