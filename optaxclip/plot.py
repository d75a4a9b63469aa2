"""Pictures of what the clippers did. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from optaxclip._report import panels
from optaxclip._report.records import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["history"]


def history(
    records: Iterable[Mapping[str, Any]] | Mapping[str, Any], *, steps: Any = None, loss: Any = None
) -> Figure:
    """Draws norms against limits over time, with clipped, skipped and non-finite steps marked.

    Each clipper, cap and monitor gets a panel for each group. With more than three groups it gets
    a heat map of each norm over its group's median, which names the worst spike and the first NaN.

    Args:
        records: One `oc.metrics` dict for each step, or one dict of arrays with the steps on the
            last axis, as `lax.scan` returns. Axes in front of that, from `vmap`, are runs, and are
            drawn together. Other keys are ignored.
        steps: The step of each record, if they were not taken at 0, 1, 2 and so on.
        loss: A loss for each record, shaped like the metrics, or its key in `records`.

    Returns:
        A Matplotlib figure, not tied to pyplot. Save it with its `savefig`.

    Examples:
        >>> from optaxclip import plot
        >>> tx = oc.clip_by_global_norm(1.0)
        >>> state = tx.init(0.0)
        >>> records = [oc.metrics(tx.update(norm, state)[1]) for norm in (0.5, 3.0, 0.7)]
        >>> len(plot.history(records, loss=[2.0, 9.0, 1.5]).axes)
        2
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "optaxclip.plot needs Matplotlib. Run `pip install matplotlib`, or install optaxclip "
            'with its plot extra: `pip install ".[plot]"` in a checkout.'
        ) from error

    chosen = panels.choose(History(records, steps, loss))
    heights = [panel.height for panel in chosen]
    figure = Figure(figsize=(10, 0.6 + sum(heights)), dpi=120, layout="constrained")
    column = figure.subplots(len(chosen), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, panel in zip(column, chosen, strict=True):
        axes.set_title(panel.title, loc="left", fontsize=10)
        panel.draw(axes)
    column[-1].set_xlabel("step")
    column[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure
