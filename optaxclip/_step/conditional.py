"""Running an optimizer on some steps only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._base import checks
from optaxclip._base.dtypes import cast_like


def update_if(go: jax.Array, update: Callable[[], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
    """`update()` if `go`, and otherwise zero updates and `state` as it was."""

    def run() -> tuple[Any, Any]:
        updates, new_state = update()
        return updates, cast_like(new_state, state)

    if not checks.is_traced(go) and go:
        return run()

    # The zeros must have the types of the optimizer's updates, which can differ from the
    # gradients'. Under jit, finding those and taking the branch share one trace.
    traced = jax.jit(run)
    updates, new_state = traced.eval_shape()

    def idle() -> tuple[Any, Any]:
        return jax.tree.map(_zeros, updates), jax.tree.map(_varying_like, state, new_state)

    return lax.cond(go, traced, idle) if checks.is_traced(go) else idle()


def _zeros(like: jax.ShapeDtypeStruct) -> Any:
    if like.dtype == jax.dtypes.float0:
        return np.zeros(like.shape, like.dtype)
    return _varying_like(jnp.zeros_like(like), like)


def _varying_like(x: Any, like: jax.ShapeDtypeStruct) -> Any:
    """Inside `shard_map`, both branches must vary over the same mesh axes."""
    missing = jax.typeof(like).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x
