"""Giving our states their types back, in a checkpoint that was restored without a target."""

from collections.abc import Mapping
from typing import Any

import jax

from optaxclip._clip.windows import Window
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.state import StepState
from optaxclip._step.wrappers import BrakedState
from optaxclip._stored import format_1
from optaxclip._stored.kinds import KINDS
from optaxclip._tree.paths import unboxed

# Each with the fields without which a dict is not taken for it.
MARKED: dict[Any, set[str]] = {state: {kind.marker} for state, kind in KINDS.items()} | {
    StepState: {"guard_state"},
    BrakedState: {"brake_state"},
    UpdateRatioState: set(UpdateRatioState._fields),
    Window: set(Window._fields),
    format_1.AccumulateState: {"acc_loss"},
}
# NNX leaves out a field that holds no array, so the smallest type that fits is taken.
_BY_SIZE = sorted(MARKED, key=lambda state: len(state._fields))
FIELD_NAMES = frozenset([*(x for state in MARKED for x in state._fields), *format_1.RENAMED])


def revive(tree: Any) -> Any:
    """`tree`, with each of our states typed and in today's format."""
    return format_1.migrate(_typed(tree))


def _typed(tree: Any) -> Any:
    def typed(node: Any) -> Any:
        if (state := _type_of(node)) is None:
            return node
        fields = {format_1.RENAMED.get(key, key): x for key, x in node.items()}
        return state(*(_typed(_bare(fields.get(field))) for field in state._fields))

    return jax.tree.map(typed, tree, is_leaf=lambda x: _type_of(x) is not None)


def _type_of(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return None
    keys = {format_1.RENAMED.get(key, key) for key in node}
    return next((x for x in _BY_SIZE if MARKED[x] <= keys <= set(x._fields)), None)


def _bare(field: Any) -> Any:
    """Without the box in which NNX keeps an array."""
    is_box = isinstance(field, Mapping) and list(field) == ["value"]
    return field["value"] if is_box else unboxed(field)
