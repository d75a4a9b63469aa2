"""A fixed limit on the norm of each leaf."""

from __future__ import annotations

from typing import Any

import optax

from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import FIXED
from optaxclip._plan.grouping import LEAF
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector


def clip_by_leaf_norm(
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
    """Clips each leaf on its own, as Keras's `clipnorm` does.

    For the shared options, see `help(optaxclip)`.

    Examples:
        >>> grads = [jnp.array([4.0]), jnp.array([0.5])]
        >>> tx = oc.clip_by_leaf_norm(1.0)
        >>> print(*tx.update(grads, tx.init(grads))[0])
        [1.] [0.5]
    """
    options = Options(LEAF, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(FIXED, options, max_norm=max_norm)
