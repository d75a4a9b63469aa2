"""p-norms that neither overflow nor underflow, and their derivative."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._norms.routing import GroupRouting, Reduction, Routing, Slot, add_up
from optaxclip._norms.sums import Form, Norm, real
from optaxclip._tree.floats import quotient


def measure(leaves: Sequence[jax.Array], routing: Routing, p: float) -> list[Norm]:
    """For arrays that nothing else measures. The gradients' norms come from `Measured`."""
    if not leaves:
        return [Norm.of(jnp.zeros(1, jnp.float32))]
    return _measure(list(leaves), routing, Form.of(p, leaves))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _measure(leaves: list[jax.Array], routing: Routing, form: Form) -> list[Norm]:
    norms = list(map(form.norm, routing.pool(form.sums(leaves, routing), form.pool)))
    return _with_derivative(norms, leaves, routing, form)


def vector_norm(x: jax.Array, p: float = 2.0) -> jax.Array:
    """The bounded norm of one vector that is whole on this device."""
    if len(x) == 1:
        return Norm.of(abs(x[0])).bounded
    return measure([x], GroupRouting((Reduction((0,)),), (Slot((0,), 1),), 1), p)[0].bounded[0]


def with_derivative(
    norms: list[Norm], leaves: list[jax.Array], routing: Routing, p: float
) -> list[Norm]:
    """`norms`, which were taken of `leaves` as constants, as functions of them."""
    return _compiled(norms, leaves, routing, Form.of(p, leaves)) if leaves else norms


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _with_derivative(
    norms: list[Norm], leaves: list[jax.Array], routing: Routing, form: Form
) -> list[Norm]:
    return norms


@_with_derivative.defjvp
def _derivative(
    routing: Routing, form: Form, primals: tuple[Any, Any], tangents: tuple[Any, Any]
) -> tuple[list[Norm], list[Norm]]:
    """d norm = sum of (|x| / norm) ** (p - 1) * d|x|, taken as zero where x is zero."""
    norms, p, dtype = _with_derivative(*primals, routing, form), form.p, form.dtype
    mantissas = routing.spread_batches([jnp.where(n.mantissa > 0, n.mantissa, 1) for n in norms])
    magnitudes = routing.spread_batches([n.magnitude for n in norms])
    changes, ties = [], []
    for x, dx, mantissa, magnitude in zip(
        primals[1], tangents[1], mantissas, magnitudes, strict=True
    ):
        size, d_size = jax.jvp(lambda x: jnp.abs(real(x, dtype)), (x,), (dx,))
        share = quotient(quotient(size, magnitude), mantissa)
        if p == math.inf:
            slope = (size == mantissa).astype(dtype)
            ties.append(slope)
        elif p == 2:
            slope = share
        else:
            slope = jnp.where(share > 0, jnp.where(share > 0, share, 1) ** (p - 1), 0)
        changes.append(slope * d_size)
    own = [norm.magnitude for norm in norms]
    divisors = [jnp.maximum(t, 1) for t in add_up(routing, ties)] if ties else own
    return norms, [
        Norm(change / divisor, jnp.zeros_like(norm.magnitude))
        for change, divisor, norm in zip(add_up(routing, changes), divisors, norms, strict=True)
    ]


_compiled = jax.jit(_with_derivative, static_argnums=(2, 3))
