"""Limits: a number, an array, a schedule, None, or a `{pattern: limit}` dict."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.paths import abridge
from optaxclip._tree.patterns import Matcher, as_patterns
from optaxclip._tree.plan import Plan

OneLimit = ArrayLike | Callable[[jax.Array], ArrayLike] | None
LimitLike = OneLimit | Mapping[Any, OneLimit]

_EXPECTED = "a number, an array, a schedule, None or a {pattern: limit} dict"


class Limit:
    """A checked limit. `signed` admits negative values, for a lower bound."""

    def __init__(self, limit: LimitLike, argument: str, *, signed: bool = False):
        self.argument = argument
        self._signed = signed
        self.patterns, limit = None, checks.plain(limit)
        if isinstance(limit, Mapping):
            self.patterns = as_patterns(list(limit), argument, "a dict with patterns for keys")
        given = limit.values() if isinstance(limit, Mapping) else [limit]
        self.values = [self._check(value) for value in given]

    def _check(self, value: Any) -> Any:
        if value is None:
            return np.asarray(-math.inf if self._signed else math.inf)
        if callable(value) or checks.is_traced(value):
            return value
        number = checks.real(value, self.argument, _EXPECTED)
        if np.isnan(number).any() or (not self._signed and (number < 0).any()):
            allowed = "a number" if self._signed else "zero or more"
            raise ValueError(f"`{self.argument}` must be {allowed}, got {value}. None is no limit.")
        return number

    @property
    def is_scheduled(self) -> bool:
        return any(map(callable, self.values))

    def require_single(self, reason: str) -> None:
        if self.patterns is not None or np.size(self.values[0]) != 1:
            raise TypeError(f"`{self.argument}` must be one number or schedule: {reason}.")

    def at(self, step: jax.Array | None) -> list[Any]:
        """Each given value at a step. A traced negative counts as zero."""
        return [self._evaluate(value, step) for value in self.values]

    def _evaluate(self, value: Any, step: jax.Array | None) -> Any:
        if isinstance(value, np.ndarray):
            with np.errstate(over="ignore"):
                return value.astype(jnp.result_type(float))
        if callable(value):
            if step is None:
                raise TypeError(
                    f"`{self.argument}` is a schedule, but a plain function counts no steps. "
                    "Pass schedule(step), or use the transformation."
                )
            # Optax's schedules mix the integer step with floats.
            with jax.numpy_dtype_promotion("standard"):
                value = value(step)
        value = as_float(value)
        return value if self._signed else jnp.where(value < 0, 0, value)

    def per_group(self, plan: Plan, step: jax.Array | None) -> jax.Array:
        """A vector with one limit for each group."""
        if not plan.groups:
            return jnp.full(1, math.inf, jnp.result_type(float))
        values, count = self.at(step), len(plan.names)
        if self.patterns is None and values[0].shape == (count,):
            return as_float(values[0])
        for value in values:
            if value.size != 1:
                raise ValueError(
                    f"`{self.argument}` has shape {value.shape}. Give one number, a vector with "
                    f"an entry for each group ({count}), or a dict of numbers."
                )
        xp = np if all(isinstance(value, np.ndarray) for value in values) else jnp
        table = xp.stack([value.reshape(()) for value in values])
        if self.patterns is None:
            return jnp.broadcast_to(table, (count,))
        return as_float(table[np.array(self.choose(plan.names))])

    def check(self, plan: Plan) -> None:
        """Raises now what `per_group` would raise at the first step."""
        jax.eval_shape(lambda: self.per_group(plan, jnp.zeros((), jnp.int32)))

    def choose(self, names: Sequence[str]) -> list[int]:
        """For each group, which of `values` applies."""
        if self.patterns is None:
            return [0] * len(names)
        paths = [tuple((name or "_all").split("/")) for name in names]
        matcher = Matcher(self.patterns, self.argument, paths)
        found = [matcher.first(path) for path in paths]
        matcher.require_all_matched()
        missed = [name or "_all" for name, index in zip(names, found, strict=True) if index is None]
        if missed:
            raise ValueError(
                f'`{self.argument}` gives no limit to {abridge(missed)}. Add "*" for the rest.'
            )
        return [index for index in found if index is not None]
