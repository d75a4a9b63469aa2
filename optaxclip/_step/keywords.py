"""What `update` is told beside the gradients: the loss, its scale, a weight, `skip` and `flush`."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._clip.measured import Measured
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, unscaled
from optaxclip._tree.grouping import Options
from optaxclip._tree.plan import Plan
from optaxclip._tree.selection import Selector


class Call:
    """The scalars of one call, each averaged over the devices that must reach the same decision."""

    def __init__(self, plan: Plan, grads: Measured):
        self._plan, self._grads, self._leaves = plan, grads, plan.take(grads.given)

    def number(self, value: Any, keyword: str, meaning: str) -> jax.Array:
        number = as_float(value)
        if number.size != 1:
            raise ValueError(f"`{keyword}` must be {meaning}, got shape {number.shape}.")
        if not checks.is_traced(value):
            return number.reshape(())
        split_over = self._plan.mesh_axes
        number = mesh.pmean(number.reshape(()), mesh.to_agree(number, self._leaves, split_over))
        # Without `specs`, the devices may be in loops of their own, and must not wait for others.
        for axis in mesh.unmarked_axes() if self._plan.has_specs else ():
            if axis not in split_over:
                replicas = mesh.is_same_over(axis, self._grads.norm(self._plan))
                number = jnp.where(replicas, mesh.pmean(number, (axis,)), number)
        return number

    def loss(self, value: Any) -> jax.Array | None:
        if isinstance(value, tuple) and len(value) == 2:
            raise TypeError("`value` must be the scalar loss alone. With has_aux, pass value[0].")
        return None if value is None else self.number(value, "value", "the scalar loss, averaged")

    def weight(self, extra: dict[str, Any], keyword: str | None) -> jax.Array:
        """Takes it out of `extra`. It is inf if it is negative or not finite."""
        if keyword is None:
            return as_float(1)
        weight = as_float(checks.given_weight(extra.pop(keyword, None), keyword))
        return self.number(jnp.where(weight >= 0, weight, jnp.inf), keyword, "one total weight")

    def flag(self, value: Any, keyword: str) -> jax.Array:
        """True if it is on any of the devices."""
        value = False if value is None else value
        if not isinstance(value, int) and np.dtype(getattr(value, "dtype", "O")).kind not in "biu":
            raise TypeError(f"`{keyword}` must be a Python or traced boolean, got {value!r}.")
        truth = value.astype(bool) if checks.is_traced(value) else np.asarray(value, bool)
        return self.number(truth, keyword, "one boolean") > 0


def spell_checker(known: list[str], *inner: Any) -> Callable[[Mapping[str, Any]], None]:
    """Warns, once, of a keyword that resembles one of `known` and that none of `inner` names."""
    settled = {*known, "value_fn"}
    for transformation in inner:
        settled.update(inspect.signature(transformation.update).parameters)

    def check(extra: Mapping[str, Any]) -> None:
        for given in extra.keys() - settled:
            word = "value" if given == "loss" else given.lower()
            for meant in difflib.get_close_matches(word, set(known) - extra.keys(), 1, 0.75):
                settled.add(given)
                message = f"The step does not read `{given}=`. Did you mean `{meant}=`?"
                warnings.warn(message, stacklevel=3)

    return check


def unscale(*, exclude: Selector = None) -> optax.GradientTransformationExtraArgs:
    """Divides by the `loss_scale=` that `update` is given (default 1), in at least float32.

    A traced scale that is not positive and finite gives NaN, which a guard then skips.

    Args:
        exclude: Leaves that are not gradients, such as FP8 scales. They pass as they came.

    Examples:
        >>> grads = jnp.array([512, 1024], jnp.float16)
        >>> tx = oc.unscale()
        >>> tx.update(grads, tx.init(grads), loss_scale=1024)[0]
        Array([0.5, 1. ], dtype=float32)
    """
    options = Options(exclude=exclude)

    def init(params: Any) -> optax.EmptyState:
        if exclude is not None:
            options.plan(params)
        return optax.EmptyState()

    def update(
        updates: Any, state: Any, params: Any = None, *, loss_scale: Any = None, **extra: Any
    ) -> tuple[Any, Any]:
        result = unscaled(updates, checked_scale(loss_scale, jnp.nan)[0])
        if exclude is not None:
            result = options.plan(updates).left_out.copy(updates, result)
        return result, state

    return optax.GradientTransformationExtraArgs(init, update)


def checked_scale(loss_scale: Any, otherwise: float) -> tuple[Any, Any]:
    """The scale, or `otherwise` if it is invalid; and whether it is."""
    if loss_scale is None:
        return None, False
    if not isinstance(loss_scale, jax.Array) or loss_scale.ndim:
        checks.in_range(loss_scale, "loss_scale", 0, strict=True)
    scale = as_float(loss_scale).reshape(())
    # The reciprocal must be an ordinary float as well.
    least = float(jnp.finfo(jnp.float32).tiny)
    valid = (scale >= least) & (scale <= 1 / least)
    return jnp.where(valid, scale, otherwise), ~valid
