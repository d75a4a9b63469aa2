"""AutoClip."""

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from optaxclip import _checks, _window
from optaxclip._engine import Measurement, Ord, Rule, clipper
from optaxclip._grouping import GLOBAL, Grouping, Per
from optaxclip._leaves import Stacked
from optaxclip._selection import Selector
from optaxclip._window import Window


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
    nonfinite: str = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips to a percentile of the recent norms, taken before clipping.

    From Seetharaman et al. 2020, arXiv 2007.14469. The paper keeps all history, so the two agree
    for the first `window` steps.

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
    _checks.in_range(percentile, "percentile", 0, 100)
    _checks.choice(include_current, "include_current", (True, False))
    length = _checks.integer(window, "window", 1)

    def update(m: Measurement, before: Window) -> tuple[jax.Array, Window]:
        after = _window.push(before, m.norm, m.norm > 0)
        return _window.percentile(after if include_current else before, percentile), after

    rule = Rule(lambda groups: _window.empty(groups, length), update)
    return clipper(rule, Grouping(per, stacked, include, exclude, specs), ord, nonfinite, name)
