"""Drawing one panel: lines of norms or losses, or a heat map of many groups."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optaxclip._report.findings import SPIKE, likeliest_first, number, source_of_spike
from optaxclip._report.records import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _RED = "#2166ac", "#e08214", "#d7191c"
_RUNS = [_BLUE, "#1b9e77", "#7570b3", "#66a61e", "#17becf", "#8c564b", "#e377c2", "#7f7f7f"]
_SPOILED = (0.84, 0.1, 0.11, 1)
_ROWS, _COLUMNS = 100, 200  # Of a heat map at most, so that a cell covers several pixels.


class Norms(NamedTuple):
    """Arrays of runs by groups by steps."""

    values: Any  # Masked where nothing was measured.
    spoiled: Any
    skipped: Any  # The guard's norm, masked unless it skipped that call.
    unseen: Any  # Skips of which no record has the norm.
    limits: Any = None
    clipped: Any = None

    @classmethod
    def of(cls, values: Any) -> Norms:
        one = (len(values), 1, values.shape[-1])
        spoiled = np.ma.filled(~np.isfinite(values), False)
        return cls(values, spoiled, np.ma.masked_all(one), np.zeros(one, bool))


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
    scale: dict[str, Any] = {"norm": "log", "vmin": 0.5, "vmax": max(factors.max(), SPIKE)}
    image = axes.pcolorfast(*edges, _positive(cells(factors)), cmap="viridis", **scale)
    axes.pcolorfast(*edges, cells(given.spoiled)[..., None] * np.array(_SPOILED))
    axes.set_ylim(edges[1][-1], edges[1][0])
    bar = axes.inset_axes((1.02, 0, 0.025, 1))
    label = "norm over its group's median\n(red: not finite; white: zero or skipped)"
    axes.figure.colorbar(image, cax=bar).set_label(label, fontsize=8)
    bar.tick_params(which="both", labelsize=8)
    ticks = _starts(len(groups), 24)
    names = [groups[tick] for tick in ticks]
    axes.set_yticks(ticks, [x if len(x) <= 32 else f"…{x[-31:]}" for x in names], fontsize=7)

    captions = []
    for letter, (group, run, step, what) in zip(
        "AB", _events(given, factors, groups), strict=False
    ):
        spot = steps[step], groups.index(group)
        axes.plot(*spot, "o", markersize=13, markerfacecolor="none", color="white")
        side = -16 if 2 * step > len(steps) else 9
        axes.annotate(letter, spot, (side, -4), textcoords="offset points", color="white")
        captions.append(f"{letter}: at {history.place(run, step)}, {group} {what}")
    axes.set_title("\n".join(captions), loc="left", fontsize=9)


def _events(given: Norms, factors: Any, groups: list[str]) -> Iterator[tuple[str, int, int, str]]:
    """The worst spike and the first NaN, each with the group, run and step where it began."""
    alive = (factors > 0).any(axis=2)
    # Large gradients are usual until the norms first settle, and must be far larger to be named.
    settled = np.logical_or.accumulate((factors > 0) & (factors < 2), axis=2)
    surprise = np.where(settled, factors, factors / SPIKE)
    if surprise.max() >= SPIKE:
        run, _, step = map(int, np.unravel_index(surprise.argmax(), surprise.shape))
        (group, *others), _ = source_of_spike(groups, surprise[run, :, step], alive[run])
        factor = number(factors[run, groups.index(group), step])
        yield group, run, step, f"is {factor} times its median{_more(others, 'spike')}"
    if given.spoiled.any():
        step, run = np.argwhere(given.spoiled.any(axis=1).T)[0]
        bad, names = given.spoiled[run, :, step], np.array(groups, object)
        group, *others = likeliest_first(list(names[bad]), names[~bad & alive[run]])
        yield group, run, step, f"is not finite{_more(others, 'are not')}"


def _more(others: list[str], verb: str) -> str:
    return f"; others that {verb}: {len(others)}" if others else ""


def _starts(count: int, most: int) -> np.ndarray:
    return np.arange(0, count, -(-count // most))
