"""Bounding each element of a leaf."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import xla
from optaxclip._base.dtypes import widen


@functools.partial(jax.jit, static_argnums=3)
def clamp(
    leaf: jax.Array, lower: jax.Array | None, upper: jax.Array, zero_nonfinite: bool
) -> jax.Array:
    x = widen(leaf)
    largest = float(jnp.finfo(leaf.dtype).max)

    def representable(bound: jax.Array) -> jax.Array:
        inside = jnp.where(jnp.isinf(bound), bound, jnp.clip(bound, -largest, largest))
        return inside.astype(x.real.dtype)

    upper = representable(upper)
    if jnp.iscomplexobj(x):
        over = jnp.abs(x) > upper
        # Bounded parts give an infinite element a phase, and keep the modulus finite.
        real, imag = (
            jnp.where(over, jnp.clip(p, -largest / 4, largest / 4), 1) for p in (x.real, x.imag)
        )
        modulus, radius = jnp.hypot(real, imag), jnp.where(over, upper, 1)
        result = jnp.where(over, lax.complex(real / modulus * radius, imag / modulus * radius), x)
    else:
        lower = -upper if lower is None else jnp.minimum(representable(lower), upper)
        # A bare minimum or maximum would flush subnormal numbers to zero.
        result = jnp.where((x > upper) | (x < lower), jnp.clip(x, lower, upper), x)
    result = jnp.where(jnp.isnan(upper), upper.astype(x.dtype), result)
    return xla.narrow(
        jnp.where(jnp.isfinite(x), result, 0) if zero_nonfinite else result, leaf.dtype
    )
