"""What `update` is told beside the gradients: the loss, a weight, and when to skip or flush."""

import difflib
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._arrays import mesh
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float
from optaxclip._plan.plan import Plan


class Call:
    """The scalars of one call, each averaged over the devices that must reach the same decision."""

    def __init__(self, plan: Plan, updates: Any):
        self._split_over, self._leaves = plan.mesh_axes, plan.take(updates)

    def number(self, value: Any, keyword: str, meaning: str) -> jax.Array:
        number = as_float(value)
        if number.size != 1:
            raise ValueError(f"`{keyword}` must be {meaning}, got shape {number.shape}.")
        if not checks.is_traced(value):
            return number.reshape(())
        return mesh.pmean(number.reshape(()), mesh.to_agree(number, self._leaves, self._split_over))

    def loss(self, value: Any) -> jax.Array | None:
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
