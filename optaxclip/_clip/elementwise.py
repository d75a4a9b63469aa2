"""For the methods that take no norms, and so need no driver: bounds, and a count of steps."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxclip._clip import clip_state
from optaxclip._compat import xla
from optaxclip._norms.routing import GroupRouting
from optaxclip._tree.floats import widen
from optaxclip._tree.grouping import LEAF, Options
from optaxclip._tree.limits import Limit, LimitLike
from optaxclip._tree.plan import Plan


class ClipByValueState(NamedTuple):
    """Also that of the spectral clip."""

    clamp_steps: jax.Array


def counting(
    check: Callable[[Any], object],
    apply: Callable[[Any, jax.Array | None, Any, dict[str, Any]], Any],
    limits: Sequence[Limit],
    kind: type = ClipByValueState,
) -> optax.GradientTransformationExtraArgs:
    """Calls `check(params)` at first, and then `apply(updates, step, params, keywords)`."""

    def init(params: Any) -> Any:
        check(params)
        return kind(jnp.zeros((), jnp.int32))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if clip_state.is_absent(state):
            clip_state.require_no_schedule(limits)
            return apply(updates, None, params, extra), state
        clip_state.require_type(state, kind)
        (step,) = state
        return apply(updates, step, params, extra), kind(optax.safe_increment(step))

    return optax.GradientTransformationExtraArgs(init, update)


class Bounds:
    """The checked upper limit, and for value clipping perhaps a lower one."""

    def __init__(self, upper: Limit, min_value: LimitLike, options: Options):
        self.limits = [upper]
        if min_value is not None:
            self.limits.append(Limit(min_value, "min_value", signed=True))
        by_leaf = any(limit.patterns is not None for limit in self.limits)
        self._options = copy.copy(options)
        if by_leaf:
            self._options.per = LEAF
        else:
            _require_ordered([limit.values[0] for limit in self.limits])

    def check(self, tree: Any) -> Plan:
        plan = self._options.plan(tree)
        if len(self.limits) > 1 and any(np.dtype(x.dtype).kind == "c" for x in plan.chosen):
            raise ValueError(
                "`min_value` has no meaning for complex leaves, whose modulus is bounded. Leave "
                "it out, or exclude them."
            )
        if self._options.per is LEAF and plan.groups:
            columns = [[x.values[i] for i in x.choose(plan.names)] for x in self.limits]
            for bounds in zip(*columns, strict=True):
                _require_ordered(list(bounds))
        return plan

    def by_leaf(self, plan: Plan, leaves: list[jax.Array], step: Any) -> list[list[jax.Array]]:
        """Each limit's value for each of the selected `leaves`, shaped to broadcast against it."""
        return [_by_leaf(limit, plan, leaves, step) for limit in self.limits]

    def clamp(self, tree: Any, step: jax.Array | None) -> Any:
        plan = self.check(tree)
        leaves = plan.take(tree, measured=False)
        uppers, *rest = self.by_leaf(plan, leaves, step)
        lowers = rest[0] if rest else [None] * len(leaves)
        clamped = [
            clamp(*args, self._options.zero_nonfinite)
            for args in zip(leaves, lowers, uppers, strict=True)
        ]
        return put_layers(plan, tree, clamped)


def put_layers(plan: Plan, tree: Any, new: list[jax.Array]) -> Any:
    """`plan.put(tree, new)`, but the layers of a stack that are not selected stay as they are."""
    old = plan.take(tree, measured=False)
    return plan.put(tree, GroupRouting.of(plan).restore_left_out(new, old))


def _require_ordered(bounds: list[Any]) -> None:
    known = [bound for bound in bounds if isinstance(bound, np.ndarray)]
    if len(known) == 2 and np.any(known[1] > known[0]):
        raise ValueError(f"`min_value` {known[1]} is above `max_value` {known[0]}. Swap them.")


def _by_leaf(limit: Limit, plan: Plan, leaves: list[jax.Array], step: Any) -> list[jax.Array]:
    if not leaves:
        return []
    if limit.patterns is not None:
        return GroupRouting.of(plan).spread(limit.per_group(plan, step), 0)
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
def clamp(
    leaf: jax.Array, lower: jax.Array | None, upper: jax.Array, zero_nonfinite: bool
) -> jax.Array:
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
    return xla.narrow(
        jnp.where(jnp.isfinite(x), result, 0) if zero_nonfinite else result, leaf.dtype
    )
