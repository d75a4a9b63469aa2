"""The sums behind a p-norm, in forms that cannot leave the float range.

The functions that touch a whole leaf are jitted, so that each shape is traced only once. They
call `lax`, since each `jnp` function would be traced again for each shape.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._compat import versions, xla
from optaxclip._norms.routing import Reduction, Routing, total
from optaxclip._tree import mesh
from optaxclip._tree.floats import quotient, widest_real

_ROWS = Reduction((1,))
_for_each_shape = functools.partial(jax.jit, static_argnums=(0, 2), inline=True)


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


@dataclasses.dataclass(frozen=True)
class Form:
    """How to sum for one p. This, the plain form, serves below 1.

    There the sum lies between the norm and 1, so it overflows only if the norm does.
    """

    p: float
    dtype: np.dtype

    @staticmethod
    def of(p: float, leaves: Sequence[Any]) -> "Form":
        """In float32 or, if any leaf is, in float64."""
        if p >= 1e30:
            return _Peak(math.inf, widest_real(leaves))
        return (Form if p < 1 else _ThreeScales if p <= 2 else _ByPeak)(p, widest_real(leaves))

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def sums(self, leaves: Sequence[jax.Array], routing: Routing) -> list[Any]:
        """The one pass over the leaves. Its results are gathered, and have no derivative."""
        return self._gather(lax.stop_gradient(leaves), routing)

    def _gather(self, leaves: Sequence[jax.Array], routing: Routing) -> list[Any]:
        return routing.gather(self._of_leaf, leaves)

    @_for_each_shape
    def _plain(self, x: jax.Array, over: Reduction) -> Any:
        return total(_power(real(xla.apart(x), self.dtype), self.p), over)

    _of_leaf = _plain

    def pool(self, rows: Any) -> Any:
        """From several leaves' sums, along axis 1, to those of all their elements."""
        return rows.sum(1)

    def norm(self, sums: Any) -> Norm:
        return Norm.of(_root(sums, self.p))


class _AtLeastOne(Form, abc.ABC):
    """For p from 1 up, where powers can leave the range.

    float64 holds every power of a float32 up to the seventh, and that is a CPU's quickest way. So
    there, a subclass only converts those sums into its own.
    """

    def _gather(self, leaves: Sequence[jax.Array], routing: Routing) -> list[Any]:
        directly = functools.partial(super()._gather, leaves, routing)

        def in_float64() -> list[Any]:
            with versions.enable_x64():
                return list(map(self._of_float64, self._wide_sums(leaves, routing)))

        fits = self.dtype == np.float32 and self.p <= 7
        return xla.on_cpu(in_float64, directly) if fits else directly()

    def _wide_sums(self, leaves: Sequence[jax.Array], routing: Routing) -> list[Any]:
        """Down AGC's columns, float64 takes over twice as long. So there it is only used if one of
        the float32 sums is near either end of the range, or is zero."""
        exactly = functools.partial(routing.gather, self._in_float64, leaves)
        if self.p != 2 or (filled := routing.filled) is None:
            return exactly()
        (sums,), least = routing.gather(self._plain, leaves), _least_sure(self.dtype)
        are_sure = (((sums > least) & (sums < 1 / least)) | ~filled).all()
        return lax.cond(are_sure, lambda: [real(sums, "float64")], exactly)

    @_for_each_shape
    def _in_float64(self, x: jax.Array, over: Reduction) -> jax.Array:
        return total(_power(real(real(xla.apart(x), self.dtype), "float64"), self.p), over)

    @abc.abstractmethod
    def _of_float64(self, wide: jax.Array) -> Any: ...


class _ThreeScales(_AtLeastOne):
    """Of the leaf scaled up, as it is, and scaled down, on a last axis. Up to p = 2, one of the
    three is in range."""

    @property
    def _shift(self) -> float:
        return 2.0 ** (3 * jnp.finfo(self.dtype).maxexp // 4)

    @_for_each_shape
    def _of_leaf(self, x: jax.Array, over: Reduction) -> jax.Array:
        def term(x: jax.Array, scale: jax.Array) -> jax.Array:
            return _power(lax.mul(real(x, self.dtype), scale), self.p)

        scales = np.array([self._shift, 1, 1 / self._shift], self.dtype)
        sums = xla.sums_at_scales(x, scales, term, over.axes, mesh.automatic_devices(x))
        return lax.psum(sums, over.across)

    def _of_float64(self, wide: jax.Array) -> jax.Array:
        factor = self._shift**self.p
        return real(jnp.stack([wide * factor, wide, wide * (1 / factor)], -1), self.dtype)

    def norm(self, sums: jax.Array) -> Norm:
        low, middle, high = jnp.unstack(_root(sums, self.p), axis=-1)
        value = jnp.where(middle < math.inf, middle, high * self._shift)
        value = jnp.where(sums[..., 1] < _least_sure(self.dtype), low * (1 / self._shift), value)
        vast = value == math.inf
        return Norm(jnp.where(vast, high, value), jnp.where(vast, self._shift, jnp.ones_like(high)))


class _Peak(Form):
    """For p = inf: the largest magnitude."""

    @_for_each_shape
    def _of_leaf(self, x: jax.Array, over: Reduction) -> jax.Array:
        def maximum(x: jax.Array) -> jax.Array:
            return mesh.pmax(jnp.max(x, over.axes, keepdims=True, initial=0), over.across)

        return xla.largest_magnitude(real(x, self.dtype), maximum)

    def pool(self, rows: jax.Array) -> jax.Array:
        return self._of_leaf(rows, _ROWS)[:, 0]

    def norm(self, sums: jax.Array) -> Norm:
        return Norm.of(sums)


class _ByPeak(_AtLeastOne):
    """Norms in place of sums, for any p. It reads a leaf for its largest element, and again for
    the powers of the others' shares of that, which cannot overflow."""

    @_for_each_shape
    def _of_leaf(self, x: jax.Array, over: Reduction) -> Norm:
        info, size = jnp.finfo(self.dtype), jnp.abs(real(x, self.dtype))
        magnitude = jnp.clip(_Peak(math.inf, self.dtype)._of_leaf(x, over), info.tiny, info.max)
        return Norm(_root(total(_share(size, magnitude) ** self.p, over), self.p), magnitude)

    def _of_float64(self, wide: jax.Array) -> Norm:
        norm = _root(wide, self.p)
        magnitude = jnp.clip(norm, 2.0**-126, 2.0**126)
        return Norm(real(norm / magnitude, self.dtype), real(magnitude, self.dtype))

    def pool(self, rows: Norm) -> Norm:
        magnitude = rows.magnitude.max(1, keepdims=True, initial=jnp.finfo(self.dtype).tiny)
        inner = self._of_leaf(rows.mantissa * _share(rows.magnitude, magnitude), _ROWS)
        return Norm(inner.value[:, 0], magnitude[:, 0])

    def norm(self, sums: Norm) -> Norm:
        return sums


def _least_sure(dtype: np.dtype) -> float:
    """In a sum below this, 2**54 times the least float32, flushed terms could matter."""
    return 2.0 ** (-9 * jnp.finfo(dtype).maxexp // 16)


def real(x: jax.Array, dtype: Any) -> jax.Array:
    return lax.convert_element_type(lax.abs(x) if jnp.iscomplexobj(x) else x, dtype)


def _power(x: jax.Array, p: float) -> jax.Array:
    return lax.mul(x, x) if p == 2 else lax.abs(x) if p == 1 else lax.abs(x) ** p


def _root(sums: jax.Array, p: float) -> jax.Array:
    return jnp.sqrt(sums) if p == 2 else sums if p == 1 else sums ** (1 / p)


def _share(size: jax.Array, whole: jax.Array) -> jax.Array:
    """A large p would magnify the rounding of the largest element's share."""
    return jnp.where(size == whole, 1, quotient(size, whole))
