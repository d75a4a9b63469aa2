"""Bounding singular values without an SVD."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import mesh
from optaxclip._arrays.roots import safe_sqrt

_EACH: dict[str, Any] = {"axis": (-2, -1), "keepdims": True}
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@functools.partial(jax.jit, static_argnums=(2, 3))
def soft_clip(x: jax.Array, limit: jax.Array, steps: int, zero_nonfinite: bool) -> jax.Array:
    """`(I + X Xᵀ / limit²)^(-1/2) X` for each matrix on the last two axes, by Newton-Schulz."""
    if x.shape[-2] > x.shape[-1]:
        return soft_clip(x.mT, limit, steps, zero_nonfinite).mT
    info, whole = jnp.finfo(x.dtype), jnp.isfinite(x).all(**_EACH)
    limit = mesh.sharded_like(limit.astype(info.dtype), whole)
    finite = whole & ~jnp.isnan(limit)
    x = jnp.where(finite, x, 0)

    # In units of the limit or of the largest element, whichever is larger, no square overflows.
    peak = jnp.clip(lax.stop_gradient(jnp.abs(x)).max(**_EACH), info.tiny, 1 / info.tiny)
    under = peak <= limit
    scaled = x / jnp.where(under, limit, peak).astype(x.dtype)
    bounded = jnp.where(under, 1, limit)
    gram = _matmul(scaled, scaled.conj().mT)
    sizes = jnp.abs(gram)
    top = jnp.minimum(sizes.sum(-1, keepdims=True).max(**_EACH), safe_sqrt((sizes**2).sum(**_EACH)))
    # Rounding gives `gram` slightly negative eigenvalues, from which the iteration would diverge.
    shift = jnp.maximum(jnp.where(under, 1, bounded / peak) ** 2, 32 * info.eps * top + info.tiny)
    eye = jnp.zeros_like(gram) + lax.broadcast_to_rank(jnp.eye(x.shape[-2], dtype=x.dtype), x.ndim)

    def refine(_: int, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        root, inverse = pair
        change = (3 * eye - _matmul(inverse, root)) / 2
        return _matmul(root, change), _matmul(change, inverse)

    total = jnp.maximum(shift + top, 1).astype(x.dtype)  # Below 1 only if all is zero.
    start = (shift.astype(x.dtype) * eye + gram) / total
    _, inverse = lax.fori_loop(0, steps, refine, (start, eye))
    shrunk = jnp.where(under, x, scaled * bounded.astype(x.dtype)) / jnp.sqrt(total)
    result = jnp.where(jnp.isinf(limit), x, _matmul(inverse, shrunk))
    return jnp.where(finite, result, 0 if zero_nonfinite else jnp.nan)
