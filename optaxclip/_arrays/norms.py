"""p-norms that neither overflow nor underflow.

The plain sum of powers is right for nearly every step. Where it leaves the floating-point range,
the group is summed again in a larger or smaller unit.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import mesh
from optaxclip._arrays.routing import Layout, Reduction, Units
from optaxclip._base.dtypes import widest_real

_ROWS = Reduction((1,))


class Norm(NamedTuple):
    """The norm `amount * unit`. Finite elements can have a norm above the largest float."""

    amount: jax.Array
    unit: jax.Array

    @classmethod
    def of(cls, value: jax.Array) -> "Norm":
        return cls(value, jnp.ones_like(value))

    @property
    def value(self) -> jax.Array:
        return self.amount * self.unit

    @property
    def finite(self) -> jax.Array:
        """Whether every element was."""
        return jnp.isfinite(self.amount)

    @property
    def bounded(self) -> jax.Array:
        """A value that is safe to compute with: zero for non-finite input, and never inf."""
        largest = jnp.finfo(self.amount.dtype).max
        return jnp.minimum(jnp.where(self.finite, self.amount, 0) * self.unit, largest)


def measure(leaves: Sequence[jax.Array], layout: Layout, p: float) -> list[Norm]:
    """The norms of the layout's results, in float32 or, if any leaf is, in float64."""
    if not leaves:
        return [Norm.of(jnp.zeros(1, jnp.float32))]
    return _compiled(list(leaves), layout, p)


def vector_norm(x: jax.Array, p: float) -> jax.Array:
    """The bounded norm of one vector that is whole on this device, with shape (1,)."""
    layout = Units((Reduction((0,)),), manual=False, batches=((0,),))
    return measure([x], layout, p)[0].bounded[0]


def safe_sqrt(x: jax.Array) -> jax.Array:
    """A square root whose derivative at zero is zero."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def safe_hypot(x: jax.Array, y: jax.Array) -> jax.Array:
    """`jnp.hypot`, with a derivative of zero at the origin."""
    origin = (x == 0) & (y == 0)
    return jnp.where(origin, 0, jnp.hypot(jnp.where(origin, 1, x), y))


def pool(norms: Norm, over: Reduction, p: float) -> Norm:
    """The p-norm of several p-norms, which is the p-norm of all their elements. Keeps axes."""
    if p == math.inf:
        return Norm.of(_peak(norms.value, over))
    unit = _usable(_peak(lax.stop_gradient(norms.value), over))
    return Norm(_root(_sum(_power(norms.amount * (norms.unit / unit), p), over), p), unit)


def _sum(x: jax.Array, over: Reduction) -> jax.Array:
    return mesh.psum(jnp.sum(x, over.axes, keepdims=True), over.across)


def _peak(x: jax.Array, over: Reduction) -> jax.Array:
    """The largest magnitude. A float maximum can drop a NaN; as bits, NaN ranks above inf."""
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    largest = mesh.pmax(jnp.max(bits, over.axes, keepdims=True, initial=0), over.across)
    return lax.bitcast_convert_type(largest, x.dtype)


def _usable(unit: jax.Array) -> jax.Array:
    info = jnp.finfo(unit.dtype)
    return jnp.clip(unit, info.tiny, info.max)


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


@jax.custom_batching.custom_vmap
def _anywhere(flags: list[jax.Array]) -> jax.Array:
    """One flag, even under `vmap`, which would otherwise run both sides of a branch on it."""
    return jnp.stack([flag.any() for flag in flags]).any()


_anywhere.def_vmap(lambda size, batched, flags: (_anywhere(flags), False))


def _real(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(dtype)


# The functions that touch a whole leaf are jitted, so that each shape is traced only once.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _sum_powers(
    x: jax.Array, factor: Any, over: Reduction, p: float, dtype: jnp.dtype, apart: bool
) -> jax.Array:
    # XLA's CPU backend stores whatever two kernels have in common: a widened copy of `x`, or a
    # broadcast factor. The barrier leaves them nothing in common.
    if apart and (factor is not None or x.dtype.itemsize < 4):
        x, factor = lax.optimization_barrier((x, factor))
    x = _real(x, dtype) if factor is None else _real(x, dtype) * factor
    return _sum(_power(x, p), over)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _relative_to_peak(x: jax.Array, over: Reduction, p: float, dtype: jnp.dtype) -> Norm:
    unit = _usable(_peak(_real(x, dtype), over))
    return Norm(_root(_sum(_power(_real(x, dtype) / unit, p), over), p), unit)


def _add(layout: Layout, parts: Sequence[jax.Array]) -> list[jax.Array]:
    return layout.collect(parts, lambda rows: rows.sum(1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _measure(leaves: list[jax.Array], layout: Layout, p: float) -> list[Norm]:
    dtype = widest_real(leaves)
    pairs = list(zip(leaves, layout.reductions, strict=True))
    if p == math.inf:
        peaks = [_peak(_real(x, dtype), over) for x, over in pairs]
        tops = layout.collect(peaks, lambda rows: _peak(rows, _ROWS)[:, 0])
        return [Norm.of(top) for top in tops]

    # Up to p = 2, one step up or down covers the whole range.
    step = dtype.type(2.0 ** (3 * jnp.finfo(dtype).maxexp // 4))

    def totals(factors: Sequence[Any], apart: bool) -> list[jax.Array]:
        scaled = zip(pairs, factors, strict=True)
        return _add(layout, [_sum_powers(x, f, over, p, dtype, apart) for (x, over), f in scaled])

    def factors_for(plain: list[jax.Array]) -> list[jax.Array]:
        return [_by_range(total, p, step, dtype.type(1), 1 / step) for total in plain]

    def unscaled(sums: list[jax.Array], factors: list[jax.Array]) -> list[Norm]:
        return [Norm(_root(total, p), 1 / f) for total, f in zip(sums, factors, strict=True)]

    def by_peaks() -> list[Norm]:
        parts = [_relative_to_peak(x, over, p, dtype) for x, over in pairs]
        return layout.collect(parts, lambda rows: Norm(*(x[:, 0] for x in pool(rows, _ROWS, p))))

    def with_branch() -> list[Norm]:
        plain = totals([None] * len(leaves), apart=True)

        def again() -> list[Norm]:
            factors = factors_for(plain)
            return unscaled(totals(layout.spread_results(factors), apart=True), factors)

        redo = _anywhere([_by_range(total, p, True, False, True) for total in plain])
        return lax.cond(
            redo, by_peaks if p > 2 else again, lambda: [Norm.of(_root(t, p)) for t in plain]
        )

    def without_branch() -> list[Norm]:
        if p > 2:
            return by_peaks()
        # The barrier stops XLA from folding (x * c) * (x * c) into x * x * inf.
        up, down = lax.optimization_barrier((step, 1 / step))
        low, plain, high = (totals([f] * len(leaves), apart=False) for f in (up, None, down))
        sums = [_by_range(t, p, a, t, b) for a, t, b in zip(low, plain, high, strict=True)]
        return unscaled(sums, factors_for(plain))

    # A CPU pays for every sum and little for a branch. An accelerator can fuse the sums into one
    # read, and may stall on a branch. Under `specs`, devices that took different branches would
    # wait for each other's collectives for ever.
    if layout.manual:
        return without_branch()
    return lax.platform_dependent(cpu=with_branch, default=without_branch)


@_measure.defjvp
def _measure_jvp(
    layout: Layout, p: float, primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]
) -> tuple[list[Norm], list[Norm]]:
    """d norm = sum of (|x| / norm) ** (p - 1) * d|x|, taken as zero where x is zero."""
    norms = _measure(primals[0], layout, p)
    dtype = norms[0].amount.dtype
    amounts = layout.spread_results([jnp.where(n.amount > 0, n.amount, 1) for n in norms])
    units = layout.spread_results([n.unit for n in norms])
    changes, ties = [], []
    for x, dx, amount, unit, over in zip(
        primals[0], tangents[0], amounts, units, layout.reductions, strict=True
    ):
        size, d_size = jax.jvp(lambda x: jnp.abs(_real(x, dtype)), (x,), (dx,))
        share = size / unit / amount
        if p == math.inf:
            slope = (size == amount).astype(dtype)
            ties.append(_sum(slope, over))
        elif p == 2:
            slope = share
        else:
            slope = jnp.where(share > 0, jnp.where(share > 0, share, 1) ** (p - 1), 0)
        changes.append(_sum(slope * d_size, over))
    divisors = [jnp.maximum(t, 1) for t in _add(layout, ties)] if ties else [n.unit for n in norms]
    return norms, [
        Norm(change / divisor, jnp.zeros_like(norm.unit))
        for change, divisor, norm in zip(_add(layout, changes), divisors, norms, strict=True)
    ]


_compiled = jax.jit(_measure, static_argnums=(1, 2))
