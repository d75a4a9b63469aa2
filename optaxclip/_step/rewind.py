"""When a run goes back to its good point, and how fast it goes on. See docs/stabilize.md."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxclip._clip.clip_state import count_if
from optaxclip._compat.stored import pickled_in
from optaxclip._step import point, restart
from optaxclip._step.guard import SkipState
from optaxclip._step.journal import Taken
from optaxclip._step.keywords import Call
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, cast_like, widen
from optaxclip._tree.plan import Plan

_EVERY = 50
_PATIENCE = 10  # Bad calls in a row. Stray NaNs in a tenth of the batches would soon make five.
_MARGIN = 3  # The patience is this much more than the longest stretch that the run has survived.
_MOST_DRAG = 1023  # Ten halvings.
_RECOVERY = 1000  # Steps, in which the drag falls by 1.
_CALM = 10  # A new point's norm is at most this many times the last one's, for each interval.
# A finite loss is bad above this many times the largest of the points'. New data can raise it a
# lot, so the lower limit is only for a run whose pace is still reduced.
_BLOWN, _RISE = 1e6, 10.0


@pickled_in("_step.rewind")
class RewindState(NamedTuple):
    """Every field starts at zero."""

    rewinds: jax.Array
    drag: jax.Array  # The pace is 1 / (1 + drag).
    watched_calls: jax.Array
    left_call: jax.Array  # The latest rewind went back from this call,
    resumed_call: jax.Array  # to the weights of this one.
    bad_calls: jax.Array  # In a row.
    longest_stretch: jax.Array
    moved: jax.Array  # Whether there is a point, and a step has been taken from it.
    on_trial: jax.Array  # Whether it went back, and the next call will show who was to blame.
    far: jax.Array  # Whether it went back from so far that a second update must finish that.
    points: jax.Array  # How many have been kept.
    kept_call: jax.Array
    kept_age: jax.Array  # In good calls.
    kept_norm: jax.Array
    largest_loss: jax.Array  # In size, of the points.
    point: Any  # A `Point`.

    @property
    def pace(self) -> jax.Array:
        return 1 / (1 + self.drag)

    def patience(self, xp: Any = jnp) -> Any:
        return xp.maximum(self.longest_stretch + _MARGIN, _PATIENCE)


class Ruling(NamedTuple):
    """What the guards made of one call."""

    excused: jax.Array  # The caller refused it, which says nothing of the weights.
    failed: jax.Array
    sound: jax.Array  # A good micro-batch after a skipped step is neither of these two.
    stepped: jax.Array
    guard: SkipState  # That of the steps, afterwards.


def choose_interval(rewind: Any) -> Any:
    """The calls between good points, or None."""
    if isinstance(rewind, bool | np.bool_ | None):
        return _EVERY if rewind else None
    expected = "True, False, or the calls between good points, an integer of at least 2"
    if not checks.is_traced(rewind):
        calls = checks.real(rewind, "rewind", expected)
        if calls.ndim or not (2 <= calls < 2**31 and float(calls).is_integer()):
            raise ValueError(f"`rewind` must be {expected}; got {rewind}.")
    return rewind


def initial(plan: Plan, params: Any, own: Any) -> RewindState:
    dtypes = dict.fromkeys(RewindState._fields[:-1], jnp.int32)
    dtypes |= dict.fromkeys(["drag", "kept_norm", "largest_loss"], float)
    dtypes |= dict.fromkeys(["moved", "on_trial", "far"], bool)
    zeros = {field: jnp.zeros((), dtype) for field, dtype in dtypes.items()}
    return RewindState(**zeros, point=point.blank(plan, params, own))


class Rewind:
    """One call. The optimizer starts from the state `own`, and the guard must skip if `void`.

    The large arrays move only when they must, and in an order that lets XLA overwrite them:
    restore and check the floats, run the optimizer, keep the weights, and then update them.
    """

    def __init__(
        self,
        every: Any,
        state: RewindState,
        call: Call,
        plan: Plan,
        params: list[jax.Array],
        own: Any,
        loss: jax.Array | None,
        asked: Any,
    ):
        self.state, self.point = state._replace(point=None), state.point
        self.plan, self.params = plan, params
        self.loss = lax.stop_gradient(as_float(0 if loss is None else loss))
        # A loss that starts near zero, as with sparse rewards, can rise by any factor.
        usual = jnp.maximum(as_float(state.largest_loss), 1)
        high = self.loss > jnp.where(state.drag > 0, _RISE, _BLOWN) * usual
        self.rose, self.high_at_point = high & state.moved, high & ~state.moved

        asked, stuck = call.flag(asked, "rewind"), state.bad_calls >= state.patience()
        self.begins = state.moved & (asked | (stuck & (2 * state.drag < _MOST_DRAG)))
        self.back = self.begins | state.far
        self.excused = asked | self.back
        self.own = point.restored(self.point, own, self.begins)

        self.intervals = as_float(state.kept_age + 1) / as_float(every)
        may_keep = (state.points == 0) | (self.intervals >= 1)
        flaws = point.flaws(self.point, plan, params, self.own, may_keep | self.begins)
        spoiled, self.far = (call.flag(x, "rewind") for x in flaws)
        self.void = self.excused | spoiled | (stuck & self.rose)

    def finish(
        self, steps: list[jax.Array], own: Any, ruling: Ruling
    ) -> tuple[list[jax.Array], RewindState]:
        """The updates of the plan's leaves, and the new state. `own` is from after the step."""
        old, judged = self.state, ~(ruling.excused | self.excused)
        good, bad = judged & ruling.sound & ~self.rose, judged & (ruling.failed | self.rose)
        keep = good & ruling.stepped & self._is_due(ruling.guard)
        kept = point.taken(self.point, self.plan, self.params, own, keep)

        new = self._blame(good, bad, ruling.stepped)
        new = self._note_point(new, keep, good, ruling)._replace(
            watched_calls=optax.safe_increment(old.watched_calls), far=self.far & self.begins
        )
        pairs = zip(steps, point.weights(kept, self.plan), self.params, strict=True)
        updates = [_update(self.back, old.pace, *each) for each in pairs]
        return updates, cast_like(new, old)._replace(point=kept)

    def told(self, taken: Taken | None) -> Taken | None:
        """With what this call's pace and going back add to a journal."""
        if taken is None:
            return None
        calls = jnp.where(self.begins, self.state.watched_calls - self.state.kept_call, 0)
        return taken._replace(step=as_float(self.state.pace) * taken.step, went_back=calls)

    def _is_due(self, guard: SkipState) -> jax.Array:
        """A run whose norms shoot up gets no new point, until they have stayed up for long."""
        norm, kept = as_float(guard.last_norm), as_float(self.state.kept_norm)
        calm = (kept == 0) | (norm * _CALM**-self.intervals <= kept)
        # The first point must not bring back a wild first gradient, which `stabilize` takes out.
        began_wild = (guard.steps_seen <= restart.EARLY) & (restart.WILD * norm < kept)
        return (self.state.points == 0) | began_wild | ((self.intervals >= 1) & calm)

    def _blame(self, good: jax.Array, bad: jax.Array, stepped: jax.Array) -> RewindState:
        """Going back halves the pace, unless the point fails too, and so it was the data."""
        state = self.state
        cleared = state.on_trial & (bad | (good & self.high_at_point))
        drag = jnp.where(cleared, (state.drag - 1) / 2, state.drag)
        drag = jnp.maximum(drag - jnp.where(good & stepped, 1 / _RECOVERY, 0), 0)
        drag = jnp.where(self.begins, jnp.minimum(2 * drag + 1, _MOST_DRAG), drag)
        # A stretch of data can end just as the run goes back. That must not happen at every epoch.
        survived = jnp.where(
            state.on_trial, jnp.minimum(state.bad_calls, _PATIENCE), state.bad_calls
        )
        return state._replace(
            rewinds=count_if(state.rewinds, self.begins),
            drag=drag,
            left_call=jnp.where(self.begins, state.watched_calls, state.left_call),
            resumed_call=jnp.where(self.begins, state.kept_call, state.resumed_call),
            bad_calls=jnp.where(good, 0, count_if(state.bad_calls, bad)),
            longest_stretch=jnp.maximum(state.longest_stretch, jnp.where(good, survived, 0)),
            on_trial=self.begins | (state.on_trial & ~good & ~bad),
        )

    def _note_point(
        self, state: RewindState, keep: jax.Array, good: jax.Array, ruling: Ruling
    ) -> RewindState:
        """The first step after going back shows the point's loss on the present data."""
        points = count_if(state.points, keep)
        at_point = keep | (ruling.stepped & ~state.moved)
        loss = jnp.where(at_point, abs(self.loss), 0)
        return state._replace(
            points=points,
            moved=(state.moved | (ruling.stepped & (points > 0))) & ~self.begins,
            kept_call=jnp.where(keep, self.state.watched_calls, state.kept_call),
            kept_age=jnp.where(keep | self.begins, 0, count_if(state.kept_age, good)),
            kept_norm=jnp.where(keep, ruling.guard.last_norm, state.kept_norm),
            largest_loss=jnp.maximum(as_float(state.largest_loss), loss),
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
