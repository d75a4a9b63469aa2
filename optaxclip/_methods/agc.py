"""Adaptive gradient clipping: a limit in proportion to the weights."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._base.dtypes import as_float
from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import Measurement, stateless, times
from optaxclip._engine.unit_view import each_unit
from optaxclip._engine.view import EACH_GROUP
from optaxclip._plan.grouping import LEAF, UNIT, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector
from optaxclip._plan.units import Axis, Layout, UnitAxes


def adaptive_grad_clip(
    clipping: LimitLike = 0.01,
    eps: ArrayLike = 1e-3,
    axis: Axis = None,
    *,
    per: Per = UNIT,
    layout: Layout = "out_last",
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each unit's gradient to `clipping * max(norm of its weights, eps)`.

    From Brock et al. 2021, arXiv 2102.06171, who use 0.01 at batch size 4096, larger values at
    smaller batches, and leave the classifier unclipped. `update` needs `params`.

    For the shared options, see `help(optaxclip)`.

    Args:
        clipping: The largest ratio of gradient norm to weight norm.
        eps: The least weight norm, so that weights that start at zero can move.
        axis: The axes that one unit spans, or a `{pattern: axes}` dict for the leaves where
            `layout` is wrong. Scalars and vectors are always one unit.
        per: `oc.UNIT`, or any grouping: `oc.GLOBAL` compares the gradient with the whole model.
        layout: `"out_last"` (Flax) spans axis 0 at ranks 2 and 3, and all but the last axis above
            that; a leaf with at most one axis longer than 1 is one unit. That fits
            `(in, heads, head_dim)`, but a 1-D convolution `(k, in, out)` and an attention output
            `(heads, head_dim, out)` need `axis={pattern: (0, 1)}`. `"out_first"` (Equinox,
            PyTorch) spans all but axis 0; a convolution's bias `(out, 1, ...)` is one unit.

    Examples:
        >>> params = {"body": jnp.array([[2.0, 8.0], [0.0, 0.0]]), "head": jnp.ones(1)}
        >>> grads = {"body": jnp.array([[4.0, 4.0], [0.0, 0.0]]), "head": jnp.array([9.0])}
        >>> tx = oc.adaptive_grad_clip(0.5, exclude="head")
        >>> clipped, state = tx.update(grads, tx.init(params), params)
        >>> print(clipped["body"][0], clipped["head"])
        [1. 4.] [9.]
    """
    checks.in_range(eps, "eps", 0)
    axes = UnitAxes(axis, layout)
    groups = LEAF if per is UNIT else per  # Units are reported by leaf.
    options = Options(groups, ord, stacked, include, exclude, nonfinite, specs, name)
    if per is not UNIT and axis is not None:
        raise ValueError(f"`axis` describes units, but `per` is {per!r}. Leave one of them out.")

    def rule(m: Measurement, clipping: jax.Array) -> jax.Array:
        return _limit(clipping, m.param_norm, eps)

    scope = each_unit(axes, eps) if per is UNIT else EACH_GROUP
    return clipper(stateless(rule), options, scope, clipping=clipping)


@jax.jit
def _limit(clipping: jax.Array, param_norm: jax.Array, eps: ArrayLike) -> jax.Array:
    return times(clipping, jnp.maximum(param_norm, as_float(eps)))
