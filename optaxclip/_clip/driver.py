"""The one driver of every norm clipper: plan, measure, check, limit, judge, rescale, record."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState, Outcome
from optaxclip._clip.measured import Measured
from optaxclip._clip.rule import Measurement, Rule, first_state
from optaxclip._norms.norms import measure, with_derivative
from optaxclip._norms.rescale import Verdict, judge, rescale
from optaxclip._norms.routing import GroupRouting, Routing, take
from optaxclip._norms.sums import Norm
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options
from optaxclip._tree.limits import Limit, LimitLike
from optaxclip._tree.plan import LEFT_OUT, WHOLE, Plan


class View:
    """One call's gradients, cut into the pieces that each get a norm. Making one measures them.

    Here the pieces are the groups. The views of AGC and `clip_per_example` cut each group further.
    Lists of norms, limits, factors and verdicts have one array for each batch of pieces.
    """

    idle = False  # Whether this call leaves the state as it is.
    scales_whole = True  # Whether all of a layer is multiplied by one number.
    loss: jax.Array | None = None  # A step sets it, since only there do all devices agree on it.

    def __init__(self, options: Options, plan: Plan, grads: Measured, params: Any = None):
        self.options, self.plan, self.tree, self.params = options, plan, grads.tree, params
        self.grads, self.leaves = grads, plan.take(grads.tree)
        self.routing = self.route()
        self.norms = self.measure(grads)

    def route(self) -> Routing:
        return GroupRouting.of(self.plan)

    def measure(self, grads: Measured) -> list[Norm]:
        return [grads.norms(self.plan, self.options.p)]

    def clip(
        self, limit: Callable[[int, Norm], jax.Array], leaves: list[jax.Array] | None = None
    ) -> tuple[list[jax.Array], list[Verdict]]:
        """Judges each batch against `limit(batch, norms)`, and rescales its own leaves or these."""
        verdicts = [
            judge(norm, as_float(limit(batch, norm)), self.options.zero_nonfinite)
            for batch, norm in enumerate(self.differentiable())
        ]
        factors = [verdict.factor for verdict in verdicts]
        return self.rescale(self.leaves if leaves is None else leaves, factors), verdicts

    def differentiable(self) -> list[Norm]:
        return with_derivative(self.norms, self.leaves, self.routing, self.options.p)

    def rescale(self, leaves: list[jax.Array], factors: list[jax.Array]) -> list[jax.Array]:
        return rescale(leaves, factors, self.routing, self.options.zero_nonfinite)

    def param_norm(self, batch: int) -> jax.Array:
        """Not cached: a rule may read it inside a branch, and again outside."""
        weights = self.plan.take_params(self.params, self.leaves)
        return as_float(measure(weights, self.routing, self.options.p)[batch].value)

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        """A value for each group, shaped to broadcast against the norms."""
        return [by_group]

    def finish(self, clipped: list[jax.Array]) -> Any:
        """The tree that `update` returns."""
        return self.plan.put(self.tree, clipped)

    def summarize(self, verdicts: list[Verdict]) -> Outcome:
        (v,) = verdicts
        return Outcome(v.norm.value, v.norm_after, v.limit, v.finite, v.clipped)

    def splits_as(self, plan: Plan) -> bool:
        """Whether it was given the same `specs` for its leaves."""
        return all(self.plan.leaves[i].split == plan.leaves[i].split for i in self.plan.groups)

    def tells_of(self, plan: Plan) -> bool:
        """Whether the outcome's norms are L2 norms of whole leaves, as `plan` has those split."""
        whole = all(LEFT_OUT not in groups for groups in self.plan.groups.values())
        return self.options.p == 2 and whole and self.splits_as(plan)

    def shrink(self, norms: jax.Array, layers: Plan, outcome: Outcome) -> jax.Array:
        """What a clip that `scales_whole` has made of the `norms` of single `layers`."""
        own = self.plan.groups
        groups = (own.get(i, [LEFT_OUT] * len(x)) for i, x in layers.groups.items())
        index = np.array(list(itertools.chain(*groups)) or [LEFT_OUT])
        cut = outcome.norm_after < outcome.norm_before
        before, after = (
            take(jnp.where(cut, as_float(x), 1), index, fill=1)
            for x in (outcome.norm_before, outcome.norm_after)
        )
        return norms / before * after


class Scope(NamedTuple):
    """A kind of piece: how to view a call, and what `init` must know before there is one."""

    view: Callable[[Options, Measured, Any, dict[str, Any]], View]  # With `params` and keywords.
    check: Callable[[Plan], object] = lambda plan: None
    has_limit: bool = True  # Whether a group has one limit to report.


def each_group(options: Options, grads: Measured, params: Any = None, extra: Any = None) -> View:
    return View(options, options.plan(grads.tree), grads, params)


EACH_GROUP = Scope(each_group)


class Clipped(NamedTuple):
    grads: Any
    state: Any
    outcome: Any = None  # An `Outcome`, or None if it took no norms.


class Clipper(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """With the two halves of `update`, for a step that shares its measured gradients."""

    view: Callable[[Measured, Any, dict[str, Any]], View]
    clip: Callable[[View, Any, dict[str, Any]], Clipped]


def clipper(
    rule: Rule,
    options: Options,
    scope: Scope = EACH_GROUP,
    *,
    only_reports: bool = False,
    **limits: LimitLike,
) -> Clipper:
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
        plan = options.plan(params)
        for limit in given:
            limit.check(plan)
        scope.check(plan)
        return initial(plan)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return clip(scope.view(options, Measured(updates), params, extra), state, extra)[:2]

    def clip(view: View, state: Any, extra: dict[str, Any]) -> Clipped:
        # A state without groups comes from init(None), another habit of Optax's users.
        groupless = isinstance(state, ClipState) and not clip_state.group_names(state)
        if not (clip_state.is_absent(state) or (groupless and view.plan.names != (WHOLE,))):
            return advance(view, state, extra)
        clip_state.require_no_schedule(given)
        fresh = initial(view.plan)
        if jax.tree.leaves(fresh.rule_state) and not only_reports:
            raise clip_state.needs_state()
        return advance(view, fresh, extra, counted=False)._replace(state=state)

    def advance(view: View, state: Any, extra: dict[str, Any], counted: bool = True) -> Clipped:
        plan = view.plan
        expected = jax.eval_shape(lambda: rule.init(len(plan.names)))
        clip_state.check(state, plan, expected, has_limit=scope.has_limit)
        if view.idle:
            return Clipped(view.finish([]), state)

        now = {x.argument: view.expand(x.per_group(plan, state.calls)) for x in given}
        sizes, history = as_float(plan.sizes()), state.rule_state
        steps, last = state.finite_steps if counted else None, as_float(state.norm_before)

        def limit(batch: int, norm: Norm) -> Any:  # Only sharded units come in several batches.
            nonlocal history
            param_norm = functools.partial(view.param_norm, batch)
            private = steps, param_norm, last, lambda: view.grads.directions(plan), view.loss
            seen = Measurement(as_float(norm.bounded), sizes, extra, *private)
            chosen, history = rule.update(seen, history, **{key: now[key][batch] for key in now})
            return chosen

        clipped, verdicts = view.clip(limit)
        outcome = view.summarize(verdicts)
        return Clipped(view.finish(clipped), clip_state.record(state, outcome, history), outcome)

    transformation = Clipper(init, update)
    transformation.view, transformation.clip = functools.partial(scope.view, options), clip
    return transformation
