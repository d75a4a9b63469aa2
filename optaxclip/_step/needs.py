"""Optimizers that a stage would spoil, each known by the type of its state."""

import warnings
from typing import Any

import jax.numpy as jnp
import optax
from optax import contrib

from optaxclip._step.fields import optax_records
from optaxclip._step.snapshot import RewindState
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import flatten, instances, is_within, records, show

_LINE_SEARCH = optax.ScaleByBacktrackingLinesearchState | optax.ScaleByZoomLinesearchState
_REASONS = {
    contrib.ScheduleFreeState: "a schedule-free optimizer tracks the weights in its state",
    contrib.MechanicState: "Mechanic reads the sum of its steps from the weights",
    contrib.SAMState: "SAM undoes each ascent with a later step",
    optax.LookaheadState: "lookahead keeps two copies of the weights in step",
    _LINE_SEARCH: "a line search has chosen their length, and keeps the loss at their end",
    RewindState: "it holds a step that rewinds, whose update must reach the weights as it is",
}


def why_whole_steps(opt_state: Any) -> str | None:
    """Why nothing may shorten this optimizer's steps or take them back. None if that is safe."""
    for _, state in records(opt_state):
        if isinstance(state, contrib.SAMState) and state.cache is None:
            continue  # In its opaque mode, the ascent never reaches the weights.
        for kind, reason in _REASONS.items():
            if isinstance(state, kind):
                return reason
    return None


def refusal(reason: str, fix: str) -> ValueError:
    return ValueError(f"`optimizer` needs its steps whole: {reason}. {fix}.")


def needs_whole_gradients(opt_state: Any) -> bool:
    """L-BFGS learns the curvature from their differences, and a line search bounds its own step.

    DP-SGD clips each example. A limit that came from all of them would let one sway the others.
    """
    kinds = optax.ScaleByLBFGSState | _LINE_SEARCH | contrib.DifferentiallyPrivateAggregateState
    return bool(instances(opt_state, kinds))


def check_guardable(opt_state: Any) -> None:
    """A guard keeps the state in the structure and the dtypes that `init` gave it."""
    if instances(opt_state, optax.MonitorState):
        raise TypeError(
            "The state of optax.monitor changes its structure at the first update, so no step of "
            "it can be skipped. Chain it before or after this step, or use optax.snapshot."
        )
    # A first moment in bfloat16 is common and sound.
    squares = {(*path, "nu") for path, record in optax_records(opt_state) if hasattr(record, "nu")}
    for path, leaf in flatten(opt_state):
        dtype = jnp.result_type(leaf) if is_inexact(leaf) else None
        if dtype == jnp.float16 or (dtype == jnp.bfloat16 and is_within(path, squares)):
            warnings.warn(
                f"The optimizer keeps {show(path)} in {dtype}, in which a moment overflows, "
                "vanishes or stops moving. Keep the weights and the state in float32, and cast the "
                "weights inside your loss. A wider state alone is not enough: weights in half "
                "precision round small steps away.",
                stacklevel=3,
            )
            return
