"""A fixed limit on the root mean square of each leaf."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._engine.driver import clipper
from optaxclip._engine.options import Nonfinite, Options
from optaxclip._engine.rule import Measurement, stateless
from optaxclip._plan.grouping import LEAF
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector


def clip_by_block_rms(
    threshold: LimitLike,
    *,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf to a root mean square of at most `threshold`.

    The metrics report L2 norms, against the limit `threshold * sqrt(size)`.

    For the shared options, see `help(optaxclip)`.

    Examples:
        >>> grads = jnp.full(4, 8.0)
        >>> tx = oc.clip_by_block_rms(1.0)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [1. 1. 1. 1.]
    """

    def rule(m: Measurement, threshold: jax.Array) -> jax.Array:
        return threshold * jnp.sqrt(jnp.maximum(m.size, 1))

    options = Options(LEAF, None, stacked, include, exclude, nonfinite, specs, name)
    return clipper(stateless(rule), options, threshold=threshold)
