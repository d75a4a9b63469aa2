"""Lifting an average of clipped norms, which by itself cannot follow a large rise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxclip._clip.rule import Measurement, times
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float

# Not a Python number, which optax.inject_hyperparams would add to states that were saved without.
FAR_BEHIND: Any = np.float32(1000)
_LIFT = 1.1
_SMALL_START = 10


class CatchUp:
    """The `catch_up` option of ZClip and AdaGC.

    An average counts as behind from two norms in a row above `far` times its value, until it has
    reached a norm. Meanwhile each step lifts it by a tenth.
    """

    def __init__(self, far: ArrayLike | None):
        checks.ratio(far, "catch_up", above=1, off="for the paper's rule")
        self._far = jnp.inf if far is None else far

    def __call__(
        self,
        m: Measurement,
        average: jax.Array,
        was_behind: jax.Array,
        ready: jax.Array,
        is_least: ArrayLike = False,
    ) -> tuple[jax.Array, jax.Array]:
        """The factor for each group's new average, and whether that group is behind.

        Where `average` is still the least norm of the warm-up, a smaller gap shows a small start.
        """
        far, last = as_float(self._far), m._last_norm
        mark = times(jnp.where(is_least, jnp.minimum(far, _SMALL_START), far), average)
        twice = (m.norm > mark) & ((last > mark) | (last == 0))
        behind = ready & (far < jnp.inf) & jnp.where(was_behind, m.norm > average, twice)
        return jnp.where(behind, _LIFT, jnp.ones_like(average)), behind
