"""Taking a wild first gradient back out of the optimizer's state.

The first gradients have no median to be clipped by, and Adam's second moment would hold a wild one
for thousands of steps. Only the next norms can show that they were wild. The optimizer then starts
afresh, since only `init` knows which of its fields belong together.

No random key goes back, nor a count beside one. Two steps that shared their noise would give away
the difference of their gradients, which differential privacy must hide.
"""

import dataclasses
from collections.abc import Iterator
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
from optaxclip._step.conditional import select
from optaxclip._tree import mesh
from optaxclip._tree.floats import as_float, cast_like, is_inexact
from optaxclip._tree.paths import Path, children, flatten, is_hole

WILD = 10  # Times the median. A smaller first gradient does Adam little harm.
EARLY = 5  # Steps. Later, a fall may be progress, so it must be that much more for each so many.


@dataclasses.dataclass(frozen=True)
class Restart:
    """It keeps no state, and reads the history of the step's `clip_by_median(ratio)`."""

    optimizer: optax.GradientTransformation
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

    def apply(self, opt_state: Any, grads: Any, params: Any, when: jax.Array, steps: Any) -> Any:
        """`opt_state`, or the optimizer's first state if `when`.

        An optimizer that has counted more than the clipper's `steps` came from a running job, and
        keeps its state. So does one whose `init` cannot be traced, and so do injected
        hyperparameters, which the user may have set.
        """
        try:
            first = dict(flatten(self.optimizer.init(_weights(grads, params))))
        except (AttributeError, TypeError, ValueError):  # It reads what a tracer lacks.
            return opt_state
        leaves, structure = jax.tree.flatten(opt_state, is_hole)
        known, stay = set(_known_fields(opt_state)), set(beside_keys(opt_state))
        fresh, conditions = {}, [when]
        for position, (path, old) in enumerate(flatten(opt_state)):
            new: Any = first.get(path)
            is_alike = not (is_hole(old) or is_hole(new)) and np.shape(new) == np.shape(old)
            if not is_alike or "hyperparams" in path:
                continue
            new = jnp.asarray(cast_like(new, old))
            if new.ndim == 0 and jnp.issubdtype(new.dtype, jnp.signedinteger):
                conditions.append(old - new <= steps)
            if (is_inexact(new) or path in known) and path not in stay:
                fresh[position] = new
        when = xla.settled(jnp.array(conditions).all())
        for position, new in fresh.items():
            old = mesh.not_reduced(jnp.asarray(leaves[position]))
            chosen = select(when, mesh.sharded_like(mesh.not_reduced(new), old), old)
            leaves[position] = mesh.reduced_like(chosen, leaves[position])
        return jax.tree.unflatten(structure, leaves)


def beside_keys(node: Any, path: Path = ()) -> Iterator[Path]:
    """The scalars of any record that holds a random key, since they may be folded into it."""
    level = [(path + key, child) for key, child in children(node) if key]
    if any(hasattr(x, "dtype") and _is_key(x) for _, x in level):
        yield from (path + key for key, x in flatten(node) if not np.ndim(x) or _is_key(x))
    else:
        yield from (found for key, child in level for found in beside_keys(child, key))


def _known_fields(node: Any, path: Path = ()) -> Iterator[Path]:
    """Those of Optax's states and ours. An integer anywhere else may be a seed."""
    for key, child in children(node):
        if key and type(node).__module__.partition(".")[0] in ("optax", "optaxclip"):
            yield path + key
        yield from _known_fields(child, path + key) if key else ()


def _is_key(leaf: Any) -> bool:
    is_raw = leaf.dtype == jnp.uint32 and leaf.ndim > 0
    return is_raw or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _weights(grads: Any, params: Any) -> Any:
    """Those that have gradients, for Equinox's may hold functions. Without any, the gradients."""
    given = {path: x for path, x in flatten(params) if not is_hole(x)}
    leaves = [x if is_hole(x) else given.get(path, x) for path, x in flatten(grads)]
    return jax.tree.unflatten(jax.tree.structure(grads, is_hole), leaves)
