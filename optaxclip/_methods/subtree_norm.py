"""Clipping to a limit that you choose: over the whole tree, each subtree or each leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._engine.driver import Measurement, Ord, clipper
from optaxclip._plan.grouping import GLOBAL, LEAF, Grouping, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.selection import Selector


def clip_by_subtree_norm(
    max_norm: LimitLike,
    per: Per,
    *,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each subtree on its own, so that one exploding flow does not shrink the others.

    Args:
        max_norm: The largest norm that a group may have.
        per: Patterns; each node that matches is a group, and other leaves form `_rest`.

    Examples:
        >>> grads = {"flows_0": jnp.array([3.0, 4.0]), "flows_1": jnp.array([0.3, 0.4])}
        >>> tx = oc.clip_by_subtree_norm(1.0, per="flows_*")
        >>> clipped, state = tx.update(grads, tx.init(grads))
        >>> print(clipped["flows_0"], clipped["flows_1"])
        [0.6 0.8] [0.3 0.4]
    """
    return _fixed(max_norm, Grouping(per, stacked, include, exclude, specs), ord, nonfinite, name)


def clip_by_global_norm(
    max_norm: LimitLike,
    *,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Scales the whole gradient down to a norm of at most `max_norm`, keeping its direction.

    Examples:
        >>> grads = jnp.array([3e20, 4e20])
        >>> tx = oc.clip_by_global_norm(1.0)
        >>> clipped, state = tx.update(grads, tx.init(grads))
        >>> print(f"{clipped[0]:.3f} {clipped[1]:.3f}")
        0.600 0.800
    """
    return _fixed(
        max_norm, Grouping(GLOBAL, stacked, include, exclude, specs), ord, nonfinite, name
    )


def clip_by_leaf_norm(
    max_norm: LimitLike,
    *,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf on its own, as Keras's `clipnorm` does.

    Examples:
        >>> grads = [jnp.array([4.0]), jnp.array([0.5])]
        >>> tx = oc.clip_by_leaf_norm(1.0)
        >>> print(*tx.update(grads, tx.init(grads))[0])
        [1.] [0.5]
    """
    return _fixed(max_norm, Grouping(LEAF, stacked, include, exclude, specs), ord, nonfinite, name)


def clip_by_block_rms(
    threshold: LimitLike,
    *,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf to a root mean square of at most `threshold`.

    The metrics report L2 norms, against the limit `threshold * sqrt(size)`.

    Examples:
        >>> grads = jnp.full(4, 8.0)
        >>> tx = oc.clip_by_block_rms(1.0)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [1. 1. 1. 1.]
    """

    def rule(m: Measurement) -> jax.Array:
        return m.extra["threshold"] * jnp.sqrt(jnp.maximum(m.size, 1))

    grouping = Grouping(LEAF, stacked, include, exclude, specs)
    return clipper(rule, grouping, None, nonfinite, name, Limit(threshold, "threshold"))


def _fixed(
    max_norm: LimitLike, grouping: Grouping, ord: Ord, nonfinite: str, name: str
) -> optax.GradientTransformationExtraArgs:
    limit = Limit(max_norm, "max_norm")
    return clipper(lambda m: m.extra["max_norm"], grouping, ord, nonfinite, name, limit)
