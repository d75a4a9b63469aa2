"""Scaling leaves down to their limits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxclip._arrays.norms import Norm, measure
from optaxclip._arrays.routing import Groups, Layout
from optaxclip._base.dtypes import narrow, widen

Factors = tuple[jax.Array, jax.Array]  # See `judge`.


class Verdict(NamedTuple):
    """What clipping does to each group or unit."""

    factors: Factors
    finite: jax.Array
    clipped: jax.Array
    norm_after: jax.Array


def clip_leaves(
    leaves: Sequence[jax.Array], limits: jax.Array, layout: Groups, p: float, zero: bool
) -> tuple[list[jax.Array], Norm, Verdict]:
    """Measures and rescales, for limits that do not depend on the norms."""
    (norm,) = measure(leaves, layout, p)
    verdict = judge(norm, limits, zero)
    return rescale(leaves, [verdict.factors], layout, zero), norm, verdict


@functools.partial(jax.jit, static_argnums=2)
def judge(norm: Norm, limit: jax.Array, zero: bool) -> Verdict:
    """Compares norms with limits. A NaN limit is treated as a non-finite gradient is.

    `limit / norm` may be too small for a float while the clipped gradient is not, so the ratio
    comes as two factors. The first is 1 except in that case, when both are its square root.
    """
    limit = jnp.where(limit < 0, 0, limit).astype(norm.amount.dtype)
    finite = norm.finite & ~jnp.isnan(limit)
    clipped = finite & (norm.value > limit)

    # Unused entries are set to 1 before each division and root, to keep derivatives finite.
    def only(mask: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(mask, x, 1)

    ratio = only(clipped, limit) / only(clipped, norm.value)
    far = (ratio < 2.0**26 * jnp.finfo(ratio.dtype).tiny) & (limit > 0)
    top, amount, unit = (jnp.sqrt(only(far, x)) for x in (limit, *norm))
    root = top / (amount * unit)
    spoiled = 0 if zero else jnp.where(finite, 0, norm.amount + limit) * 0  # NaN, as inf * 0 is.
    second = jnp.where(finite, jnp.where(far, root, ratio), spoiled)
    norm_after = jnp.where(finite, jnp.minimum(norm.value, limit), spoiled)
    return Verdict((root, second), finite, clipped, norm_after)


@functools.partial(jax.jit, static_argnums=(2, 3))
def rescale(
    leaves: Sequence[jax.Array], factors: Sequence[Factors], layout: Layout, zero: bool
) -> list[jax.Array]:
    pairs = zip(leaves, layout.spread_results(factors), strict=True)
    return [_multiply(leaf, factor, zero) for leaf, factor in pairs]


@functools.partial(jax.jit, static_argnums=2)
def _multiply(leaf: jax.Array, factors: Factors, zero: bool) -> jax.Array:
    """Cheap enough for XLA to repeat inside the optimizer's kernels, so no copy is stored."""
    x = widen(leaf)
    first, second = factors
    # Multiplying by 1 would flush subnormal numbers to zero.
    x = jnp.where(second == 1, x, x * first.astype(x.dtype) * second.astype(x.dtype))
    return narrow(jnp.where(second == 0, 0, x) if zero else x, leaf.dtype)
