"""Clipping each example's gradient before the examples are combined."""

from __future__ import annotations

from typing import Any

import optax

from optaxclip._base import checks
from optaxclip._engine.driver import clipper
from optaxclip._engine.example_view import Reduce, each_example, specs_of_one
from optaxclip._engine.options import Nonfinite, Options, Ord
from optaxclip._engine.rule import FIXED
from optaxclip._plan.grouping import GLOBAL, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import LimitLike
from optaxclip._plan.selection import Selector


def clip_per_example(
    max_norm: LimitLike,
    *,
    reduce: Reduce = "mean",
    weight_by: str | None = None,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each example's gradient, then combines the examples.

    Axis 0 of each gradient leaf indexes examples, as `jax.vmap(jax.grad(loss))` gives them. `init`
    takes the plain parameters. Float leaves that are left out are combined without clipping. The
    metrics are means over the examples.

    This gives no differential privacy. For that, use jax-privacy.

    For the shared options, see `help(optaxclip)`.

    Args:
        max_norm: The largest norm that one example's gradient may have.
        reduce: `"mean"` or `"sum"`.
        weight_by: A keyword, such as `"mask"`, by which `update` must be given a weight for each
            example. It applies after clipping, to the result and the metrics, and the mean divides
            by the total weight. An example of weight 0 is padding, and may hold anything. One whose
            weight is negative or not finite is treated as if it held a NaN.
        specs: Describes the gradients, example axis included. If that axis is split, the result
            covers the examples of all devices.

    Examples:
        >>> tx = oc.clip_per_example(1.0)
        >>> grads = jnp.array([[8.0, 0.0], [0.0, 0.5]])
        >>> print(tx.update(grads, tx.init(jnp.zeros(2)))[0])
        [0.5  0.25]
    """
    checks.word(reduce, "reduce", Reduce)
    checks.weight_keyword(weight_by, "mask")
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs_of_one(specs), name)
    return clipper(FIXED, options, each_example(reduce, weight_by, specs), max_norm=max_norm)
