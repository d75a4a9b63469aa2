"""Clipping each element on its own."""

from __future__ import annotations

from typing import Any

import optax

from optaxclip._clip.elementwise import Bounds, counting
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Selector, Stacked
from optaxclip._tree.limits import Limit, LimitLike


def clip_by_value(
    max_value: LimitLike,
    *,
    min_value: LimitLike = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Clamps each element. It measures nothing, so it costs no extra pass and has no metrics.

    Args:
        max_value: The upper bound. A dict gives bounds by leaf, and an array broadcasts against
            each leaf. A complex element has its modulus bounded and keeps its phase.
        min_value: The lower bound; `-max_value` by default.
        nonfinite: `"propagate"` clamps Inf and passes NaN. `"zero"` zeroes both.
        specs: Needed only if it splits the layer axis of a stack.

    Examples:
        >>> grads = jnp.array([-3.0, 0.25, 3.0])
        >>> tx = oc.clip_by_value(1.0, min_value=-2.0)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-2.    0.25  1.  ]
    """
    options = Options(GLOBAL, None, stacked, include, exclude, nonfinite, specs)
    return _transformation(Bounds(Limit(max_value, "max_value"), min_value, options))


def clip(
    max_delta: LimitLike,
    *,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Clamps each element to `[-max_delta, max_delta]`: `clip_by_value` under Optax's name.

    Args:
        max_delta: The largest absolute value.

    Examples:
        >>> grads = jnp.array([-3.0, 0.5])
        >>> tx = oc.clip(1.0)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-1.   0.5]
    """
    options = Options(GLOBAL, None, stacked, include, exclude, nonfinite, specs)
    return _transformation(Bounds(Limit(max_delta, "max_delta"), None, options))


def _transformation(bounds: Bounds) -> optax.GradientTransformationExtraArgs:
    return counting(bounds.check, lambda tree, step, *_: bounds.clamp(tree, step), bounds.limits)
