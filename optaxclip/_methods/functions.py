"""The norm and the clips as plain functions, with no optimizer state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._arrays.norms import Norm, measure
from optaxclip._arrays.rescale import clip_leaves
from optaxclip._arrays.routing import Groups
from optaxclip._base import checks
from optaxclip._engine.driver import Ord
from optaxclip._methods.value import Clamp
from optaxclip._plan.grouping import GLOBAL, Grouping, Per, Plan
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.selection import Selector


def tree_norm(
    tree: Any,
    ord: Ord = None,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    specs: Any = None,
) -> Any:
    """The norm that the clippers use: summed in at least float32, and safe from overflow.

    Returns:
        A scalar, or a `{group: scalar}` dict if `per` is given.

    Examples:
        >>> print(oc.tree_norm({"w": jnp.array([300, 400], jnp.float16)}))
        500.0
    """
    plan = Grouping(per, stacked, include, exclude, specs).plan(tree)
    (norm,) = measure(plan.take(tree), plan.layout, checks.order(ord))
    return _report(norm, plan, per)


def clip_grad_norm(
    grads: Any,
    max_norm: LimitLike,
    ord: Ord = None,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
) -> tuple[Any, Any]:
    """Clips by norm.

    Returns:
        The clipped gradients, and their norm before clipping as `tree_norm` gives it.

    Examples:
        >>> print(*oc.clip_grad_norm(jnp.array([3.0, 4.0]), 1.0))
        [0.6 0.8] 5.0
    """
    plan = Grouping(per, stacked, include, exclude, specs).plan(grads)
    limits = Limit(max_norm, "max_norm").per_group(plan, None)
    p, zero = checks.order(ord), checks.nonfinite_is_zero(nonfinite)
    clipped, norm, _ = clip_leaves(plan.take(grads), limits, plan.layout, p, zero)
    return plan.put(grads, clipped), _report(norm, plan, per)


def clip_grad_value(
    grads: Any,
    max_value: LimitLike,
    *,
    min_value: LimitLike = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
) -> Any:
    """Clamps each element, as `clip_by_value` does.

    Examples:
        >>> print(oc.clip_grad_value(jnp.array([-3.0, 0.5]), 1.0))
        [-1.   0.5]
    """
    upper = Limit(max_value, "max_value")
    return Clamp(upper, min_value, stacked, include, exclude, nonfinite, specs)(grads, None)


def clip_backward(
    x: Any,
    max_norm: LimitLike,
    ord: Ord = None,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
) -> Any:
    """Returns `x`, and clips the gradient that flows back through it.

    Put it between recurrent steps or flow layers. The cotangent is clipped as it arrives, so under
    loss scaling, multiply `max_norm` by the scale. Forward-mode differentiation is not defined.

    Examples:
        >>> loss = lambda x: 100 * oc.clip_backward(x, 1.0).sum()
        >>> print(jax.grad(loss)(jnp.zeros(4)))
        [0.5 0.5 0.5 0.5]
    """
    plan = Grouping(per, stacked, include, exclude, specs).plan(x)
    limits = Limit(max_norm, "max_norm").per_group(plan, None)
    p, zero = checks.order(ord), checks.nonfinite_is_zero(nonfinite)
    return plan.put(x, _identity(plan.take(x), limits, plan.layout, p, zero))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _identity(
    leaves: list[jax.Array], limits: jax.Array, layout: Groups, p: float, zero: bool
) -> list[jax.Array]:
    return leaves


_identity.defvjp(
    lambda leaves, limits, *_: (leaves, limits),
    lambda layout, p, zero, limits, grads: (clip_leaves(grads, limits, layout, p, zero)[0], None),
)


def _report(norm: Norm, plan: Plan, per: Per) -> Any:
    if per is GLOBAL:
        return norm.value[0]
    return dict(zip(plan.names, jnp.unstack(norm.value), strict=True)) if plan.groups else {}
