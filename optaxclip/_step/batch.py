"""What goes into a step, and what comes out beside the updates."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._clip.measured import Measured
from optaxclip._step.loss_scale import checked_scale
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, zeros
from optaxclip._tree.grouping import Options
from optaxclip._tree.plan import Plan


class Batch(NamedTuple):
    """One call, or the mean of an accumulator's window. Its scalars agree across the devices."""

    plan: Plan  # The leaves that the step watches, as one group.
    grads: Measured  # Unscaled.
    params: Any
    extra: dict[str, Any]  # The keywords that are passed on.
    loss: jax.Array | None = None
    weight: Any = 1.0
    flush: Any = False
    rewind: Any = False  # Whether to go back to the snapshot.
    force_skip: Any = False  # Whether to skip it whatever its norm, and keep it out of any history.
    skip_requested: Any = False  # Whether that was asked for, and so says nothing of the weights.

    @classmethod
    def of(cls, plan: Plan, grads: Measured, params: Any, extra: dict[str, Any]) -> Batch:
        """With the loss, if `extra` has one."""
        batch, value = cls(plan, grads, params, extra), extra.get("value")
        if isinstance(value, tuple) and len(value) == 2:
            raise TypeError("`value` must be the scalar loss alone. With has_aux, pass value[0].")
        if value is None:
            return batch
        return batch._replace(loss=batch.agreed(value, "value", "the scalar loss, averaged"))

    def norm(self) -> jax.Array:
        """The gradient's L2 norm. It is finite if and only if the gradient is."""
        return self.grads.norm(self.plan)

    def loss_or_zero(self) -> jax.Array:
        return jax.lax.stop_gradient(as_float(0 if self.loss is None else self.loss))

    def agreed(self, value: Any, keyword: str, meaning: str) -> jax.Array:
        """One number, averaged over the devices that must reach the same decision."""
        number = as_float(value)
        if number.size != 1:
            raise ValueError(f"`{keyword}` must be {meaning}, got shape {number.shape}.")
        if not checks.is_traced(value):
            return number.reshape(())
        leaves, split_over = self.plan.take(self.grads.given), self.plan.mesh_axes
        number = mesh.pmean(number.reshape(()), mesh.to_agree(number, leaves, split_over))
        # Without `specs`, the devices may be in loops of their own, and must not wait for others.
        for axis in mesh.unmarked_axes() if self.plan.has_specs else ():
            if axis not in split_over:
                replicas = mesh.is_same_over(axis, self.norm())
                number = jnp.where(replicas, mesh.pmean(number, (axis,)), number)
        return number

    def flag(self, value: Any, keyword: str) -> jax.Array:
        """True if it is on any of the devices."""
        value = False if value is None else value
        if not isinstance(value, int) and np.dtype(getattr(value, "dtype", "O")).kind not in "biu":
            raise TypeError(f"`{keyword}` must be a Python or traced boolean, got {value!r}.")
        truth = value.astype(bool) if checks.is_traced(value) else np.asarray(value, bool)
        return self.agreed(truth, keyword, "one boolean") > 0


class StepInfo(NamedTuple):
    """What happened at one call. Zero stands for what was not done, or not measured."""

    stepped: jax.Array  # Whether the optimizer's update was taken.
    dropped: jax.Array  # Whether the accumulator refused this micro-batch.
    skipped: jax.Array  # Whether a step was due, and was not taken.
    update_nonfinite: jax.Array  # Whether the optimizer made a NaN or Inf of a finite gradient.
    restarted: jax.Array  # Whether this step showed the first gradients to have been wild.
    rewound: jax.Array  # By how many calls the run went back.
    rewind_missed: jax.Array  # Whether this call showed that the latest rewind did not arrive.
    grad_norm: jax.Array  # Of this call's gradient. It is finite if and only if that was.
    norm_before_clip: jax.Array  # This and the next are of the step's, as the clipper measures it.
    norm_after_clip: jax.Array
    update_norm: jax.Array  # After the brake, the cap and rewind's pace.
    update_factor: jax.Array  # What the brake and the cap left of the optimizer's update.

    @classmethod
    def blank(cls) -> StepInfo:
        flags = zeros(bool, "stepped", "dropped", "skipped", "update_nonfinite")
        flags |= zeros(bool, "restarted", "rewind_missed")
        fields = zeros(float, *cls._fields) | flags | zeros(jnp.int32, "rewound")
        return cls(**fields)


def read_batch(
    updates: Any, params: Any, extra: Any, options: Options, weight_by: str | None, rewinds: bool
) -> Batch:
    """Unscales the gradients, and takes the step's own keywords out of `extra`."""
    plan = options.plan(updates)
    scale, invalid = checked_scale(extra.get("loss_scale"), 1)
    batch = Batch.of(plan, Measured.of_step(updates, scale, plan.left_out), params, extra)
    weight = as_float(1)
    if weight_by is not None:
        weight = as_float(checks.given_weight(extra.pop(weight_by, None), weight_by))
        weight = jnp.where(weight >= 0, weight, jnp.inf)  # So one bad device spoils the mean.
        weight = batch.agreed(weight, weight_by, "one total weight")
    skip = batch.flag(extra.pop("skip", None), "skip") | batch.flag(invalid, "loss_scale")
    skip |= jnp.isinf(weight)
    batch = batch._replace(weight=weight, force_skip=skip, skip_requested=skip | (weight == 0))
    rewind = rewinds and batch.flag(extra.pop("rewind", None), "rewind")
    return batch._replace(flush=batch.flag(extra.pop("flush", None), "flush"), rewind=rewind)
