"""Whether an optimizer can square a gradient. Adam never recovers from an infinite square."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import mesh, xla
from optaxclip._base.dtypes import is_inexact, widen, widest_real


def norm_overflows(norm: jax.Array, leaves: list[jax.Array]) -> jax.Array:
    """From the L2 `norm` of `leaves`. True for NaN as well."""
    largest = min((float(jnp.finfo(widest_real([x])).max) for x in leaves), default=math.inf)
    return ~(norm <= math.sqrt(largest))


def tree_overflows(tree: Any, split_over: mesh.Axes) -> jax.Array:
    """The same, at the cost of a pass over `tree`."""
    leaves = [lax.stop_gradient(widen(x)) for x in jax.tree.leaves(tree) if is_inexact(x)]
    dtype = widest_real(leaves)
    squares = [jnp.sum((x * x.conj()).real).astype(dtype) for x in xla.apart(leaves)]
    total = mesh.psum(jnp.array(squares, dtype).sum(), split_over)
    return norm_overflows(jnp.sqrt(total), leaves)
