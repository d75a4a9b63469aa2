"""p-norms that neither overflow nor underflow."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxclip._arrays import mesh, second_pass, sums, xla
from optaxclip._arrays.roots import quotient
from optaxclip._arrays.routing import GroupRouting, Reduction, Slot
from optaxclip._arrays.units import Routing, UnitRouting
from optaxclip._base import versions
from optaxclip._base.dtypes import as_float, widest_real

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


def measure(
    leaves: Sequence[jax.Array], routing: Routing, p: float, floor: ArrayLike = math.inf
) -> list[Norm]:
    """The norms of the routing's results, in float32 or, if any leaf is, in float64.

    A group's norm is always exact. A unit's may not be, if it is both negligible in its group
    and below `floor`.
    """
    if not leaves:
        return [Norm.of(jnp.zeros(1, jnp.float32))]
    return _compiled(list(leaves), as_float(floor), routing, p if p < 1e30 else math.inf)


def vector_norm(x: jax.Array, p: float) -> jax.Array:
    """The bounded norm of one vector that is whole on this device, with shape (1,)."""
    return measure([x], GroupRouting((Reduction((0,)),), False, (Slot((0,), 1),), 1), p)[0].bounded


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _safe_norms(
    leaves: list[jax.Array], floor: jax.Array, routing: Routing, p: float
) -> list[Norm]:
    dtype = widest_real(leaves)
    pairs = list(zip(leaves, routing.reductions, strict=True))
    if p == math.inf:
        peaks = [_peak(x, over, dtype) for x, over in pairs]
        tops = routing.collect(peaks, lambda rows: _peak(rows, _ROWS, dtype)[:, 0])
        return [Norm.of(top) for top in tops]
    if p < 1:  # The sum lies between the norm and 1, so it overflows only if the norm does.
        totals = _add(routing, [sums.plain(x, over, p, dtype) for x, over in pairs])
        return [Norm.of(sums.root(total, p)) for total in totals]

    def in_one_pass(safe: sums.Safe) -> list[Norm]:
        if isinstance(routing, UnitRouting):
            totals = _add(routing, [safe.of_leaf(x, over) for x, over in pairs])
        else:
            bundles = (zip(*(pairs[i] for i in bundle), strict=True) for bundle in routing.bundles)
            totals = _add(routing.bundled, [sums.of_bundle(safe, *bundle) for bundle in bundles])
        return [Norm(*safe.norm(total)) for total in totals]

    def without_branch() -> list[Norm]:
        if p <= 2:
            return in_one_pass(sums.AtThreeScales(p, dtype))
        parts = [_by_peak(x, over, p, dtype) for x, over in pairs]
        return routing.collect(parts, lambda rows: _pool(rows, p))

    def on_cpu() -> list[Norm]:
        safe = (sums.InFloat64 if is_single else sums.AtThreeScales)(p, dtype)
        with versions.enable_x64() if is_single else contextlib.nullcontext():
            # Devices that took different branches would wait for each other for ever.
            if routing.is_split or any(map(mesh.is_on_mesh, leaves)):
                return in_one_pass(safe)
            return [Norm(*safe.norm(second_pass.safe_sums(leaves, routing, safe, floor)))]

    is_single = dtype == np.float32
    fits = p <= (7 if is_single else 2)
    return xla.branch_on_cpu(on_cpu, without_branch) if fits else without_branch()


def _add(routing: Routing, parts: Sequence[jax.Array]) -> list[jax.Array]:
    return routing.collect(parts, lambda rows: rows.sum(1))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _peak(x: jax.Array, over: Reduction, dtype: np.dtype) -> jax.Array:
    def maximum(x: jax.Array) -> jax.Array:
        return mesh.pmax(jnp.max(x, over.axes, keepdims=True, initial=0), over.across)

    return xla.largest_magnitude(sums.real(x, dtype), maximum)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _by_peak(x: jax.Array, over: Reduction, p: float, dtype: np.dtype) -> Norm:
    """In two passes, for any p: no power of an element over the largest can overflow."""
    info, size = jnp.finfo(dtype), jnp.abs(sums.real(x, dtype))
    magnitude = jnp.clip(_peak(x, over, dtype), info.tiny, info.max)
    return Norm(sums.root(sums.total(_share(size, magnitude) ** p, over), p), magnitude)


def _pool(rows: Norm, p: float) -> Norm:
    """The p-norm of each row of p-norms, which is the p-norm of all their elements."""
    magnitude = rows.magnitude.max(1, keepdims=True, initial=jnp.finfo(rows.magnitude.dtype).tiny)
    shares = rows.mantissa * _share(rows.magnitude, magnitude)
    inner = _by_peak(shares, _ROWS, p, shares.dtype)
    return Norm(inner.value[:, 0], magnitude[:, 0])


def _share(size: jax.Array, whole: jax.Array) -> jax.Array:
    """A large p would magnify the rounding of the largest element's share."""
    return jnp.where(size == whole, 1, quotient(size, whole))


@_safe_norms.defjvp
def _safe_norms_jvp(
    routing: Routing, p: float, primals: tuple[Any, Any], tangents: tuple[Any, Any]
) -> tuple[list[Norm], list[Norm]]:
    """d norm = sum of (|x| / norm) ** (p - 1) * d|x|, taken as zero where x is zero."""
    norms = _safe_norms(*primals, routing, p)
    dtype = norms[0].mantissa.dtype
    mantissas = routing.spread_results([jnp.where(n.mantissa > 0, n.mantissa, 1) for n in norms])
    magnitudes = routing.spread_results([n.magnitude for n in norms])
    changes, ties = [], []
    for x, dx, mantissa, magnitude, over in zip(
        primals[0], tangents[0], mantissas, magnitudes, routing.reductions, strict=True
    ):
        size, d_size = jax.jvp(lambda x: jnp.abs(sums.real(x, dtype)), (x,), (dx,))
        share = quotient(quotient(size, magnitude), mantissa)
        if p == math.inf:
            slope = (size == mantissa).astype(dtype)
            ties.append(sums.total(slope, over))
        elif p == 2:
            slope = share
        else:
            slope = jnp.where(share > 0, jnp.where(share > 0, share, 1) ** (p - 1), 0)
        changes.append(sums.total(slope * d_size, over))
    own = [norm.magnitude for norm in norms]
    divisors = [jnp.maximum(t, 1) for t in _add(routing, ties)] if ties else own
    return norms, [
        Norm(change / divisor, jnp.zeros_like(norm.magnitude))
        for change, divisor, norm in zip(_add(routing, changes), divisors, norms, strict=True)
    ]


_compiled = jax.jit(_safe_norms, static_argnums=(2, 3))
JIT_NAME = "_safe_norms"  # By which a traced program shows it.
