"""Clipping to a rolling mean and standard deviation."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._base.dtypes import as_float
from optaxclip._engine import windows
from optaxclip._engine.averages import tiny_std
from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import Measurement, Rule
from optaxclip._engine.windows import Window
from optaxclip._plan.grouping import GLOBAL, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.selection import Selector


def clip_by_rolling_std(
    sigma: ArrayLike = 3.0,
    *,
    window: int = 128,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips to `mean + sigma * std` of the earlier norms, as Levanter does.

    `std` is at least 1e-6, or 1e-5 of the mean if that is less.

    For the shared options, see `help(optaxclip)`.

    Args:
        sigma: How many population standard deviations a norm may lie above the mean.
        window: How many norms to keep. There is no limit until `max(2, window // 2)` exist.

    Examples:
        >>> tx = oc.clip_by_rolling_std(2.0, window=4)
        >>> state = tx.init(0.0)
        >>> for norm in (1.0, 2.0, 64.0):
        ...     clipped, state = tx.update(norm, state)
        >>> print(clipped)
        2.5
    """
    checks.in_range(sigma, "sigma", 0)
    length = checks.integer(window, "window", 2)

    def init(groups: int) -> Window:
        return windows.empty(groups, length)

    def update(m: Measurement, history: Window) -> tuple[jax.Array, Window]:
        mean, std = windows.mean_and_std(history, ddof=0)
        limit = mean + as_float(sigma) * jnp.maximum(std, tiny_std(mean))
        ready = history.filled >= max(2, length // 2)
        return jnp.where(ready, limit, jnp.inf), windows.push(history, m.norm, m.norm > 0)

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(init, update), options)
