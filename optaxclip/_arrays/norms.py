"""p-norms that neither overflow nor underflow.

The plain sum of powers is right for nearly every step. Where it leaves the floating-point range,
the group is scaled up or down and summed again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import mesh, xla
from optaxclip._arrays.routing import Reduction, Routing, UnitRouting
from optaxclip._base.dtypes import widest_real

_ROWS = Reduction((1,))


class Norm(NamedTuple):
    """The norm `mantissa * magnitude`. Finite elements can have a norm above the largest float."""

    mantissa: jax.Array
    magnitude: jax.Array

    @classmethod
    def of(cls, value: jax.Array) -> "Norm":
        return cls(value, jnp.ones_like(value))

    @property
    def value(self) -> jax.Array:
        return self.mantissa * self.magnitude

    @property
    def finite(self) -> jax.Array:
        """Whether every element was."""
        return jnp.isfinite(self.mantissa)

    @property
    def saturated(self) -> jax.Array:
        """The value, which is finite if and only if every element was."""
        return jnp.where(self.finite, self.bounded, self.value)

    @property
    @jax.jit
    def bounded(self) -> jax.Array:
        """A value that is safe to compute with: zero for non-finite input, and never inf."""
        largest = jnp.finfo(self.mantissa.dtype).max
        return jnp.minimum(jnp.where(self.finite, self.mantissa, 0) * self.magnitude, largest)


def measure(leaves: Sequence[jax.Array], routing: Routing, p: float) -> list[Norm]:
    """The norms of the routing's results, in float32 or, if any leaf is, in float64."""
    if not leaves:
        return [Norm.of(jnp.zeros(1, jnp.float32))]
    return _compiled(list(leaves), routing, p)


@functools.partial(jax.jit, static_argnums=1)
def measure_coarsely(leaves: list[jax.Array], routing: Routing) -> Norm:
    """The L2 norm of one group, in one round between devices. Below 1e-19, it may come out as 0."""
    if not leaves:
        return Norm.of(jnp.zeros(1, jnp.float32))
    dtype = widest_real(leaves)
    down = xla.unfolded(1 / _shift(dtype))
    ((plain,), (high,)) = (
        _totals(leaves, routing, 2, [f] * len(leaves), True) for f in (None, down)
    )
    fits = jnp.isfinite(plain)
    return Norm(jnp.sqrt(jnp.where(fits, plain, high)), jnp.where(fits, 1, _shift(dtype)))


def vector_norm(x: jax.Array, p: float) -> jax.Array:
    """The bounded norm of one vector that is whole on this device, with shape (1,)."""
    routing = UnitRouting((Reduction((0,)),), is_split=False, batches=((0,),))
    return measure([x], routing, p)[0].bounded[0]


def pool(norms: Norm, over: Reduction, p: float) -> Norm:
    """The p-norm of several p-norms, which is the p-norm of all their elements. Keeps axes."""
    if p == math.inf:
        return Norm.of(_peak(norms.value, over))
    magnitude = _usable(_peak(lax.stop_gradient(norms.value), over))
    relative = norms.mantissa * (norms.magnitude / magnitude)
    return Norm(_root(_sum(_power(relative, p), over), p), magnitude)


def _sum(x: jax.Array, over: Reduction) -> jax.Array:
    return mesh.psum(jnp.sum(x, over.axes, keepdims=True), over.across)


def _peak(x: jax.Array, over: Reduction) -> jax.Array:
    def maximum(x: jax.Array) -> jax.Array:
        return mesh.pmax(jnp.max(x, over.axes, keepdims=True, initial=0), over.across)

    return xla.largest_magnitude(x, maximum)


def _usable(magnitude: jax.Array) -> jax.Array:
    info = jnp.finfo(magnitude.dtype)
    return jnp.clip(magnitude, info.tiny, info.max)


def _power(x: jax.Array, p: float) -> jax.Array:
    return x * x if p == 2 else jnp.abs(x) if p == 1 else jnp.abs(x) ** p


def _root(total: jax.Array, p: float) -> jax.Array:
    return jnp.sqrt(total) if p == 2 else total if p == 1 else total ** (1 / p)


@functools.partial(jax.jit, static_argnums=1)
def _by_range(total: jax.Array, p: float, tiny: Any, fine: Any, huge: Any) -> jax.Array:
    """`tiny` where terms that were flushed to zero could matter, and `huge` on overflow."""
    low = 2.0 ** (-9 * jnp.finfo(total.dtype).maxexp // 16)  # 2**54 times the least float32.
    fits = jnp.isfinite(_root(total, p) if p < 1 else total)
    return jnp.where(total < low, tiny, jnp.where(fits, fine, huge))


def _real(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(dtype)


# The functions that touch a whole leaf are jitted, so that each shape is traced only once.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _sum_powers(
    x: jax.Array, factor: Any, over: Reduction, p: float, dtype: jnp.dtype, own_kernel: bool
) -> jax.Array:
    if own_kernel:
        x, factor = xla.unshared(x, factor)
    x = _real(x, dtype) if factor is None else _real(x, dtype) * factor
    return _sum(_power(x, p), over)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _relative_to_peak(x: jax.Array, over: Reduction, p: float, dtype: jnp.dtype) -> Norm:
    magnitude = _usable(_peak(_real(x, dtype), over))
    return Norm(_root(_sum(_power(_real(x, dtype) / magnitude, p), over), p), magnitude)


def _add(routing: Routing, parts: Sequence[jax.Array]) -> list[jax.Array]:
    return routing.collect(parts, lambda rows: rows.sum(1))


def _totals(
    leaves: list[jax.Array], routing: Routing, p: float, factors: Sequence[Any], own_kernel: bool
) -> list[jax.Array]:
    dtype, scaled = widest_real(leaves), zip(leaves, factors, routing.reductions, strict=True)
    return _add(routing, [_sum_powers(x, f, over, p, dtype, own_kernel) for x, f, over in scaled])


def _shift(dtype: jnp.dtype) -> Any:
    """Up to p = 2, one shift up or down covers the whole range."""
    return dtype.type(2.0 ** (3 * jnp.finfo(dtype).maxexp // 4))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _measure(leaves: list[jax.Array], routing: Routing, p: float) -> list[Norm]:
    dtype = widest_real(leaves)
    pairs = list(zip(leaves, routing.reductions, strict=True))
    if p == math.inf:
        peaks = [_peak(_real(x, dtype), over) for x, over in pairs]
        tops = routing.collect(peaks, lambda rows: _peak(rows, _ROWS)[:, 0])
        return [Norm.of(top) for top in tops]

    shift, totals = _shift(dtype), functools.partial(_totals, leaves, routing, p)

    def factors_for(plain: list[jax.Array]) -> list[jax.Array]:
        return [_by_range(total, p, shift, dtype.type(1), 1 / shift) for total in plain]

    def unscaled(sums: list[jax.Array], factors: list[jax.Array]) -> list[Norm]:
        return [Norm(_root(total, p), 1 / f) for total, f in zip(sums, factors, strict=True)]

    def by_peaks() -> list[Norm]:
        parts = [_relative_to_peak(x, over, p, dtype) for x, over in pairs]
        return routing.collect(parts, lambda rows: Norm(*(x[:, 0] for x in pool(rows, _ROWS, p))))

    def with_branch() -> list[Norm]:
        plain = totals([None] * len(leaves), own_kernel=True)

        def again() -> list[Norm]:
            factors = factors_for(plain)
            return unscaled(totals(routing.spread_results(factors), own_kernel=True), factors)

        redo = xla.anywhere([_by_range(total, p, True, False, True) for total in plain])
        return lax.cond(
            redo, by_peaks if p > 2 else again, lambda: [Norm.of(_root(t, p)) for t in plain]
        )

    def without_branch(leaves: list[jax.Array] = leaves) -> list[Norm]:
        if p > 2:
            return by_peaks()
        up, down = xla.unfolded((shift, 1 / shift))
        # These three sums should share a kernel, and so read each leaf once.
        low, plain, high = (
            _totals(leaves, routing, p, [f] * len(leaves), False) for f in (up, None, down)
        )
        sums = [_by_range(t, p, a, t, b) for a, t, b in zip(low, plain, high, strict=True)]
        return unscaled(sums, factors_for(plain))

    # Devices that took different branches would wait for each other's collectives for ever.
    if routing.is_split:
        return without_branch(xla.apart(leaves))
    return xla.branch_on_cpu(with_branch, without_branch)


@_measure.defjvp
def _measure_jvp(
    routing: Routing, p: float, primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]
) -> tuple[list[Norm], list[Norm]]:
    """d norm = sum of (|x| / norm) ** (p - 1) * d|x|, taken as zero where x is zero."""
    norms = _measure(primals[0], routing, p)
    dtype = norms[0].mantissa.dtype
    mantissas = routing.spread_results([jnp.where(n.mantissa > 0, n.mantissa, 1) for n in norms])
    magnitudes = routing.spread_results([n.magnitude for n in norms])
    changes, ties = [], []
    for x, dx, mantissa, magnitude, over in zip(
        primals[0], tangents[0], mantissas, magnitudes, routing.reductions, strict=True
    ):
        size, d_size = jax.jvp(lambda x: jnp.abs(_real(x, dtype)), (x,), (dx,))
        share = size / magnitude / mantissa
        if p == math.inf:
            slope = (size == mantissa).astype(dtype)
            ties.append(_sum(slope, over))
        elif p == 2:
            slope = share
        else:
            slope = jnp.where(share > 0, jnp.where(share > 0, share, 1) ** (p - 1), 0)
        changes.append(_sum(slope * d_size, over))
    own = [norm.magnitude for norm in norms]
    divisors = [jnp.maximum(t, 1) for t in _add(routing, ties)] if ties else own
    return norms, [
        Norm(change / divisor, jnp.zeros_like(norm.magnitude))
        for change, divisor, norm in zip(_add(routing, changes), divisors, norms, strict=True)
    ]


_compiled = jax.jit(_measure, static_argnums=(1, 2))
