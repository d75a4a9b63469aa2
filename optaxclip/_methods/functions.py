"""The norm and the clips as plain functions, with no optimizer state."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._arrays.norms import Norm, measure
from optaxclip._arrays.rescale import judge, rescale
from optaxclip._arrays.routing import GroupRouting
from optaxclip._base import checks
from optaxclip._engine.bounds import Bounds
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._plan.grouping import GLOBAL, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.plan import Plan
from optaxclip._plan.selection import Selector


def tree_norm(
    tree: Any,
    ord: Ord = None,
    squared: bool = False,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    specs: Any = None,
) -> Any:
    """The norm that the clippers use: summed in at least float32, and safe from overflow.

    For the shared options, see `help(optaxclip)`.

    Args:
        squared: Whether to return its square, which may overflow.

    Returns:
        A scalar, or a `{group: scalar}` dict if `per` is given.

    Examples:
        >>> print(oc.tree_norm({"w": jnp.array([300, 400], jnp.float16)}))
        500.0
    """
    checks.choice(squared, "squared", (True, False))
    options = Options(per, ord, stacked, include, exclude, specs=specs)
    plan = options.grouping.plan(tree)
    (norm,) = measure(plan.take(tree), plan.routing, options.p)
    return _report(Norm.of(norm.value**2) if squared else norm, plan, per)


def clip_grad_norm(
    grads: Any,
    max_norm: LimitLike,
    ord: Ord = None,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> tuple[Any, Any]:
    """Clips by norm.

    For the shared options, see `help(optaxclip)`.

    Returns:
        The clipped gradients, and their norm before clipping as `tree_norm` gives it.

    Examples:
        >>> print(*oc.clip_grad_norm(jnp.array([3.0, 4.0]), 1.0))
        [0.6 0.8] 5.0
    """
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs)
    plan = options.grouping.plan(grads)
    limits = Limit(max_norm, "max_norm").per_group(plan, None)
    clipped, norm = _clip(plan.routing, options, limits, plan.take(grads))
    return plan.put(grads, clipped), _report(norm, plan, per)


def clip_grad_value(
    grads: Any,
    max_value: LimitLike,
    *,
    min_value: LimitLike = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> Any:
    """Clamps each element, as `clip_by_value` does.

    For the shared options, see `help(optaxclip)`.

    Examples:
        >>> print(oc.clip_grad_value(jnp.array([-3.0, 0.5]), 1.0))
        [-1.   0.5]
    """
    options = Options(GLOBAL, None, stacked, include, exclude, nonfinite, specs)
    return Bounds(Limit(max_value, "max_value"), min_value, options).clamp(grads, None)


def clip_backward(
    x: Any,
    max_norm: LimitLike,
    ord: Ord = None,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> Any:
    """Returns `x`, and clips the gradient that flows back through it.

    Put it between recurrent steps or flow layers. The cotangent is clipped as it arrives, so under
    loss scaling, multiply `max_norm` by the scale. Forward-mode differentiation is not defined.

    For the shared options, see `help(optaxclip)`.

    Examples:
        >>> loss = lambda x: 100 * oc.clip_backward(x, 1.0).sum()
        >>> print(jax.grad(loss)(jnp.zeros(4)))
        [0.5 0.5 0.5 0.5]
    """
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs)
    plan = options.grouping.plan(x)
    limits = Limit(max_norm, "max_norm").per_group(plan, None)
    return plan.put(x, _identity(plan.routing, options, limits, plan.take(x)))


def _clip(
    routing: GroupRouting, options: Options, limits: jax.Array, leaves: list[jax.Array]
) -> tuple[list[jax.Array], Norm]:
    (norm,) = measure(leaves, routing, options.p)
    verdict = judge(norm, limits, options.zero_nonfinite)
    return rescale(leaves, [verdict.factor], routing, options.zero_nonfinite), norm


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _identity(
    routing: GroupRouting, options: Options, limits: jax.Array, leaves: list[jax.Array]
) -> list[jax.Array]:
    return leaves


_identity.defvjp(
    lambda routing, options, limits, leaves: (leaves, limits),
    lambda routing, options, limits, grads: (None, _clip(routing, options, limits, grads)[0]),
)


def _report(norm: Norm, plan: Plan, per: Per) -> Any:
    if per is GLOBAL:
        return norm.value[0]
    return dict(zip(plan.names, jnp.unstack(norm.value), strict=True)) if plan.groups else {}
