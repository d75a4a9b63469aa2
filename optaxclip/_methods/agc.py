"""Adaptive gradient clipping: a limit in proportion to the weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._arrays import mesh
from optaxclip._arrays.norms import Norm, measure, pool
from optaxclip._arrays.rescale import Verdict, judge, rescale
from optaxclip._arrays.routing import Groups, Reduction, Units
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float
from optaxclip._engine import clip_state
from optaxclip._engine.clip_state import ClipState
from optaxclip._engine.driver import Measurement, Ord, clipper
from optaxclip._plan.grouping import LEAF, UNIT, Grouping, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.selection import Selector
from optaxclip._plan.units import Axis, UnitAxes


def adaptive_grad_clip(
    clipping: LimitLike = 0.01,
    eps: ArrayLike = 1e-3,
    axis: Axis = None,
    *,
    per: Per = UNIT,
    layout: str = "out_last",
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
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
            PyTorch) spans all but axis 0.

    Examples:
        >>> params = {"body": jnp.array([[2.0, 8.0], [0.0, 0.0]]), "head": jnp.ones(1)}
        >>> grads = {"body": jnp.array([[4.0, 4.0], [0.0, 0.0]]), "head": jnp.array([9.0])}
        >>> tx = oc.adaptive_grad_clip(0.5, exclude="head")
        >>> clipped, state = tx.update(grads, tx.init(params), params)
        >>> print(clipped["body"][0], clipped["head"])
        [1. 4.] [9.]
    """
    limit = Limit(clipping, "clipping")
    checks.in_range(eps, "eps", 0)
    units = UnitAxes(axis, layout)
    grouping = Grouping(LEAF if per is UNIT else per, stacked, include, exclude, specs)
    if per is UNIT:
        return _unitwise(limit, eps, units, grouping, checks.order(ord), nonfinite, name)
    if axis is not None:
        raise ValueError(f"`axis` describes units, but `per` is {per!r}. Leave one of them out.")

    def rule(m: Measurement) -> jax.Array:
        return _limit(m.extra["clipping"], m.param_norm, eps)

    return clipper(rule, grouping, ord, nonfinite, name, limit)


def _limit(clipping: jax.Array, weight: jax.Array, eps: ArrayLike) -> jax.Array:
    unlimited = jnp.isinf(clipping)
    limit = jnp.where(unlimited, 1, clipping) * jnp.maximum(as_float(weight), as_float(eps))
    return jnp.where(unlimited, jnp.inf, limit)


def _unitwise(
    limit: Limit,
    eps: ArrayLike,
    units: UnitAxes,
    grouping: Grouping,
    p: float,
    nonfinite: str,
    name: str,
) -> optax.GradientTransformationExtraArgs:
    zero = checks.nonfinite_is_zero(nonfinite)
    checks.metric_name(name)

    def init(params: Any) -> ClipState:
        plan = grouping.plan(params)
        limit.check(plan)
        units.reductions(plan)
        return clip_state.initial(name, grouping, plan, has_limit=False)

    def update(
        updates: Any, state: ClipState, params: Any = None, **extra: Any
    ) -> tuple[Any, ClipState]:
        plan = grouping.plan(updates)
        clip_state.check(state, plan, has_limit=False)
        if not plan.groups:
            return updates, state
        grads = plan.take(updates)
        weights = plan.take_params(params, grads)
        layout = units.layout(plan, grads, weights)
        clipping = limit.per_group(plan, state.calls)
        clipped, (before, after, spoiled, share) = _clip_units(
            grads, weights, clipping, eps, layout, plan.layout, p, zero
        )
        state = clip_state.record(
            state,
            norm_before=before,
            norm_after=after,
            limit=None,
            finite=spoiled == 0,
            clipped=share,
        )
        return plan.put(updates, clipped), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _clip_units(
    grads: list[jax.Array],
    weights: list[jax.Array],
    clipping: jax.Array,
    eps: ArrayLike,
    units: Units,
    leaves: Groups,
    p: float,
    zero: bool,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The clipped gradients, and `_summarize`'s figures for each leaf or layer."""
    norms, sizes = measure(grads, units, p), measure(weights, units, p)
    ratios = units.stack(_by_leaf(clipping, leaves))
    factors, summaries = [], []
    for batch, norm, size, ratio in zip(units.batches, norms, sizes, ratios, strict=True):
        verdict = judge(norm, _limit(ratio, size.value, eps), zero)
        factors.append(verdict.factors)
        unit, leaf = units.reductions[batch[0]], leaves.reductions[batch[0]]
        between_units = Reduction(
            tuple(axis + 1 for axis in leaf.axes),
            tuple(axis for axis in leaf.across if axis not in unit.across),
        )
        summaries.append(_summarize(*lax.stop_gradient((norm, verdict)), between_units, p))
    report = leaves.collect(units.spread_results(summaries), lambda rows: [r[:, 0] for r in rows])
    return leaves.restore_left_out(rescale(grads, factors, units, zero), grads), report[0]


def _by_leaf(vector: jax.Array, leaves: Groups) -> list[jax.Array]:
    spread = zip(leaves.spread(vector, 1), leaves.slots, strict=True)
    return [lax.broadcast_to_rank(x, slot.rank) for x, slot in spread]


def _summarize(norm: Norm, verdict: Verdict, over: Reduction, p: float) -> list[jax.Array]:
    """Each leaf's norm before and after, and the shares of its units spoiled and clipped."""

    def share(flags: jax.Array) -> jax.Array:
        count = max(math.prod(flags.shape[axis] for axis in over.axes), 1)
        return mesh.pmean(as_float(flags).sum(over.axes, keepdims=True) / count, over.across)

    before, after = pool(norm, over, p), pool(Norm.of(verdict.norm_after), over, p)
    return [before.value, after.value, share(~verdict.finite), share(verdict.clipped)]
