"""Flax's `TrainState`, for a step that wants the loss and may skip a batch. Needs Flax."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import optax
from flax import struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.typing import ArrayLike

from optaxclip._step.keywords import with_keywords
from optaxclip._step.skipped import newest_sound

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """Flax's own, which also hands the optimizer the loss, and guards the batch statistics.

    Create it and subclass it as you would Flax's. It works with any Optax optimizer.

    Attributes:
        batch_stats: BatchNorm's running statistics, or None if the model has none.
    """

    # With a plain default, a subclass that declares this field again would inherit it.
    batch_stats: Any = struct.field(default_factory=lambda: None, kw_only=True)

    def apply_gradients(
        self,
        *,
        grads: Any,
        value: ArrayLike | None = None,
        extra_args: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Self:
        """Makes one call of the optimizer. `step` counts these calls, the skipped ones too.

        Args:
            grads: The gradients of `params`.
            value: The loss, with which `stabilize` brakes.
            extra_args: More keywords for `tx.update`, such as `{"flush": is_last}`.
            **fields: New values of the state's fields. `batch_stats` and the scales of FP8 layers
                are guarded as by `oc.unless_skipped`. Any other, such as a random key or a
                `DynamicScale`, always takes its new value.
        """
        self._check(fields)
        keywords = {**(extra_args or {}), **({} if value is None else {"value": value})}
        update = functools.partial(with_keywords(self.tx).update, **keywords)
        told = self.replace(tx=optax.GradientTransformation(self.tx.init, update))
        new = super(TrainState, told).apply_gradients(grads=grads, **fields).replace(tx=self.tx)

        params, stats = new.params, newest_sound(new.opt_state, new.batch_stats, self.batch_stats)
        if OVERWRITE_WITH_GRADIENT in grads:
            scales = (x[OVERWRITE_WITH_GRADIENT] for x in (params, self.params))
            params = params | {OVERWRITE_WITH_GRADIENT: newest_sound(new.opt_state, *scales)}
        return new.replace(params=params, batch_stats=stats)

    def _check(self, fields: dict[str, Any]) -> None:
        for name in fields.keys() - {field.name for field in dataclasses.fields(self)}:
            raise TypeError(
                f"`{name}` is no field of {type(self).__name__}. The loss is `value`, and any "
                f"other keyword for the optimizer goes in extra_args={{{name!r}: ...}}."
            )
        if self.batch_stats is None and fields.get("batch_stats") is not None:
            raise ValueError("This state has no `batch_stats`. Give the first ones to `create`.")
