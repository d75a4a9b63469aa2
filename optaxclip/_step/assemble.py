"""Putting the clip at the right point of the training step."""

from __future__ import annotations

from typing import Any

import optax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._engine.clip_state import ClipState
from optaxclip._methods.value import ClipByValueState
from optaxclip._plan.limits import Limit, OneLimit
from optaxclip._step.accumulate import Every, accumulated
from optaxclip._step.guard import skip_bad_steps
from optaxclip._step.loss_scale import unscale


def with_clipping(
    optimizer: optax.GradientTransformation,
    clipper: optax.GradientTransformation,
    *,
    accumulate: Every = 1,
    skip_above: OneLimit = None,
    skip_sigma: ArrayLike | None = None,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """Joins a clipper and an optimizer in the safe order.

    The order is: unscale, drop a non-finite micro-batch, accumulate, skip a bad step, clip,
    optimize. `update` takes `loss_scale=`, and the unscaled loss as `value=`; both are optional.
    The guards watch every leaf, even those that the clipper excludes.

    Args:
        optimizer: Any Optax optimizer.
        clipper: Any clipper. With `accumulate`, chain `clip_per_example` in front instead.
        accumulate: How many finite micro-batches to average for each step, or a schedule of that
            number. Updates in between are zero.
        skip_above: Skip a step whose global norm, before clipping, is above this.
        skip_sigma: Skip a step whose norm or loss is an outlier among the last 128; `sigma` of
            `skip_bad_steps`.
        specs: For the guards, inside `shard_map` or `pmap`. Give the clipper its own as well.
        name: The prefix of the guards' metrics.

    Examples:
        >>> tx = oc.with_clipping(optax.sgd(1.0), oc.clip_by_global_norm(1.0), accumulate=2)
        >>> state = tx.init(jnp.zeros(2))
        >>> for grads in ([6.0, 0.0], [jnp.nan, 0.0], [0.0, 8.0]):
        ...     updates, state = tx.update(jnp.array(grads), state)
        >>> print(updates)
        [-0.6 -0.8]
    """
    checks.transformation(optimizer, "optimizer")
    checks.transformation(clipper, "clipper")
    Limit(skip_above, "skip_above").require_single("a step is skipped as a whole")
    if skip_sigma is not None:
        checks.in_range(skip_sigma, "skip_sigma", 0)
    every = accumulate if callable(accumulate) else checks.integer(accumulate, "accumulate", 1)

    step = optax.chain(clipper, _not_a_clipper(optimizer))
    step = skip_bad_steps(step, max_norm=skip_above, sigma=skip_sigma, specs=specs, name=name)
    if every != 1:
        step = skip_bad_steps(accumulated(step, every, specs), specs=specs, name="micro_batch")
    return optax.chain(unscale(), step)


def _not_a_clipper(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Swapped arguments would train, but clip the updates in place of the gradients."""

    def init(params: Any) -> Any:
        state = optimizer.init(params)
        if isinstance(state, ClipState | ClipByValueState):
            raise TypeError(
                "`optimizer` is a clipper. The order is with_clipping(optimizer, clipper)."
            )
        return state

    return optax.GradientTransformationExtraArgs(
        init, optax.with_extra_args_support(optimizer).update
    )
