"""Which leaves are clipped, and the precision they are worked on in."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def is_inexact(leaf: Any) -> bool:
    """False for integers, booleans, `float0`, PRNG keys and anything that is not an array."""
    if isinstance(leaf, float | complex):
        return True
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def widest_real(leaves: Iterable[jax.Array]) -> np.dtype:
    """float64 if any leaf has that precision, and otherwise float32."""
    double = any(jnp.finfo(leaf.dtype).bits > 32 for leaf in leaves)
    return np.dtype(np.float64 if double else np.float32)


def widen(leaf: Any) -> jax.Array:
    """The leaf in at least float32."""
    array = jnp.asarray(leaf)
    return array if jnp.iscomplexobj(array) else array.astype(widest_real([array]))


def narrow(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """`array.astype(dtype)`, in a form that XLA fuses into the optimizer."""
    if dtype == jnp.bfloat16:
        return _to_bfloat16(array)
    return array.astype(dtype)


@jax.custom_jvp
def _to_bfloat16(array: jax.Array) -> jax.Array:
    # XLA's CPU backend rates this conversion too costly to repeat in each of Adam's kernels, and
    # stores a copy of the gradients instead. It does repeat the same rounding spelled with bits.
    def with_bits(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(lax.reduce_precision(x, 8, 7), jnp.uint32)
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)

    return lax.platform_dependent(array, cpu=with_bits, default=lambda x: x.astype(jnp.bfloat16))


_to_bfloat16.defjvps(lambda tangent, _, __: tangent.astype(jnp.bfloat16))


def as_float(value: Any) -> jax.Array:
    """`value` in the dtype of limits and statistics: float32, or float64 under x64."""
    return jnp.asarray(value, jnp.result_type(float))


def cast_like(new: Any, old: Any) -> Any:
    """`new` with the dtypes of `old`, so that a state keeps those that `init` gave it."""

    def cast(x: Any, like: Any) -> Any:
        same = jax.typeof(x).dtype == jax.typeof(like).dtype
        return x if same else jnp.asarray(x, jax.typeof(like).dtype)

    return jax.tree.map(cast, new, old)
