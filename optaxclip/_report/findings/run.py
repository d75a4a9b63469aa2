"""One run's states, with NumPy arrays and no axis of runs, and the form of what is found there."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState
from optaxclip._report import parts
from optaxclip._report.arrays import Arrays
from optaxclip._step.brake import BrakeState
from optaxclip._step.journal import LOGGED, TRACKS, Event, JournalState, bin_width
from optaxclip._step.monitor import MonitorState
from optaxclip._step.rewind_state import RewindState
from optaxclip._tree.paths import abridge

ENOUGH = 10  # Calls, before a share of them or a stretch of them means anything.
GO_BACK = "Resume from a checkpoint that was saved before that."

Kind = Literal[
    "nonfinite",
    "stuck",
    "spike",
    "shift",
    "recurring",
    "rate",
    "loss",
    "weights",
    "moments",
    "dead",
    "limit",
    "rewind",
]


class Harm(enum.IntEnum):
    LOST = 0  # The run cannot go on from here.
    LASTING = 1
    PASSED = 2


class Note(NamedTuple):
    """A finding, before it is worded for several runs."""

    kind: Kind
    harm: Harm
    evidence: Sequence[str]
    advice: Sequence[str]
    call: int | None = None
    groups: Sequence[str] = ()


class Occurrence(NamedTuple):
    kind: Event
    call: int
    length: int
    size: float
    hit: np.ndarray  # By group.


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

    def of(self, *kinds: Event) -> list[Occurrence]:
        return [event for event in self.events if event.kind in kinds]

    def goes_on(self, event: Occurrence) -> bool:
        return event.call + event.length >= self.calls

    def track(self, name: str) -> Track:
        counts = np.asarray(self.state.course_counts[row := TRACKS.index(name)])
        (bins,) = np.nonzero(counts)
        values = np.array(self.state.course_means[row, bins], float)
        return Track(bins * self.width, np.exp(values) if name in LOGGED else values, counts[bins])


S = TypeVar("S")


class Grouped(Generic[S]):
    """A state that has a row for each group."""

    def __init__(self, name: str, state: S):
        self.name, self.state, self.groups = name, state, clip_state.group_names(state)

    def where(self, mask: Any) -> list[str]:
        return [self.groups[index] for index in np.flatnonzero(mask)]

    def row(self, group: str) -> int:
        return self.groups.index(group)


class Clipper(Grouped[ClipState]):
    @property
    def steps(self) -> int:
        return int(
            clip_state.add_counts(self.state.finite_steps, self.state.nonfinite_steps, np)[0]
        )


class Monitor(Grouped[MonitorState]):
    def __init__(self, name: str, state: MonitorState, journal: JournalState | None):
        super().__init__(name, state)
        self.calls, self.nonfinite_calls = int(state.calls_seen), int(state.spoiled_calls)
        self.keeps_journal = journal is not None  # One is stale until its monitor's first call.
        self.journal = Journal(journal, self.calls) if journal and self.calls else None


class Guard:
    """Its counts, in which a dropped micro-batch stands apart from a skipped step."""

    def __init__(self, name: str, part: parts.Guard):
        self.name, self.state, window = name, part.state, part.window
        self.norm, self.windows = part.metrics(np)["norm"], int(part.state.steps_seen)
        self.calls = int(window.batches_seen) if window else self.windows
        self.skipped, self.skipped_in_a_row = (
            int(self.state.skipped_steps),
            int(self.state.consecutive_skips),
        )
        self.steps = self.windows - self.skipped
        self.dropped, self.dropped_in_a_row, self.accumulated = (
            map(int, (window.dropped_batches, window.consecutive_drops, window.mini_step))
            if window
            else (0, 0, 0)
        )


class Run:
    def __init__(self, found: dict[str, parts.Part], arrays: Arrays):
        def each(kind: type) -> list[tuple[str, Any]]:
            return [(name, part) for name, part in found.items() if type(part) is kind]

        self.arrays = arrays
        self.monitors = [Monitor(name, *part) for name, part in each(parts.Monitor)]
        self.guards = [Guard(name, part) for name, part in each(parts.Guard)]
        self.clippers = [Clipper(name, part.state) for name, part in each(parts.Clipper)]
        self.caps = [Clipper(name, part.state) for name, part in each(parts.Cap)]
        self.brakes: list[BrakeState] = [part for _, part in each(BrakeState)]
        self.rewinds: list[RewindState] = [part for _, part in each(RewindState)]
        self.journal = next((x.journal for x in self.monitors if x.journal), None)
        self.watched = max((x.calls for x in self.monitors), default=None)
        self.guarded = max((x.calls for x in self.guards), default=None)
        stepped = max((x.steps for x in self.clippers + self.caps), default=0)
        # The clock by which calls are numbered.
        self.calls = next(x for x in (self.watched, self.guarded, stepped) if x is not None)

    @property
    def sees_all(self) -> bool:
        """Whether a monitor saw every call that a guard did."""
        return self.watched is not None and self.watched >= (self.guarded or 0)

    @property
    def has_infinite_weights(self) -> bool:
        """As far as a cap's own norm of them tells."""
        rules = (cap.state.rule_state for cap in self.caps)
        return any(x and not np.isfinite(x.weight_norm).all() for x in rules)


def number(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,g}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def within(groups: Sequence[str]) -> str:
    return f" in {abridge(groups, 3)}" if any(groups) else ""


def rolling(average: Callable[..., Any], values: np.ndarray, length: int) -> np.ndarray:
    """Of each `length` values in a row."""
    return average(np.lib.stride_tricks.sliding_window_view(values, length), axis=1)
