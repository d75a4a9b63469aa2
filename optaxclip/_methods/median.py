"""Clipping to a multiple of the running median."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._base.dtypes import as_float
from optaxclip._engine import windows
from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import Measurement, Rule, times
from optaxclip._engine.windows import Window
from optaxclip._plan.grouping import GLOBAL, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector


def clip_by_median(
    ratio: ArrayLike | None = 2.0,
    *,
    window: int = 50,
    max_norm: LimitLike = None,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each group to `ratio` times the lower median of its earlier norms.

    The rule has no scale of its own. One wild norm does not move it, and it follows a lasting
    shift within half a window. Zero and non-finite norms are not recorded.

    For the shared options, see `help(optaxclip)`.

    Args:
        ratio: How far above the median a norm may rise. None for no such limit.
        window: How many norms to keep, as they were before clipping.
        max_norm: A fixed limit on top. It is the only one on the first gradient.

    Examples:
        >>> tx = oc.clip_by_median()
        >>> state = tx.init(0.0)
        >>> for norm in (1.0, 3.0, 2.0, 64.0):
        ...     clipped, state = tx.update(norm, state)
        >>> print(clipped)
        4.0
    """
    checks.ratio(ratio, "ratio")
    length = checks.integer(window, "window", 1)

    def init(groups: int) -> Window:
        return windows.empty(groups, length)

    def update(m: Measurement, history: Window, max_norm: jax.Array) -> tuple[jax.Array, Window]:
        limit = times(as_float(jnp.inf if ratio is None else ratio), windows.lower_median(history))
        return jnp.minimum(limit, max_norm), windows.push(history, m.norm, m.norm > 0)

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(init, update), options, max_norm=max_norm)
