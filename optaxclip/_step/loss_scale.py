"""Undoing a loss scale."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, unscaled
from optaxclip._tree.grouping import Options, Selector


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
    options = Options(exclude=exclude)

    def init(params: Any) -> optax.EmptyState:
        if exclude is not None:
            options.plan(params)
        return optax.EmptyState()

    def update(
        updates: Any, state: Any, params: Any = None, *, loss_scale: Any = None, **extra: Any
    ) -> tuple[Any, Any]:
        result = unscaled(updates, checked_scale(loss_scale, jnp.nan)[0])
        if exclude is not None:
            result = options.plan(updates).left_out.copy(updates, result)
        return result, state

    return optax.GradientTransformationExtraArgs(init, update)


def checked_scale(loss_scale: Any, otherwise: float) -> tuple[Any, Any]:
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
