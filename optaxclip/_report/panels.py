"""Which panels a history gets, and what each is shown."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optaxclip._report import drawing
from optaxclip._report.drawing import Mark, Norms
from optaxclip._report.metrics import FIELDS, PEAK, Reading, spell
from optaxclip._report.records import History
from optaxclip._tree.plan import WHOLE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 3  # More groups get a heat map.


class Panel(NamedTuple):
    title: str
    draw: Callable[[Axes], None]
    height: float = 2.1


def choose(history: History) -> list[Panel]:
    """In the order of the step: loss, monitors, guards, gradient clippers, pace, caps."""

    def each(role: str) -> list[Reading]:
        return [reading for reading in history.readings if reading.role == role]

    guards = {guard.name: _of_guard(history, guard) for guard in each("guard")}
    held = np.any([history.series(guard, "skipped") == 1 for guard in each("guard")], axis=0)
    panels = [x for m in each("monitor") for x in _split(history, m, _of_monitor(history, m))]
    clips: list[Panel] = []
    caps: list[Panel] = []
    hosted = False
    for clipper in each("clipper"):
        is_cap = "ratio" in clipper.fields
        norms = _of_clipper(history, clipper, held)
        # A guard's norm is that of the whole gradient, so only the first panel may show it.
        if len(guards) == 1 and clipper.groups == [WHOLE] and not (is_cap or clips):
            (guard,) = guards.values()
            norms, hosted = norms._replace(skipped=guard.skipped, unseen=guard.unseen), True
            if guard.spoiled.any():
                norms = norms._replace(spoiled=norms.spoiled | guard.spoiled)
        what = ": its size, and the cap" if is_cap else ""
        (caps if is_cap else clips).extend(_split(history, clipper, norms, what))
    later = [*clips, *_of_pace(history, [*each("brake"), *each("rewind")], held), *caps]
    for name, guard in guards.items():
        if not hosted and (guard.skipped.count() or guard.unseen.any() or not (panels or later)):
            panels.append(Panel(name, functools.partial(drawing.norms, history, guard)))
    if history.loss is not None:
        panels.insert(0, Panel("loss", functools.partial(drawing.loss, history)))
    return panels + later


def marks(history: History, findings: Sequence[Any]) -> list[Mark]:
    """What goes across all panels: each rewind, and each finding of a report that has a call."""
    rewinds = [x for x in history.readings if x.role == "rewind" and "count" in x.fields]
    rose = [_rose(_arrivals(history, x)).any(axis=(0, 1)) for x in rewinds]
    found = [Mark(step, "rewind") for own in rose for step in history.steps[own]]
    for x in findings:
        if x.call is not None and x.call <= history.steps[-1] and not (rose and x.kind == "rewind"):
            found.append(Mark(x.call, x.kind, *x.groups[:1]))
    return sorted(found)


def _of_pace(history: History, readings: list[Reading], held: np.ndarray) -> Iterator[Panel]:
    """On a skipped step, the brake still shows the one before. One that never acted is left out."""
    readings = [
        x for x in readings if "active" not in x.fields or history.series(x, "active").any()
    ]
    lines = {}
    for reading in readings:
        values = history.series(reading, field := FIELDS[reading.role][0])
        stale = np.broadcast_to(held & (reading.role == "brake"), values.shape)
        lines[spell(reading.name, field)] = np.ma.masked_array(values, stale)[:, 0]
    if lines:
        title = f"{' and '.join(x.name for x in readings)}: what is left of the optimizer's step"
        yield Panel(title, functools.partial(drawing.pace, history, lines), 1.6)


def _split(history: History, reading: Reading, norms: Norms, what: str = "") -> Iterator[Panel]:
    name, groups = reading.name, reading.groups
    if len(groups) > _MOST_PANELS:
        yield Panel(
            f"{name}: {len(groups)} groups{what}", functools.partial(drawing.norms, history, norms)
        )
        yield Panel("", functools.partial(drawing.heat_map, history, norms, groups), 3.8)
        return
    for index, group in enumerate(groups):
        own = Norms(*(x if x is None or x.shape[1] == 1 else x[:, [index]] for x in norms))
        yield Panel(spell(name, group) + what, functools.partial(drawing.norms, history, own))


def _arrivals(history: History, rewind: Reading) -> np.ndarray:
    """Its count, less each rewind that a later record takes off again as missed."""
    count = history.series(rewind, "count")
    if not np.any(history.series(rewind, "missed") == 1):  # It also falls if a job starts anew.
        return count
    return np.fmin.accumulate(count[..., ::-1], axis=-1)[..., ::-1]


def _rose(counter: np.ndarray | None) -> Any:
    """Where a count is above that of the record before."""
    return np.False_ if counter is None else np.diff(counter, prepend=counter[..., :1]) > 0


def _of_monitor(history: History, monitor: Reading) -> Norms:
    return Norms.of(np.ma.masked_array(history.series(monitor, "norm")))


def _of_guard(history: History, guard: Reading) -> Norms:
    flag = history.series(guard, "skipped") == 1
    rose = _rose(history.series(guard, "skipped_steps"))
    norm = history.series(guard, "norm")
    # With accumulation, the flag stays up until the next step.
    fresh = flag & (rose | (np.arange(flag.shape[-1]) == 0))
    if norm is None:
        blank = np.ma.masked_all(flag.shape)
        return Norms.of(blank)._replace(unseen=fresh | rose)
    return Norms.of(np.ma.masked_array(norm))._replace(
        values=np.ma.masked_array(norm, flag),
        skipped=np.ma.masked_array(norm, ~fresh),
        unseen=rose & ~flag,
    )


def _of_clipper(history: History, clipper: Reading, held: np.ndarray) -> Norms:
    """A clipper behind a guard never sees a skipped step, and still shows the one before."""
    before, after, limit, bad, peak = (
        history.series(clipper, field)
        for field in ("norm_before", "norm_after", "limit", "nonfinite_steps", PEAK)
    )
    previous = np.pad(before, ((0, 0), (0, 0), (1, 0)))[..., :-1]
    stale = np.broadcast_to(held & (before == previous).all(axis=1, keepdims=True), before.shape)
    norms = Norms.of(np.ma.masked_array(before, stale))
    return norms._replace(
        spoiled=norms.spoiled | _rose(bad),
        limits=None if limit is None else np.ma.masked_array(limit, stale),
        clipped=None if after is None else (after < before) & ~stale,
        peaks=None if peak is None else np.ma.masked_where(~(peak > 2 * before), peak),
    )
