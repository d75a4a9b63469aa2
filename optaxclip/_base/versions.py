"""All that differs between the supported versions of JAX, from 0.7.2 on."""

from typing import Any

import jax
from jax import lax


def varying_axes(x: Any) -> frozenset[str]:
    """The mesh axes over which an array, or its outline, varies inside `shard_map`."""
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def make_varying(x: Any, axes: tuple[str, ...]) -> Any:
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axes, to="varying")
    return vars(lax)["pvary"](x, axes)
