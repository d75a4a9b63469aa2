"""Sums of powers of one leaf: the plain one, and two kinds that cannot leave the float range.

The functions that touch a whole leaf are jitted, so that each shape is traced only once. They
call `lax`, since each `jnp` function would be traced again for each shape.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._arrays import mesh, xla
from optaxclip._arrays.routing import Reduction


def real(x: jax.Array, dtype: Any) -> jax.Array:
    return lax.convert_element_type(lax.abs(x) if jnp.iscomplexobj(x) else x, dtype)


def power(x: jax.Array, p: float) -> jax.Array:
    return lax.mul(x, x) if p == 2 else lax.abs(x) if p == 1 else lax.abs(x) ** p


def root(total: jax.Array, p: float) -> jax.Array:
    return jnp.sqrt(total) if p == 2 else total if p == 1 else total ** (1 / p)


def total(x: jax.Array, over: Reduction) -> jax.Array:
    return mesh.psum(lax.expand_dims(lax.reduce_sum(x, over.axes), over.axes), over.across)


def least_sure(dtype: np.dtype) -> float:
    """In a sum below this, terms that were flushed to zero could matter."""
    return 2.0 ** (-9 * jnp.finfo(dtype).maxexp // 16)  # 2**54 times the least float32.


def _shift(dtype: np.dtype) -> float:
    return 2.0 ** (3 * jnp.finfo(dtype).maxexp // 4)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def plain(x: jax.Array, over: Reduction, p: float, dtype: np.dtype) -> jax.Array:
    return total(power(real(xla.apart(x), dtype), p), over)


class InFloat64(NamedTuple):
    """For float32 on a CPU, up to p = 7. Needs x64 while it is traced.

    Like `AtThreeScales`, it gives sums with a last axis of its own, which can be added as they are.
    """

    p: float
    dtype: np.dtype

    @functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
    def of_leaf(self, x: jax.Array, over: Reduction) -> jax.Array:
        return self.of_plain(total(power(real(real(x, self.dtype), "float64"), self.p), over))

    def of_plain(self, sums: jax.Array) -> jax.Array:
        return lax.expand_dims(real(sums, "float64"), [-1])

    def norm(self, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its mantissa and magnitude."""
        norm, shift = root(sums[..., 0], self.p), _shift(self.dtype)
        huge = norm > shift
        magnitude = lax.select(huge, lax.full_like(norm, shift), lax.full_like(norm, 1))
        mantissa = lax.select(huge, norm * (1 / shift), norm)
        return real(mantissa, self.dtype), real(magnitude, self.dtype)


class AtThreeScales(NamedTuple):
    """The leaf scaled up, as it is, and scaled down. Up to p = 2, one of them is in range."""

    p: float
    dtype: np.dtype

    def _scales(self, exponent: float) -> np.ndarray:
        return (_shift(self.dtype) ** (exponent * np.array([1, 0, -1]))).astype(self.dtype)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def of_leaf(self, x: jax.Array, over: Reduction) -> jax.Array:
        def term(x: jax.Array, scale: jax.Array) -> jax.Array:
            return power(lax.mul(real(x, self.dtype), scale), self.p)

        return mesh.psum(xla.sums_at_scales(x, self._scales(1), term, over.axes), over.across)

    def of_plain(self, sums: jax.Array) -> jax.Array:
        half = self._scales(self.p / 2)[None]  # The whole factor is out of range.
        return xla.apart(sums[:, None] * half) * half

    def norm(self, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
        low, middle, high = jnp.unstack(sums, axis=-1)

        def by_range(tiny: Any, fine: Any, huge: Any) -> jax.Array:
            return jnp.where(
                middle < least_sure(self.dtype), tiny, jnp.where(middle < math.inf, fine, huge)
            )

        shift = _shift(self.dtype)
        magnitude = by_range(1 / shift, jnp.ones_like(middle), shift)
        return root(by_range(low, middle, high), self.p), magnitude


Safe = InFloat64 | AtThreeScales


@functools.partial(jax.jit, static_argnums=(0, 2))
def of_bundle(safe: Safe, leaves: tuple[jax.Array, ...], over: tuple[Reduction, ...]) -> jax.Array:
    """The sums of several leaves, added in pairs, which keeps rounding errors small.

    On a mesh, XLA then adds what each device holds first, and sends only the result.
    """
    parts = list(map(safe.of_leaf, leaves, over))
    if len(parts) == 1:
        return parts[0]
    terms = [part.ravel() for part in parts]
    while len(terms) > 1:
        terms = [*map(lax.add, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
    return terms[0].reshape(parts[0].shape)
