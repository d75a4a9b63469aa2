"""Which leaves are floats, the precision they are worked on in, and the ends of its range."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_inexact(leaf: Any) -> bool:
    """False for integers, booleans, `float0`, PRNG keys and anything that is not an array."""
    if isinstance(leaf, float | complex):
        return True
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def widest_real(leaves: Iterable[Any]) -> np.dtype:
    """float64 if any leaf has that precision, and otherwise float32."""
    double = any(jnp.finfo(leaf.dtype).bits > 32 for leaf in leaves)
    return np.dtype(np.float64 if double else np.float32)


def widen(leaf: Any) -> jax.Array:
    """The leaf in at least float32."""
    array = jnp.asarray(leaf)
    return array if jnp.iscomplexobj(array) else array.astype(widest_real([array]))


def unscaled(tree: Any, scale: jax.Array | None) -> Any:
    """`tree` in at least float32, and divided by a loss scale if there is one."""

    def divide(leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        x = widen(leaf)
        # XLA repeats a product inside the optimizer's kernels, but would store a quotient.
        return x if scale is None else x * (1 / scale).astype(x.dtype)

    return jax.tree.map(divide, tree)


def as_float(value: Any) -> jax.Array:
    """`value` in the dtype of limits and statistics: float32, or float64 under x64."""
    return jnp.asarray(value, jnp.result_type(float))


def zeros(dtype: Any, *fields: str) -> dict[str, Any]:
    """Scalar fields of a first state. Each has its own buffer, since none can be donated twice."""
    return {field: jnp.zeros((), dtype) for field in fields}


def cast_like(new: Any, old: Any) -> Any:
    """`new` with the dtypes of `old`, so that a state keeps those that `init` gave it."""

    def cast(x: Any, like: Any) -> Any:
        same = jax.typeof(x).dtype == jax.typeof(like).dtype
        return x if same else jnp.asarray(x, jax.typeof(like).dtype)

    return jax.tree.map(cast, new, old)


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


def pack(size: jax.Array, flag: jax.Array) -> jax.Array:
    """A number above zero, with a flag for which a clipper's released state has no field.

    New state has named fields instead.
    """
    return jnp.where(flag, -size, size)


def unpack(stored: Any) -> tuple[Any, Any]:
    """The size and the flag, from an array of JAX's or NumPy's."""
    return abs(stored), stored < 0
