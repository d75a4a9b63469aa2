"""One run's figures, as the checks read them, and the form of what they find."""

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from optaxclip._report.arrays import Arrays
from optaxclip._report.readings import Reading, Role
from optaxclip._step.journal import EVENTS, LOGGED, TRACKS, Event, bin_width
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


class Part:
    """One run's figures of a reading: arrays by group, under the names of its fields."""

    def __init__(self, reading: Reading, figures: dict[str, np.ndarray]):
        self.role, self.name, self.groups = reading.role, reading.name, reading.groups
        self.figures, self.is_cap = figures, reading.is_cap(figures.get("limit", 1))
        self.journal: Journal | None = None  # Of a monitor.

    def __getitem__(self, field: str) -> np.ndarray:
        return self.figures[field]

    def count(self, field: str) -> int:
        return int(self[field][0])

    def where(self, mask: np.ndarray) -> list[str]:
        return [self.groups[index] for index in np.flatnonzero(mask)]

    def of(self, group: str, field: str) -> Any:
        return self[field][self.groups.index(group)].item()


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
    def __init__(self, part: Part, calls: int):
        self._part, self.calls, self.width = part, calls, bin_width(max(calls - 1, 0))
        columns = (part[f"event_{x}"].tolist() for x in ("kinds", "calls", "lengths", "sizes"))
        rows = zip(*columns, part["event_groups"].reshape(EVENTS, -1), strict=True)
        self.events = [Occurrence(Event(kind), *rest) for kind, *rest in rows if kind][::-1]
        self.high_calls = part["high_calls"]
        self.norms, self.losses = (  # The latest, newest first.
            part[field][:filled].astype(float)
            for field, filled in zip(("recent", "losses"), part["filled"], strict=True)
        )

    def of(self, *kinds: Event) -> list[Occurrence]:
        return [event for event in self.events if event.kind in kinds]

    def goes_on(self, event: Occurrence) -> bool:
        return event.call + event.length >= self.calls

    def track(self, name: str) -> Track:
        means, counts = (
            self._part[field].reshape(len(TRACKS), -1)[TRACKS.index(name)]
            for field in ("course_means", "course_counts")
        )
        (bins,) = np.nonzero(counts)
        values = means[bins].astype(float)
        return Track(bins * self.width, np.exp(values) if name in LOGGED else values, counts[bins])


class Run:
    def __init__(self, parts: list[Part], arrays: Arrays):
        self.parts, self.arrays = parts, arrays
        for journal, monitor in itertools.pairwise(parts):
            if journal.role == "journal" and (calls := monitor.count("calls")):
                monitor.journal = Journal(journal, calls)
        self.monitors, self.guards = self.each("monitor"), self.each("guard")
        self.caps = [part for part in self.each("clipper") if part.is_cap]
        self.clippers = [part for part in self.each("clipper") if not part.is_cap]
        self.journal = next((x.journal for x in self.monitors if x.journal), None)
        self.watched = max((x.count("calls") for x in self.monitors), default=None)
        self.guarded = max((x.count("calls") for x in self.guards), default=None)
        stepped = max((x.count("steps") for x in self.each("clipper")), default=0)
        # The clock by which calls are numbered.
        self.calls = next(x for x in (self.watched, self.guarded, stepped) if x is not None)

    def each(self, role: Role) -> list[Part]:
        return [part for part in self.parts if part.role == role]

    @property
    def sees_all(self) -> bool:
        """Whether a monitor saw every call that a guard did."""
        return self.watched is not None and self.watched >= (self.guarded or 0)

    @property
    def has_infinite_weights(self) -> bool:
        """As far as a cap's own norm of them tells."""
        return any(not np.isfinite(x.figures.get("weight_norm", 0)).all() for x in self.caps)

    def calls_per_step(self) -> float:
        guard = self.guards[0] if self.guards else None
        return guard.count("calls") / max(guard.count("windows"), 1) if guard else 1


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
