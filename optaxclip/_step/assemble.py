"""`with_clipping`: from its options to a step."""

from __future__ import annotations

from typing import Any

import optax
from jax.typing import ArrayLike

from optaxclip._settings import by_name
from optaxclip._step.accumulator import Every, choose_accumulator
from optaxclip._step.brake import choose_brake
from optaxclip._step.clip import Clip
from optaxclip._step.guard import choose_guard
from optaxclip._step.monitor import choose_monitor
from optaxclip._step.rewind import choose_rewind
from optaxclip._step.step import Step
from optaxclip._tree import checks
from optaxclip._tree.grouping import Options
from optaxclip._tree.limits import OneLimit
from optaxclip._tree.selection import Selector


def with_clipping(
    optimizer: optax.GradientTransformation,
    clipper: optax.GradientTransformation | Any,
    *,
    brake: ArrayLike | None = False,
    typical_loss: ArrayLike | None = None,
    rewind: int | None = False,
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
    optimize, brake. The optimizer never takes a step on a gradient that is not finite or whose
    square overflows.

    `update` takes these keywords, which may be traced. Of them, the optimizer gets `value`.

    - `value`: the unscaled loss. If it is not finite, the call is bad.
    - `loss_scale`: what the loss was multiplied by.
    - `skip`: True if the caller knows the call to be bad.
    - `flush`: True to close the window now, with the good micro-batches that it holds.
    - `rewind`: True to go back to the snapshot now. It needs the option of that name.

    The state's `opt_state` is the optimizer's own.

    Args:
        optimizer: Any Optax optimizer.
        clipper: Any clipper, or what `from_config` takes, such as 1.0 for a global limit or None.
            With `accumulate`, chain `clip_per_example` in front instead.
        brake: Whether to shorten the steps when the learning rate is too high. With True, a step
            may put at risk a tenth of the first loss, or all that the run has gained. A number
            below 1 is another share than a tenth. `update` then needs `value`. It reports under
            `brake/`, and takes `stacked` from the clipper.
        typical_loss: For the brake, in place of `value`: about the untrained model's loss. Give it
            if your loop hides the loss, or if that loss is near zero and says nothing of the task.
        rewind: Whether to go back to earlier weights, at half the pace, after ten bad calls in a
            row. True takes a snapshot every 50 calls, and a number is another interval. That
            is one more copy of the weights and of the optimizer's state. `update` then needs
            `params`. It reports under `rewind/`.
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
        monitor: An `oc.monitor(...)`, or True for a quiet one on each leaf, which has a journal if
            there is a brake or a rewind. It sees every call, skipped ones too, so that `report` can
            name the layer and the call.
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
    options = Options(exclude=exclude, specs=specs)
    braking, rewinding = choose_brake(brake, typical_loss), choose_rewind(rewind)
    step = Step(
        options=options,
        weight_by=weight_by,
        rewind=rewinding,
        accumulator=choose_accumulator(accumulate, weight_by),
        clip=Clip(optax.with_extra_args_support(clipper), options),
        guard=choose_guard(name, skip_above, skip_sigma, skip_ratio),
        optimizer=optax.with_extra_args_support(optimizer),
        brake=braking,
        monitor=choose_monitor(monitor, journal=bool(braking or rewinding), specs=specs),
    )
    return optax.GradientTransformationExtraArgs(step.init, step.update)
