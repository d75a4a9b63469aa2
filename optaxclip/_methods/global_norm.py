"""A fixed limit on the norm of the whole gradient."""

from __future__ import annotations

from typing import Any

import optax

from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import FIXED
from optaxclip._plan.grouping import GLOBAL
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector


def clip_by_global_norm(
    max_norm: LimitLike,
    *,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Scales the whole gradient down to a norm of at most `max_norm`, keeping its direction.

    For the shared options, see `help(optaxclip)`.

    Examples:
        >>> grads = jnp.array([3e20, 4e20])
        >>> tx = oc.clip_by_global_norm(1.0)
        >>> clipped, state = tx.update(grads, tx.init(grads))
        >>> print(f"{clipped[0]:.3f} {clipped[1]:.3f}")
        0.600 0.800
    """
    options = Options(GLOBAL, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(FIXED, options, max_norm=max_norm)
