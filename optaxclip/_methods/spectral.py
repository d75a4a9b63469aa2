"""A smooth bound on the singular values of each matrix, without an SVD."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxclip._clip.elementwise import Bounds, counting, put_layers
from optaxclip._tree import checks, mesh
from optaxclip._tree.axes import Axis, InputAxes
from optaxclip._tree.floats import safe_sqrt, widen
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Selector
from optaxclip._tree.leaves import Leaf, Stacked
from optaxclip._tree.limits import Limit, LimitLike
from optaxclip._tree.plan import Plan

_EACH: dict[str, Any] = {"axis": (-2, -1), "keepdims": True}
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def soft_spectral_clip(
    max_norm: LimitLike,
    *,
    steps: int = 10,
    axis: Axis = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Turns each singular value `s` of each matrix into `s / sqrt(1 + (s / max_norm)**2)`.

    From Jiang, Semenov and Stich 2026, arXiv 2603.14315. Without `axis`, a leaf's last two axes are
    a matrix, and any before them index separate ones. A vector is one row. Being smooth, it also
    shrinks what is under the limit a little. It has no metrics, and gathers a matrix that is split
    over devices.

    Args:
        max_norm: The bound on the spectral norm. A dict gives bounds by leaf.
        steps: Newton-Schulz iterations, of three matrix products each. A matrix whose shorter side
            is above 32, 160, 800 and so on gets one more for each. The bound holds with any
            number. With 10, the formula holds to 1% while the largest singular value is under 15
            times `max_norm`; beyond that, the lesser ones come out smaller.
        axis: The input axes, or a `{pattern: axes}` dict. They are folded into the rows of one
            matrix, and all the others into its columns. An attention's `(in, heads, dim)` needs 0,
            its `(heads, dim, out)` needs `(0, 1)`, and a 2-D convolution `(0, 1, 2)`.
        nonfinite: What becomes of a matrix that holds a NaN or Inf.

    Examples:
        >>> grads = jnp.array([[40.0, 0.0], [0.0, 3.0]])
        >>> tx = oc.soft_spectral_clip(4.0)
        >>> clipped, state = tx.update(grads, tx.init(grads))
        >>> print(f"{clipped[0, 0]:.2f} {clipped[1, 1]:.2f}")
        3.98 2.40
    """
    count, limit = checks.count(steps, "steps", 1, 1000), Limit(max_norm, "max_norm")
    if limit.patterns is None:
        limit.require_single("or give a {pattern: limit} dict")
    options = Options(GLOBAL, None, stacked, include, exclude, nonfinite, specs)
    bounds, inputs = Bounds(limit, None, options), InputAxes(axis)

    def check(tree: Any) -> tuple[Plan, list[tuple[int, ...] | None]]:
        plan = bounds.check(tree)
        return plan, inputs.by_leaf(plan, lambda leaf: None)

    def clip_leaf(
        leaf: Leaf, given: tuple[int, ...] | None, x: jax.Array, bound: jax.Array
    ) -> jax.Array:
        if len(leaf.split) > x.ndim and any(leaf.split):  # A vector that pmap cut into scalars.
            return clip_leaf(dataclasses.replace(leaf, shape=(1,)), None, x[None], bound)[0]
        spanned = leaf.own_axes[-2:] if given is None else leaf.own_axes
        rows = spanned[:-1] if given is None else given
        apart = [i for i in range(x.ndim) if i not in spanned]
        order = (*apart, *rows, *(i for i in spanned if i not in rows))

        def as_matrices(y: jax.Array) -> jax.Array:
            y, first = lax.broadcast_to_rank(y, x.ndim).transpose(order), len(apart)
            return y.reshape(*y.shape[:first], math.prod(y.shape[first : first + len(rows)]), -1)

        def clip_whole(y: jax.Array) -> jax.Array:
            with mesh.context_of([y]):
                matrices, limits = as_matrices(widen(y)), as_matrices(bound)
                z = soft_clip(matrices, limits, count, options.zero_nonfinite)
                z = z.reshape([y.shape[i] for i in order])
            return z.transpose(np.argsort(order)).astype(x.dtype)

        return mesh.on_whole(clip_whole, x, spanned, leaf.split) if x.size else x

    def apply(updates: Any, step: jax.Array | None, *_: Any) -> Any:
        plan, axes = check(updates)
        leaves = plan.take(updates)
        mesh.require_bound(plan.mesh_axes)
        (limits,) = bounds.by_leaf(plan, leaves, step)
        return put_layers(plan, updates, list(map(clip_leaf, plan.chosen, axes, leaves, limits)))

    return counting(check, apply, [limit])


def _extra_steps(side: int) -> int:
    """The start is scaled by a bound on the largest eigenvalue, which can be `(1 + √side) / 2`
    times too high. Ten steps allow for a side of 32, and each further one for 2.25² times that."""
    return 0 if side <= 32 else 1 + _extra_steps(math.ceil(side / 5))


@functools.partial(jax.jit, static_argnums=(2, 3))
def soft_clip(x: jax.Array, limit: jax.Array, steps: int, zero_nonfinite: bool) -> jax.Array:
    """`(I + X Xᵀ / limit²)^(-1/2) X` for each matrix on the last two axes, by Newton-Schulz."""
    if x.shape[-2] > x.shape[-1]:
        return soft_clip(x.mT, limit, steps, zero_nonfinite).mT
    info, whole = jnp.finfo(x.dtype), jnp.isfinite(x).all(**_EACH)
    limit = mesh.sharded_like(limit.astype(info.dtype), whole)
    finite = whole & ~jnp.isnan(limit)
    x = jnp.where(finite, x, 0)

    # In units of the limit or of the largest element, whichever is larger, no square overflows.
    peak = jnp.clip(lax.stop_gradient(jnp.abs(x)).max(**_EACH), info.tiny, 1 / info.tiny)
    under = peak <= limit
    scaled = x / jnp.where(under, limit, peak).astype(x.dtype)
    bounded = jnp.where(under, 1, limit)
    gram = _matmul(scaled, scaled.conj().mT)
    sizes = jnp.abs(gram)
    top = jnp.minimum(sizes.sum(-1, keepdims=True).max(**_EACH), safe_sqrt((sizes**2).sum(**_EACH)))
    # Rounding gives `gram` slightly negative eigenvalues, from which the iteration would diverge.
    shift = jnp.maximum(jnp.where(under, 1, bounded / peak) ** 2, 32 * info.eps * top + info.tiny)
    eye = jnp.zeros_like(gram) + lax.broadcast_to_rank(jnp.eye(x.shape[-2], dtype=x.dtype), x.ndim)

    def refine(_: int, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        root, inverse = pair
        change = (3 * eye - _matmul(inverse, root)) / 2
        return _matmul(root, change), _matmul(change, inverse)

    total = jnp.maximum(shift + top, 1).astype(x.dtype)  # Below 1 only if all is zero.
    start = (shift.astype(x.dtype) * eye + gram) / total
    _, inverse = lax.fori_loop(0, steps + _extra_steps(x.shape[-2]), refine, (start, eye))
    shrunk = jnp.where(under, x, scaled * bounded.astype(x.dtype)) / jnp.sqrt(total)
    result = jnp.where(jnp.isinf(limit), x, _matmul(inverse, shrunk))
    return jnp.where(finite, result, 0 if zero_nonfinite else jnp.nan)
