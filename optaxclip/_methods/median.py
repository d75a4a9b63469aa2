"""A limit from the running median of the norms, which gives way to high norms that recur."""

from __future__ import annotations

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip import windows
from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import Measurement, Rule, times
from optaxclip._clip.windows import Window
from optaxclip._methods import signal
from optaxclip._methods.signal import SignalState
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.limits import LimitLike

_COMMON = 4  # The count under "auto". Fewer let corrupt batches in.
_CEILING = 100  # Times the median: the most that a count of high norms can raise the limit to.
_WILD_ONES = 2  # Of the norms above that, so many are not counted.


def clip_by_median(
    ratio: ArrayLike | None = 2.0,
    *,
    window: int = 50,
    recurring: int | Literal["auto"] | None = "auto",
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

    One wild norm does not move the limit, and it follows a lasting shift within half a window.
    Zero and non-finite norms are not recorded.

    Args:
        ratio: How far above the median a norm may rise. None for no such limit.
        window: How many norms to keep, as they were before clipping.
        recurring: What becomes of high norms that recur. `"auto"` lets in those that prove to be a
            signal, as the batches with a rare label do, and cuts no others below a norm of 1. A
            count says how many in one window make them ordinary: the limit is then `ratio` times
            the norm of that rank, up to 100 times the median. With None, all are clipped.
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
    length = checks.count(window, "window", 1, checks.LONGEST_WINDOW)
    count: Any = recurring
    if is_auto := isinstance(recurring, str):
        checks.choice(recurring, "recurring", ["auto"])
        count = _COMMON
    elif recurring is not None and (count := checks.integer(recurring, "recurring", 1)) > length:
        raise ValueError(f"`recurring` must be at most `window`, {length}; got {recurring}.")

    def init(groups: int) -> Window | SignalState:
        norms = windows.empty(groups, length)
        return signal.initial(norms) if is_auto else norms

    def update(m: Measurement, state: Any, max_norm: jax.Array) -> tuple[jax.Array, Any]:
        factor, norms = as_float(jnp.inf if ratio is None else ratio), recent_norms(state)
        limit, median = _by_median(norms, factor, count)
        new: Any = windows.push(norms, m.norm, m.norm > 0)
        if is_auto:
            limit, state = signal.raise_limit(state, m, limit, factor, median)
            new = state._replace(norms_state=new)
        return jnp.minimum(limit, max_norm), new

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(init, update), options, max_norm=max_norm)


def recent_norms(rule_state: Any) -> Any:
    """The window in the state of `clip_by_median`. Any other rule's state is returned as it is."""
    return rule_state.norms_state if isinstance(rule_state, SignalState) else rule_state


@functools.partial(jax.jit, static_argnums=2)
def _by_median(norms: Window, ratio: jax.Array, count: int | None) -> tuple[jax.Array, jax.Array]:
    """The limit, and the median."""
    median = windows.lower_median(norms)
    limit = times(ratio, median)
    if count is None:
        return limit, median
    ceiling = _CEILING * median
    wild = (as_float(norms.recent) > ceiling[:, None]).sum(1, jnp.int32)
    high = windows.largest(norms, count - 1 + jnp.minimum(wild, _WILD_ONES))
    raised = jnp.minimum(times(ratio, high), ceiling)
    return jnp.where(high > limit, jnp.maximum(limit, raised), limit), median
