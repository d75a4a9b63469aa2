"""Keras's training step, with the two things that an optimizer cannot do from where it stands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import keras

from optaxclip._step.skipped import newest_sound
from optaxclip._tree.floats import is_inexact
from optaxclip.keras._optimizer import Stabilized, telling


def protect(model: Any) -> None:
    """Makes `model.fit` hand `Stabilized` the loss, and guard BatchNorm's statistics.

    Without it there is no brake, and a batch with a NaN spoils every later evaluation of a model
    with BatchNorm. It changes this object and is not saved, so call it again after `load_model`.

    Args:
        model: A Keras model that is compiled with `Stabilized`, and has Keras's own `train_step`.
    """
    if type(model).train_step is not keras.Model.train_step:
        raise TypeError(
            f"{type(model).__name__} has a `train_step` of its own. There, pass value=loss to the "
            "optimizer's `stateless_apply`, and keep the statistics with oc.unless_skipped."
        )
    if _optimizer_of(model) is None:
        raise ValueError("`protect` needs model.compile(optaxclip.keras.Stabilized(...)) first.")
    model.train_step, model.train_function = functools.partial(_train_step, model), None


def _optimizer_of(model: Any) -> Stabilized | None:
    """For float16, Keras puts a `LossScaleOptimizer` around it."""
    outer = getattr(model, "optimizer", None)
    found = getattr(outer, "inner_optimizer", outer)
    return found if isinstance(found, Stabilized) else None


def _train_step(model: Any, state: Any, data: Any) -> tuple[dict[str, Any], Any]:
    if (optimizer := _optimizer_of(model)) is None:  # It has been compiled with another since.
        return keras.Model.train_step(model, state, data)
    weights, old, slots, tallies = state
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    grads, (loss, y_pred, new, tallies) = jax.grad(model.compute_loss_and_updates, has_aux=True)(
        weights, old, tallies, x, y, sample_weight, training=True, optimizer_variables=slots
    )
    if model.optimizer is not optimizer:
        # The wrapper would halve its scale at each NaN batch, down to zero. It lets these zeros
        # through, and the guard then skips the call for its loss.
        grads = [jnp.where(jnp.isfinite(loss), grad, 0) for grad in grads]
    with telling(value=loss):
        weights, slots = model.optimizer.stateless_apply(slots, grads, weights)

    variables = [*model.optimizer.variables, *model.metrics_variables]
    with keras.StatelessScope(list(zip(variables, [*slots, *tallies], strict=True))):
        opt_state = optimizer.state()
        mean_loss = next(metric for metric in model.metrics if metric.name == "loss")
        mean_loss.update_state(loss, sample_weight=len(jax.tree.leaves(x)[0]))
        logs = model.compute_metrics(x, y, y_pred, sample_weight)
        tallies = [variable.value for variable in model.metrics_variables]

    # Those that are not floats are seeds, which must advance.
    fallback = [was if is_inexact(was) else now for was, now in zip(old, new, strict=True)]
    return logs, (weights, newest_sound(opt_state, list(new), fallback), slots, tallies)
