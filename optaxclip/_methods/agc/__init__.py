"""Adaptive gradient clipping: a limit in proportion to the weights, for each unit."""

from __future__ import annotations

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip.driver import EACH_GROUP, clipper
from optaxclip._clip.rule import Measurement, stateless, times
from optaxclip._methods.agc import units
from optaxclip._norms.routing import Reduction
from optaxclip._tree import checks
from optaxclip._tree.axes import Axis, InputAxes
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import LEAF, UNIT, Nonfinite, Options, Ord, Per, Selector
from optaxclip._tree.leaves import Leaf, Stacked
from optaxclip._tree.limits import LimitLike
from optaxclip._tree.plan import Plan

Layout = Literal["out_last", "out_first"]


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
    checks.word(layout, "layout", Layout)
    inputs = InputAxes(axis)
    groups = LEAF if per is UNIT else per  # Units are reported by leaf.
    options = Options(groups, ord, stacked, include, exclude, nonfinite, specs, name)
    if per is not UNIT and axis is not None:
        raise ValueError(f"`axis` describes units, but `per` is {per!r}. Leave one of them out.")

    def rule(m: Measurement, clipping: jax.Array) -> jax.Array:
        return _limit(clipping, m.param_norm, eps)

    def reductions(plan: Plan) -> tuple[Reduction, ...]:
        axes = inputs.by_leaf(plan, functools.partial(_by_layout, layout))
        return tuple(map(Reduction.of, plan.chosen, axes))

    scope = units.each_unit(reductions) if per is UNIT else EACH_GROUP
    return clipper(stateless(rule), options, scope, clipping=clipping)


@jax.jit
def _limit(clipping: jax.Array, param_norm: jax.Array, eps: ArrayLike) -> jax.Array:
    return times(clipping, jnp.maximum(param_norm, as_float(eps)))


def _by_layout(layout: Layout, leaf: Leaf) -> tuple[int, ...]:
    own = leaf.own_axes
    if len(own) <= 1:
        return own
    if layout == "out_first":
        return own if _is_padded_bias(leaf) else own[1:]
    if sum(length > 1 for length in leaf.layer_shape) <= 1:
        return own
    return own[:1] if len(own) <= 3 else own[:-1]


def _is_padded_bias(leaf: Leaf) -> bool:
    """Equinox gives a convolution's bias the shape (out, 1, ...), which a weight can have too."""
    name, rest = leaf.path[-1:], leaf.layer_shape[1:]
    return set(rest) == {1} and (name == ("bias",) or (len(rest) > 1 and name != ("weight",)))
