"""QK-clip."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._arrays import mesh
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, widen
from optaxclip._base.paths import Path, show
from optaxclip._base.patterns import some_patterns
from optaxclip._engine.counting import counting
from optaxclip._plan import attention
from optaxclip._plan.grouping import GLOBAL, Grouping, Patterns
from optaxclip._plan.leaves import Leaf, Stacked
from optaxclip._plan.limits import Limit, OneLimit
from optaxclip._plan.plan import Plan


class QKClipState(NamedTuple):
    qk_steps: jax.Array


def qk_clip(
    threshold: OneLimit = 100.0,
    *,
    query: Patterns = "query",
    key: Patterns = "key",
    head_axis: int = -2,
    alpha: ArrayLike = 0.5,
    nope_dim: int | None = None,
    stacked: Stacked = None,
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales down the query and key weights of each head whose largest logit is above `threshold`.

    From Kimi K2, arXiv 2507.20534. It goes last in the chain, since it scales the weights as they
    are after the step. Heads that share a key all take the factor of the largest logit among them.
    It has no metrics.

    `update` needs `params` and `max_logits={attention's path: each head's largest softmax input}`,
    with the layers of a stack on leading axes. A logit that is not finite leaves its head alone.

    For the shared options, see `help(optaxclip)`.

    Args:
        threshold: The largest logit allowed.
        query: Patterns for the query projections, matched against paths without layer numbers. An
            attention is the nearest node that holds a query and a key.
        key: The same for the key projections.
        head_axis: The axis of heads in one layer's kernel: -2 for `(in, heads, dim)`, -1 for
            `(in, heads * dim)` and 0 for `(heads * dim, in)`.
        alpha: The query takes the factor to this power, and the key the rest.
        nope_dim: For latent attention, how many of a head's features are not rotary. The query's
            others take the whole factor, and the key's others, which are values, none.
        specs: Needed only if it splits the heads or the layers. `max_logits` still has them all.

    Examples:
        >>> params = {"attention": {"query": jnp.full((2, 1), 2.0), "key": jnp.full((2, 1), 2.0)}}
        >>> tx, logits = oc.qk_clip(100.0), {"attention": jnp.array([400.0, 50.0])}
        >>> zeros = optax.tree.zeros_like(params)
        >>> updates, state = tx.update(zeros, tx.init(params), params, max_logits=logits)
        >>> print(optax.apply_updates(params, updates)["attention"]["query"].ravel())
        [1. 2.]
    """
    limit = Limit(threshold, "threshold")
    limit.require_single("it is the same for every head")
    if not limit.is_scheduled:
        checks.ratio(threshold, "threshold")
    queries, keys = some_patterns(query, "query", "patterns"), some_patterns(key, "key", "patterns")
    axis = checks.integer(head_axis, "head_axis")
    checks.in_range(alpha, "alpha", 0, 1)
    plain = None if nope_dim is None else checks.integer(nope_dim, "nope_dim", 1)
    grouping = Grouping(GLOBAL, stacked, None, None, specs)

    def find(tree: Any) -> tuple[Plan, dict[Path, attention.Attention]]:
        plan = grouping.plan(tree)
        return plan, attention.find(plan, queries, keys, axis)

    def apply(updates: Any, step: jax.Array | None, params: Any, extra: dict[str, Any]) -> Any:
        plan, found = find(updates)
        if not plan.groups:
            return updates
        logits = attention.pair_logits(found, extra.get("max_logits"))
        most, factors = as_float(limit.at(step)[0]).reshape(()), {}
        plan = plan.only(i for one in found.values() for i in (*one.query.axes, *one.key.axes))
        steps = plan.take(updates, measured=False)
        for path, one in found.items():
            heads, shared = attention.count_heads(path, one, logits[path], plain is not None)
            peak = lax.stop_gradient(jnp.where(jnp.isfinite(logits[path]), logits[path], 0))
            peak = mesh.pmax(mesh.replicated(peak), mesh.to_agree(peak, steps, plan.mesh_axes))
            peak = peak.reshape(*one.stack_shape, shared, heads // shared).max(-1)
            gamma = jnp.where(peak > most, most, 1) / jnp.where(peak > most, peak, 1)
            sides = (one.query, heads, alpha, 1), (one.key, shared, 1 - alpha, 0)
            for side, count, power, rest in sides:
                for position, at in side.axes.items():
                    leaf = plan.leaves[position]
                    powers = jnp.where(_is_plain(leaf, at, count, plain), as_float(power), rest)
                    factors[position] = _by_head(gamma, leaf, at) ** powers
        weights = plan.take_params(params, steps, measured=False)
        return plan.put(updates, list(map(_scaled, plan.chosen, steps, weights, factors.values())))

    return counting(find, apply, [limit], QKClipState)


def _by_head(gamma: jax.Array, leaf: Leaf, axis: int) -> jax.Array:
    """With the leaf's rank, and each key head's factor repeated over its stretch of `axis`."""
    axes, length = (*leaf.layer_axes, axis), leaf.shape[axis]
    spread = gamma[..., np.arange(length) * gamma.shape[-1] // length].transpose(np.argsort(axes))
    return lax.expand_dims(spread, [i for i in range(len(leaf.shape)) if i not in axes])


def _is_plain(leaf: Leaf, axis: int, heads: int, nope_dim: int | None) -> np.ndarray:
    """Which features are not rotary. They lie in blocks along the heads' `axis`, or on the last."""
    if nope_dim is None:
        return np.ones((1,) * len(leaf.shape), bool)
    along = axis if leaf.shape[axis] > heads else leaf.own_axes[-1]
    if nope_dim > (width := leaf.shape[along] // (heads if along == axis else 1)):
        raise ValueError(f"`nope_dim` is {nope_dim}, but a head of {show(leaf.path)} has {width}.")
    shape = [-1 if i == along else 1 for i in range(len(leaf.shape))]
    return (np.arange(leaf.shape[along]) % width < nope_dim).reshape(shape)


def _scaled(leaf: Leaf, update: jax.Array, weight: jax.Array, factor: jax.Array) -> jax.Array:
    split = tuple(() if n == 1 else leaf.split_at(i) for i, n in enumerate(factor.shape))
    u = widen(update)
    f = mesh.sharded_like(mesh.own_piece(factor, split).astype(u.dtype), u)
    scaled = f * u + (f - 1) * weight.astype(u.dtype)  # With the weight, `f * (weight + u)`.
    return jnp.where(f == 1, update, scaled.astype(update.dtype))
