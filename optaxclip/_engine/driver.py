"""The one driver of every norm clipper: plan, check, measure, limit, judge, rescale, record."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from optaxclip._arrays.rescale import judge
from optaxclip._base.dtypes import as_float
from optaxclip._engine import clip_state
from optaxclip._engine.clip_state import ClipState
from optaxclip._engine.options import Options
from optaxclip._engine.rule import Measurement, Rule, first_state
from optaxclip._engine.source import Source
from optaxclip._engine.view import EACH_GROUP, Scope, View
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.plan import WHOLE, Plan


class Clipper(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """With what lets a step read the gradients only once. Both are None for per-example norms."""

    options: Options | None = None
    update_from: Callable[..., tuple[Any, ClipState]] | None = None  # `update`, after a `Source`.


def clipper(
    rule: Rule,
    options: Options,
    scope: Scope = EACH_GROUP,
    *,
    only_reports: bool = False,
    **limits: LimitLike,
) -> optax.GradientTransformationExtraArgs:
    """Clips each group, or whatever else `scope` names, to the limit that `rule` gives it.

    Each of `limits` is an argument as the user gave it: a number, schedule, dict or vector. The
    rule's `update` gets it under the same keyword, as this step's value for each norm.

    A rule can do without a state if it has none, or if its state `only_reports` to the metrics.
    """
    given = [Limit(limit, argument) for argument, limit in limits.items()]

    def initial(plan: Plan) -> ClipState:
        history = first_state(rule, len(plan.names))
        return clip_state.initial(options, plan, history, has_limit=scope.has_limit)

    def init(params: Any) -> ClipState:
        plan = options.grouping.plan(params)
        for limit in given:
            limit.check(plan)
        scope.check(plan)
        return initial(plan)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        view = scope.view(options, updates, params, extra)
        # A state without groups comes from init(None), another habit of Optax's users.
        groupless = isinstance(state, ClipState) and not clip_state.group_names(state)
        if not (clip_state.is_absent(state) or (groupless and view.plan.names != (WHOLE,))):
            return clip(view, Source(updates), state, extra)
        clip_state.require_no_schedule(given)
        fresh = initial(view.plan)
        if jax.tree.leaves(fresh.rule_state) and not only_reports:
            raise clip_state.needs_state()
        return clip(view, Source(updates), fresh, extra, counted=False)[0], state

    def update_from(
        source: Source, updates: Any, state: ClipState, params: Any, /, **extra: Any
    ) -> tuple[Any, ClipState]:
        return clip(scope.view(options, updates, params, extra), source, state, extra)

    def clip(
        view: View, source: Source, state: ClipState, extra: dict[str, Any], counted: bool = True
    ) -> tuple[Any, ClipState]:
        plan = view.plan
        expected = jax.eval_shape(lambda: rule.init(len(plan.names)))
        clip_state.check(state, plan, expected, has_limit=scope.has_limit)
        if view.idle:
            return view.finish([]), state

        by_group = {limit.argument: limit.per_group(plan, state.calls) for limit in given}
        norms = view.measure(source, **by_group)
        now = {argument: view.expand(values) for argument, values in by_group.items()}
        sizes, history = as_float(plan.sizes()), state.rule_state
        steps, last = state.finite_steps if counted else None, as_float(state.norm_before)
        verdicts = []
        for batch, norm in enumerate(norms):  # Only sharded units come in more than one batch.
            param_norm = functools.partial(view.param_norm, batch)
            seen = Measurement(as_float(norm.bounded), sizes, extra, steps, param_norm, last)
            chosen, history = rule.update(seen, history, **{key: now[key][batch] for key in now})
            verdicts.append(judge(norm, as_float(chosen), options.zero_nonfinite))

        clipped = view.rescale([verdict.factor for verdict in verdicts])
        return view.finish(clipped), clip_state.record(state, view.summarize(verdicts), history)

    transformation = Clipper(init, update)
    if not scope.averages:
        transformation.options, transformation.update_from = options, update_from
    return transformation
