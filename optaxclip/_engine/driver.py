"""The engine: group, measure, rule, rescale."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._arrays.norms import measure
from optaxclip._arrays.rescale import judge, rescale
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, is_inexact
from optaxclip._engine import clip_state
from optaxclip._engine.clip_state import ClipState
from optaxclip._plan.grouping import GLOBAL, Grouping, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit
from optaxclip._plan.selection import Selector

Ord = float | str | None


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What the engine shows a rule. Each array has one entry for each group, in natural order.

    Only the engine makes these. To test a rule, run it through `clip_by_rule`.

    Attributes:
        norm: The gradient's norm. It is always finite: a group that holds a NaN or Inf shows 0,
            and the engine discards the rule's new state for that group.
        size: The number of elements, as a float.
        step: The number of finite steps before this one, as an int32.
        extra: The keyword arguments that `update` was given.
    """

    norm: jax.Array
    size: jax.Array
    step: jax.Array
    extra: Mapping[str, Any]
    _measure_params: Callable[[], jax.Array] = dataclasses.field(repr=False)

    @property
    def param_norm(self) -> jax.Array:
        """The parameters' norm. Reading it costs a pass over them, and needs `params`."""
        return self._measure_params()


class Rule(NamedTuple):
    """A way to choose limits that remembers earlier steps.

    Attributes:
        init: `init(num_groups) -> state`, a tree of arrays with the groups on axis 0.
        update: `update(measurement, state) -> (limits, state)`. `limits` is one number, or one
            for each group. Inf leaves a group alone, and a negative limit counts as zero.
    """

    init: Callable[[int], Any]
    update: Callable[[Measurement, Any], tuple[ArrayLike, Any]]


def clip_by_rule(
    rule: Rule | Callable[[Measurement], ArrayLike],
    *,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each group to the limit that your rule gives it.

    Args:
        rule: A function from a `Measurement` to limits, or a `Rule` if it needs state.

    Examples:
        >>> tx = oc.clip_by_rule(lambda m: 0.5 * m.param_norm)
        >>> params = jnp.array([0.0, 2.0])
        >>> print(tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)[0])
        [0.6 0.8]
    """
    return clipper(rule, Grouping(per, stacked, include, exclude, specs), ord, nonfinite, name)


def clipper(
    rule: Rule | Callable[[Measurement], ArrayLike],
    grouping: Grouping,
    ord: Ord,
    nonfinite: str,
    name: str,
    limit: Limit | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`clip_by_rule`, plus a `limit` that the rule finds, one entry a group, in `extra`."""
    start, advance = _as_rule(rule)
    p = checks.order(ord)
    zero = checks.nonfinite_is_zero(nonfinite)
    checks.metric_name(name)

    def init(params: Any) -> ClipState:
        plan = grouping.plan(params)
        if limit:
            limit.check(plan)
        return clip_state.initial(name, grouping, plan, _first_state(start, len(plan.names)))

    def update(
        updates: Any, state: ClipState, params: Any = None, **extra: Any
    ) -> tuple[Any, ClipState]:
        plan = grouping.plan(updates)
        clip_state.check(state, plan, jax.eval_shape(lambda: start(len(plan.names))))
        grads = plan.take(updates)
        (norm,) = measure(grads, plan.layout, p)

        def measure_params() -> jax.Array:
            (weight,) = measure(plan.take_params(params, grads), plan.layout, p)
            return as_float(weight.value)

        if limit:
            extra[limit.argument] = limit.per_group(plan, state.calls)
        seen = Measurement(
            as_float(norm.bounded),
            as_float(plan.sizes()),
            state.finite_steps,
            extra,
            measure_params,
        )
        limits, history = _check_result(advance(seen, state.rule_state), state)

        verdict = judge(norm, limits, zero)
        clipped = rescale(grads, [verdict.factors], plan.layout, zero)
        state = clip_state.record(
            state._replace(
                rule_state=clip_state.keep_rows(verdict.finite, history, state.rule_state)
            ),
            norm_before=norm.value,
            norm_after=verdict.norm_after,
            limit=jnp.maximum(limits, 0),
            finite=verdict.finite,
            clipped=verdict.clipped,
        )
        return plan.put(updates, clipped), state

    return optax.GradientTransformationExtraArgs(init, update)


def _as_rule(rule: Any) -> Rule:
    if isinstance(rule, Rule) and all(map(callable, rule)):
        return rule
    if not callable(rule):
        raise TypeError(
            f"`rule` must be a function of a Measurement, or oc.Rule(init, update); got {rule!r}. "
            "With optax.inject_hyperparams, add static_args=('rule',)."
        )
    return Rule(lambda _: (), lambda m, state: (rule(m), state))


def _first_state(start: Callable[[int], Any], count: int) -> Any:
    def own_array(leaf: Any) -> jax.Array:
        if jnp.shape(leaf)[:1] != (count,):
            raise ValueError(
                f"The `rule`'s state has an array of shape {jnp.shape(leaf)}. Put the {count} "
                "groups on axis 0 of each, so that a non-finite group can keep its own rows."
            )
        # A copy, since one buffer cannot be donated twice; and not weakly typed, or jit retraces.
        return jnp.array(leaf, jax.typeof(leaf).dtype)

    return jax.tree.map(own_array, start(count))


def _check_result(result: Any, state: ClipState) -> tuple[jax.Array, Any]:
    shape = state.norm_before.shape
    if not isinstance(result, tuple) or len(result) != 2 or result[0] is None:
        raise TypeError(
            "The `rule` must return limits (inf for none), and a Rule's update (limits, state)."
        )
    limits, history = as_float(result[0]), result[1]
    if limits.shape not in ((), (1,), shape):
        raise ValueError(
            f"The `rule` returned limits of shape {limits.shape}. Return a scalar or shape {shape}."
        )
    if clip_state.outline(history) != clip_state.outline(state.rule_state):
        raise ValueError(
            "The `rule` must return a state with the structure and shapes that its init made: "
            f"{clip_state.outline(state.rule_state)}, not {clip_state.outline(history)}."
        )
    for new, old in zip(*map(jax.tree.leaves, (history, state.rule_state)), strict=True):
        if is_inexact(new) and not is_inexact(old):
            raise TypeError(
                f"The `rule` returned floats for a state array of {old.dtype}, which would "
                "truncate them. Make that array a float in its init."
            )
    return jnp.broadcast_to(limits, shape), history
