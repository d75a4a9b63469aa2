"""`with_clipping`: one call, from the raw gradients to the updates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.driver import Clipped, Clipper
from optaxclip._clip.measured import Measured
from optaxclip._methods.qk import QKClipState
from optaxclip._settings import by_name
from optaxclip._step import accumulate
from optaxclip._step.accumulate import Every
from optaxclip._step.brake import choose_brake
from optaxclip._step.conditional import update_if
from optaxclip._step.guard import (
    Guard,
    Sighting,
    SkipState,
    checked_moments,
    norm_overflows,
    tree_overflows,
)
from optaxclip._step.keywords import Call, checked_scale, spell_checker
from optaxclip._step.monitor import Monitor, MonitorState
from optaxclip._step.monitor import monitor as make_monitor
from optaxclip._step.mover import Mover
from optaxclip._step.risk import Risk
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options
from optaxclip._tree.limits import OneLimit
from optaxclip._tree.plan import LOOKAHEAD, Plan
from optaxclip._tree.selection import Selector


def with_clipping(
    optimizer: optax.GradientTransformation,
    clipper: optax.GradientTransformation | Any,
    *,
    brake: ArrayLike | None = False,
    typical_loss: ArrayLike | None = None,
    accumulate: Every = 1,
    weight_by: str | None = None,
    skip_above: OneLimit = None,
    skip_ratio: ArrayLike | None = None,
    skip_sigma: ArrayLike | None = None,
    exclude: Selector = None,
    monitor: optax.GradientTransformation | bool | None = None,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """Joins a clipper and an optimizer in the safe order.

    The order is: unscale, monitor, drop a bad micro-batch, accumulate, skip a bad step, clip,
    optimize, brake. The optimizer never takes a step on a gradient that is not finite or whose
    square overflows.

    `update` takes these keywords, which may be traced. Only `value` goes on to the optimizer.

    - `value`: the unscaled loss. If it is not finite, the call is bad.
    - `loss_scale`: what the loss was multiplied by.
    - `skip`: True if the caller knows the call to be bad.
    - `flush`: True to close the window now, with the good micro-batches that it holds.

    Args:
        optimizer: Any Optax optimizer.
        clipper: Any clipper, or what `from_config` takes, such as 1.0 for a global limit or None.
            With `accumulate`, chain `clip_per_example` in front instead.
        brake: Whether to shorten the steps when the learning rate is too high. With True, a step
            may put at risk a tenth of the first loss, or all that the run has gained. A number
            below 1 is another share than a tenth. `update` then needs `value`. It reports under
            `brake/`, and takes `stacked` from the clipper.
        typical_loss: For the brake, in place of `value`: about the untrained model's loss. Give it
            if your loop hides the loss, or if that loss is near zero and says nothing of the task.
        accumulate: How many good micro-batches to average for each step, or a schedule of that
            number. Updates in between are zero.
        weight_by: A keyword, such as `"tokens"`, by which `update` must be given the micro-batch's
            weight in that average. A negative or non-finite weight makes the call bad.
        skip_above: Skip a step whose global norm, before clipping, is above this.
        skip_ratio: Skip a step whose norm is above this many times the median of the last 128.
        skip_sigma: Skip a step whose norm or loss is an outlier among the last 128; `sigma` of
            `skip_bad_steps`.
        exclude: Leaves that are frozen or are not gradients. They are not unscaled, watched or
            accumulated. The clipper sees zeros there, and the optimizer the latest value.
        monitor: An `oc.monitor(...)`, or True for a quiet one on each leaf. It sees every call,
            skipped ones too, so that `report` can name the layer and the call.
        specs: Inside `shard_map` or `pmap`, how the gradients are split. A clipper or monitor that
            is passed ready-made needs its own as well.
        name: The prefix of the guard's metrics.

    Examples:
        >>> tx = oc.with_clipping(optax.sgd(1.0), 1.0, accumulate=4)
        >>> state = tx.init(jnp.zeros(2))
        >>> for grads, last in (([6.0, 0.0], False), ([0.0, 8.0], False), ([jnp.nan, 0.0], True)):
        ...     updates, state = tx.update(jnp.array(grads), state, flush=last)
        >>> print(updates)
        [-0.6 -0.8]
    """
    checks.transformation(optimizer, "optimizer")
    if hasattr(clipper, "items") or not hasattr(clipper, "init"):
        clipper = by_name.build(by_name.settings(clipper, "clipper"), specs)
    checks.transformation(clipper, "clipper")
    step = Step(
        Mover(optimizer, Options(exclude=exclude, specs=specs), choose_brake(brake, typical_loss)),
        clipper,
        step_guard(name, skip_above, skip_sigma, skip_ratio),
        accumulate,
        weight_by,
        choose_monitor(monitor, specs=specs),
    )
    return optax.GradientTransformationExtraArgs(step.init, step.update)


step_guard = functools.partial(Guard, spelling=("skip_above", "skip_sigma", "skip_ratio"))


def choose_monitor(given: Any, **shared: Any) -> Monitor | None:
    if given is True:
        return make_monitor(quiet=True, **shared)
    if given is None or given is False:
        return None
    if not isinstance(given, Monitor):
        raise TypeError(f"`monitor` must be oc.monitor(...), True or None; got {given!r}.")
    return given


_MICRO_BATCH = Guard("micro_batch")


class Step:
    """The state is `(monitor's, guard)`, and the guard holds `(clipper's, mover's)`.

    Without a monitor, an `EmptyState` is in its place. With accumulation, a guard on micro-batches
    holds the accumulator, which holds that guard.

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
        revise: Callable[..., Any] = lambda state, *_: state,
    ):
        every = every if callable(every) else checks.integer(every, "accumulate", 1)
        checks.weight_keyword(weight_by, "tokens")
        self.mover, self.options = mover, mover.options
        self.clipper = optax.with_extra_args_support(clipper)
        self.guard, self.every, self.weight_by = guard, every, weight_by
        self.monitor, self.revise = monitor, revise
        known = [*checks.STEP_KEYWORDS, *filter(None, [weight_by])]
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
        grouped = (x for x in (seen, inner[0]) if isinstance(x, MonitorState | ClipState))
        if isinstance(params, optax.LookaheadParams) and any(
            map(clip_state.is_of_lookahead, grouped)
        ):
            raise ValueError(LOOKAHEAD)
        return seen, state

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        watched, guarded = _pair(state)
        if self.monitor is None and isinstance(watched, MonitorState):
            raise clip_state.foreign_state("it has a monitor")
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

        if self.every == 1:
            void |= weight == 0
            updates, guarded = self._step(plan, grads, guarded, params, loss, void, extra)
        else:
            _MICRO_BATCH.check(guarded)
            window = guarded.inner_state
            accumulate.check(window, plan, updates, params, weighted=bool(self.weight_by))
            void |= jnp.isinf(accumulate.total_weight(window) + weight)
            good, guarded = _MICRO_BATCH.decide(
                guarded, Sighting(plan, grads.norm(plan), loss, void)
            )
            batch = plan.left_out.copy(updates, grads.tree)
            mean, window = accumulate.add(window, self.every, batch, loss, weight, good, flush)
            if loss is not None:
                loss = extra["value"] = mean.loss
            inner = window.inner_opt_state

            def close_window() -> tuple[Any, SkipState]:
                grads = Measured.of_step(plan.copy(mean.grads, batch), None, plan.left_out)
                return self._step(plan, grads, inner, params, loss, mean.weight == 0, extra)

            updates, new = update_if(mean.due, close_window, inner)
            guarded = guarded._replace(inner_state=window._replace(inner_opt_state=new))

        if self.monitor is None:
            return updates, (optax.EmptyState(), guarded)
        # It asks for its sums last, so that it cannot change the last bit of anyone else's.
        watched = self.monitor.watch(grads, plan.only_selected(grads.given), watched, params)
        return updates, (watched, guarded)

    def _step(
        self,
        plan: Plan,
        grads: Measured,
        state: SkipState,
        params: Any,
        loss: jax.Array | None,
        void: jax.Array,
        extra: dict[str, Any],
    ) -> tuple[Any, SkipState]:
        """Clips, decides, and optimizes. The clip comes first, as it can make a gradient safe."""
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
            return (done.grads, done.state, risk.slopes(done) if risk else None), unsafe

        def optimize(clipped: tuple[Any, ...]) -> tuple[Any, Any]:
            tree, new_clip, slopes = clipped
            passed = {key: value for key, value in extra.items() if key != "loss_scale"}
            handed = plan.left_out.copy(grads.given, tree)
            start = self.revise(old_optimizer, handed, params, old_clip, new_clip), *after
            risk_of = functools.partial(risk.of, slopes) if risk else None
            updates, new = self.mover.update(handed, start, params, passed, risk_of, loss)
            return updates, (new_clip, new)

        return self.guard.step(state._replace(inner_state=inner), seen, clip, optimize)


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
