"""Pictures of what the clippers did. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optaxclip._inspect.metrics import from_records, spell
from optaxclip._inspect.reading import Reading
from optaxclip._plan.plan import WHOLE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["history"]

_MOST_PANELS = 3  # A clipper with more groups gets a heat map.
_BLUE, _ORANGE, _RED = "#2166ac", "#e08214", "#b2182b"


class _Panel(NamedTuple):
    title: str
    reading: Reading
    norm_field: str = "norm_before"
    is_map: bool = False

    def series(self, field: str) -> np.ndarray:
        """Groups by steps; inf where the reading has no such field."""
        if field in self.reading.fields:
            return self.reading.fields[field].T
        return np.full_like(self.series(self.norm_field), np.inf)


def history(records: Iterable[Mapping[str, Any]]) -> Figure:
    """Draws norm against limit over time, with clipped, skipped and non-finite steps marked.

    A clipper with more than three groups gets their median and range, and a group-by-step heat map.

    Args:
        records: One `oc.metrics` dict for each step. Other keys are ignored.

    Returns:
        A Matplotlib figure, not tied to pyplot. Save it with its `savefig`.

    Examples:
        >>> from optaxclip import plot
        >>> tx = oc.clip_by_global_norm(1.0)
        >>> state = tx.init(0.0)
        >>> records = [oc.metrics(tx.update(norm, state)[1]) for norm in (0.5, 3.0, 0.7)]
        >>> len(plot.history(records).axes)
        1
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "optaxclip.plot needs Matplotlib. Run `pip install matplotlib`, or install optaxclip "
            'with its plot extra: `pip install ".[plot]"` in a checkout.'
        ) from error

    readings = from_records(records)
    # A lone key such as "train/skipped_steps" is the caller's own, not a guard's.
    guards = [x for x in readings if x.groups == [WHOLE] and "skipped" in x.fields]
    panels = [panel for x in readings if x.role == "clipper" for panel in _panels(x)]
    panels = panels or [_Panel(x.name, x, "norm") for x in guards if "norm" in x.fields]
    if not panels:
        raise ValueError(
            "`records` holds no norms. Append oc.metrics(opt_state) to a list after each step; "
            "value clipping has no metrics."
        )
    skipped = np.any([guard.fields["skipped"][:, 0] > 0 for guard in guards], axis=0)

    heights = [3.6 if panel.is_map else 2.2 for panel in panels]
    figure = Figure(figsize=(9, 0.6 + sum(heights)), dpi=120, layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, panel in zip(column, panels, strict=True):
        norms = panel.series(panel.norm_field)
        # A clipper behind a guard never sees a skipped step, and still shows the one before.
        stale = skipped & (norms == np.pad(norms, ((0, 0), (1, 0)))[:, :-1]).all(axis=0)
        norms = np.ma.masked_array(norms, np.broadcast_to(stale, norms.shape))
        axes.set_title(panel.title, loc="left", fontsize=10)
        if panel.is_map:
            _heat_map(axes, norms, panel.reading.groups)
        else:
            _lines(axes, norms, panel.series("limit"), panel.series("norm_after"))
            _mark(axes, skipped, "|", "black", "skipped")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
    column[-1].set_xlabel("step")
    column[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure


def _panels(clipper: Reading) -> list[_Panel]:
    name, groups = clipper.name, clipper.groups
    if len(groups) > _MOST_PANELS:
        return [_Panel(f"{name}: {len(groups)} groups", clipper), _Panel("", clipper, is_map=True)]
    panels = []
    for index, group in enumerate(groups):
        fields = {field: column[:, [index]] for field, column in clipper.fields.items()}
        panels.append(_Panel(spell(name, group), clipper._replace(groups=[group], fields=fields)))
    return panels


def _positive(values: np.ndarray) -> np.ma.MaskedArray:
    """What a logarithmic scale can show."""
    return np.ma.masked_where(~(np.isfinite(values) & (values > 0)), values)


def _mark(axes: Axes, where: Any, marker: str, color: str, label: str) -> None:
    if (steps := np.flatnonzero(where)).size:
        top, transform = np.full(len(steps), 0.96), axes.get_xaxis_transform()
        axes.plot(steps, top, marker, transform=transform, color=color, label=label)


def _lines(axes: Axes, norms: np.ma.MaskedArray, limits: np.ndarray, after: np.ndarray) -> None:
    shown, steps, many = _positive(norms), np.arange(norms.shape[1]), len(norms) > 1
    top, median = shown.max(axis=0), "median " if many else ""
    if many:
        axes.fill_between(
            steps, shown.min(axis=0), top, color=_BLUE, alpha=0.2, lw=0, label="range"
        )
    middle = np.ma.median(shown, axis=0)
    axes.plot(steps, middle, ".-", color=_BLUE, lw=0.9, markersize=1.5, label=f"{median}norm")
    if _positive(limits).count():
        limit = np.ma.median(_positive(limits), axis=0)
        axes.plot(steps, limit, "--", color="black", lw=0.9, label=f"{median}limit")
    clipped = np.ma.filled(after < shown, False).any(axis=0)
    if clipped.any():
        label = "any clipped" if many else "clipped"
        axes.plot(steps[clipped], top[clipped], ".", color=_ORANGE, markersize=3, label=label)
    _mark(axes, np.ma.filled(~np.isfinite(norms), False).any(axis=0), "x", _RED, "not finite")
    if shown.count():
        axes.set_yscale("log")
    axes.set_ylabel("norm")
    axes.margins(x=0.01, y=0.12)


def _heat_map(axes: Axes, norms: np.ma.MaskedArray, groups: list[str]) -> None:
    # A column shows the largest norm among its steps, so that a long run hides no spike.
    count = norms.shape[1]
    stride = -(-count // 600)
    padded = np.pad(norms.filled(0), ((0, 0), (0, -count % stride)))
    columns = padded.reshape(len(groups), -1, stride).max(axis=2)
    shown = _positive(columns)
    low, high = np.percentile(shown.compressed(), [1, 99.9]) if shown.count() else (0.1, 1)
    extent = (-0.5, padded.shape[1] - 0.5, len(groups) - 0.5, -0.5)
    options: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "extent": extent}
    image = axes.imshow(shown, norm="log", vmin=low, vmax=max(high, 1.01 * low), **options)
    bar = axes.inset_axes((1.02, 0, 0.025, 1))
    label = "norm\n(red: not finite; white: zero or skipped)"
    axes.figure.colorbar(image, cax=bar).set_label(label, fontsize=8)
    bar.tick_params(which="both", labelsize=8)
    spoiled = np.zeros((*columns.shape, 4))
    spoiled[~np.isfinite(columns)] = (0.85, 0.05, 0.1, 1)
    axes.imshow(spoiled, **options)
    ticks = range(0, len(groups), -(-len(groups) // 20))
    names = [groups[tick] for tick in ticks]
    axes.set_yticks(ticks, [x if len(x) <= 32 else f"…{x[-31:]}" for x in names], fontsize=7)
