"""Finding the states that keep figures, in any tree, without their large arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState, add_counts
from optaxclip._clip.windows import Window
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.brake import BrakeState
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.info import StepInfo
from optaxclip._step.journal import RECENT, JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.rewind_state import RewindState
from optaxclip._step.state import StepState, decode_names
from optaxclip._stored import format_1
from optaxclip._stored.kinds import KINDS
from optaxclip._tree import checks
from optaxclip._tree.paths import flatten, unboxed
from optaxclip._tree.plan import WHOLE

UNNAMED = "group "  # Before the number of a row whose name is lost.


class Guard(NamedTuple):
    """A guard, with any accumulator in front of it. They report as one."""

    state: GuardState
    window: AccumulatorState | None
    last: StepInfo | None  # None for `skip_bad_steps`, each of whose calls is a step or a skip.

    def metrics(self, xp: Any) -> dict[str, Any]:
        guard, window, last = self
        skips, streak, none = guard.skipped_steps, guard.consecutive_skips, 0 * guard.steps_seen
        stepped = last.stepped if last else (streak == 0) & (guard.steps_seen > 0)
        latest = last.grad_norm if last else guard.last_norm
        if window:
            skips = add_counts(window.dropped_batches, skips, xp)
            streak = add_counts(window.consecutive_drops, streak, xp)
        return {
            "norm": xp.where(last.dropped, latest, guard.last_norm) if last else latest,
            "skipped": (streak > 0).astype(xp.int32),
            "skipped_steps": skips,
            "consecutive": streak,
            "nonfinite": (~xp.isfinite(latest)).astype(xp.int32),
            "stepped": stepped.astype(xp.int32),
            "steps": guard.steps_seen - guard.skipped_steps,
            "micro_step": window.mini_step if window else none,
        }


class Cap(NamedTuple):
    """A clipper of the optimizer's updates."""

    state: ClipState

    def metrics(self, xp: Any) -> dict[str, Any]:
        figures, norm = self.state.metrics(xp), self.state.norm_before
        if isinstance(weights := self.state.rule_state, UpdateRatioState):
            figures["ratio"] = norm / xp.where(norm == 0, 1, weights.floored_norm)
        return figures


class Monitor(NamedTuple):
    state: MonitorState
    journal: JournalState | None

    def metrics(self, xp: Any) -> dict[str, Any]:
        return self.state.metrics(xp)


class Clipper(NamedTuple):
    state: ClipState

    def metrics(self, xp: Any) -> dict[str, Any]:
        return self.state.metrics(xp)


Part = Monitor | Guard | Clipper | Cap | BrakeState | RewindState
_STATES = (StepState, SkipState, GuardState, ClipState, MonitorState, JournalState)
_MARKERS = {KINDS[x].marker for x in (*_STATES[1:], BrakeState, RewindState)}
_DEFAULT_NAMES = {Monitor: "monitor", Guard: "skip", Clipper: "clip", Cap: "update"}


def find(tree: Any) -> list[Part]:
    """In the order of the tree, and within a step, of its stages."""
    found: list[Part] = []
    for path, node in flatten(
        tree, lambda x: isinstance(x, (*_STATES, Part, format_1.Accumulator))
    ):
        if isinstance(node, StepState):
            found += _of_step(node)
        elif isinstance(node, SkipState | GuardState):
            guard = node.guard_state if isinstance(node, SkipState) else node
            found += [Guard(guard, None, None), *find(getattr(node, "inner_state", None))]
        elif isinstance(node, ClipState):
            found.append(_of_clipper(node))
        elif isinstance(node, MonitorState):
            found.append(Monitor(node, None))
        elif isinstance(node, JournalState):
            found.append(Monitor(node.monitor_state, node._replace(monitor_state=None)))
        elif isinstance(node, Part):
            found.append(node)
        elif isinstance(node, format_1.Accumulator):
            raise TypeError("`opt_state` is from 0.3.0 or earlier. Pass it to oc.upgrade_state.")
        elif _MARKERS.intersection(path[-2:]):
            raise TypeError(
                "`opt_state` holds a clipper's arrays without its names. Pass the state itself "
                "(optimizer.opt_state in NNX), and restore checkpoints into tx.init(params)."
            )
    return unboxed([x._replace(snapshot=None) if isinstance(x, RewindState) else x for x in found])


def _of_step(state: StepState) -> list[Part]:
    window = state.accumulator_state and state.accumulator_state._replace(acc_grads=None)
    parts = [
        state.monitor_state and Monitor(state.monitor_state, state.journal_state),
        Guard(state.guard_state, window, state.last),
        *find((state.clip_state, state.opt_state)),
        state.brake_state,
        state.cap_state and Cap(_of_clipper(state.cap_state).state),
        state.rewind_state,
    ]
    is_nameless = not state.guard_state.prefix and state.stored_names is not None
    names = decode_names(state.stored_names) if is_nameless else {}
    return [_named(x, names) if names else x for x in parts if x]


def _of_clipper(state: ClipState) -> Clipper | Cap:
    """Of a rule's history, only the cap's is read, and a window's latest norms by a log."""
    history = state.rule_state
    if isinstance(history, UpdateRatioState):
        return Cap(state)
    if isinstance(history := unboxed(history), Window):
        return Clipper(
            state._replace(rule_state=history._replace(recent=history.recent[..., :RECENT]))
        )
    return Clipper(state._replace(rule_state=None))


def for_metrics(part: Part) -> Part:
    """Without the histories, which only a report or a log reads."""
    if isinstance(part, Clipper):
        return Clipper(part.state._replace(rule_state=None))
    return part._replace(journal=None) if isinstance(part, Monitor) else part


def _named(part: Any, stored: dict[int, list[str]]) -> Any:
    """With the names that a checkpoint of arrays alone has lost: the `stored` ones, or numbers."""
    if type(part) not in _DEFAULT_NAMES or (state := part.state).prefix:
        return part
    name, *groups = stored.get(int(np.ravel(state.signature)[0]), [_DEFAULT_NAMES[type(part)]])
    state = state._replace(prefix=clip_state.store_prefix(name))
    if not isinstance(part, Guard):
        rows = np.shape(state.latest_norm if isinstance(part, Monitor) else state.norm_before)[-1]
        groups = groups or [f"{UNNAMED}{row}" for row in range(rows) if rows > 1]
        state = state._replace(groups={f"/{group}": () for group in groups if group != WHOLE})
    return part._replace(state=state)


def by_name(parts: list[Part]) -> dict[str, Part]:
    """Those that share a name get `_1`, `_2` after the first."""

    def name_of(part: Part) -> str:
        if isinstance(part, BrakeState | RewindState):
            return "brake" if isinstance(part, BrakeState) else "rewind"
        return clip_state.stored_name(part.state.prefix)

    parts = [_named(part, {}) for part in parts]
    taken, named = set(map(name_of, parts)), dict[str, Part]()
    for part in parts:
        name, copies = name_of(part), 0
        while name in named or (copies and name in taken):
            copies += 1
            name = f"{name_of(part)}_{copies}"
        named[name] = part
    return named


def group_names(part: Part) -> list[str]:
    return (
        clip_state.group_names(part.state) if isinstance(part, Monitor | Clipper | Cap) else [WHOLE]
    )


def fetch(parts: list[Part]) -> tuple[list[Part], Any]:
    """Copies, which outlive a donated state, and the module of their arrays.

    That is NumPy, after one transfer, unless the state is traced or partly on other hosts.
    """
    if all(map(is_at_hand, jax.tree.leaves(parts))):
        return jax.tree.map(np.array, jax.device_get(parts)), np
    return jax.tree.map(jnp.array, parts), jnp


def is_at_hand(leaf: Any) -> bool:
    if checks.is_traced(leaf):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
