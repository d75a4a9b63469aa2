"""`with_clipping` and `stabilize`: from their options to a step."""

from __future__ import annotations

from typing import Any, Literal

import optax
from jax.typing import ArrayLike

from optaxclip._methods.median import clip_by_median
from optaxclip._settings import by_name
from optaxclip._step.accumulator import Every, choose_accumulator
from optaxclip._step.adapter import adapted
from optaxclip._step.brake import choose_brake
from optaxclip._step.cap import choose_cap
from optaxclip._step.clip import Clip
from optaxclip._step.guard import choose_guard
from optaxclip._step.keywords import with_keywords
from optaxclip._step.monitor import choose_monitor
from optaxclip._step.restart import Restart
from optaxclip._step.rewind import choose_rewind
from optaxclip._step.step import Step
from optaxclip._tree import checks
from optaxclip._tree.grouping import GLOBAL, Options, Per, Selector, Stacked
from optaxclip._tree.limits import OneLimit


def with_clipping(
    optimizer: optax.GradientTransformation,
    clipper: optax.GradientTransformation | Any,
    *,
    brake: ArrayLike | Literal["auto"] | None = False,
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

    The order is: unscale, drop a bad micro-batch, accumulate, skip a bad step, clip, optimize,
    brake. The optimizer never takes a step on a gradient that is not finite or whose square
    overflows.

    `update` takes these keywords, which may be traced. The optimizer gets `value`, and any keyword
    that is not listed here, if it takes them.

    - `value`: the unscaled loss. If it is not finite, the call is bad.
    - `loss_scale`: what the loss was multiplied by.
    - `skip`: True if the caller knows the call to be bad.
    - `flush`: True to close the window now, with the good micro-batches that it holds.
    - `rewind`: True to go back to the snapshot now. It needs the option of that name.

    The state's `opt_state` is the optimizer's own.

    Args:
        optimizer: Any Optax optimizer. One that needs its steps whole, such as schedule-free, can
            have neither the brake nor rewind.
        clipper: Any clipper, or what `from_config` takes, such as 1.0 for a global limit or None.
            With `accumulate`, chain `clip_per_example` in front instead.
        brake: Whether to shorten the steps when the learning rate is too high. With True, a step
            may put at risk a tenth of the first loss, or all that the run has gained. A number
            below 1 is another share than a tenth. `update` then needs `value`, whereas `"auto"`
            brakes only the steps that have one. It lets go of a loss that does not start above
            zero, or that doubles. It reports under `brake/`, and takes `stacked` from the clipper.
        typical_loss: For the brake, in place of `value`: about the untrained model's loss. Give it
            if your loop hides the loss, or if that loss is near zero and says nothing of the task.
            The brake then never lets go.
        rewind: Whether to go back to earlier weights, at half the pace, after ten bad calls in a
            row. True takes a snapshot every 50 calls, and a number is another interval. That
            is one more copy of the weights and of the optimizer's state. `update` then needs
            `params`, and the step must come last in any chain. It reports under `rewind/`.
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
        monitor: An `oc.monitor(...)`, or True for a quiet one on each leaf. It keeps a journal,
            and sees every call, skipped ones too, so that `report` can name the layer and the call.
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
    step = Step(
        options=options,
        weight_by=weight_by,
        rewind=choose_rewind(rewind),
        accumulator=choose_accumulator(accumulate, weight_by),
        clip=Clip(optax.with_extra_args_support(clipper), options),
        guard=choose_guard(name, skip_above, skip_sigma, skip_ratio),
        optimizer=with_keywords(optimizer),
        brake=choose_brake(brake, typical_loss),
        monitor=choose_monitor(monitor, specs=specs),
    )
    return adapted(step, optimizer)


def stabilize(
    optimizer: optax.GradientTransformation,
    *,
    brake: ArrayLike | Literal["auto"] | None = "auto",
    typical_loss: ArrayLike | None = None,
    rewind: int | None = False,
    spike_ratio: ArrayLike | None = 2.0,
    max_change: OneLimit | Literal["auto"] = "auto",
    per: Per = GLOBAL,
    stacked: Stacked = None,
    accumulate: Every = 1,
    weight_by: str | None = None,
    skip_above: OneLimit = None,
    skip_ratio: ArrayLike | None = None,
    skip_sigma: ArrayLike | None = None,
    exclude: Selector = None,
    monitor: optax.GradientTransformation | bool | None = True,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """Keeps a run alive through NaNs, bad batches and too high a learning rate.

    It skips a step that is not finite, clips the gradient with `clip_by_median`, runs the
    optimizer, brakes if it knows the loss, and caps the update. An update that is not finite is
    skipped too. The stages report under `skip/`, `clip/`, `brake/` and `update/`. A quiet monitor
    keeps a journal, so `report` can say when and where a run went wrong. If the next norms show
    that the first gradient was wild, the optimizer starts afresh.

    `update` needs `params`, and takes the keywords that it takes in `with_clipping`. Give it
    `value=loss`: without the brake, a pretrained model is not safe from too high a rate.

    Args:
        optimizer: Any Optax optimizer. One that needs its steps whole, such as schedule-free or
            SAM, gets no brake and no cap, and `init` raises if you ask for either or for rewind.
            L-BFGS, line searches and DP-SGD get no clip.
        brake: `"auto"` brakes when there is a `value` or a `typical_loss`, unless `max_change` is
            None. True insists on one of the two, and so does a number: the share of the loss that
            a step may put at risk, in place of a tenth. False for no brake.
        rewind: True, or the calls between snapshots, to go back to one when the run is stuck.
        spike_ratio: The largest gradient norm, as a multiple of the median of the last 50. High
            norms that prove to be a signal are let in. None for no limit.
        max_change: The largest update, as a share of the norm of the weights that it moves, or a
            schedule of it. `"auto"` is 0.02, and tightens to 0.005 if the optimizer asks for more.
            A norm below 30 counts as 30, and weights whose norm grew in the previous step may move
            that much further. None for no cap, and then `params` is optional.
        per: The groups of the gradient clip. The cap is always global.
        stacked: The nodes whose leaves hold scanned layers, which every stage then sees one by one.
        exclude: Leaves that are frozen or are not gradients. The cap leaves them out too.
        monitor: An `oc.monitor(...)` in place of the quiet one, or None for no monitor.
        specs: Inside `shard_map` or `pmap`, how the gradients are split. A `monitor` that you pass
            needs its own as well.

    Examples:
        >>> params = jnp.array([60.0, 80.0])
        >>> tx = oc.stabilize(optax.sgd(1000.0))
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> print(f"{updates[0]:.2f} {updates[1]:.2f}")
        -0.30 -0.40
    """
    checks.transformation(optimizer, "optimizer")
    checks.ratio(spike_ratio, "spike_ratio")
    options, layers = Options(exclude=exclude, specs=specs), {"stacked": stacked, "specs": specs}
    step = Step(
        options=options,
        weight_by=weight_by,
        rewind=choose_rewind(rewind),
        accumulator=choose_accumulator(accumulate, weight_by),
        clip=Clip(clip_by_median(spike_ratio, per=per, **layers), options),
        guard=choose_guard(name, skip_above, skip_sigma, skip_ratio),
        restart=None if spike_ratio is None else Restart(spike_ratio),
        optimizer=with_keywords(optimizer),
        brake=choose_brake(brake, typical_loss, by_default=max_change is not None),
        cap=choose_cap(max_change, exclude=exclude, **layers),
        monitor=choose_monitor(monitor, **layers),
    )
    unclipped = Clip(clip_by_median(None, per=per, **layers), options)
    return adapted(step, optimizer, unclipped, choose_cap(None, exclude=exclude, **layers))
