"""One call of `with_clipping` or `stabilize`, from the raw gradients to the updates.

The numbers in the comments are those of the stages in docs/training-step.md.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.measured import Measured
from optaxclip._step.accumulator import Accumulator
from optaxclip._step.batch import Batch, StepInfo, read_batch
from optaxclip._step.brake import Brake
from optaxclip._step.cap import Cap
from optaxclip._step.clip import Clip, ClippedBatch
from optaxclip._step.conditional import run_if
from optaxclip._step.guard import Guard
from optaxclip._step.monitor import Monitor
from optaxclip._step.restart import Restart
from optaxclip._step.rewind import Rewind, zero_if_nonfinite
from optaxclip._step.state import StepState, encode_names
from optaxclip._tree.grouping import Options


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A stage that is off is None."""

    options: Options  # Which leaves the step watches, and how they are split over devices.
    weight_by: str | None
    accumulator: Accumulator | None
    guard: Guard
    clip: Clip
    restart: Restart | None = None
    optimizer: optax.GradientTransformationExtraArgs
    brake: Brake | None
    cap: Cap | None = None
    rewind: Rewind | None
    monitor: Monitor | None

    def init(self, params: Any, opt_state: Any) -> StepState:
        watched = self.options.plan(params).only_selected(params)
        monitor_state, journal_state = self.monitor.init(watched) if self.monitor else (None, None)
        state = StepState(
            accumulator_state=self.accumulator.init(watched) if self.accumulator else None,
            guard_state=self.guard.init(),
            clip_state=self.clip.init(params),
            opt_state=opt_state,
            brake_state=self.brake.init() if self.brake else None,
            cap_state=self.cap.clipper.init(params) if self.cap else None,
            rewind_state=self.rewind.init(watched, opt_state) if self.rewind else None,
            monitor_state=monitor_state,
            journal_state=journal_state,
            last=StepInfo.blank(),
            stored_names=None,
        )
        return state._replace(stored_names=jnp.array(encode_names(state)))

    def update(
        self, updates: Any, state: StepState, params: Any = None, **extra: Any
    ) -> tuple[Any, StepState]:
        self._check(state)
        state = state._replace(last=jax.tree.map(jnp.zeros_like, state.last))

        # 1. Undo the loss scale. Rewind may then restore the optimizer, and have this call skipped.
        batch = read_batch(updates, params, extra, self.options, self.weight_by, bool(self.rewind))
        if self.rewind:
            state, batch = self.rewind.restore(state, batch)

        # 2 and 3. Drop a bad micro-batch, and average the others. Step once they are enough.
        if self.accumulator:
            (mean, ready, dropped), window = self.accumulator.add(state.accumulator_state, batch)
            state = state._replace(accumulator_state=window).with_info(dropped=dropped)
            updates, state = run_if(ready, lambda: self._step_or_skip(state, mean()), state)
        else:
            updates, state = self._step_or_skip(state, batch)
        state = state.with_info(grad_norm=batch.norm())

        # 8. Take a snapshot or go back to it, and set the pace.
        if self.rewind:
            updates, state = self.rewind.finish(state, batch, updates)

        # 9. Record the call. A cap has already made the updates wait for a read of the weights.
        if self.monitor:
            monitor_state, journal_state = self.monitor.watch(
                state.monitor_state, state.journal_state, batch, state.last
            )
            state = state._replace(monitor_state=monitor_state, journal_state=journal_state)
            updates = updates if self.cap else self.monitor.after(journal_state, updates)
        return updates, state

    def _step_or_skip(self, state: StepState, batch: Batch) -> tuple[Any, StepState]:
        # 4 and 5. The clipper runs before the decision, since it can make a huge gradient safe.
        view = self.clip.measure(batch)
        allowed = self.guard.allows(state.guard_state, batch, batch.norm())
        brakes = bool(self.brake and self.brake.applies(batch.loss))
        go, clipped = self.clip.attempt(state.clip_state, batch, view, allowed, for_brake=brakes)
        updates, state = run_if(go, functools.partial(self._optimize, state, batch, clipped), state)

        # A cap or rewind zeroes an update that is not finite, though the optimizer has advanced.
        skipped = ~go | (state.last.update_nonfinite & bool(self.cap or self.rewind))
        guard_state = self.guard.record(state.guard_state, batch, batch.norm(), skipped)
        state = state.with_info(stepped=~skipped, skipped=skipped)
        return updates, state._replace(guard_state=guard_state)

    def _optimize(
        self, state: StepState, batch: Batch, clipped: ClippedBatch
    ) -> tuple[Any, StepState]:
        # 6. Optimize, afresh if the clipper has just shown that the first gradient was wild.
        grads, opt_state, params = clipped.grads, state.opt_state, batch.params
        if self.restart:
            is_due = self.restart.is_due(state.clip_state, clipped.clip_state)
            opt_state = self.restart.apply(self.optimizer, state, grads, params, is_due)
            state = state.with_info(restarted=is_due)
        extra = {key: value for key, value in batch.extra.items() if key != "loss_scale"}
        updates, opt_state = self.optimizer.update(grads, opt_state, params, **extra)
        state = state._replace(opt_state=opt_state, clip_state=clipped.clip_state)
        state = state.with_info(norm_before_clip=clipped.before, norm_after_clip=clipped.after)

        # 7. Brake, and cap. They share one stored copy of the updates, and its sums.
        brake = self.brake if clipped.layer_norms else None
        if brake or self.cap:
            proposed = left = Measured.of_updates(updates, plan := self.options.plan(updates))
            is_braked: Any = False
            if brake and brake.fits(clipped.layer_norms, plan):
                factor, brake_state = brake.update(
                    state.brake_state, clipped.layer_norms, proposed, plan, batch.loss
                )
                left, state = proposed.times(factor, plan), state._replace(brake_state=brake_state)
                is_braked = ~brake_state.has_let_go
            if self.cap:
                updates, cap_state, outcome = self.cap.apply(
                    state.cap_state, left, params, is_braked
                )
                after, nonfinite = outcome.norm_after[0], ~outcome.finite[0]
                state = state._replace(cap_state=cap_state)
            else:
                updates, after = left.tree, left.norm(plan)
                nonfinite = ~jnp.isfinite(proposed.norm(plan))
            before = proposed.norm(plan)
            state = state.with_info(update_norm=after, update_nonfinite=nonfinite)
            state = state.with_info(update_factor=after / jnp.where(before > 0, before, 1))
        if self.rewind and not self.cap:  # Rewind must know of a NaN that no cap has looked for.
            updates, nonfinite = zero_if_nonfinite(updates, self.options.plan(updates))
            state = state.with_info(update_nonfinite=nonfinite)
        return updates, state

    def _check(self, state: Any) -> None:
        """That the state has this step's stages."""
        clip_state.require_present(state)
        if not isinstance(state, StepState):
            kind = type(state).__name__
            raise clip_state.foreign_state(f"it is a {kind}, as if from 0.3.0 or another optimizer")
        stages = {x: getattr(self, x) for x in ("accumulator", "brake", "cap", "rewind", "monitor")}
        for name, stage in (stages | {"journal": self.monitor}).items():
            if (held := getattr(state, f"{name}_state") is not None) != bool(stage):
                has = ("an" if name == "accumulator" else "a") if held else "no"
                raise clip_state.foreign_state(f"it has {has} {name}")
