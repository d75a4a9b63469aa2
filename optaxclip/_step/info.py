"""What comes out of a step, beside the updates."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._tree.floats import cast_like


class StepInfo(NamedTuple):
    """What happened at one call. Zero stands for what was not done, or not measured."""

    stepped: jax.Array  # Whether the optimizer's update was taken.
    dropped: jax.Array  # Whether the accumulator refused this micro-batch.
    skipped: jax.Array  # Whether a step was due, and was not taken.
    update_nonfinite: jax.Array  # Whether the optimizer made a NaN or Inf of a finite gradient.
    rewound: jax.Array  # By how many calls the run went back.
    grad_norm: jax.Array  # Of this call's gradient. It is finite if and only if that was.
    norm_before_clip: jax.Array  # This and the next are of the step's, as the clipper measures it.
    norm_after_clip: jax.Array
    update_norm: jax.Array  # After the brake, the cap and rewind's pace.
    update_factor: jax.Array  # What the brake and the cap left of the optimizer's update.

    @classmethod
    def blank(cls) -> StepInfo:
        return cls(*(jnp.zeros((), dtype) for dtype in [bool] * 4 + [jnp.int32] + [float] * 5))

    def noting(self, **facts: Any) -> StepInfo:
        """They are constants, and take the dtypes of their fields."""
        olds = {field: getattr(self, field) for field in facts}
        return self._replace(**cast_like(lax.stop_gradient(facts), olds))
