"""One call of `with_clipping`, from the raw gradients to the updates."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxclip._arrays.norms import measure
from optaxclip._base import checks
from optaxclip._engine import clip_state
from optaxclip._engine.source import Source
from optaxclip._methods.monitor import Monitor, MonitorState
from optaxclip._plan.grouping import Grouping
from optaxclip._plan.plan import LOOKAHEAD, Plan
from optaxclip._step import accumulate, loss_scale
from optaxclip._step.clipped import clip, clipper_state, optimizer_state
from optaxclip._step.conditional import tentatively, update_if
from optaxclip._step.judge import Judge, SkipState
from optaxclip._step.keywords import Call, spell_checker

_MICRO_BATCH = Judge("micro_batch")


class Step:
    """The state is `(monitor's, guard)`, and the guard holds `(clipper's, optimizer's)`.

    Without a monitor, an `EmptyState` is in its place. With accumulation, a guard on micro-batches
    holds the accumulator, which holds that guard.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        clipper: optax.GradientTransformation,
        judge: Judge,
        grouping: Grouping,
        every: accumulate.Every,
        weight_by: str | None,
        monitor: Monitor | None,
    ):
        checks.weight_keyword(weight_by, "tokens")
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.clipper = optax.with_extra_args_support(clipper)
        self.judge, self.grouping, self.every, self.weight_by = judge, grouping, every, weight_by
        self.monitor = monitor
        known = [*checks.STEP_KEYWORDS, *filter(None, [weight_by])]
        self.check_spelling = spell_checker(known, optimizer, clipper)

    def init(self, params: Any) -> Any:
        plan = self.grouping.plan(params)
        inner = clipper_state(self.clipper, params), optimizer_state(self.optimizer, params)
        state = self.judge.init(inner)
        if self.every != 1:
            window = accumulate.initial(plan, params, state, weighted=bool(self.weight_by))
            state = _MICRO_BATCH.init(window)
        seen = self.monitor.init(plan.only_selected(params)) if self.monitor else optax.EmptyState()
        grouped = (
            x for x in (seen, inner[0]) if isinstance(x, MonitorState | clip_state.ClipState)
        )
        if isinstance(params, optax.LookaheadParams) and any(
            map(clip_state.is_of_lookahead, grouped)
        ):
            raise ValueError(LOOKAHEAD)
        return seen, state

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        seen, guard = _pair(state)
        self.check_spelling(extra)
        plan = self.grouping.plan(updates)
        call = Call(plan, updates)
        scale, invalid = loss_scale.checked(extra.get("loss_scale"), 1)
        void = call.flag(extra.pop("skip", None), "skip") | call.flag(invalid, "loss_scale")
        flush, loss = call.flag(extra.pop("flush", None), "flush"), call.loss(extra.get("value"))
        weight = call.weight(extra, self.weight_by)
        void |= jnp.isinf(weight)
        seen = self._watch(plan, Source(updates, scale), seen, params)

        if self.every == 1:
            source = Source(updates, scale)
            updates, guard = self._step(
                plan, source, guard, params, loss, void | (weight == 0), extra
            )
            return updates, (seen, guard)

        _MICRO_BATCH.check(guard)
        window = guard.inner_state
        accumulate.check(window, plan, updates, params, weighted=bool(self.weight_by))
        (norm,) = Source(updates, scale).norms(
            plan, lambda leaves: measure(lax.stop_gradient(leaves), plan.routing, 2.0)
        )
        grads = plan.left_out.copy(updates, loss_scale.divided(updates, scale))
        void |= jnp.isinf(accumulate.total_weight(window) + weight)
        good, guard = _MICRO_BATCH.decide(guard, plan, norm.saturated[0], loss, void)
        mean, window = accumulate.add(window, self.every, grads, loss, weight, good, flush)
        if loss is not None:
            loss = extra["value"] = mean.loss
        inner, source = window.inner_opt_state, Source(mean.grads, needed=mean.due)
        updates, inner = update_if(
            mean.due,
            lambda: self._step(plan, source, inner, params, loss, mean.weight == 0, extra),
            inner,
        )
        return updates, (seen, guard._replace(inner_state=window._replace(inner_opt_state=inner)))

    def _watch(self, plan: Plan, source: Source, state: Any, params: Any) -> Any:
        """The monitor takes the same sums as the clipper and the guard, and XLA merges them."""
        if self.monitor is not None:
            watched = source._replace(tree=plan.only_selected(source.tree))
            return self.monitor.watch(watched, state, params)
        if isinstance(state, MonitorState):
            raise clip_state.foreign_state("it has a monitor")
        return optax.EmptyState()

    def _step(
        self,
        plan: Plan,
        source: Source,
        state: SkipState,
        params: Any,
        loss: jax.Array | None,
        void: jax.Array,
        extra: dict[str, Any],
    ) -> tuple[Any, SkipState]:
        """Clips, decides, and optimizes. Clipping comes first, as it measures for the guard too."""
        self.judge.check(state)
        old_clip, old_optimizer = _pair(state.inner_state)
        excluded = plan.left_out

        def attempt() -> tuple[jax.Array, Any]:
            zeros = [jnp.zeros_like(x) for x in excluded.take(source.tree, measured=False)]
            blanked = source._replace(tree=excluded.put(source.tree, zeros), blank=excluded.groups)
            grads = loss_scale.divided(blanked.tree, source.scale)
            clipped = clip(self.clipper, plan, blanked, grads, old_clip, params, extra)
            go, judged = self.judge.decide(state, plan, clipped.norm, loss, void, clipped.unsafe)
            return go, (clipped, judged)

        go, (clipped, judged) = tentatively(attempt)

        def optimize() -> tuple[Any, Any]:
            passed = {key: value for key, value in extra.items() if key != "loss_scale"}
            handed = excluded.copy(source.tree, clipped.grads)
            updates, new = self.optimizer.update(handed, old_optimizer, params, **passed)
            return updates, (clipped.state, new)

        updates, inner_state = update_if(go, optimize, (old_clip, old_optimizer))
        return updates, judged._replace(inner_state=inner_state)


def _pair(state: Any) -> Any:
    clip_state.require_present(state)
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise clip_state.foreign_state(f"it has a {type(state).__name__} in place of a pair")
    return state
