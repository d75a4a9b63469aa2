"""Limits from a window of recent norms: a percentile (AutoClip), or their spread."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip import windows
from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import Measurement, Rule, tiny_std
from optaxclip._clip.windows import Window
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked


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
    length = checks.count(window, "window", 1, checks.LONGEST_WINDOW)

    def update(m: Measurement, before: Window) -> tuple[jax.Array, Window]:
        after = windows.push(before, m.norm, m.norm > 0)
        return windows.percentile(after if include_current else before, percentile), after

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(lambda n: windows.empty(n, length), update), options)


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
    length = checks.count(window, "window", 2, checks.LONGEST_WINDOW)

    def update(m: Measurement, history: Window) -> tuple[jax.Array, Window]:
        mean, std = windows.mean_and_std(history, ddof=0)
        limit = mean + as_float(sigma) * jnp.maximum(std, tiny_std(mean))
        ready = history.filled >= max(2, length // 2)
        return jnp.where(ready, limit, jnp.inf), windows.push(history, m.norm, m.norm > 0)

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(lambda n: windows.empty(n, length), update), options)
