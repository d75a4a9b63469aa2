"""Each kind of state that the package reads, and how to know it in a checkpoint without types."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._clip.windows import Window
from optaxclip._methods.qk import QKClipState
from optaxclip._methods.signal import SignalState
from optaxclip._methods.spam import SpamState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.batch import StepInfo
from optaxclip._step.brake import BrakeState
from optaxclip._step.cap import TighteningState
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.journal import JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.snapshot import RewindState
from optaxclip._step.state import StepState
from optaxclip._step.wrappers import BrakedState
from optaxclip._stored import format_1
from optaxclip._tree.paths import map_nodes, unboxed


class LoggingState(NamedTuple):
    """That of `with_logging`."""

    logged_calls: jax.Array
    inner_state: Any


class Kind(NamedTuple):
    marker: str  # A field that no other kind has.
    wraps: str | None = None  # The field that holds the state of what runs inside it, if any does.


GUARD = Kind("consecutive_skips", "inner_state")
ACCUMULATOR = Kind("mini_step", "inner_opt_state")
KINDS: dict[type, Kind] = {
    ClipState: Kind("clipped_fraction"),
    ClipByValueState: Kind("clamp_steps"),
    SpamState: Kind("spam_steps"),
    QKClipState: Kind("qk_steps"),
    MonitorState: Kind("spike_factor"),
    JournalState: Kind("event_kinds", "monitor_state"),
    SignalState: Kind("high_direction", "norms_state"),
    TighteningState: Kind("peak_ratio", "ratio_state"),
    BrakeState: Kind("brake_steps"),
    RewindState: Kind("longest_stretch"),
    StepInfo: Kind("update_nonfinite"),
    GuardState: GUARD,
    SkipState: GUARD,
    AccumulatorState: ACCUMULATOR,
    optax.MultiStepsState: ACCUMULATOR,
    LoggingState: Kind("logged_calls", "inner_state"),
    optax.ApplyIfFiniteState: Kind("total_notfinite", "inner_state"),
}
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


def is_injector(node: Any) -> bool:
    """Whether it is the state of `optax.inject_hyperparams`, and not a model's own node."""
    keys = set(node if isinstance(node, Mapping) else getattr(node, "_fields", ()))
    return {"count", "hyperparams"} <= keys <= set(optax.InjectStatefulHyperparamsState._fields)


def revive(tree: Any) -> Any:
    """`tree`, with each of our states typed and in today's format."""
    return format_1.migrate(_typed(tree))


def _typed(tree: Any) -> Any:
    def typed(node: Any) -> Any:
        state, fields = _type_of(node), {format_1.RENAMED.get(key, key): node[key] for key in node}
        return state(*(_typed(_bare(fields.get(field))) for field in state._fields))

    return map_nodes(typed, tree, lambda x: _type_of(x) is not None)


def _type_of(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return None
    keys = {format_1.RENAMED.get(key, key) for key in node}
    return next((x for x in _BY_SIZE if MARKED[x] <= keys <= set(x._fields)), None)


def _bare(field: Any) -> Any:
    """Without the box in which NNX keeps an array."""
    is_box = isinstance(field, Mapping) and list(field) == ["value"]
    return field["value"] if is_box else unboxed(field)
