"""Undoing the loss scale of mixed-precision training."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._base import checks
from optaxclip._base.dtypes import is_inexact, widen


def unscale() -> optax.GradientTransformationExtraArgs:
    """Divides by the `loss_scale=` that `update` is given (default 1), in at least float32.

    Examples:
        >>> grads = jnp.array([512, 1024], jnp.float16)
        >>> tx = oc.unscale()
        >>> tx.update(grads, tx.init(grads), loss_scale=1024)[0]
        Array([0.5, 1. ], dtype=float32)
    """

    def update(
        updates: Any, state: Any, params: Any = None, *, loss_scale: Any = None, **extra: Any
    ) -> tuple[Any, Any]:
        if loss_scale is not None and not (
            isinstance(loss_scale, jax.Array) and not loss_scale.ndim
        ):
            checks.in_range(loss_scale, "loss_scale", 0, strict=True)

        def divide(leaf: Any) -> Any:
            if not is_inexact(leaf):
                return leaf
            x = widen(leaf)
            return x if loss_scale is None else x / jnp.asarray(loss_scale, x.dtype).reshape(())

        return jax.tree.map(divide, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
