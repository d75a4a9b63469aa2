"""Undoing the loss scale of mixed-precision training."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, is_inexact, widen
from optaxclip._plan.grouping import GLOBAL, Grouping
from optaxclip._plan.selection import Selector


def unscale(*, exclude: Selector = None) -> optax.GradientTransformationExtraArgs:
    """Divides by the `loss_scale=` that `update` is given (default 1), in at least float32.

    A traced scale that is not positive and finite gives NaN, which a guard then skips.

    Args:
        exclude: Leaves that are not gradients, such as FP8 scales. They pass as they came.

    Examples:
        >>> grads = jnp.array([512, 1024], jnp.float16)
        >>> tx = oc.unscale()
        >>> tx.update(grads, tx.init(grads), loss_scale=1024)[0]
        Array([0.5, 1. ], dtype=float32)
    """
    grouping = Grouping(GLOBAL, None, None, exclude)

    def init(params: Any) -> optax.EmptyState:
        if exclude is not None:
            grouping.plan(params)
        return optax.EmptyState()

    def update(
        updates: Any, state: Any, params: Any = None, *, loss_scale: Any = None, **extra: Any
    ) -> tuple[Any, Any]:
        result = divided(updates, checked(loss_scale, jnp.nan)[0])
        if exclude is not None:
            result = grouping.plan(updates).left_out.copy(updates, result)
        return result, state

    return optax.GradientTransformationExtraArgs(init, update)


def checked(loss_scale: Any, otherwise: float) -> tuple[Any, Any]:
    """The scale, or `otherwise` if it is invalid; and whether it is."""
    if loss_scale is None:
        return None, False
    if not isinstance(loss_scale, jax.Array) or loss_scale.ndim:
        checks.in_range(loss_scale, "loss_scale", 0, strict=True)
    scale = as_float(loss_scale).reshape(())
    # The reciprocal must be an ordinary float as well.
    least = float(jnp.finfo(jnp.float32).tiny)
    valid = (scale >= least) & (scale <= 1 / least)
    return jnp.where(valid, scale, otherwise), ~valid


def divided(tree: Any, scale: jax.Array | None) -> Any:
    def divide(leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        x = widen(leaf)
        # XLA repeats a product inside the optimizer's kernels, but would store a quotient.
        return x if scale is None else x * (1 / scale).astype(x.dtype)

    return jax.tree.map(divide, tree)
