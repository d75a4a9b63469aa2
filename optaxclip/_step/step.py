"""One call of `with_clipping` or `stabilize`, from the raw gradients to the updates."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState, Outcome
from optaxclip._clip.driver import Clipped, Clipper
from optaxclip._clip.measured import Measured
from optaxclip._methods.qk import QKClipState
from optaxclip._step import accumulate, rewind
from optaxclip._step.accumulate import Every
from optaxclip._step.conditional import update_if
from optaxclip._step.guard import (
    Guard,
    Moved,
    Sighting,
    SkipState,
    checked_moments,
    norm_overflows,
    tree_overflows,
)
from optaxclip._step.journal import Taken
from optaxclip._step.keywords import Call, checked_scale, spell_checker
from optaxclip._step.monitor import Monitor, MonitorState, after_watching, without_journal
from optaxclip._step.mover import Mover
from optaxclip._step.rewind import Rewind, RewindState, Ruling
from optaxclip._step.risk import Risk
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, total_norm
from optaxclip._tree.plan import LOOKAHEAD, Plan

_MICRO_BATCH = Guard("micro_batch")


class _Given(NamedTuple):
    """What `update` was given. For a step that closes a window, that is the window's mean."""

    plan: Plan
    grads: Measured
    params: Any
    loss: jax.Array | None
    void: jax.Array  # Whether it must be skipped, whatever the gradients are.
    weight: jax.Array
    flush: jax.Array
    extra: dict[str, Any]


class Step:
    """The state is `(monitor's, guard)`, and the guard holds `(clipper's, mover's)`.

    Without a monitor, an `EmptyState` is in its place. With accumulation, a guard on micro-batches
    holds the accumulator, which holds that guard. A rewind's state is a third beside the pair.

    `revise(state, grads, params, before, after)` gives the state that the optimizer is to step
    from, and is shown the clipper's state before and after this gradient.
    """

    def __init__(
        self,
        mover: Mover,
        clipper: optax.GradientTransformation,
        guard: Guard,
        every: Every,
        weight_by: str | None,
        monitor: Monitor | None,
        rewinds: Any,
        revise: Callable[..., Any] = lambda state, *_: state,
    ):
        every = every if callable(every) else checks.count(every, "accumulate", 1)
        checks.weight_keyword(weight_by, "tokens")
        self.mover, self.options = mover, mover.options
        self.clipper = optax.with_extra_args_support(clipper)
        self.guard, self.every, self.weight_by = guard, every, weight_by
        self.monitor, self.revise = monitor, revise
        self.tells = monitor is not None and monitor.has_journal
        self.interval = rewind.choose_interval(rewinds)
        self.rewinds = self.interval is not None
        optional = [weight_by, "rewind" if self.rewinds else None]
        known = [*checks.STEP_KEYWORDS, *filter(None, optional)]
        self.check_spelling = spell_checker(known, mover.optimizer, clipper)

    def init(self, params: Any) -> Any:
        plan = self.options.plan(params)
        own = checked_moments(self.mover.init(params))
        inner = _clipper_state(self.clipper, params), own
        state = self.guard.init(inner)
        if self.every != 1:
            window = accumulate.initial(plan, params, state, weighted=bool(self.weight_by))
            state = _MICRO_BATCH.init(window)
        seen = self.monitor.init(plan.only_selected(params)) if self.monitor else optax.EmptyState()
        ours = without_journal(seen), inner[0]
        grouped = (x for x in ours if isinstance(x, MonitorState | ClipState))
        if isinstance(params, optax.LookaheadParams) and any(
            map(clip_state.is_of_lookahead, grouped)
        ):
            raise ValueError(LOOKAHEAD)
        if self.rewinds:
            return seen, state, rewind.initial(plan, params, self.mover.split(own)[0])
        return seen, state

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        watched, guarded, *kept = self._parts(state)
        self.check_spelling(extra)
        plan = self.options.plan(updates)
        scale, invalid = checked_scale(extra.get("loss_scale"), 1)
        grads = Measured.of_step(updates, scale, plan.left_out)
        call = Call(plan, grads)
        void = call.flag(extra.pop("skip", None), "skip") | call.flag(invalid, "loss_scale")
        flush, loss = call.flag(extra.pop("flush", None), "flush"), call.loss(extra.get("value"))
        if self.mover.brake:
            self.mover.brake.require_loss(loss)
        weight = call.weight(extra, self.weight_by)
        void |= jnp.isinf(weight)
        given = _Given(plan, grads, params, loss, void, weight, flush, extra)
        if self.every != 1:
            _MICRO_BATCH.check(guarded)
            window, weighted = guarded.inner_state, bool(self.weight_by)
            accumulate.check(window, plan, updates, params, weighted=weighted)

        if self.rewinds:
            moved, kept[0] = self._advance_or_rewind(given, call, guarded, kept[0])
        else:
            if (asked := extra.get("rewind")) is not None and asked is not False:
                warnings.warn("This step cannot rewind. Build it with rewind=True.", stacklevel=2)
            moved = self._advance(given, guarded)

        if self.monitor is None:
            return moved.updates, (optax.EmptyState(), moved.state, *kept)
        # It asks for its sums last, so that it cannot change the last bit of anyone else's.
        tree, taken = plan.only_selected(grads.given), moved.taken or Taken()
        watched = self.monitor.watch(grads, tree, watched, params, loss, taken)
        updates = moved.updates if self.mover.cap else after_watching(watched, moved.updates)
        return updates, (watched, moved.state, *kept)

    def _parts(self, state: Any) -> Any:
        """The states of the monitor, the guards and any rewind."""
        has_point = isinstance(state, tuple | list) and RewindState in map(type, state[2:])
        watched, _ = _pair(state[:2] if has_point else state)
        if has_point != self.rewinds:
            raise clip_state.foreign_state(f"it has {'a' if has_point else 'no'} rewind")
        if self.monitor is None and isinstance(without_journal(watched), MonitorState):
            raise clip_state.foreign_state("it has a monitor")
        return state

    def _advance(self, given: _Given, state: SkipState) -> Moved:
        """With accumulation, drops or adds a micro-batch, and steps if that closes the window."""
        plan, grads, _, loss, void, weight, flush, extra = given
        if self.every == 1:
            return self._step(given._replace(void=void | (weight == 0)), state)
        window = state.inner_state
        void |= jnp.isinf(accumulate.total_weight(window) + weight)
        good, state = _MICRO_BATCH.decide(state, Sighting(plan, grads.norm(plan), loss, void))
        batch = plan.left_out.copy(grads.given, grads.tree)
        mean, window = accumulate.add(window, self.every, batch, loss, weight, good, flush)
        if loss is not None:
            loss = extra["value"] = mean.loss
        inner = window.inner_opt_state

        def close_window() -> tuple[Moved, SkipState]:
            grads = Measured.of_step(plan.copy(mean.grads, batch), None, plan.left_out)
            moved = self._step(given._replace(grads=grads, loss=loss, void=mean.weight == 0), inner)
            return moved._replace(state=None, lost=None), moved.state

        moved, new = update_if(mean.due, close_window, inner)
        window = window._replace(inner_opt_state=new)
        return moved._replace(state=state._replace(inner_state=window))

    def _step(self, given: _Given, state: SkipState) -> Moved:
        """Clips, decides, and optimizes. The clip comes first, as it can make a gradient safe."""
        plan, grads, params, loss, void, _, _, extra = given
        self.guard.check(state)
        old_clip, old_mover = inner = tuple(_pair(state.inner_state))
        old_optimizer, *after = self.mover.split(old_mover)
        # The clipper asks for its sums first, since the guard can use those of any layers.
        view = (
            self.clipper.view(grads, params, extra) if isinstance(self.clipper, Clipper) else None
        )
        seen = Sighting(plan, grads.norm(plan), loss, void)

        unclipped = None  # The norm of the other leaves, if the clipper will give that of its own.
        if view and view.tells_of(plan):
            unclipped = grads.norm(plan.only(i for i in plan.groups if i not in view.plan.groups))

        risk = Risk(self.options, plan, grads, view) if self.mover.brake else None

        def clip() -> tuple[tuple[Any, ...], jax.Array]:
            if view:
                done = self.clipper.clip(view, old_clip, extra)
            else:
                done = Clipped(*self.clipper.update(grads.tree, old_clip, params, **extra))
            if done.grads is grads.tree:  # There is no clipper, or it only watches.
                unsafe = norm_overflows(seen.norm, plan.chosen)
            elif done.outcome and unclipped is not None:
                norms = jnp.append(as_float(done.outcome.norm_after), as_float(unclipped))
                unsafe = norm_overflows(jnp.linalg.norm(lax.stop_gradient(norms)), plan.chosen)
            else:
                unsafe = tree_overflows(done.grads, plan.mesh_axes)
            return (done, risk.slopes(done) if risk else None), unsafe

        def optimize(clipped: tuple[Any, ...]) -> Moved:
            (tree, new_clip, outcome), slopes = clipped
            passed = {key: value for key, value in extra.items() if key != "loss_scale"}
            handed = plan.left_out.copy(grads.given, tree)
            start = self.revise(old_optimizer, handed, params, old_clip, new_clip), *after
            risk_of = functools.partial(risk.of, slopes) if risk else None
            moved = self.mover.update(handed, start, params, passed, risk_of, loss, self.tells)
            if self.rewinds and moved.lost is None:
                moved = self.mover.probed(moved)
            taken = moved.taken and _with_clip(moved.taken, outcome, moved.lost)
            return moved._replace(state=(new_clip, moved.state), taken=taken)

        return self.guard.step(state._replace(inner_state=inner), seen, clip, optimize)

    def _advance_or_rewind(
        self, given: _Given, call: Call, old: SkipState, kept: RewindState
    ) -> tuple[Moved, RewindState]:
        plan, asked = given.plan, given.extra.pop("rewind", None)
        if given.params is None:
            raise ValueError("`rewind` copies the weights, so call update(grads, state, params).")
        weights = plan.take_params(given.params, plan.take(given.grads.given))
        turn = Rewind(self.interval, kept, call, plan, weights, self._own(old), given.loss, asked)
        start = self._taken_back(old, turn)
        moved = self._advance(given._replace(void=given.void | turn.void), start)
        updates, new, _, taken = moved

        steps = self._of_steps(new)
        closed = steps.steps_seen != self._of_steps(old).steps_seen
        dropped, refused = new.consecutive_skips > 0, steps.consecutive_skips > 0
        ruling = Ruling(
            excused=given.void | (given.weight == 0),
            failed=dropped | (closed & refused),
            sound=~dropped & ~refused,
            stepped=closed & ~refused,
            guard=steps,
        )
        paced, kept = turn.finish(plan.take(updates), self._own(new), ruling)
        return moved._replace(updates=plan.put(updates, paced), taken=turn.told(taken)), kept

    def _of_steps(self, guarded: SkipState) -> SkipState:
        """The guard that holds the optimizer."""
        return guarded if self.every == 1 else guarded.inner_state.inner_opt_state

    def _own(self, guarded: SkipState) -> Any:
        """The optimizer's state."""
        self.guard.check(state := self._of_steps(guarded))
        return self.mover.split(_pair(state.inner_state)[1])[0]

    def _taken_back(self, guarded: SkipState, turn: Rewind) -> SkipState:
        """Going back also drops an open window, whose gradients are of the abandoned weights."""
        state = self._of_steps(guarded)
        clip, mover = state.inner_state
        _, *after = self.mover.split(mover)
        state = state._replace(inner_state=(clip, self.mover.join(turn.own, *after)))
        if self.every == 1:
            return state
        window = accumulate.emptied(guarded.inner_state, turn.back)
        return guarded._replace(inner_state=window._replace(inner_opt_state=state))


def _with_clip(taken: Taken, outcome: Outcome | None, lost: jax.Array | None) -> Taken:
    if outcome:
        before, after = total_norm(outcome.norm_before), total_norm(outcome.norm_after)
        taken = taken._replace(clip_before=before, clip_after=after)
    return jax.tree.map(jnp.asarray, taken if lost is None else taken._replace(lost=lost))


def _pair(state: Any) -> Any:
    clip_state.require_present(state)
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise clip_state.foreign_state(f"it has a {type(state).__name__} in place of a pair")
    return state


def _clipper_state(clipper: Any, params: Any) -> Any:
    state = clipper.init(params)
    if QKClipState in map(type, jax.tree.leaves(state, lambda x: type(x) is QKClipState)):
        raise TypeError(
            "`clipper` holds qk_clip, which acts on updates and not on gradients. Put it after the "
            "optimizer: with_clipping(optax.chain(optimizer, oc.qk_clip()), clipper)."
        )
    return state
