"""Clipping each element on its own."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxclip._base import checks
from optaxclip._base.dtypes import narrow, widen
from optaxclip._engine import clip_state
from optaxclip._plan.grouping import GLOBAL, LEAF, Grouping, Plan
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.selection import Selector


class ClipByValueState(NamedTuple):
    clamp_steps: jax.Array


def clip_by_value(
    max_value: LimitLike,
    *,
    min_value: LimitLike = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Clamps each element. It measures nothing, so it costs no extra pass and has no metrics.

    Args:
        max_value: The upper bound. A dict gives bounds by leaf, and an array broadcasts against
            each leaf. A complex element has its modulus bounded and keeps its phase.
        min_value: The lower bound; `-max_value` by default.
        nonfinite: `"propagate"` clamps Inf and passes NaN. `"zero"` zeroes both.
        specs: Needed only if it splits the layer axis of a stack.

    Examples:
        >>> grads = jnp.array([-3.0, 0.25, 3.0])
        >>> tx = oc.clip_by_value(1.0, min_value=-2.0)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-2.    0.25  1.  ]
    """
    upper = Limit(max_value, "max_value")
    return _transformation(Clamp(upper, min_value, stacked, include, exclude, nonfinite, specs))


def clip(
    max_delta: LimitLike,
    *,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Clamps each element to `[-max_delta, max_delta]`: `clip_by_value` under Optax's name.

    Examples:
        >>> grads = jnp.array([-3.0, 0.5])
        >>> tx = oc.clip(1.0)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-1.   0.5]
    """
    upper = Limit(max_delta, "max_delta")
    return _transformation(Clamp(upper, None, stacked, include, exclude, nonfinite, specs))


class Clamp:
    """Value clipping with checked options."""

    def __init__(
        self,
        upper: Limit,
        min_value: LimitLike,
        stacked: Stacked,
        include: Selector,
        exclude: Selector,
        nonfinite: str,
        specs: Any,
    ):
        self._limits = [upper]
        if min_value is not None:
            self._limits.append(Limit(min_value, "min_value", signed=True))
        by_leaf = any(limit.patterns is not None for limit in self._limits)
        self._grouping = Grouping(LEAF if by_leaf else GLOBAL, stacked, include, exclude, specs)
        self._zero = checks.nonfinite_is_zero(nonfinite)
        if not by_leaf:
            _require_ordered([limit.values[0] for limit in self._limits])

    def check(self, tree: Any) -> Plan:
        plan = self._grouping.plan(tree)
        if len(self._limits) > 1 and any(np.dtype(x.dtype).kind == "c" for x in plan.chosen):
            raise ValueError(
                "`min_value` has no meaning for complex leaves, whose modulus is bounded. Leave "
                "it out, or exclude them."
            )
        if self._grouping.per is LEAF and plan.groups:
            columns = [[x.values[i] for i in x.choose(plan.names)] for x in self._limits]
            for bounds in zip(*columns, strict=True):
                _require_ordered(list(bounds))
        return plan

    def __call__(self, tree: Any, step: jax.Array | None) -> Any:
        plan = self.check(tree)
        if not plan.groups:
            return tree
        leaves = plan.take(tree, measured=False)
        uppers, *rest = (_by_leaf(limit, plan, leaves, step) for limit in self._limits)
        lowers = rest[0] if rest else [None] * len(leaves)
        clamped = [_clamp(*args, self._zero) for args in zip(leaves, lowers, uppers, strict=True)]
        return plan.put(tree, plan.layout.restore_left_out(clamped, leaves))


def _transformation(clamp: Clamp) -> optax.GradientTransformationExtraArgs:
    def init(params: Any) -> ClipByValueState:
        clamp.check(params)
        return ClipByValueState(jnp.zeros((), jnp.int32))

    def update(
        updates: Any, state: ClipByValueState, params: Any = None, **extra: Any
    ) -> tuple[Any, ClipByValueState]:
        clip_state.require_type(state, ClipByValueState)
        step = state.clamp_steps
        return clamp(updates, step), ClipByValueState(optax.safe_increment(step))

    return optax.GradientTransformationExtraArgs(init, update)


def _require_ordered(bounds: list[Any]) -> None:
    known = [bound for bound in bounds if isinstance(bound, np.ndarray)]
    if len(known) == 2 and np.any(known[1] > known[0]):
        raise ValueError(f"`min_value` {known[1]} is above `max_value` {known[0]}. Swap them.")


def _by_leaf(limit: Limit, plan: Plan, leaves: list[jax.Array], step: Any) -> list[jax.Array]:
    if limit.patterns is not None:
        return plan.layout.spread(limit.per_group(plan, step), 0)
    (bound,) = limit.at(step)
    if bound.size == 1:
        return [jnp.reshape(bound, ())] * len(leaves)
    try:
        return [jnp.broadcast_to(bound, leaf.shape) for leaf in leaves]
    except ValueError as error:
        raise ValueError(
            f"`{limit.argument}` has shape {bound.shape}, which does not broadcast to every leaf. "
            "Give one number, or a dict of numbers."
        ) from error


@functools.partial(jax.jit, static_argnums=3)
def _clamp(leaf: jax.Array, lower: jax.Array | None, upper: jax.Array, zero: bool) -> jax.Array:
    x = widen(leaf)
    largest = float(jnp.finfo(leaf.dtype).max)

    def representable(bound: jax.Array) -> jax.Array:
        inside = jnp.where(jnp.isinf(bound), bound, jnp.clip(bound, -largest, largest))
        return inside.astype(x.real.dtype)

    upper = representable(upper)
    if jnp.iscomplexobj(x):
        over = jnp.abs(x) > upper
        # Bounded parts give an infinite element a phase, and keep the modulus finite.
        real, imag = (
            jnp.where(over, jnp.clip(p, -largest / 4, largest / 4), 1) for p in (x.real, x.imag)
        )
        modulus, radius = jnp.hypot(real, imag), jnp.where(over, upper, 1)
        result = jnp.where(over, lax.complex(real / modulus * radius, imag / modulus * radius), x)
    else:
        lower = -upper if lower is None else jnp.minimum(representable(lower), upper)
        # A bare minimum or maximum would flush subnormal numbers to zero.
        result = jnp.where((x > upper) | (x < lower), jnp.clip(x, lower, upper), x)
    result = jnp.where(jnp.isnan(upper), upper.astype(x.dtype), result)
    return narrow(jnp.where(jnp.isfinite(x), result, 0) if zero else result, leaf.dtype)
