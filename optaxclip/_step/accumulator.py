"""Averaging micro-batches, with the timing and field names of `optax.MultiSteps`.

`MultiSteps` itself cannot weigh or flush, hands the optimizer the last loss instead of the mean,
has one accumulator dtype for all leaves, and fails under strict dtype promotion.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import count_if
from optaxclip._clip.measured import Measured
from optaxclip._compat import xla
from optaxclip._step.batch import Batch
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, cast_like, widen, zeros
from optaxclip._tree.paths import inexact_shapes, show

Every = int | Callable[[jax.Array], ArrayLike]


class AccumulatorState(NamedTuple):
    """Every field starts at zero."""

    mini_step: jax.Array  # The micro-batches in the open window.
    gradient_step: jax.Array  # The windows that were closed.
    acc_grads: Any  # Their mean. It outlasts its window, since clearing it would store a copy.
    acc_loss: jax.Array  # Likewise.
    has_loss: jax.Array  # Whether any of them came with a loss.
    acc_weight: jax.Array | None  # Their total weight. None without `weight_by`.
    batches_seen: jax.Array  # Good or dropped.
    dropped_batches: jax.Array
    consecutive_drops: jax.Array


class Added(NamedTuple):
    mean: Callable[[], Batch]  # Of the window. Call it in the branch that is to own its sums.
    ready: jax.Array  # Whether this call closed the window.
    dropped: jax.Array  # Whether its micro-batch was bad, and so was left out.


@dataclasses.dataclass(frozen=True)
class Accumulator:
    every: Every
    weighted: bool

    def init(self, params: Any) -> AccumulatorState:
        return AccumulatorState(
            **zeros(jnp.int32, "mini_step", "gradient_step"),
            **zeros(jnp.int32, "batches_seen", "dropped_batches", "consecutive_drops"),
            **zeros(float, "acc_loss") | zeros(bool, "has_loss"),
            acc_grads=mesh.map_floats(lambda x: jnp.zeros_like(widen(x)), params),
            acc_weight=jnp.zeros((), float) if self.weighted else None,
        )

    def add(self, state: Any, batch: Batch) -> tuple[Added, AccumulatorState]:
        """Going back drops the open window, whose gradients are of the abandoned weights."""
        self._check(state, batch)
        count = jnp.where(batch.rewind, 0, state.mini_step)
        before = as_float(jnp.where(batch.rewind, 0, state.acc_weight) if self.weighted else count)
        good = ~batch.force_skip & jnp.isfinite(batch.norm()) & jnp.isfinite(before + batch.weight)
        if batch.loss is not None:
            good &= jnp.isfinite(batch.loss)
        weight = jnp.where(good, batch.weight, 0)
        total = before + weight
        shares = [x / jnp.where(total > 0, total, 1) for x in (before, weight)]
        good, is_open, old_share, new_share = xla.settled((good, before > 0, *shares))

        def fold_in(new: Any, mean: Any) -> Any:
            if mean is None:
                return new
            # Not mean + share * (new - mean), where the difference can overflow.
            old = old_share.astype(mean.dtype) * jnp.where(is_open, mean, 0)
            new = cast_like(mesh.not_reduced(new), mean)
            new = new_share.astype(mean.dtype) * jnp.where(good, new, 0)
            return jnp.where(good, old + new, mean)

        given = batch.plan.left_out.copy(batch.grads.given, batch.grads.tree)
        grads = jax.tree.map(fold_in, given, state.acc_grads)
        # A micro-batch without a loss counts as the mean so far, or as the first loss to come.
        has_loss = state.has_loss & is_open
        loss = jnp.where(has_loss, state.acc_loss, 0)
        if batch.loss is not None:
            first = cast_like(batch.loss, loss)
            loss = jnp.where(good & ~has_loss, first, fold_in(first, loss))
            has_loss |= good

        def mean() -> Batch:
            measured = Measured.of_step(batch.plan.copy(grads, given), None, batch.plan.left_out)
            value = {} if batch.loss is None else {"value": loss}
            extra = batch.extra | value
            return Batch(batch.plan, measured, batch.params, extra, value.get("value"), total)

        count = count_if(count, good)
        wanted = self.every(state.gradient_step) if callable(self.every) else self.every
        ready = (good & (count >= jnp.asarray(wanted, jnp.int32))) | (batch.flush & (count > 0))
        new = AccumulatorState(
            mini_step=jnp.where(ready, 0, count),
            gradient_step=count_if(state.gradient_step, ready),
            acc_grads=jax.tree.map(lambda x, y: None if y is None else x, grads, state.acc_grads),
            acc_loss=loss,
            has_loss=has_loss,
            acc_weight=jnp.where(ready, 0, total) if self.weighted else None,
            batches_seen=optax.safe_increment(state.batches_seen),
            dropped_batches=count_if(state.dropped_batches, ~good),
            consecutive_drops=jnp.where(good, 0, optax.safe_increment(state.consecutive_drops)),
        )
        return Added(mean, ready, ~good), cast_like(new, state)

    def _check(self, state: AccumulatorState, batch: Batch) -> None:
        if (state.acc_weight is None) == self.weighted:
            raise clip_state.foreign_state("it was made with another `weight_by`")
        given, held = dict(inexact_shapes(batch.grads.given)), dict(inexact_shapes(state.acc_grads))
        for path, shape in held.items():
            # Another shape would broadcast, and so mix examples before they are clipped.
            if given.get(path) != shape:
                raise ValueError(
                    f"`accumulate` needs gradients shaped like the parameters, but {show(path)} is "
                    f"{given.get(path, 'missing')} in `updates` and {shape} in the state. "
                    "Put clip_per_example outside with_clipping."
                )
        watched = {leaf.path for leaf in batch.plan.chosen}
        floats = dict(inexact_shapes(batch.params))
        if odd := (held.keys() - watched) | (watched & floats.keys() - held.keys()):
            raise clip_state.foreign_state(f"its `exclude` differs at {show(min(odd))}")


def choose_accumulator(every: Every, weight_by: str | None) -> Accumulator | None:
    every = every if callable(every) else checks.count(every, "accumulate", 1)
    checks.weight_keyword(weight_by, "tokens")
    return None if every == 1 else Accumulator(every, weighted=weight_by is not None)
