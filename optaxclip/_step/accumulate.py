"""Averaging micro-batches, with the timing and field names of `optax.MultiSteps`.

`MultiSteps` itself runs the optimizer on every micro-batch, hands it the last loss instead of the
mean, has one accumulator dtype for all leaves, and fails under strict dtype promotion.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._base.dtypes import cast_like, is_inexact, widen
from optaxclip._base.paths import inexact_shapes, show
from optaxclip._engine import clip_state
from optaxclip._plan.grouping import GLOBAL, Grouping
from optaxclip._step.conditional import update_if
from optaxclip._step.guard import shared_loss

Every = int | Callable[[jax.Array], ArrayLike]


class AccumulateState(NamedTuple):
    mini_step: jax.Array
    gradient_step: jax.Array
    acc_grads: Any
    acc_loss: jax.Array
    inner_opt_state: Any


def accumulated(
    inner: optax.GradientTransformationExtraArgs, every: Every, specs: Any
) -> optax.GradientTransformationExtraArgs:
    """Gives `inner` the mean of each `every` gradients and losses, which must be finite."""
    grouping = Grouping(GLOBAL, None, None, None, specs)

    def init(params: Any) -> AccumulateState:
        return AccumulateState(
            mini_step=jnp.zeros((), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            acc_grads=jax.tree.map(
                lambda x: jnp.zeros_like(widen(x)) if is_inexact(x) else None, params
            ),
            acc_loss=jnp.zeros((), float),
            inner_opt_state=inner.init(params),
        )

    def update(
        updates: Any, state: AccumulateState, params: Any = None, **extra: Any
    ) -> tuple[Any, AccumulateState]:
        clip_state.require_type(state, AccumulateState)
        _require_fit(updates, state.acc_grads)
        count = state.mini_step + 1
        wanted = every(state.gradient_step) if callable(every) else every
        complete = count >= jnp.asarray(wanted, jnp.int32)

        def fold_in(new: Any, mean: Any) -> Any:
            if mean is None:
                return new
            # Not mean + (new - mean) / count, where the difference can overflow.
            weight = 1 / count.astype(mean.dtype)
            return (1 - weight) * mean + weight * cast_like(new, mean)

        def carry(mean: Any, old: Any) -> Any:
            return None if old is None else jnp.where(complete, 0, mean)

        plan = grouping.plan(updates)
        grads = jax.tree.map(fold_in, updates, state.acc_grads)
        loss = shared_loss(extra.get("value"), plan.take(updates), plan.mesh_axes)
        loss = fold_in(loss, state.acc_loss)
        if extra.get("value") is not None:
            extra["value"] = loss
        updates, inner_state = update_if(
            complete,
            lambda: inner.update(grads, state.inner_opt_state, params, **extra),
            state.inner_opt_state,
        )
        return updates, AccumulateState(
            mini_step=jnp.where(complete, 0, count),
            gradient_step=clip_state.count_if(state.gradient_step, complete),
            acc_grads=jax.tree.map(carry, grads, state.acc_grads),
            acc_loss=carry(loss, state.acc_loss),
            inner_opt_state=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _require_fit(updates: Any, means: Any) -> None:
    """Another shape would broadcast, and so mix examples before they are clipped."""
    given = dict(inexact_shapes(updates))
    for path, shape in inexact_shapes(means):
        if given.get(path) != shape:
            raise ValueError(
                f"`accumulate` needs gradients shaped like the parameters, but {show(path)} is "
                f"{given.get(path, 'missing')} in `updates` and {shape} in the state. "
                "Put clip_per_example or optax.lookahead outside with_clipping."
            )
