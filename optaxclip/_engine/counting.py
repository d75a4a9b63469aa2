"""Transformations whose only state is the count of steps that a schedule needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxclip._engine import clip_state
from optaxclip._plan.limits import Limit


class ClipByValueState(NamedTuple):
    """Also that of the spectral clip."""

    clamp_steps: jax.Array


def counting(
    check: Callable[[Any], object],
    apply: Callable[[Any, jax.Array | None, Any, dict[str, Any]], Any],
    limits: Sequence[Limit],
    kind: type = ClipByValueState,
) -> optax.GradientTransformationExtraArgs:
    """Calls `check(params)` at first, and then `apply(updates, step, params, keywords)`."""

    def init(params: Any) -> Any:
        check(params)
        return kind(jnp.zeros((), jnp.int32))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if clip_state.is_absent(state):
            clip_state.require_no_schedule(limits)
            return apply(updates, None, params, extra), state
        clip_state.require_type(state, kind)
        (step,) = state
        return apply(updates, step, params, extra), kind(optax.safe_increment(step))

    return optax.GradientTransformationExtraArgs(init, update)
