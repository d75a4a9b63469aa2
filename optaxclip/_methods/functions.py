"""The norm and the clips as plain functions, with no optimizer state."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._clip.driver import View, each_group
from optaxclip._clip.elementwise import Bounds
from optaxclip._clip.measured import Measured
from optaxclip._tree import checks
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.limits import Limit, LimitLike
from optaxclip._tree.plan import Plan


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

    Args:
        tree: Any tree of arrays.
        squared: Whether to return its square, which may overflow.

    Returns:
        A scalar, or a `{group: scalar}` dict if `per` is given.

    Examples:
        >>> print(oc.tree_norm({"w": jnp.array([300, 400], jnp.float16)}))
        500.0
    """
    checks.choice(squared, "squared", (True, False))
    view = each_group(Options(per, ord, stacked, include, exclude, specs=specs), Measured(tree))
    (norm,) = view.differentiable()
    return _by_name(norm.value**2 if squared else norm.value, view.plan, per)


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

    Args:
        grads: Any tree of arrays.
        max_norm: The largest norm of a group. It cannot be a schedule.

    Returns:
        The clipped gradients, and their norm before clipping as `tree_norm` gives it.

    Examples:
        >>> print(*oc.clip_grad_norm(jnp.array([3.0, 4.0]), 1.0))
        [0.6 0.8] 5.0
    """
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs)
    view = each_group(options, Measured(grads))
    limits = Limit(max_norm, "max_norm").per_group(view.plan, None)
    clipped, (verdict,) = view.clip(lambda *_: limits)
    return view.finish(clipped), _by_name(verdict.norm.value, view.plan, per)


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

    Args:
        grads: Any tree of arrays.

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

    Args:
        x: Any tree of arrays, such as a hidden state.
        max_norm: The largest norm of a group's gradient. It cannot be a schedule.

    Examples:
        >>> loss = lambda x: 100 * oc.clip_backward(x, 1.0).sum()
        >>> print(jax.grad(loss)(jnp.zeros(4)))
        [0.5 0.5 0.5 0.5]
    """
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs)
    plan = options.plan(x)

    @jax.custom_vjp
    def identity(limits: jax.Array, leaves: list[jax.Array]) -> list[jax.Array]:
        return leaves

    def backward(limits: jax.Array, grads: list[jax.Array]) -> tuple[None, list[jax.Array]]:
        view = View(options, plan, Measured(plan.put([None] * len(plan.leaves), grads)))
        return None, view.clip(lambda *_: limits)[0]

    identity.defvjp(lambda limits, leaves: (leaves, limits), backward)
    return plan.put(x, identity(Limit(max_norm, "max_norm").per_group(plan, None), plan.take(x)))


def _by_name(norms: jax.Array, plan: Plan, per: Per) -> Any:
    if per is GLOBAL:
        return norms[0]
    return dict(zip(plan.names, jnp.unstack(norms), strict=True)) if plan.groups else {}
