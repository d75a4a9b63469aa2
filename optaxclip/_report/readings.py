"""Finding our states in an optimizer's, and reading them as arrays by group.

`metrics`, `report` and `upgrade_state` all go by `KINDS`, so a new kind of state needs one row. A
reader works on NumPy arrays on the host, and on JAX's inside `jit`.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._clip.clip_state import ClipState, add_counts, group_names, stored_name
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._clip.windows import Window
from optaxclip._compat.stored import pickled_in
from optaxclip._methods.qk import QKClipState
from optaxclip._methods.spam import SpamState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.accumulate import AccumulateState, Accumulator
from optaxclip._step.brake import BrakeState
from optaxclip._step.guard import SkipState
from optaxclip._step.journal import RECENT, JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.rewind import RewindState
from optaxclip._tree import checks
from optaxclip._tree.paths import flatten, unboxed
from optaxclip._tree.plan import WHOLE

Role = Literal["clipper", "guard", "monitor", "journal", "brake", "rewind", "accumulator"]

PEAK = "peak"  # A field that only a log has.
# The fields that become metrics. Among metric keys, a role is known by the first of its fields.
FIELDS: dict[Role, tuple[str, ...]] = {
    "clipper": (
        *("norm_before", "norm_after", "limit", "clip_rate"),
        *("nonfinite_steps", "scale", "ratio", PEAK),
    ),
    "guard": (
        *("skipped_steps", "skipped", "consecutive", "norm"),
        *("nonfinite", "stepped", "steps", "micro_step"),
    ),
    "monitor": ("norm", "ratio"),
    "brake": ("factor", "risk"),
    "rewind": ("pace", "count", "stuck"),
}


class Reading(NamedTuple):
    """Arrays have the groups on the last axis, after any of runs or steps."""

    role: Role
    name: str
    groups: list[str]  # In natural order. Only a clipper or a monitor has others than `WHOLE`.
    fields: dict[str, Any]
    details: Any = None  # What only `report` reads: a dict like `fields`.

    def is_cap(self, limit: Any) -> bool:
        """Whether it sees the optimizer's update. Of one with no `limit`, only its name says so."""
        unlimited = self.name == "update" and not np.any(np.isfinite(limit) & (limit > 0))
        return self.role == "clipper" and ("ratio" in self.fields or unlimited)


def trim_clipper(state: ClipState) -> tuple[ClipState, Any]:
    """Like the other trimmers: the small part that is read, and the state that it wraps."""
    kept = state.rule_state if isinstance(state.rule_state, UpdateRatioState | Window) else None
    if isinstance(kept := unboxed(kept), Window) and kept.recent.shape[-1] > RECENT:
        kept = kept._replace(recent=kept.recent[..., :RECENT])
    return state._replace(rule_state=kept), ()


def read_clipper(state: ClipState, xp: Any) -> Reading:
    before, after = state.norm_before, state.norm_after
    same = after == before  # Then the scale is 1, even at 0 or inf. It is 0 if a NaN was zeroed.
    fields = {
        "norm_before": before,
        "norm_after": after,
        **({} if state.limit is None else {"limit": state.limit}),
        "clip_rate": state.clip_rate(xp),
        "nonfinite_steps": state.nonfinite_steps,
        "scale": xp.where(same, 1, after) / xp.where(same | (after == 0), 1, before),
    }
    details = {"steps": add_counts(state.finite_steps, state.nonfinite_steps, xp)}
    details["rated_steps"] = add_counts(state.finite_steps, state.partial_steps(xp), xp)
    if isinstance(state.rule_state, UpdateRatioState):
        fields["ratio"] = before / xp.where(before == 0, 1, state.rule_state.floored_norm)
        details["weight_norm"] = state.rule_state.weight_norm
    elif state.rule_state is not None:
        details["recent"] = _end_to_end(state.rule_state.recent)
    return Reading("clipper", stored_name(state.prefix), group_names(state), fields, details)


def trim_guard(state: SkipState) -> tuple[SkipState, Any]:
    window, inside = None, state.inner_state
    if isinstance(inside, Accumulator):
        guard, wrapped = trim_guard(inside.inner_opt_state)
        window, inside = inside._replace(acc_grads=None, inner_opt_state=guard), wrapped
    history = state.history and state.history._replace(recent=None)  # type: ignore[arg-type]
    return state._replace(history=history, inner_state=window), inside


def read_guard(state: SkipState, xp: Any) -> Reading:
    """With accumulation, the guard on micro-batches and the guard on steps report as one."""
    window = state.inner_state
    guards = [state] if window is None else [state, window.inner_opt_state]
    outer, inner = guards[0], guards[-1]
    streaks = xp.stack([guard.consecutive_skips for guard in guards])
    totals = xp.stack([guard.skipped_steps for guard in guards])
    stepped = (streaks[-1] == 0) & (inner.steps_seen > 0)
    micro_step = xp.zeros_like(totals[0]) if window is None else window.mini_step
    if window is not None:  # The latest call must also have closed a window.
        stepped &= (micro_step == 0) & ((streaks[0] == 0) | (window.acc_loss == 1))
    fields = {
        "norm": xp.where(streaks[0] > 0, outer.last_norm, inner.last_norm),
        "skipped": (streaks > 0).any(0).astype(xp.int32),
        "skipped_steps": add_counts(totals[:-1].sum(0, xp.int32), totals[-1], xp),
        "consecutive": add_counts(streaks[:-1].sum(0, xp.int32), streaks[-1], xp),
        "nonfinite": (~xp.isfinite(outer.last_norm)).astype(xp.int32),
        "stepped": stepped.astype(xp.int32),
        "steps": inner.steps_seen - totals[-1],
        "micro_step": micro_step,
    }
    details = {"calls": outer.steps_seen, "dropped": totals[:-1].sum(0, xp.int32)}
    details["judges"] = xp.full_like(totals[0], inner.history is not None)
    details["windows"], details["dropped_last"] = inner.steps_seen, streaks[:-1].sum(0, xp.int32)
    return _whole("guard", stored_name(inner.prefix), fields, details)


def read_monitor(state: MonitorState, xp: Any) -> Reading:
    norm, fields = state.latest_norm, {}
    if state.shown:
        fields["norm"] = norm
        if state.weight_norm is not None:
            fields["ratio"] = norm / xp.where(norm == 0, 1, state.weight_norm)
    details = {key: x for key, x in state._asdict().items() if np.shape(x) == norm.shape}
    overall = {
        "calls": state.calls_seen,
        "spoiled": state.spoiled_calls,
        "calmest": state.calmest_norm,
    }
    details |= {key: x[..., None] for key, x in overall.items()}
    return Reading("monitor", stored_name(state.prefix), group_names(state), fields, details)


def read_journal(state: JournalState, xp: Any) -> Reading:
    """That of its monitor comes next."""
    tables = {key: getattr(state, key) for key in ("event_groups", "course_means", "course_counts")}
    details = {key: x for key, x in state._asdict().items() if hasattr(x, "shape")}
    details |= {key: _end_to_end(x) for key, x in tables.items()}
    details["recent"], details["losses"] = (state.latest.recent[..., row, :] for row in (0, 1))
    return Reading("journal", "journal", [WHOLE], {}, details | {"filled": state.latest.filled})


def read_accumulator(state: optax.MultiStepsState, xp: Any) -> Reading:
    return _whole("accumulator", "accumulator", {}, {"steps": state.gradient_step})


def trim_accumulator(state: optax.MultiStepsState) -> tuple[optax.MultiStepsState, Any]:
    return optax.MultiStepsState(None, state.gradient_step, None, None), state.inner_opt_state


def read_brake(state: BrakeState, xp: Any) -> Reading:
    steps = state.brake_steps
    fields = {"factor": xp.where(steps > 0, state.last_factor, 1), "risk": state.last_risk}
    details = {"steps": steps, "slowed_steps": state.slowed_steps}
    return _whole("brake", "brake", fields, details)


def read_rewind(state: RewindState, xp: Any) -> Reading:
    stuck = (state.bad_calls > state.patience(xp)).astype(xp.int32)
    fields = {"count": state.rewinds, "pace": state.pace, "stuck": stuck}
    details = {"left_call": state.left_call, "resumed_call": state.resumed_call}
    details["calls"] = state.watched_calls
    return _whole("rewind", "rewind", fields, details)


def _whole(role: Role, name: str, fields: dict[str, Any], details: dict[str, Any]) -> Reading:
    """Of scalars, as the one group."""
    fields, details = ({key: x[key][..., None] for key in x} for x in (fields, details))
    return Reading(role, name, [WHOLE], fields, details)


def _end_to_end(table: Any) -> Any:
    """Its rows on one axis, since all others are of runs."""
    return table.reshape(*table.shape[:-2], table.shape[-2] * table.shape[-1])


@pickled_in("_inspect.kinds")
class LoggingState(NamedTuple):
    logged_calls: jax.Array
    inner_state: Any


class Kind(NamedTuple):
    marker: str  # A field that no other kind has, to know it by in a checkpoint without types.
    wraps: str | None = None  # The field that holds the state of what runs inside it.
    reader: Callable[[Any, Any], Reading] | None = None
    trimmer: Callable[[Any], tuple[Any, Any]] = lambda state: (state, ())


KINDS: dict[type, Kind] = {
    ClipState: Kind("clipped_fraction", None, read_clipper, trim_clipper),
    ClipByValueState: Kind("clamp_steps"),
    SpamState: Kind("spam_steps"),
    QKClipState: Kind("qk_steps"),
    MonitorState: Kind("spike_factor", None, read_monitor),
    JournalState: Kind(
        "event_kinds",
        "monitor_state",
        read_journal,
        lambda x: (x._replace(monitor_state=None), x.monitor_state),
    ),
    BrakeState: Kind("brake_steps", None, read_brake),
    RewindState: Kind("longest_stretch", None, read_rewind, lambda x: (x._replace(point=None), ())),
    SkipState: Kind("consecutive_skips", "inner_state", read_guard, trim_guard),
    AccumulateState: Kind("mini_step", "inner_opt_state"),  # First, so upgrades take both for it.
    optax.MultiStepsState: Kind("mini_step", "inner_opt_state", read_accumulator, trim_accumulator),
    LoggingState: Kind("logged_calls", "inner_state"),
    optax.ApplyIfFiniteState: Kind("total_notfinite", "inner_state"),
}
_READERS = {state: kind.reader for state, kind in KINDS.items() if kind.reader}
_MARKERS = {KINDS[state].marker for state in _READERS if state is not optax.MultiStepsState}


def extract(opt_state: Any) -> list[Any]:
    """Each clipper, guard and monitor, less all that is not read. It reads as `opt_state` does."""
    found = []
    for path, node in flatten(opt_state, lambda x: type(x) in _READERS):
        if type(node) in _READERS:
            own, wrapped = KINDS[type(node)].trimmer(node)
            found += [unboxed(own), *extract(wrapped)]
        elif _MARKERS.intersection(path[-2:]):
            raise TypeError(
                "`opt_state` holds a clipper's arrays without its names. Pass the state itself "
                "(optimizer.opt_state in NNX), and restore checkpoints into tx.init(params)."
            )
    return found


def _for_metrics(states: list[Any]) -> list[Any]:
    """Without the recent norms, which only a report or a log reads."""

    def trimmed(state: Any) -> Any:
        has_window = isinstance(getattr(state, "rule_state", None), Window)
        return state._replace(rule_state=None) if has_window else state

    return [trimmed(x) for x in states if not isinstance(x, JournalState | optax.MultiStepsState)]


def read(opt_state: Any, *, for_metrics: bool = False) -> list[Reading]:
    """A reading of each, in the order of the tree and under names that differ.

    They hold NumPy arrays, fetched together, unless the state is traced or partly on other hosts.
    """
    states = _for_metrics(extract(opt_state)) if for_metrics else extract(opt_state)
    xp: Any = np if all(map(is_at_hand, jax.tree.leaves(states))) else jnp
    # Copies, which outlive a donated state.
    states = jax.tree.map(xp.array, jax.device_get(states) if xp is np else states)
    with np.errstate(all="ignore"):
        found = [_READERS[type(state)](state, xp) for state in states]
    taken = {one.name for one in found}
    named: dict[str, Reading] = {}
    for one in found:
        name, copies = one.name, 0
        while name in named or (copies and name in taken):
            copies += 1
            name = f"{one.name}_{copies}"
        named[name] = one._replace(name=name)
    return list(named.values())


def is_at_hand(leaf: Any) -> bool:
    if checks.is_traced(leaf):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
