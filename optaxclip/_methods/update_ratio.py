"""The update cap: a limit on the optimizer's step, in proportion to the weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import Measurement, Rule, times
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.limits import LimitLike


class UpdateRatioState(NamedTuple):
    """At the latest finite step."""

    weight_norm: jax.Array
    floored_norm: jax.Array  # The divisor of the metric `ratio`.
    step_norm: jax.Array  # Of the update, after clipping.

    @classmethod
    def zeros(cls, groups: int) -> UpdateRatioState:
        return cls(*jnp.zeros((3, groups)))


def clip_by_update_ratio(
    max_ratio: LimitLike = 0.01,
    *,
    min_param_norm: ArrayLike = 1.0,
    allow_growth: bool = False,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "update",
) -> optax.GradientTransformationExtraArgs:
    """Clips each group's update to `max_ratio * max(norm of its weights, min_param_norm)`.

    It goes after the optimizer, and `update` needs `params`. It does not suit an optimizer that
    assumes its steps are taken whole: schedule-free, lookahead, or one with a line search.

    Args:
        max_ratio: The largest ratio of update norm, learning rate included, to weight norm.
        min_param_norm: The least weight norm, so that weights that start at zero can move.
        allow_growth: Whether to add to the limit whatever the weights' norm grew by in the
            previous step. Weights that head straight outward then gather speed. Those of a
            network mostly turn, and gain little.

    Examples:
        >>> params = jnp.array([30.0, 40.0])
        >>> tx = optax.chain(optax.sgd(1.0), oc.clip_by_update_ratio(0.01))
        >>> updates, state = tx.update(jnp.array([0.0, 25.0]), tx.init(params), params)
        >>> print(f"{updates[1]:.2f} {oc.metrics(state)['update/ratio']:.2f}")
        -0.50 0.50
    """
    checks.in_range(min_param_norm, "min_param_norm", 0)
    checks.choice(allow_growth, "allow_growth", (True, False))

    def update(m: Measurement, last: Any, max_ratio: jax.Array) -> tuple[jax.Array, Any]:
        return ratio_limit(m.norm, m.param_norm, last, max_ratio, min_param_norm, allow_growth)

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    rule = Rule(UpdateRatioState.zeros, update)
    return clipper(rule, options, only_reports=not allow_growth, max_ratio=max_ratio)


def ratio_limit(
    norm: jax.Array,
    weights: jax.Array,
    last: UpdateRatioState,
    max_ratio: jax.Array,
    min_param_norm: ArrayLike,
    allow_growth: bool,
) -> tuple[jax.Array, UpdateRatioState]:
    """From the norms of the update and of the weights."""
    floored = jnp.maximum(weights, as_float(min_param_norm))
    limit = times(max_ratio, floored)
    if allow_growth:  # More growth than the last step explains has another cause.
        growth = weights - as_float(last.weight_norm)
        limit += jnp.where(growth > 0, jnp.minimum(growth, as_float(last.step_norm)), 0)
    return limit, UpdateRatioState(weights, floored, jnp.minimum(norm, limit))
