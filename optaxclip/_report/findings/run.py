"""One run's states, with NumPy arrays and no axis of runs, as the checks read them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optaxclip._clip.clip_state import ClipState, add_counts
from optaxclip._report.arrays import Arrays
from optaxclip._report.parts import Part, Role
from optaxclip._step.brake import BrakeState
from optaxclip._step.guard import GuardState
from optaxclip._step.journal import LOGGED, TRACKS, Event, JournalState, bin_width
from optaxclip._step.monitor import MonitorState
from optaxclip._step.snapshot import RewindState


class Occurrence(NamedTuple):
    kind: Event
    call: int
    length: int
    size: float
    hit: Any  # By group.


class Track(NamedTuple):
    """The bins of the course that hold anything."""

    calls: np.ndarray  # Where each begins.
    values: np.ndarray  # Their means, geometric for the tracks of `LOGGED`.
    counts: np.ndarray


class Journal:
    def __init__(self, state: JournalState, calls: int):
        self.state, self.calls, self.width = state, calls, bin_width(max(calls - 1, 0))
        columns = state.event_kinds, state.event_calls, state.event_lengths, state.event_sizes
        rows = zip(*(x.tolist() for x in columns), state.event_groups, strict=True)
        self.events = [Occurrence(Event(kind), *rest) for kind, *rest in rows if kind][::-1]
        self.norms, self.losses = (  # The latest, newest first.
            np.array(row[:filled], float) for row, filled in zip(*state.latest, strict=True)
        )

    @functools.cached_property
    def stretches(self) -> list[Occurrence]:
        """Of bad calls in a row, each known by how it began. Spoiled weights begin none."""
        found, end, is_open = list[Occurrence](), None, False
        for event in (x for x in self.events if x.kind is not Event.SPIKE):
            if is_open and event.call == end:
                found[-1] = found[-1]._replace(length=found[-1].length + event.length)
            elif is_open := event.kind not in (Event.WEIGHTS, Event.REWIND):
                found.append(event)
            end = event.call + event.length
        return found

    def of(self, *kinds: Event) -> list[Occurrence]:
        return [event for event in self.events if event.kind in kinds]

    def goes_on(self, event: Occurrence) -> bool:
        return event.call + event.length >= self.calls

    def moves_during(self, event: Occurrence) -> bool:
        """Whether the weights were finite, and changed, to the end of it."""
        calls, norms, _ = self.track("weights")
        within = norms[calls > event.call + self.width]
        is_finite = all(x.call + x.length <= event.call for x in self.of(Event.WEIGHTS, Event.LOSS))
        return is_finite and not np.allclose(within, within[:1], 1e-5, 0)

    def track(self, name: str) -> Track:
        counts = np.asarray(self.state.course_counts[row := TRACKS.index(name)])
        (bins,) = np.nonzero(counts)
        values = np.array(self.state.course_means[row, bins], float)
        return Track(bins * self.width, np.exp(values) if name in LOGGED else values, counts[bins])


class Clipper(Part[ClipState]):
    @property
    def steps(self) -> int:
        return int(add_counts(self.state.finite_steps, self.state.nonfinite_steps, np)[0])


class Monitor(Part[MonitorState]):
    @property
    def calls(self) -> int:
        return int(self.state.calls_seen)

    @functools.cached_property
    def journal(self) -> Journal | None:
        """One that was carried over is stale until its new monitor's first call."""
        state = self.journal_state
        return Journal(state, self.calls) if state and self.calls else None


class Guard:
    """A guard's counts, in which a dropped micro-batch stands apart from a skipped step."""

    def __init__(self, part: Part[GuardState]):
        self.name, self.state, window = part.name, part.state, part.accumulator_state
        figures = self.state.metrics(np, part.last, window)
        self.norm, self.steps = figures["norm"], int(figures["steps"])
        self.refused, self.in_a_row = int(figures["skipped_steps"]), int(figures["consecutive"])
        self.calls = int(window.batches_seen if window else self.state.steps_seen)
        self.dropped = int(window.dropped_batches) if window else 0
        self.accumulated = int(figures["micro_step"])

    def skipping_since(self, calls: int) -> int | None:
        """By a clock that has so many. With accumulation, a skipped step stands for its window."""
        skipped = int(self.state.consecutive_skips)
        in_windows = round(skipped * self.calls / max(int(self.state.steps_seen), 1))
        dropped = self.in_a_row - skipped
        length = dropped + (self.accumulated + in_windows if skipped else 0)
        return max(calls - length, 0) if self.in_a_row else None


class Run:
    def __init__(self, parts: list[Part[Any]], arrays: Arrays):
        def each(role: Role) -> list[Part[Any]]:
            return [part for part in parts if part.role == role]

        self.parts, self.arrays = parts, arrays
        self.monitors = [Monitor(**vars(part)) for part in each("monitor")]
        self.guards = [Guard(part) for part in each("guard")]
        self.clippers = [Clipper(**vars(part)) for part in each("clipper")]
        self.caps = [Clipper(**vars(part)) for part in each("cap")]
        self.brakes: list[BrakeState] = [part.state for part in each("brake")]
        self.rewinds: list[RewindState] = [part.state for part in each("rewind")]
        self.journal = next((x.journal for x in self.monitors if x.journal), None)
        self.watched = max((x.calls for x in self.monitors), default=None)
        self.guarded = max((x.calls for x in self.guards), default=None)
        stepped = max((x.steps for x in self.clippers + self.caps), default=0)
        # The clock by which calls are numbered.
        self.calls = next(x for x in (self.watched, self.guarded, stepped) if x is not None)
        since = [guard.skipping_since(self.calls) for guard in self.guards]
        if self.journal:
            last = filter(self.journal.goes_on, self.journal.stretches)
            since += [x.call for x in last if not self.journal.moves_during(x)]
        # The first of the bad or skipped calls with which the run ends, if it does.
        self.failing_since = min((call for call in since if call is not None), default=None)

    @property
    def sees_all(self) -> bool:
        """Whether a monitor saw every call that a guard did."""
        return self.watched is not None and self.watched >= (self.guarded or 0)


def rolling(average: Callable[..., Any], values: np.ndarray, length: int) -> np.ndarray:
    """Of each `length` values in a row."""
    return average(np.lib.stride_tricks.sliding_window_view(values, length), axis=1)
