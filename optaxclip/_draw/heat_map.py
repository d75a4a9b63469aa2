"""Groups by steps, each against its own median, so that a small layer's spike stands out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from optaxclip._draw.lines import Norms, positive
from optaxclip._draw.records import History
from optaxclip._inspect.blame import SPIKE, likeliest_first, source_of_spike
from optaxclip._inspect.findings import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS, _COLUMNS = 100, 200  # At most, so that a cell covers several pixels.
_SPOILED = (0.84, 0.1, 0.11, 1)


def draw(history: History, given: Norms, groups: list[str], axes: Axes) -> None:
    shown = positive(given.values)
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
    image = axes.pcolorfast(*edges, positive(cells(factors)), cmap="viridis", **scale)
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
