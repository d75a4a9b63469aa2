"""Options that arrive in another library's containers."""

from collections.abc import Sequence, Set
from typing import Any

import jax


def plain(value: Any) -> Any:
    """`value` with dicts and lists in place of sets, and of OmegaConf's or ml_collections' types.

    Other trees that JAX knows stay as they are, since they may be masks.
    """
    opaque = jax.tree_util.all_leaves([value]) and not isinstance(value, str | bytes | type)
    if type(value) is dict or (opaque and hasattr(value, "items")):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if opaque and isinstance(value, Sequence | Set):
        return [plain(item) for item in value]
    return value


def refuse_nnx_filter(value: Any, argument: str) -> None:
    """A filter may ask for a variable's type, which `nnx.Optimizer` strips before `update`."""
    is_type = isinstance(value, type) and hasattr(value, "get_metadata")
    if is_type or type(value).__module__ == "flax.nnx.filterlib":
        raise TypeError(
            f"`{argument}` got the NNX filter {value!r}, but an optimizer does not see the types "
            "of variables. Give a pattern, or for `include` and `exclude` turn the filter into a "
            "mask: nnx.map_state(nnx.filterlib.to_predicate(filter), nnx.state(model, nnx.Param))."
        )
