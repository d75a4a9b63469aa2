"""Clipping by the user's own rule, whose results are checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip.clip_state import shapes
from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import Measurement, Rule, stateless
from optaxclip._tree.floats import as_float, is_inexact
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked


def clip_by_rule(
    rule: Rule | Callable[[Measurement], ArrayLike],
    *,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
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
    init, update = _as_rule(rule)

    def checked(m: Measurement, state: Any) -> tuple[jax.Array, Any]:
        return _check_result(update(m, state), m.norm.shape, state)

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(init, checked), options)


def _as_rule(rule: Any) -> Rule:
    if isinstance(rule, Rule) and all(map(callable, rule)):
        return rule
    if not callable(rule):
        raise TypeError(
            f"`rule` must be a function of a Measurement, or oc.Rule(init, update); got {rule!r}. "
            "With optax.inject_hyperparams, add static_args=('rule',)."
        )
    return stateless(rule)


def _check_result(result: Any, shape: tuple[int, ...], before: Any) -> tuple[jax.Array, Any]:
    if not isinstance(result, tuple) or len(result) != 2 or result[0] is None:
        raise TypeError(
            "The `rule` must return limits (inf for none), and a Rule's update (limits, state)."
        )
    limits, history = as_float(result[0]), result[1]
    if limits.shape not in ((), (1,), shape):
        raise ValueError(
            f"The `rule` returned limits of shape {limits.shape}. Return a scalar or shape {shape}."
        )
    if shapes(history) != shapes(before):
        raise ValueError(
            "The `rule` must return a state with the structure and shapes that its init made: "
            f"{shapes(before)}, not {shapes(history)}."
        )
    for new, old in zip(*map(jax.tree.leaves, (history, before)), strict=True):
        if is_inexact(new) and not is_inexact(old):
            raise TypeError(
                f"The `rule` returned floats for a state array of {old.dtype}, which would "
                "truncate them. Make that array a float in its init."
            )
    return jnp.broadcast_to(limits, shape), history
