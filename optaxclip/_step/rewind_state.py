"""What rewind keeps from call to call."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PATIENCE = 10  # Bad calls in a row. Stray NaNs in a tenth of the batches would soon make five.
_MARGIN = 3  # The patience is this much more than the longest stretch that the run has survived.


class Snapshot(NamedTuple):
    """Both are shaped like their originals, so `optax.tree_map_params` can shard them."""

    kept_weights: Any
    kept_state: Any  # The optimizer's floats, without names that `optax.tree.get` would find twice.


class RewindState(NamedTuple):
    """Every field starts at zero."""

    rewinds: jax.Array
    drag: jax.Array  # The pace is 1 / (1 + drag).
    watched_calls: jax.Array
    left_call: jax.Array  # The latest rewind went back from this call,
    resumed_call: jax.Array  # to the weights of this one.
    bad_calls: jax.Array  # In a row.
    longest_stretch: jax.Array  # Of bad calls that the run came through.
    moved: jax.Array  # Whether there is a snapshot, and a step has been taken from it.
    on_trial: jax.Array  # Whether it went back, and the next call will show who was to blame.
    far: jax.Array  # Whether it went back from so far that a second update must finish that.
    snapshots: jax.Array  # How many have been taken.
    kept_call: jax.Array  # This and the next two are of the present snapshot.
    kept_age: jax.Array  # In good calls.
    kept_norm: jax.Array  # The gradient's.
    largest_loss: jax.Array  # In size, at any snapshot.
    snapshot: Any  # A `Snapshot`.

    @property
    def pace(self) -> jax.Array:
        return 1 / (1 + self.drag)

    def patience(self, xp: Any = jnp) -> Any:
        return xp.maximum(self.longest_stretch + _MARGIN, PATIENCE)

    def is_stuck(self, xp: Any = jnp) -> Any:
        """Whether going back was due, and did not help or could not be done."""
        return self.bad_calls > self.patience(xp)

    def metrics(self, xp: Any) -> dict[str, Any]:
        stuck = self.is_stuck(xp).astype(xp.int32)
        return {"count": self.rewinds, "pace": self.pace, "stuck": stuck}
