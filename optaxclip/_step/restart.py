"""Taking a wild first gradient back out of the optimizer's state.

The first gradients have no median to be clipped by, and Adam's second moment would hold a wild one
for thousands of steps. Only the next norms can show that they were wild. The optimizer then starts
afresh, since only `init` knows what its moments begin as. `fields.py` says what goes on regardless.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optaxclip._clip import windows
from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.windows import Window
from optaxclip._compat import xla
from optaxclip._methods.median import recent_norms
from optaxclip._step import fields
from optaxclip._step.conditional import select
from optaxclip._step.state import StepState
from optaxclip._tree import mesh
from optaxclip._tree.floats import as_float, cast_like, is_inexact
from optaxclip._tree.paths import flatten, is_hole, is_within

WILD = 10  # Times the median. A smaller first gradient does Adam little harm.
EARLY = 5  # Steps. Later, a fall may be progress, so it must be that much more for each so many.


@dataclasses.dataclass(frozen=True)
class Restart:
    """It keeps no state, and reads the history of the step's `clip_by_median(ratio)`."""

    ratio: ArrayLike

    def is_due(self, before: ClipState, after: ClipState) -> jax.Array:
        """Whether this step is the one that shows the first gradient as wild, in any group."""

        def is_wild(history: Window) -> jax.Array:
            """The first norm is far above the lower median if it is far above half of all."""
            norms, known = as_float(history.recent), jnp.maximum(history.filled, 1)
            bar = jnp.maximum(as_float(self.ratio), WILD ** jnp.maximum(as_float(known) / EARLY, 1))
            far_below = bar[:, None] * norms < windows.oldest(history)[:, None]
            return 2 * (far_below & (norms > 0)).sum(1, jnp.int32) >= known

        was, now = (recent_norms(x.rule_state) for x in (before, after))
        holds_first = was.filled < was.recent.shape[1]
        return (is_wild(now) & ~is_wild(was) & holds_first).any()

    def apply(
        self, optimizer: Any, state: StepState, grads: Any, params: Any, when: jax.Array
    ) -> optax.OptState:
        """The optimizer's state, with its first moments if `when`.

        An optimizer that has counted more steps than the clipper came from a running job, and
        keeps its state. So does one whose `init` cannot be traced.
        """
        opt_state, steps = state.opt_state, state.clip_state.calls
        try:
            first = dict(flatten(optimizer.init(_weights(grads, params))))
        except (AttributeError, TypeError, ValueError):  # It reads what a tracer lacks.
            return opt_state
        leaves, structure = jax.tree.flatten(opt_state, is_hole)
        lasting, counts = fields.lasting(opt_state), fields.beside_moments(opt_state)
        pending = fields.open_windows(opt_state)
        fresh, conditions = {}, [when]
        for position, (path, old) in enumerate(flatten(opt_state)):
            new: Any = first.get(path)
            if is_hole(old) or is_hole(new) or np.shape(new) != np.shape(old):
                continue
            new = jnp.asarray(cast_like(new, old))
            if new.ndim == 0 and jnp.issubdtype(new.dtype, jnp.signedinteger):
                conditions.append(old - new <= steps)
            is_moment = (is_inexact(new) or path in counts) and not is_within(path, lasting)
            if is_moment or is_within(path, pending):
                fresh[position] = new
        when = xla.settled(jnp.array(conditions).all())
        for position, new in fresh.items():
            old = mesh.not_reduced(jnp.asarray(leaves[position]))
            chosen = select(when, mesh.sharded_like(mesh.not_reduced(new), old), old)
            leaves[position] = mesh.reduced_like(chosen, leaves[position])
        return jax.tree.unflatten(structure, leaves)


def _weights(grads: Any, params: Any) -> Any:
    """Those that have gradients, for Equinox's may hold functions. Without any, the gradients."""
    given = {path: x for path, x in flatten(params) if not is_hole(x)}
    leaves = [x if is_hole(x) else given.get(path, x) for path, x in flatten(grads)]
    return jax.tree.unflatten(jax.tree.structure(grads, is_hole), leaves)
