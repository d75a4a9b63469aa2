"""Averaging micro-batches, with the timing and field names of `optax.MultiSteps`.

`MultiSteps` itself cannot weigh or flush, hands the optimizer the last loss instead of the mean,
has one accumulator dtype for all leaves, and fails under strict dtype promotion.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxclip._clip import clip_state
from optaxclip._compat.stored import pickled_in
from optaxclip._tree import mesh
from optaxclip._tree.floats import as_float, cast_like, is_inexact, widen
from optaxclip._tree.paths import inexact_shapes, show
from optaxclip._tree.plan import Plan

Every = int | Callable[[jax.Array], ArrayLike]
# The mean loss of a window that has been given none. The stored format has no field to say so.
_NO_LOSS = float(jnp.finfo(jnp.float32).tiny)


@pickled_in("_accumulate")
class AccumulateState(NamedTuple):
    """Between windows, `mini_step` is 0 and the means are unused.

    `acc_grads` then keeps the last window's, since clearing it would make XLA store a copy. And
    `acc_loss` is 1 if a dropped micro-batch has just flushed a window, which no counter shows.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    acc_grads: Any
    acc_loss: jax.Array
    inner_opt_state: Any


@pickled_in("_step.accumulate")
class WeightedState(NamedTuple):
    """The same, with the total weight of the open window."""

    mini_step: jax.Array
    gradient_step: jax.Array
    acc_grads: Any
    acc_loss: jax.Array
    inner_opt_state: Any
    acc_weight: jax.Array


Accumulator = AccumulateState | WeightedState


class Mean(NamedTuple):
    """A window so far."""

    grads: Any
    loss: jax.Array
    weight: jax.Array
    due: jax.Array  # Whether it closes at this call.


def initial(plan: Plan, params: Any, inner_state: Any, *, weighted: bool) -> Accumulator:
    state = AccumulateState(
        mini_step=jnp.zeros((), jnp.int32),
        gradient_step=jnp.zeros((), jnp.int32),
        acc_grads=jax.tree.map(
            lambda x: jnp.zeros_like(widen(mesh.not_reduced(x))) if is_inexact(x) else None,
            plan.only_selected(params),
        ),
        acc_loss=jnp.zeros((), float),
        inner_opt_state=inner_state,
    )
    return WeightedState(*state, jnp.zeros((), float)) if weighted else state


def check(state: Any, plan: Plan, updates: Any, params: Any, *, weighted: bool) -> None:
    clip_state.require_type(state, WeightedState if weighted else AccumulateState)
    given, held = dict(inexact_shapes(updates)), dict(inexact_shapes(state.acc_grads))
    for path, shape in held.items():
        # Another shape would broadcast, and so mix examples before they are clipped.
        if given.get(path) != shape:
            raise ValueError(
                f"`accumulate` needs gradients shaped like the parameters, but {show(path)} is "
                f"{given.get(path, 'missing')} in `updates` and {shape} in the state. "
                "Put clip_per_example or optax.lookahead outside with_clipping."
            )
    watched, floats = {leaf.path for leaf in plan.chosen}, dict(inexact_shapes(params))
    if odd := (held.keys() - watched) | (watched & floats.keys() - held.keys()):
        raise clip_state.foreign_state(f"its `exclude` differs at {show(min(odd))}")


def total_weight(state: Accumulator) -> jax.Array:
    return as_float(state.acc_weight if isinstance(state, WeightedState) else state.mini_step)


def emptied(state: Accumulator, when: jax.Array) -> Accumulator:
    """Without the open window's micro-batches, if `when`."""
    fields = {"mini_step", "acc_loss", "acc_weight"}.intersection(state._fields)
    return state._replace(**{x: jnp.where(when, 0, getattr(state, x)) for x in sorted(fields)})


def add(
    state: Accumulator,
    every: Every,
    grads: Any,
    loss: jax.Array | None,
    weight: jax.Array,
    good: jax.Array,
    flush: jax.Array,
) -> tuple[Mean, Accumulator]:
    """Folds a micro-batch in if it is `good`. The new state has the old `inner_opt_state`."""
    before, weight = total_weight(state), jnp.where(good, weight, 0)
    total = before + weight
    old_share, new_share = (x / jnp.where(total > 0, total, 1) for x in (before, weight))

    def fold_in(new: Any, mean: Any) -> Any:
        if mean is None:
            return new
        # Not mean + share * (new - mean), where the difference can overflow.
        old = old_share.astype(mean.dtype) * jnp.where(before > 0, mean, 0)
        new = cast_like(mesh.not_reduced(new), mean)
        new = new_share.astype(mean.dtype) * jnp.where(good, new, 0)
        return jnp.where(good, old + new, mean)

    count = clip_state.count_if(state.mini_step, good)
    wanted = jnp.asarray(every(state.gradient_step) if callable(every) else every, jnp.int32)
    due = (good & (count >= wanted)) | (flush & (count > 0))
    so_far = jnp.where(before > 0, state.acc_loss, _NO_LOSS)
    # A micro-batch without a loss counts as the mean so far, or as the first loss to come.
    if loss is not None:
        first = good & (so_far == _NO_LOSS)
        so_far = jnp.where(first, cast_like(loss, so_far), fold_in(loss, so_far))
    mean = Mean(jax.tree.map(fold_in, grads, state.acc_grads), so_far, total, due)
    count = jnp.where(due, 0, count)
    fields = {
        "mini_step": count,
        "gradient_step": clip_state.count_if(state.gradient_step, due),
        "acc_grads": jax.tree.map(
            lambda x, old: None if old is None else x, mean.grads, state.acc_grads
        ),
        "acc_loss": jnp.where(count > 0, mean.loss, (due & ~good).astype(mean.loss.dtype)),
    }
    if isinstance(state, WeightedState):
        fields["acc_weight"] = cast_like(jnp.where(due, 0, total), state.acc_weight)
    return mean, state._replace(**fields)
