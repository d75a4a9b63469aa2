"""Drawing one panel: lines of norms or losses, or a heat map of many groups."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optaxclip._report.findings.blame import likeliest_first, source_of_spike
from optaxclip._report.findings.note import number
from optaxclip._report.records import History
from optaxclip._report.text import printable
from optaxclip._step.journal import SPIKE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _RED = "#2166ac", "#e08214", "#d7191c"
_RUNS = [_BLUE, "#1b9e77", "#7570b3", "#66a61e", "#17becf", "#8c564b", "#e377c2", "#7f7f7f"]
_SPOILED = (0.84, 0.1, 0.11, 1)
_STILL_SPOILED = (0.85, 0.85, 0.85, 1)
_PURPLE = "#762a83"
_HOTTEST = 1e4  # Of a heat map's scale, so that a blow-up leaves the rest its colours.
_ROWS, _COLUMNS = 100, 200  # Of a heat map at most, so that a cell covers several pixels.


class Norms(NamedTuple):
    """Arrays of runs by groups by steps."""

    values: Any  # Masked where nothing was measured.
    spoiled: Any
    skipped: Any  # The guard's norm, masked unless it skipped that call.
    unseen: Any  # Skips of which no record has the norm.
    limits: Any = None
    clipped: Any = None
    peaks: Any = None  # The largest norm since the record before, where that was far larger.

    @classmethod
    def of(cls, values: Any) -> Norms:
        one = (len(values), 1, values.shape[-1])
        spoiled = np.ma.filled(~np.isfinite(values), False)
        return cls(values, spoiled, np.ma.masked_all(one), np.zeros(one, bool))


class Mark(NamedTuple):
    step: int
    kind: str
    group: str = ""


def _positive(values: Any) -> Any:
    """What a logarithmic scale can show."""
    data = np.ma.getdata(values)
    return np.ma.masked_where(~(np.isfinite(data) & (data > 0)), values)


def norms(history: History, given: Norms, axes: Axes) -> None:
    shown, many = _positive(given.values), given.values.shape[1] > 1
    top, median = shown.max(axis=1), "median " if many else ""
    if many:
        span = shown.min(axis=(0, 1)), top.max(axis=0)
        axes.fill_between(history.steps, *span, color=_BLUE, alpha=0.25, lw=0.5, label="range")
    _runs(history, axes, np.ma.median(shown, axis=1), f"{median}norm")
    if given.limits is not None and (limits := _positive(given.limits)).count():
        rows = np.ma.median(limits, axis=1).T
        first, *_ = axes.plot(history.steps, rows, "--", color="black", lw=0.8)
        first.set_label(f"{median}limit")
    if given.clipped is not None:
        cut = np.ma.masked_where(~given.clipped, shown).max(axis=1)
        _points(history, axes, cut, "any clipped" if many else "clipped", ".", _ORANGE, 3)
    if given.peaks is not None:
        _points(history, axes, _positive(given.peaks).max(axis=1), "peak", "^", _ORANGE, 5)
    skipped, spoiled = _positive(given.skipped[:, 0]), given.spoiled.any(axis=1)
    _points(history, axes, skipped, "skipped", "v", "black", 5)
    # A skipped call may have no norm that the scale can show: zero, or none on record.
    flat = np.ma.filled(given.skipped[:, 0] == 0, False) | given.unseen[:, 0]
    _ticks(history, axes, flat, "skipped, no norm" if skipped.count() else "skipped", "|", "black")
    _not_finite(history, axes, spoiled)
    if shown.count() or skipped.count():
        axes.set_yscale("log")
    _finish(axes, "norm")


def loss(history: History, axes: Axes) -> None:
    values = np.ma.masked_invalid(history.loss)
    _runs(history, axes, values, "loss")
    _not_finite(history, axes, np.ma.getmaskarray(values))
    # One wild value must not flatten the rest.
    if values.count() and abs(values).max() > 10 * (usual := np.ma.median(abs(values))) > 0:
        if values.min() > 0:
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=usual)
    _finish(axes, "loss")


def pace(history: History, lines: dict[str, Any], axes: Axes) -> None:
    for (label, rows), color in zip(lines.items(), itertools.cycle([_BLUE, _PURPLE])):
        first, *_ = axes.plot(history.steps, _positive(rows).T, color=color, lw=1)
        first.set_label(literal(label))
    axes.set_yscale("log")
    _finish(axes, "factor")
    axes.set_ylim(min(axes.get_ylim()[0], 0.1), 1.5)


def marks(history: History, given: list[Mark], column: Sequence[Axes]) -> None:
    """A line through every panel. Lines that are close together share a caption."""
    close, captions = (history.steps[-1] - history.steps[0]) / 6, dict[int, list[str]]()
    for step, kind, group in given:
        color = _PURPLE if kind == "rewind" else "gray"
        for axes in column:
            axes.axvline(step, color=color, linestyle=":", lw=1.2, zorder=1.5, label=f"_{kind}")
        place = next((x for x in captions if step - x < close), step)
        captions.setdefault(place, []).append(f"{step}: {kind} {_short(group, 18)}".strip())
    for step, lines in captions.items():
        text = "\n".join(lines if len(lines) <= 4 else [*lines[:3], f"and {len(lines) - 3} more"])
        style: dict[str, Any] = {"textcoords": "offset points", "fontsize": 7.5, "va": "bottom"}
        column[0].annotate(text, (step, 1), (0, 19), column[0].get_xaxis_transform(), **style)


def literal(text: str) -> str:
    """Matplotlib would take what stands between two dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def _short(name: str, most: int) -> str:
    return literal(name if len(name) <= most else f"…{name[1 - most :]}")


def _runs(history: History, axes: Axes, rows: Any, label: str) -> None:
    """A lone value between two gaps has no line, hence the dots."""
    for run, row in enumerate(rows):
        own = label if len(rows) == 1 else f"run {run}"
        if len(rows) > len(_RUNS):
            own = "_" if run else f"{len(rows)} runs"
        color = _RUNS[run] if len(rows) <= len(_RUNS) else _BLUE
        axes.plot(history.steps, row, ".-", color=color, lw=0.8, markersize=1.5, label=own)


def _points(
    history: History, axes: Axes, values: Any, label: str, marker: str, color: str, size: float
) -> None:
    if values.count():
        _, at = np.nonzero(~np.ma.getmaskarray(values))
        style: dict[str, Any] = {"color": color, "markersize": size, "label": label}
        axes.plot(history.steps[at], values.compressed(), marker, **style)


def _ticks(history: History, axes: Axes, where: Any, label: str, marker: str, color: str) -> None:
    """At the top edge, above every norm."""
    if (steps := history.steps[where.any(axis=0)]).size:
        top, transform = np.full(len(steps), 0.96), axes.get_xaxis_transform()
        axes.plot(steps, top, marker, transform=transform, color=color, label=label)


def _not_finite(history: History, axes: Axes, where: Any) -> None:
    _ticks(history, axes, where, "not finite", "x", _RED)
    if where.any():
        step, run = np.argwhere(where.T)[0]
        text = f"first not finite at {history.place(run, step)}"
        axes.set_title(text, loc="right", fontsize=8, color=_RED)


def _finish(axes: Axes, quantity: str) -> None:
    axes.set_ylabel(quantity)
    axes.margins(x=0.01, y=0.15)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def heat_map(history: History, given: Norms, groups: list[str], axes: Axes) -> None:
    shown = _positive(given.values)
    usual = np.ma.median(shown, axis=2, keepdims=True)
    factors = np.ma.filled(shown / usual, 0)
    rows, columns = _starts(len(groups), _ROWS), _starts(len(history.steps), _COLUMNS)

    def cells(values: np.ndarray) -> np.ndarray:
        """The largest value in each, over all runs, so that nothing hides a spike."""
        return np.maximum.reduceat(np.maximum.reduceat(values.max(axis=0), columns, 1), rows, 0)

    steps = history.steps
    gap = (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else 1
    edges = np.r_[steps[columns], steps[-1] + gap] - gap / 2, np.r_[rows, len(groups)] - 0.5
    hottest = np.clip(factors.max(), SPIKE, _HOTTEST)
    scale: dict[str, Any] = {"norm": "log", "vmin": 0.5, "vmax": hottest}
    image = axes.pcolorfast(*edges, _positive(cells(factors)), cmap="viridis", **scale)
    spoiled = cells(given.spoiled)[..., None]
    still = np.pad(spoiled, ((0, 0), (1, 0), (0, 0)))[:, :-1]
    axes.pcolorfast(*edges, spoiled * np.where(still, _STILL_SPOILED, _SPOILED))
    axes.set_ylim(edges[1][-1], edges[1][0])
    bar = axes.inset_axes((1.02, 0, 0.025, 1))
    label = "norm over its group's median\n(red, then grey: not finite; white: zero or skipped)"
    axes.figure.colorbar(image, cax=bar).set_label(label, fontsize=8)
    bar.tick_params(which="both", labelsize=8)
    ticks = _starts(len(groups), 24)
    names = [groups[tick] for tick in ticks]
    axes.set_yticks(ticks, [_short(name, 32) for name in names], fontsize=7)

    captions = []
    for letter, (group, run, step, what) in zip(
        "AB", _events(given, factors, groups), strict=False
    ):
        spot = steps[step], groups.index(group)
        for color, width in (("black", 3), ("white", 1.2)):
            axes.plot(*spot, "o", markersize=13, markerfacecolor="none", color=color, mew=width)
        side, box = -20 if 2 * step > len(steps) else 12, {"color": "white", "pad": 1}
        axes.annotate(letter, spot, (side, -4), textcoords="offset points", bbox=box)
        captions.append(f"{letter}: at {history.place(run, step)}, {literal(what)}")
    axes.set_title("\n".join(captions), loc="left", fontsize=9)


def _events(given: Norms, factors: Any, groups: list[str]) -> Iterator[tuple[str, int, int, str]]:
    """The worst spike and the first NaN, each with the group, run and step where it began."""
    alive = (factors > 0).any(axis=2)
    # Large gradients are usual until the norms first settle, and must be far larger to be named.
    settled = np.logical_or.accumulate((factors > 0) & (factors < 2), axis=2)
    surprise = np.where(settled, factors, factors / SPIKE)
    if surprise.max() >= SPIKE:
        run, _, step = map(int, np.unravel_index(surprise.argmax(), surprise.shape))
        (group, *others), has_source = source_of_spike(groups, surprise[run, :, step], alive[run])
        factor = number(factors[run, groups.index(group), step])
        text = f"{group} is {factor} times its median{_more(others, 'spike')}"
        text = text if has_source else f"all groups spike, to {factor} times at most"
        yield group, run, step, text
    if given.spoiled.any():
        step, run = np.argwhere(given.spoiled.any(axis=1).T)[0]
        bad, names = given.spoiled[run, :, step], np.array(groups, object)
        group, *others = likeliest_first(list(names[bad]), sound := names[~bad & alive[run]])
        text = f"{group} is not finite{_more(others, 'are not')}"
        yield group, run, step, text if len(sound) else "no group is finite"


def _more(others: list[str], verb: str) -> str:
    return f"; others that {verb}: {len(others)}" if others else ""


def _starts(count: int, most: int) -> np.ndarray:
    return np.arange(0, count, -(-count // most))
