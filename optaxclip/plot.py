"""Pictures of what the clippers did. Needs the `plot` extra."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from optaxclip._base.paths import natural_order

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["history"]

_MOST_PANELS = 3  # A clipper with more groups gets a heat map.
_BLUE, _ORANGE, _RED = "#2166ac", "#e08214", "#b2182b"

_Series = dict[str, np.ndarray]  # A metric's key, and its value in each record.


def history(records: Iterable[Mapping[str, Any]]) -> "Figure":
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

    series = _read(records)
    guards = [
        key.removesuffix("/skipped_steps") for key in series if key.endswith("/skipped_steps")
    ]
    panels = _panels(series) or [(name, [f"{name}/norm"], False) for name in guards]
    if not panels:
        raise ValueError(
            "`records` holds no norms. Append oc.metrics(opt_state) to a list after each step; "
            "value clipping has no metrics."
        )
    skipped = np.any([series[f"{name}/skipped"] > 0 for name in guards], axis=0)

    heights = [3.6 if is_map else 2.2 for _, _, is_map in panels]
    figure = Figure(figsize=(9, 0.6 + sum(heights)), dpi=120, layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, keys, is_map) in zip(column, panels, strict=True):
        norms = np.stack([series[key] for key in keys])
        # A clipper behind a guard never sees a skipped step, and still shows the one before.
        stale = skipped & (norms == np.pad(norms, ((0, 0), (1, 0)))[:, :-1]).all(axis=0)
        norms = np.ma.masked_array(norms, np.broadcast_to(stale, norms.shape))
        axes.set_title(title, loc="left", fontsize=10)
        if is_map:
            _heat_map(axes, norms, [key.partition("/norm_before/")[2] for key in keys])
        else:
            _lines(axes, norms, _beside(series, keys, "limit"), _beside(series, keys, "norm_after"))
            _mark(axes, skipped, "|", "black", "skipped")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
    column[-1].set_xlabel("step")
    column[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure


def _read(records: Iterable[Mapping[str, Any]]) -> _Series:
    rows: list[Any] = list(records)
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            "`records` must be a list with one oc.metrics(opt_state) dict for each step."
        )
    fields = ("/norm", "/limit", "/skipped")
    keys = {key for row in rows for key in row if any(field in key for field in fields)}
    rows, series = jax.device_get(rows), {}
    for key in sorted(keys, key=natural_order):
        values = [row.get(key, np.nan) for row in rows]
        if any(np.ndim(value) for value in values):
            raise ValueError(f"In `records`, {key} is not a scalar. Pick one replica of the state.")
        series[key] = np.array(values, float)
    return series


def _panels(series: _Series) -> list[tuple[str, list[str], bool]]:
    """The title of each panel, the keys of its norms, and whether it is a heat map."""
    by_clipper: dict[str, list[str]] = {}
    for key in series:
        name, found, _ = key.partition("/norm_before")
        if found:
            by_clipper.setdefault(name, []).append(key)
    panels = []
    for name, keys in by_clipper.items():
        keys.sort(key=lambda key: key.endswith("/_rest"))
        if len(keys) > _MOST_PANELS:
            panels += [(f"{name}: {len(keys)} groups", keys, False), ("", keys, True)]
        else:
            panels += [(key.replace("/norm_before", ""), [key], False) for key in keys]
    return panels


def _beside(series: _Series, keys: list[str], field: str) -> np.ndarray:
    """Another field of the same groups, or inf where the clipper has none."""
    others = [key.replace("/norm_before", f"/{field}", 1) for key in keys]
    if others == keys or not series.keys() >= set(others):
        return np.full((len(keys), len(series[keys[0]])), np.inf)
    return np.stack([series[key] for key in others])


def _positive(values: np.ndarray) -> np.ma.MaskedArray:
    """What a logarithmic scale can show."""
    return np.ma.masked_where(~(np.isfinite(values) & (values > 0)), values)


def _mark(axes: "Axes", where: Any, marker: str, color: str, label: str) -> None:
    if (steps := np.flatnonzero(where)).size:
        top, transform = np.full(len(steps), 0.96), axes.get_xaxis_transform()
        axes.plot(steps, top, marker, transform=transform, color=color, label=label)


def _lines(axes: "Axes", norms: np.ma.MaskedArray, limits: np.ndarray, after: np.ndarray) -> None:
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


def _heat_map(axes: "Axes", norms: np.ma.MaskedArray, groups: list[str]) -> None:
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
