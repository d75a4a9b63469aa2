"""A fixed limit on the norm of each subtree."""

from __future__ import annotations

from typing import Any

import optax

from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import FIXED
from optaxclip._plan.grouping import Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector


def clip_by_subtree_norm(
    max_norm: LimitLike,
    per: Per,
    *,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each subtree on its own, so that one exploding flow does not shrink the others.

    For the shared options, see `help(optaxclip)`.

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
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(FIXED, options, max_norm=max_norm)
