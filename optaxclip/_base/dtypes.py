"""Which leaves are clipped, and the precision they are worked on in."""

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


def widest_real(leaves: Iterable[jax.Array]) -> np.dtype:
    """float64 if any leaf has that precision, and otherwise float32."""
    double = any(jnp.finfo(leaf.dtype).bits > 32 for leaf in leaves)
    return np.dtype(np.float64 if double else np.float32)


def widen(leaf: Any) -> jax.Array:
    """The leaf in at least float32."""
    array = jnp.asarray(leaf)
    return array if jnp.iscomplexobj(array) else array.astype(widest_real([array]))


def as_float(value: Any) -> jax.Array:
    """`value` in the dtype of limits and statistics: float32, or float64 under x64."""
    return jnp.asarray(value, jnp.result_type(float))


def cast_like(new: Any, old: Any) -> Any:
    """`new` with the dtypes of `old`, so that a state keeps those that `init` gave it."""

    def cast(x: Any, like: Any) -> Any:
        same = jax.typeof(x).dtype == jax.typeof(like).dtype
        return x if same else jnp.asarray(x, jax.typeof(like).dtype)

    return jax.tree.map(cast, new, old)
