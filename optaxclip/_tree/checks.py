"""Argument checks. Each error names the argument and the fix."""

import math
from collections.abc import Callable, Sequence, Set
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

STEP_KEYWORDS = ("value", "loss_scale", "skip", "flush")
LARGEST_COUNT = 2**31 - 1  # The state's counters are int32.
LONGEST_WINDOW = 10_000_000  # 40 MB for each group.


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def real(value: Any, argument: str, expected: str = "a number") -> np.ndarray:
    """The float64 value of a number or array that must be known while tracing."""
    if is_traced(value):
        raise TypeError(
            f"`{argument}` shapes the compiled program, so it cannot be traced. Pass a Python "
            f"value; with optax.inject_hyperparams, add static_args=({argument!r},)."
        )
    array = np.asarray(value if isinstance(value, int | float) or hasattr(value, "dtype") else None)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"`{argument}` must be {expected}, got {value!r}.")
    return array.astype(np.float64)


def scalar(value: Any, argument: str, expected: str, holds: Callable[[float], bool]) -> None:
    """Checks an option that is one number, and may be traced."""
    if not is_traced(value):
        number = real(value, argument, expected)
        if number.ndim or not holds(float(number)):
            raise ValueError(f"`{argument}` must be {expected}; got {value}.")


def in_range(
    value: Any, argument: str, low: float, high: float = math.inf, *, strict: bool = False
) -> None:
    """`strict` leaves out `low` itself."""

    def holds(x: float) -> bool:
        return low <= x <= high and math.isfinite(x) and not (strict and x == low)

    span = f"above {low:g}" if strict else f"at least {low:g}"
    span += f" and at most {high:g}" if high < math.inf else ""
    scalar(value, argument, f"one finite number, {span}", holds)


def ratio(value: Any, argument: str, above: int = 0, off: str = "for no limit") -> None:
    """Checks a ratio that None turns off. Zero, which configs use for that, would stop training."""
    if value is not None:
        scalar(value, argument, f"above {above}, or None {off}", lambda x: x > above)


def integer(value: Any, argument: str, low: float = -math.inf) -> int:
    number = real(value, argument, "an integer")
    if number.ndim or not float(number).is_integer() or number < low:
        least = f" of at least {low}" if low > -math.inf else ""
        raise ValueError(f"`{argument}` must be an integer{least}, got {value}.")
    return int(number)


def count(value: Any, argument: str, low: int, high: int = LARGEST_COUNT) -> int:
    if (number := integer(value, argument, low)) > high:
        raise ValueError(f"`{argument}` must be at most {high:,}, got {value}.")
    return number


def step_count(value: Any, argument: str, low: int) -> None:
    """Checks an integer that is only compared with a counter, and so may be traced."""
    if not is_traced(value):
        integer(value, argument, low)


def choice(value: Any, argument: str, options: Sequence[Any]) -> None:
    if not isinstance(value, str | bool) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{argument}` must be one of {listed}; got {value!r}.")


def word(value: Any, argument: str, literal: Any) -> None:
    """Checks an option against the `Literal` type that its signature shows."""
    choice(value, argument, get_args(literal))


def order(ord: Any) -> float:
    """The p of a p-norm."""
    expected = 'None (2), a positive number or "inf"'
    if ord is None:
        return 2.0
    if isinstance(ord, str):
        p = np.asarray(math.inf if ord in ("inf", "infinity") else math.nan)
    else:
        p = real(ord, "ord", expected)
    if p.ndim or not p > 0:
        raise ValueError(f"`ord` must be {expected}, got {ord!r}.")
    return float(p)


def metric_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f'`name` must be a non-empty string such as "clip", got {name!r}.')


def weight_keyword(weight_by: Any, example: str) -> None:
    taken = (*STEP_KEYWORDS, "updates", "state", "params", "")
    if weight_by is not None and (not isinstance(weight_by, str) or weight_by in taken):
        raise ValueError(
            f'`weight_by` must name a keyword of your own, such as "{example}"; got {weight_by!r}.'
        )


def given_weight(weight: Any, keyword: str) -> Any:
    if weight is None:
        raise TypeError(
            f"With weight_by={keyword!r}, call update(grads, state, params, {keyword}=...)."
        )
    return weight


def transformation(value: Any, argument: str) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"`{argument}` must be an Optax transformation, such as optax.adam(1e-3) or "
            f"oc.clip_by_global_norm(1.0); got {value!r}."
        )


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
