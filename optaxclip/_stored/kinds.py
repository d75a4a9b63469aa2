"""Each kind of state that the package reads, and how to know it in a checkpoint without types."""

from typing import Any, NamedTuple

import jax
import optax

from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._methods.qk import QKClipState
from optaxclip._methods.spam import SpamState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.brake import BrakeState
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.info import StepInfo
from optaxclip._step.journal import JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.snapshot import RewindState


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
