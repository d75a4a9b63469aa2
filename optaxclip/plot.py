"""Pictures of what the clippers did. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from optaxclip._report import drawing, extras, panels
from optaxclip._report.records import History
from optaxclip._report.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["history"]


def history(
    records: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    *,
    steps: Any = None,
    loss: Any = None,
    report: Report | None = None,
) -> Figure:
    """Draws norms against limits over time, with clipped, skipped and non-finite steps marked.

    Each clipper, cap and monitor gets a panel for each group. With more than three groups it gets
    a heat map of each norm over its group's median, which names the worst spike and the first NaN.
    The brake's factor and rewind's pace share a panel, and each rewind is a line through all. If
    most of the run is not finite to its end, only the start of that is drawn.

    Args:
        records: One `oc.metrics` dict for each step, or one dict of arrays with the steps on the
            last axis, as `lax.scan` returns. Axes in front of that, from `vmap`, are runs, and are
            drawn together. Other keys are ignored.
        steps: The step of each record, if they were not taken at 0, 1, 2 and so on.
        loss: A loss for each record, shaped like the metrics, or its key in `records`.
        report: The run's `oc.report`. Each finding that has a call is marked there.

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
    matplotlib = extras.require("matplotlib.figure", "plot")
    if not isinstance(report, Report | None):
        raise TypeError(f"`report` must be what oc.report returns, got a {type(report).__name__}.")
    run = History(records, steps, loss)
    chosen = panels.choose(run)
    heights = [panel.height for panel in chosen]
    figure = matplotlib.Figure(figsize=(10, 0.6 + sum(heights)), dpi=120, layout="constrained")
    column = figure.subplots(len(chosen), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, panel in zip(column, chosen, strict=True):
        axes.set_title(drawing.literal(panel.title), loc="left", fontsize=10)
        panel.draw(axes)
    drawing.marks(run, panels.marks(run, report.findings if report else ()), list(column))
    rest = f" (the run stays NaN or Inf to its last, {run.last_step})"
    column[-1].set_xlabel(f"step{rest}" if run.last_step > run.steps[-1] else "step")
    column[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure
