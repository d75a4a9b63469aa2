"""Roots and quotients that hold at the ends of the float range."""

import jax
import jax.numpy as jnp


def safe_sqrt(x: jax.Array) -> jax.Array:
    """A square root whose derivative at zero is zero."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def safe_hypot(x: jax.Array, y: jax.Array) -> jax.Array:
    """`jnp.hypot`, with a derivative of zero at the origin."""
    origin = (x == 0) & (y == 0)
    return jnp.where(origin, 0, jnp.hypot(jnp.where(origin, 1, x), y))


def quotient(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """`x / divisor`. XLA may multiply by the reciprocal, which above 8.5e37 is flushed to zero."""
    shrink = jnp.where(divisor > 1 / jnp.finfo(divisor.dtype).tiny, 0.25, jnp.ones_like(divisor))
    return x * shrink / (divisor * shrink)
