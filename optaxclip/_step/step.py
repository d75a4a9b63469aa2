"""One call of `with_clipping` or `stabilize`, from the raw gradients to the updates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.driver import Clipped
from optaxclip._clip.measured import Measured
from optaxclip._methods.spam import SpamState
from optaxclip._norms.norms import vector_norm
from optaxclip._step.accumulator import Accumulator
from optaxclip._step.batch import Batch, named_keywords, read_batch, spell_checker
from optaxclip._step.brake import Brake, LayerNorms
from optaxclip._step.cap import Cap
from optaxclip._step.clip import Clip, for_optimizer, is_clipper_state
from optaxclip._step.conditional import run_if, tentatively
from optaxclip._step.guard import Guard, warn_of_narrow_moments
from optaxclip._step.info import StepInfo
from optaxclip._step.monitor import Monitor
from optaxclip._step.restart import Restart
from optaxclip._step.rewind import Rewind, holds_a_rewind, probe
from optaxclip._step.state import StepState, encode_names
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options
from optaxclip._tree.plan import LOOKAHEAD


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """The stages, in the order in which they run. One that is off is None."""

    options: Options  # Which leaves the step watches, and how they are split over devices.
    weight_by: str | None
    rewind: Rewind | None
    accumulator: Accumulator | None
    clip: Clip
    guard: Guard
    restart: Restart | None = None
    optimizer: optax.GradientTransformationExtraArgs
    brake: Brake | None
    cap: Cap | None = None
    monitor: Monitor | None

    def update(
        self, updates: Any, state: StepState, params: Any = None, **extra: Any
    ) -> tuple[Any, StepState]:
        self._check(state, extra)
        self._check_spelling(extra)
        batch = read_batch(self.options, self.weight_by, updates, params, extra)
        state = state._replace(last=jax.tree.map(jnp.zeros_like, state.last))

        if self.rewind:
            batch, state = self.rewind.restore(state, batch)

        if self.accumulator:
            added, window = self.accumulator.add(state.accumulator_state, batch)
            state = state._replace(accumulator_state=window).noting(dropped=added.dropped)
            updates, state = run_if(added.ready, lambda: self._guarded(state, added.mean), state)
        else:
            updates, state = self._guarded(state, batch)
        state = state.noting(grad_norm=batch.norm)

        if self.rewind:
            updates, state = self.rewind.finish(state, batch, updates)

        if self.monitor:
            seen = self.monitor.watch(state.monitor_state, state.journal_state, batch, state.last)
            state = state._replace(monitor_state=seen[0], journal_state=seen[1])
            if not self.cap:  # A cap reads the weights before they change, as the journal must.
                updates = self.monitor.after(state.journal_state, updates)
        return updates, state

    def _guarded(self, state: StepState, batch: Batch) -> tuple[Any, StepState]:
        """Takes or skips a step. The clip comes before the decision, as it can make a step safe."""
        view = self.clip.measure(batch)
        allowed = self.guard.allows(state.guard_state, batch, batch.norm)

        def clip() -> tuple[jax.Array, Clipped]:
            clipped = self.clip.apply(state.clip_state, batch, view)
            return allowed & ~self.clip.overflows(batch, view, clipped), clipped

        go, clipped = tentatively(clip)
        grad_norms = self.clip.layer_norms(batch, view, clipped) if self.brake else None
        updates, new = run_if(go, lambda: self._optimize(state, batch, clipped, grad_norms), state)

        skipped = ~go | new.last.skipped
        guard_state = self.guard.record(state.guard_state, batch, batch.norm, skipped)
        return updates, new._replace(guard_state=guard_state).noting(
            stepped=~skipped, skipped=skipped
        )

    def _optimize(
        self, state: StepState, batch: Batch, clipped: Clipped, grad_norms: LayerNorms | None
    ) -> tuple[Any, StepState]:
        """An update that must be zeroed counts as skipped, though the optimizer has advanced."""
        grads, opt_state = for_optimizer(batch, clipped), state.opt_state
        if self.restart:
            when = self.restart.is_due(state.clip_state, clipped.state)
            opt_state = self.restart.apply(opt_state, grads, batch.params, when)

        extra = {key: value for key, value in batch.extra.items() if key != "loss_scale"}
        updates, opt_state = self.optimizer.update(grads, opt_state, batch.params, **extra)
        state = state._replace(opt_state=opt_state, clip_state=clipped.state)
        if outcome := clipped.outcome:
            before, after = vector_norm(outcome.norm_before), vector_norm(outcome.norm_after)
            state = state.noting(norm_before_clip=before, norm_after_clip=after)

        if self.brake or self.cap:
            updates, state = self._shorten(state, batch, updates, grad_norms)
        if self.rewind and not self.cap:
            updates, nonfinite = probe(updates, self.options.plan(updates))
            state = state.noting(update_nonfinite=nonfinite, skipped=nonfinite)
        return updates, state

    def _shorten(
        self, state: StepState, batch: Batch, updates: Any, grad_norms: LayerNorms | None
    ) -> tuple[Any, StepState]:
        """The brake, and then the cap. They share one copy of the updates, and its sums."""
        plan = self.options.plan(updates)
        asked = short = Measured.of_updates(updates, plan)
        if self.brake and grad_norms:
            short, new = self.brake.shorten(state.brake_state, asked, plan, grad_norms, batch.loss)
            state = state._replace(brake_state=new)

        updates, before, after = short.tree, asked.norm(plan), short.norm(plan)
        nonfinite = ~jnp.isfinite(before)
        if self.cap:
            updates, cap_state, outcome = self.cap.shorten(state.cap_state, short, batch.params)
            after, nonfinite = outcome.norm_after[0], ~outcome.finite[0]
            state = state._replace(cap_state=cap_state).noting(skipped=nonfinite)
        factor = as_float(after) / as_float(jnp.where(before > 0, before, 1))
        facts = {"update_norm": after, "update_factor": factor, "update_nonfinite": nonfinite}
        return updates, state.noting(**facts)

    def init(self, params: Any) -> StepState:
        plan, opt_state = self.options.plan(params), self.optimizer.init(params)
        # Swapped arguments would train, but clip the updates in place of the gradients.
        if is_clipper_state(opt_state) or isinstance(opt_state, SpamState):
            raise TypeError(
                "`optimizer` is a clipper. The order is with_clipping(optimizer, clipper), and "
                "stabilize takes only the optimizer."
            )
        warn_of_narrow_moments(opt_state)
        seen = self.monitor.init(plan.only_selected(params)) if self.monitor else (None, None)
        state = StepState(
            opt_state=opt_state,
            clip_state=self.clip.init(params),
            guard_state=self.guard.init(),
            accumulator_state=self.accumulator.init(plan, params) if self.accumulator else None,
            brake_state=self.brake.init() if self.brake else None,
            cap_state=self.cap.init(params) if self.cap else None,
            rewind_state=self.rewind.init(plan, params, opt_state) if self.rewind else None,
            monitor_state=seen[0],
            journal_state=seen[1],
            last=StepInfo.blank(),
            stored_names=None,
        )
        grouped = (x for x in (state.monitor_state, state.clip_state) if hasattr(x, "groups"))
        if isinstance(params, optax.LookaheadParams) and any(
            map(clip_state.is_of_lookahead, grouped)
        ):
            raise ValueError(LOOKAHEAD)
        return state._replace(stored_names=jnp.array(encode_names(state)))

    def _check(self, state: Any, extra: Mapping[str, Any]) -> None:
        """That the state has this step's stages, and that a wish to go back will be met."""
        clip_state.require_present(state)
        if not isinstance(state, StepState):
            kind = type(state).__name__
            raise clip_state.foreign_state(f"it is a {kind}, as if from 0.3.0 or another optimizer")
        stages = {x: getattr(self, x) for x in ("accumulator", "brake", "cap", "rewind", "monitor")}
        for name, stage in (stages | {"journal": self.monitor and self.monitor.journal}).items():
            if (held := getattr(state, f"{name}_state") is not None) != bool(stage):
                has = ("an" if name[0] == "a" else "a") if held else "no"
                raise clip_state.foreign_state(f"it has {has} {name}")
        asked = extra.get("rewind")
        if asked is None or asked is False or self.rewind or holds_a_rewind(state.opt_state):
            return
        if "rewind" not in named_keywords(self.optimizer):
            raise ValueError("This step cannot go back. Build it with rewind=True.")

    @functools.cached_property
    def _check_spelling(self) -> Callable[[Mapping[str, Any]], None]:
        optional = [self.weight_by, "rewind" if self.rewind else None]
        known = [*checks.STEP_KEYWORDS, *filter(None, optional)]
        return spell_checker(known, self.optimizer, self.clip.clipper)
