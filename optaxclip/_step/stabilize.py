"""The step with no limit to choose."""

from __future__ import annotations

from typing import Any, Literal

import optax
from jax.typing import ArrayLike

from optaxclip._methods.windowed import clip_by_median
from optaxclip._step.accumulator import Every, choose_accumulator
from optaxclip._step.brake import choose_brake
from optaxclip._step.cap import choose_cap
from optaxclip._step.clip import Clip
from optaxclip._step.guard import choose_guard
from optaxclip._step.monitor import choose_monitor
from optaxclip._step.restart import Restart
from optaxclip._step.rewind import choose_rewind
from optaxclip._step.step import Step
from optaxclip._tree import checks
from optaxclip._tree.grouping import GLOBAL, Options, Per
from optaxclip._tree.leaves import Stacked
from optaxclip._tree.limits import OneLimit
from optaxclip._tree.selection import Selector

# Of the last 50 norms. Fewer let corrupt batches in, and more lose a rare signal: docs/evidence.md.
RECURRING = 4


def stabilize(
    optimizer: optax.GradientTransformation,
    *,
    brake: ArrayLike | None = False,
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
    """Keeps a run alive through NaNs and bad batches, and with `brake`, too high a learning rate.

    It skips a step that is not finite, clips the gradient with `clip_by_median`, runs the
    optimizer, brakes if it is asked to, and caps the update with `clip_by_update_ratio`. An update
    that is not finite is skipped too. The stages report under `skip/`, `clip/`, `brake/` and
    `update/`. A quiet monitor watches each leaf, so `report` can say which layer went wrong. If the
    next few norms show that the first gradient was wild, the optimizer starts afresh.

    `update` needs `params`, and takes the keywords that it takes in `with_clipping`.

    Args:
        optimizer: Any Optax optimizer. For a schedule-free one or a line search, turn the cap off
            and leave the brake off.
        brake: True, or the share of the loss that a step may put at risk. `update` then needs
            `value=loss`, unless `typical_loss` is given. Without it, a pretrained model is not
            safe from too high a rate.
        rewind: True, or the calls between snapshots, to go back to one when the run is stuck.
        spike_ratio: The largest gradient norm, as a multiple of the median of the last 50. If 4 of
            those were higher, such norms count as ordinary. None for no limit.
        max_change: The largest update, as a share of the norm of all the weights, or a schedule of
            it. `"auto"` is 0.005, or 0.02 with `brake`. A norm below 30 counts as 30, and weights
            whose norm grew in the previous step may move that much further. None for no cap, and
            then `params` is optional.
        per: The groups of the gradient clip. The cap is always global.
        stacked: The nodes whose leaves hold scanned layers, for `per`, the brake and the monitor.
        exclude: Leaves that are frozen or are not gradients. The cap leaves them out too.
        monitor: An `oc.monitor(...)` in place of the quiet one, or None for no monitor. With
            `brake` or `rewind`, the quiet one keeps a journal.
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
    braking, rewinding = choose_brake(brake, typical_loss), choose_rewind(rewind)
    step = Step(
        options=options,
        weight_by=weight_by,
        rewind=rewinding,
        accumulator=choose_accumulator(accumulate, weight_by),
        clip=Clip(clip_by_median(spike_ratio, recurring=RECURRING, per=per, **layers), options),
        guard=choose_guard(name, skip_above, skip_sigma, skip_ratio),
        restart=None if spike_ratio is None else Restart(optimizer, spike_ratio),
        optimizer=optax.with_extra_args_support(optimizer),
        brake=braking,
        cap=choose_cap(max_change, braked=bool(braking), exclude=exclude, specs=specs),
        monitor=choose_monitor(monitor, journal=bool(braking or rewinding), **layers),
    )
    return optax.GradientTransformationExtraArgs(step.init, step.update)
