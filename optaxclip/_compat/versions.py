"""All that differs between the supported versions of JAX, from 0.7.2 on."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental
from jax import lax

# Before this, a guard's plain select is slow on a CPU. See editor.py.
NEEDS_EDITOR = jax.__version_info__ < (0, 12, 2)
# Before this, the CPU backend fuses kernels across a barrier.
BARRIERS_STORE = jax.__version_info__ >= (0, 11, 2)


def varying_axes(x: Any) -> frozenset[str]:
    """The mesh axes over which an array, or its outline, varies inside `shard_map`."""
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def make_varying(x: Any, axes: tuple[str, ...]) -> Any:
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axes, to="varying")
    return vars(lax)["pvary"](x, axes)


def varying_like(x: Any, like: jax.ShapeDtypeStruct) -> Any:
    """Inside `shard_map`, both sides of a branch must vary over the same mesh axes."""
    missing = varying_axes(like) - varying_axes(x)
    return make_varying(x, tuple(missing)) if missing else x


def enable_x64() -> AbstractContextManager[None]:
    return vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"](True)
