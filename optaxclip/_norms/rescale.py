"""Scaling leaves down to their limits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._compat import xla
from optaxclip._norms.routing import GroupRouting, Routing
from optaxclip._norms.sums import Norm
from optaxclip._tree import mesh
from optaxclip._tree.floats import widen


class Verdict(NamedTuple):
    """What clipping does to each group, unit or example."""

    norm: Norm
    limit: jax.Array
    factor: jax.Array  # See `judge`.
    finite: jax.Array
    clipped: jax.Array
    norm_after: jax.Array


@functools.partial(jax.jit, static_argnums=2)
def judge(norm: Norm, limit: jax.Array, zero_nonfinite: bool) -> Verdict:
    """Compares norms with limits. A NaN limit is treated as a non-finite gradient is.

    `limit / norm` may be too small for a float while the clipped gradient is not, and the
    factor is then minus its square root, to be applied twice.
    """
    given = jnp.where(limit < 0, 0, limit)
    limit = given.astype(norm.mantissa.dtype)
    finite = norm.finite & ~jnp.isnan(limit)
    clipped = finite & (norm.value > limit)

    # Unused entries are set to 1 before each division and root, to keep derivatives finite.
    def only(mask: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(mask, x, 1)

    ratio = only(clipped, limit) / only(clipped, norm.value)
    far = (ratio < 2.0**26 * jnp.finfo(ratio.dtype).tiny) & (limit > 0)
    top, mantissa, magnitude = (jnp.sqrt(only(far, x)) for x in (limit, *norm))
    root = top / (mantissa * magnitude)
    # To propagate, the factor is NaN, as inf * 0 is.
    spoiled = 0 if zero_nonfinite else jnp.where(finite, 0, norm.mantissa + limit) * 0
    factor = jnp.where(finite, jnp.where(far, -root, ratio), spoiled)
    norm_after = jnp.where(finite, jnp.minimum(norm.value, limit), spoiled)
    return Verdict(norm, given, factor, finite, clipped, norm_after)


@functools.partial(jax.jit, static_argnums=(2, 3))
def rescale(
    leaves: Sequence[jax.Array],
    factors: Sequence[jax.Array],
    routing: Routing,
    zero_nonfinite: bool,
) -> list[jax.Array]:
    if isinstance(routing, GroupRouting):  # Or XLA would compile `_steps` into each leaf's kernels.
        by_leaf = routing.spread(_steps(*factors), 1)
    else:
        by_leaf = list(map(_steps, routing.spread_batches(factors)))
    return [_multiply(*pair, zero_nonfinite) for pair in zip(leaves, by_leaf, strict=True)]


@jax.jit
def _steps(factor: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether to leave the leaf alone, and what else to multiply it by in turn."""
    return factor == 1, jnp.where(factor < 0, factor, 1), factor


@functools.partial(jax.jit, static_argnums=2)
def _multiply(leaf: jax.Array, steps: tuple[jax.Array, ...], zero_nonfinite: bool) -> jax.Array:
    """Cheap enough for XLA to repeat inside the optimizer's kernels, so no copy is stored."""
    x = widen(leaf)
    keep, first, second = (mesh.sharded_like(step, x) for step in steps)
    # Multiplying by 1 would flush subnormal numbers to zero.
    choose = jnp.where if keep.ndim else lax.select  # The first adds a call for XLA to inline.
    x = choose(keep, x, lax.mul(lax.mul(x, first.astype(x.dtype)), second.astype(x.dtype)))
    return xla.narrow(jnp.where(second == 0, 0, x) if zero_nonfinite else x, leaf.dtype)
