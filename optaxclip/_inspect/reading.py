"""What one clipper or guard has to say, as arrays by group and not yet as metric keys."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from optaxclip._engine.clip_state import ClipState, group_names, stored_name
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._plan.plan import WHOLE
from optaxclip._step.accumulate import Accumulator
from optaxclip._step.judge import SkipState

Role = Literal["clipper", "guard"]

# Among metric keys, a role is known by the first of its fields.
FIELDS: dict[Role, tuple[str, ...]] = {
    "clipper": (
        *("norm_before", "norm_after", "scale", "limit"),
        *("clip_rate", "nonfinite_steps", "ratio"),
    ),
    "guard": (
        *("skipped_steps", "skipped", "consecutive", "norm"),
        *("nonfinite", "stepped", "steps", "micro_step"),
    ),
}


class Reading(NamedTuple):
    role: Role
    name: str
    groups: list[str]  # In natural order. A guard has only `WHOLE`.
    fields: dict[str, Any]  # Arrays with the groups on the last axis, after any of runs or steps.


def read_clipper(state: ClipState) -> tuple[Reading, Any]:
    """Like every reader, this returns its reading and the part of the state that it left unread."""
    fraction = _copy(state.clipped_fraction)
    clipped = _copy(state.clipped_steps).astype(fraction.dtype) + fraction
    before, after = _copy(state.norm_before), _copy(state.norm_after)
    fields = {
        "norm_before": before,
        "norm_after": after,
        **({} if state.limit is None else {"limit": _copy(state.limit)}),
        "clip_rate": clipped / jnp.maximum(_copy(state.finite_steps), 1).astype(fraction.dtype),
        "nonfinite_steps": _copy(state.nonfinite_steps),
        "scale": _quotient(after, before),
    }
    if isinstance(state.rule_state, UpdateRatioState):
        floored = _copy(state.rule_state.floored_norm)
        fields["ratio"] = before / jnp.where(before == 0, 1, floored)
    return Reading("clipper", stored_name(state.prefix), group_names(state), fields), ()


def read_guard(state: SkipState) -> tuple[Reading, Any]:
    """With accumulation, the guard on micro-batches and the guard on steps report as one."""
    window = state.inner_state if isinstance(state.inner_state, Accumulator) else None
    guards = [state] if window is None else [state, window.inner_opt_state]
    outer, inner = guards[0], guards[-1]
    streaks = jnp.stack([_copy(guard.consecutive_skips) for guard in guards])
    totals = jnp.stack([_copy(guard.skipped_steps) for guard in guards])
    stepped = (streaks[-1] == 0) & (_copy(inner.steps_seen) > 0)
    micro_step = jnp.zeros_like(totals[0]) if window is None else _copy(window.mini_step)
    if window is not None:  # The latest call must also have closed a window.
        stepped &= (micro_step == 0) & ((streaks[0] == 0) | (_copy(window.acc_loss) == 1))
    figures = {
        "norm": jnp.where(streaks[0] > 0, _copy(outer.last_norm), _copy(inner.last_norm)),
        "skipped": (streaks > 0).any(0).astype(jnp.int32),
        "skipped_steps": totals.sum(0, jnp.int32),
        "consecutive": streaks.sum(0, jnp.int32),
        "nonfinite": (~jnp.isfinite(_copy(outer.last_norm))).astype(jnp.int32),
        "stepped": stepped.astype(jnp.int32),
        "steps": _copy(inner.steps_seen) - totals[-1],
        "micro_step": micro_step,
    }
    fields = {field: jnp.expand_dims(figure, -1) for field, figure in figures.items()}
    return Reading("guard", stored_name(inner.prefix), [WHOLE], fields), inner.inner_state


def _quotient(after: jax.Array, before: jax.Array) -> jax.Array:
    """1 if they are equal, even at 0 or inf. And 0 if a non-finite group was zeroed."""
    same = after == before
    return jnp.where(same, 1, after) / jnp.where(same | (after == 0), 1, before)


def _copy(field: Any) -> jax.Array:
    """A copy, which outlives a donated state, of an array that NNX may have boxed."""
    return jnp.array(jax.tree.leaves(field)[0])
