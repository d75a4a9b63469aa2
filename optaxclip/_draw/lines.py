"""Panels of lines over the steps: norms with their limits and events, and the loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optaxclip._draw.records import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _RED = "#2166ac", "#e08214", "#d7191c"
_RUNS = [_BLUE, "#1b9e77", "#7570b3", "#66a61e", "#17becf", "#8c564b", "#e377c2", "#7f7f7f"]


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


def positive(values: Any) -> Any:
    """What a logarithmic scale can show."""
    data = np.ma.getdata(values)
    return np.ma.masked_where(~(np.isfinite(data) & (data > 0)), values)


def norms(history: History, given: Norms, axes: Axes) -> None:
    shown, many = positive(given.values), given.values.shape[1] > 1
    top, median = shown.max(axis=1), "median " if many else ""
    if many:
        span = shown.min(axis=(0, 1)), top.max(axis=0)
        axes.fill_between(history.steps, *span, color=_BLUE, alpha=0.25, lw=0.5, label="range")
    _runs(history, axes, np.ma.median(shown, axis=1), f"{median}norm")
    if given.limits is not None and (limits := positive(given.limits)).count():
        rows = np.ma.median(limits, axis=1).T
        first, *_ = axes.plot(history.steps, rows, "--", color="black", lw=0.8)
        first.set_label(f"{median}limit")
    if given.clipped is not None:
        cut = np.ma.masked_where(~given.clipped, shown).max(axis=1)
        _points(history, axes, cut, "any clipped" if many else "clipped", ".", _ORANGE, 3)
    skipped, spoiled = positive(given.skipped[:, 0]), given.spoiled.any(axis=1)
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
