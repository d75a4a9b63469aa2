"""Putting the clip at the right point of the training step."""

from __future__ import annotations

from typing import Any

import optax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._methods.monitor import Monitor
from optaxclip._methods.monitor import monitor as make_monitor
from optaxclip._plan.grouping import GLOBAL, Grouping
from optaxclip._plan.limits import OneLimit
from optaxclip._plan.selection import Selector
from optaxclip._settings import by_name
from optaxclip._step.accumulate import Every
from optaxclip._step.judge import Judge
from optaxclip._step.stages import Step


def with_clipping(
    optimizer: optax.GradientTransformation,
    clipper: optax.GradientTransformation | Any,
    *,
    accumulate: Every = 1,
    weight_by: str | None = None,
    skip_above: OneLimit = None,
    skip_ratio: ArrayLike | None = None,
    skip_sigma: ArrayLike | None = None,
    exclude: Selector = None,
    monitor: optax.GradientTransformation | bool | None = None,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """Joins a clipper and an optimizer in the safe order.

    The order is: unscale, monitor, drop a bad micro-batch, accumulate, skip a bad step, clip,
    optimize. The optimizer never takes a step on a gradient that is not finite or whose square
    overflows.

    `update` takes these keywords, which may be traced. Only `value` goes on to the optimizer.

    - `value`: the unscaled loss. If it is not finite, the call is bad.
    - `loss_scale`: what the loss was multiplied by.
    - `skip`: True if the caller knows the call to be bad.
    - `flush`: True to close the window now, with the good micro-batches that it holds.

    Args:
        optimizer: Any Optax optimizer.
        clipper: Any clipper, or what `from_config` takes, such as 1.0 for a global limit or None.
            With `accumulate`, chain `clip_per_example` in front instead.
        accumulate: How many good micro-batches to average for each step, or a schedule of that
            number. Updates in between are zero.
        weight_by: A keyword, such as `"tokens"`, by which `update` must be given the micro-batch's
            weight in that average. A negative or non-finite weight makes the call bad.
        skip_above: Skip a step whose global norm, before clipping, is above this.
        skip_ratio: Skip a step whose norm is above this many times the median of the last 128.
        skip_sigma: Skip a step whose norm or loss is an outlier among the last 128; `sigma` of
            `skip_bad_steps`.
        exclude: Leaves that are frozen or are not gradients. They are not unscaled, watched or
            accumulated. The clipper sees zeros there, and the optimizer the latest value.
        monitor: An `oc.monitor(...)`, or True for a quiet one on each leaf. It sees every call,
            skipped ones too, so that `report` can name the layer and the call.
        specs: Inside `shard_map` or `pmap`, how the gradients are split. A clipper or monitor that
            is passed ready-made needs its own as well.
        name: The prefix of the guard's metrics.

    Examples:
        >>> tx = oc.with_clipping(optax.sgd(1.0), 1.0, accumulate=4)
        >>> state = tx.init(jnp.zeros(2))
        >>> for grads, last in (([6.0, 0.0], False), ([0.0, 8.0], False), ([jnp.nan, 0.0], True)):
        ...     updates, state = tx.update(jnp.array(grads), state, flush=last)
        >>> print(updates)
        [-0.6 -0.8]
    """
    checks.transformation(optimizer, "optimizer")
    if hasattr(clipper, "items") or not hasattr(clipper, "init"):
        clipper = by_name.build(by_name.settings(clipper, "clipper"), specs)
    checks.transformation(clipper, "clipper")
    spelling = ("skip_above", "skip_sigma", "skip_ratio")
    step = Step(
        optimizer,
        clipper,
        Judge(name, skip_above, skip_sigma, skip_ratio, spelling=spelling),
        Grouping(GLOBAL, None, None, exclude, specs),
        accumulate if callable(accumulate) else checks.integer(accumulate, "accumulate", 1),
        weight_by,
        choose_monitor(monitor, specs=specs),
    )
    return optax.GradientTransformationExtraArgs(step.init, step.update)


def choose_monitor(given: Any, **shared: Any) -> Monitor | None:
    if given is True:
        return make_monitor(quiet=True, **shared)
    if given is None or given is False:
        return None
    if not isinstance(given, Monitor):
        raise TypeError(f"`monitor` must be oc.monitor(...), True or None; got {given!r}.")
    return given
