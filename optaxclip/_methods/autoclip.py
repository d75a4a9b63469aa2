"""AutoClip."""

from __future__ import annotations

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._engine import windows
from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import Measurement, Rule
from optaxclip._engine.windows import Window
from optaxclip._plan.grouping import GLOBAL, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.selection import Selector


def autoclip(
    percentile: ArrayLike = 10.0,
    *,
    window: int = 1000,
    include_current: bool = True,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips to a percentile of the recent norms, taken before clipping.

    From Seetharaman et al. 2020, arXiv 2007.14469. The paper keeps all history, so the two agree
    for the first `window` steps.

    For the shared options, see `help(optaxclip)`.

    Args:
        percentile: From 0 to 100. At 10, about nine steps in ten are clipped.
        window: How many norms to keep.
        include_current: Whether this step's norm counts. If not, the first step has no limit.

    Examples:
        >>> tx = oc.autoclip(50.0)
        >>> state = tx.init(0.0)
        >>> for norm in (1.0, 2.0, 64.0):
        ...     clipped, state = tx.update(norm, state)
        >>> print(clipped)
        2.0
    """
    checks.in_range(percentile, "percentile", 0, 100)
    checks.choice(include_current, "include_current", (True, False))
    length = checks.integer(window, "window", 1)

    def init(groups: int) -> Window:
        return windows.empty(groups, length)

    def update(m: Measurement, before: Window) -> tuple[jax.Array, Window]:
        after = windows.push(before, m.norm, m.norm > 0)
        return windows.percentile(after if include_current else before, percentile), after

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(init, update), options)
