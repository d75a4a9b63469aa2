"""When a run goes back to its snapshot, and how fast it goes on. See docs/rules.md.

The large arrays move only when they must, and in an order that lets XLA overwrite them: restore
and check the optimizer's floats, run the optimizer, keep the weights, and then update them.
"""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._clip.clip_state import count_if
from optaxclip._clip.measured import Measured
from optaxclip._compat import xla
from optaxclip._step import restart, snapshot
from optaxclip._step.batch import Batch
from optaxclip._step.guard import GuardState
from optaxclip._step.snapshot import PATIENCE, RewindState
from optaxclip._step.state import StepState
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, cast_like, widen, zeros
from optaxclip._tree.plan import Plan

_EVERY = 50
_MOST_DRAG = 1023  # Ten halvings.
_RECOVERY = 1000  # Steps, in which the drag falls by 1.
_CALM = 10  # A new snapshot's norm is at most this many times the last one's, for each interval.
# A finite loss is bad above this many times the largest of the snapshots'. New data can raise it a
# lot, so the lower limit is only for a run whose pace is still reduced.
_BLOWN, _RISE = 1e6, 10.0


@dataclasses.dataclass(frozen=True)
class Rewind:
    every: Any  # The calls between snapshots.

    def init(self, params: Any, opt_state: Any) -> RewindState:
        fields = zeros(jnp.int32, *RewindState._fields)
        fields |= zeros(bool, "moved", "on_trial", "tried_twice", "missed")
        fields |= zeros(float, "drag", "kept_norm", "largest_loss")
        return RewindState(**fields)._replace(snapshot=snapshot.blank(params, opt_state))

    def restore(self, state: StepState, batch: Batch) -> tuple[StepState, Batch]:
        """Before the step: if it is time to go back, restores the optimizer and skips this call.

        A call is also skipped if a moment is not finite, or if the loss has stayed far too high.

        Going back is an update, which rounds off if it is long, and which the caller may change.
        So the next call sends it again unless the weights have arrived, and the one after gives up.
        """
        old = cast(RewindState, state.rewind_state)
        asked, stuck = batch.rewind, old.bad_calls >= old.patience()
        begins = old.moved & (asked | (stuck & (2 * old.drag < _MOST_DRAG)))
        opt_state = snapshot.restored(old.snapshot, state.opt_state, begins)

        looks = old.on_trial | (old.snapshots == 0) | (self._intervals(old) >= 1)
        flaws = snapshot.check(old.snapshot, batch.plan, _weights(old, batch), opt_state, looks)
        nonfinite, is_away = (batch.flag(x, "rewind") for x in flaws)
        is_late = old.on_trial & ~old.moved & is_away
        again, missed = is_late & ~old.tried_twice, is_late & old.tried_twice
        back, has_risen = begins | again, old.moved & _is_high(old, batch)
        batch = batch._replace(
            rewind=back,
            skip_requested=batch.skip_requested | asked | back,
            force_skip=batch.force_skip | asked | back | nonfinite | (stuck & has_risen),
        )
        new = old._replace(
            rewinds=count_if(old.rewinds, begins) - missed.astype(old.rewinds.dtype),
            drag=jnp.where(begins, jnp.minimum(2 * old.drag + 1, _MOST_DRAG), old.drag),
            left_call=jnp.where(begins, old.watched_calls, old.left_call),
            resumed_call=jnp.where(begins, old.kept_call, old.resumed_call),
            moved=old.moved & ~begins,
            on_trial=(old.on_trial & ~missed) | begins,
            tried_twice=(old.tried_twice & ~begins) | again,
            missed=(old.missed & ~begins) | missed,
            kept_age=jnp.where(begins, 0, old.kept_age),
        )
        rewound = jnp.where(begins, old.watched_calls - old.kept_call, 0)
        state = state.with_info(rewound=rewound, rewind_missed=missed)
        return state._replace(opt_state=opt_state, rewind_state=new), batch

    def finish(self, state: StepState, batch: Batch, updates: Any) -> tuple[Any, StepState]:
        """After the step: judges the call, takes a snapshot if one is due, and sets the pace."""
        old, guard, info = cast(RewindState, state.rewind_state), state.guard_state, state.last
        is_high, plan, weights = _is_high(old, batch), batch.plan, _weights(old, batch)
        bad = ~batch.skip_requested & (info.dropped | info.skipped | (old.moved & is_high))
        # A sound micro-batch after a skipped step is neither good nor bad.
        good = ~batch.skip_requested & ~bad & (guard.consecutive_skips == 0)
        # Going back must not revive the wild gradients that a restart has taken out.
        keep = good & info.stepped & (self._is_due(old, guard) | info.restarted)

        snapshots = count_if(old.snapshots, keep)
        # The first step after going back shows the snapshot's loss on the present data.
        loss = jnp.where(keep | (info.stepped & ~old.moved), abs(batch.loss_or_zero()), 0)
        new = _judged(old, good, bad, is_high, info.stepped)._replace(
            watched_calls=optax.safe_increment(old.watched_calls),
            moved=old.moved | (info.stepped & (snapshots > 0)),
            snapshots=snapshots,
            kept_call=jnp.where(keep, old.watched_calls, old.kept_call),
            kept_age=jnp.where(keep, 0, count_if(old.kept_age, good)),
            kept_norm=jnp.where(keep, guard.last_norm, old.kept_norm),
            largest_loss=jnp.maximum(as_float(old.largest_loss), loss),
            snapshot=snapshot.taken(old.snapshot, plan, weights, state.opt_state, keep),
        )
        leaves = zip(plan.take(updates), snapshot.weights(new.snapshot, plan), weights, strict=True)
        back, pace = xla.settled((batch.rewind, old.pace))
        updates = plan.put(updates, [_update(back, pace, *each) for each in leaves])
        state = state.with_info(update_norm=old.pace * info.update_norm)
        return updates, state._replace(rewind_state=cast_like(new, old))

    def _intervals(self, state: RewindState) -> jax.Array:
        """The snapshot's age, if this call is good."""
        return as_float(state.kept_age + 1) / as_float(self.every)

    def _is_due(self, state: RewindState, guard: GuardState) -> jax.Array:
        """A run whose norms shoot up gets no new snapshot, until they have stayed up for long."""
        norm, kept = as_float(guard.last_norm), as_float(state.kept_norm)
        age = self._intervals(state)
        calm = (kept == 0) | (norm * _CALM**-age <= kept)
        # A wild first batch must not set the bar for the later norms.
        began_wild = (guard.steps_seen <= restart.EARLY) & (restart.WILD * norm < kept)
        return (state.snapshots == 0) | began_wild | ((age >= 1) & calm)


def choose_rewind(rewind: Any) -> Rewind | None:
    if isinstance(rewind, bool | np.bool_ | None):
        return Rewind(_EVERY) if rewind else None
    expected = "True, False, or the calls between snapshots, an integer of at least 2"
    checks.scalar(rewind, "rewind", expected, lambda x: 2 <= x < 2**31 and x.is_integer())
    return Rewind(rewind)


def zero_if_nonfinite(updates: Any, plan: Plan) -> tuple[Any, jax.Array]:
    """The updates, which are zeros if their smallest leaf is not finite; and whether it is not.

    A NaN rate reaches that leaf too. To look at all, a CPU would store them, at twice the time.
    """
    sizes = {i: size for i in plan.groups if (size := math.prod(plan.leaves[i].shape))}
    smallest = plan.only(sorted(sizes, key=sizes.__getitem__)[:1])
    nonfinite = xla.settled(~jnp.isfinite(Measured(updates).norm(smallest)))
    return plan.put(updates, [jnp.where(nonfinite, 0, x) for x in plan.take(updates)]), nonfinite


def _weights(state: RewindState, batch: Batch) -> list[jax.Array]:
    """They have the snapshot's shapes, which gradients by example do not."""
    if batch.params is None:
        raise ValueError("`rewind` copies the weights, so call update(grads, state, params).")
    return batch.plan.take_params(batch.params, snapshot.weights(state.snapshot, batch.plan))


def _is_high(state: RewindState, batch: Batch) -> jax.Array:
    """A loss that starts near zero, as with sparse rewards, can rise to 1 by any factor."""
    usual = jnp.maximum(as_float(state.largest_loss), 1)
    return batch.loss_or_zero() > jnp.where(state.drag > 0, _RISE, _BLOWN) * usual


def _judged(
    state: RewindState, good: jax.Array, bad: jax.Array, is_high: jax.Array, stepped: jax.Array
) -> RewindState:
    """Going back has halved the pace. If the snapshot fails too, the data was to blame."""
    cleared = state.on_trial & (bad | (good & is_high))
    drag = jnp.where(cleared, (state.drag - 1) / 2, state.drag)
    # A stretch of data can end just as the run goes back. That must not happen at every epoch.
    survived = jnp.where(state.on_trial, jnp.minimum(state.bad_calls, PATIENCE), state.bad_calls)
    return state._replace(
        drag=jnp.maximum(drag - jnp.where(good & stepped, 1 / _RECOVERY, 0), 0),
        bad_calls=jnp.where(good, 0, count_if(state.bad_calls, bad)),
        longest_stretch=jnp.maximum(state.longest_stretch, jnp.where(good, survived, 0)),
        on_trial=state.on_trial & ~good & ~bad,
    )


@jax.jit
def _update(
    back: jax.Array, pace: jax.Array, step: jax.Array, kept: jax.Array, weight: jax.Array
) -> jax.Array:
    """No update could take a NaN out of the weights again, so none gets in."""
    wide = widen(step)
    slowed = jnp.where(pace < 1, (pace.astype(wide.dtype) * wide).astype(step.dtype), step)
    update = jnp.where(back, (widen(kept) - widen(weight)).astype(step.dtype), slowed)
    return jnp.where(jnp.isfinite(update), update, 0)
