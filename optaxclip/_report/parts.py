"""Finding the states that keep figures, in any tree, and fetching them without the large arrays."""

import dataclasses
from typing import Any, Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.windows import Window
from optaxclip._methods.median import recent_norms
from optaxclip._methods.signal import SignalState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.batch import StepInfo
from optaxclip._step.brake import BrakeState
from optaxclip._step.cap import latest_norms
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.journal import RECENT, JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.snapshot import RewindState
from optaxclip._step.state import StepState, decode_names
from optaxclip._stored import format_1
from optaxclip._stored.kinds import KINDS
from optaxclip._tree import checks
from optaxclip._tree.paths import Path, flatten, unboxed
from optaxclip._tree.plan import WHOLE

Role = Literal["monitor", "guard", "clipper", "brake", "cap", "rewind"]
S = TypeVar("S")

UNNAMED = "group "  # Before the number of a row whose name is lost.
_DEFAULT_NAMES = {"guard": "skip", "clipper": "clip", "cap": "update"}  # Otherwise, the role.
_ROLES: dict[type, Role] = {MonitorState: "monitor", GuardState: "guard", SkipState: "guard"}
_ROLES |= {ClipState: "clipper", BrakeState: "brake", RewindState: "rewind"}
_MARKERS = {KINDS[state].marker for state in _ROLES}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part(Generic[S]):
    """One stage's state, with those that are read together with it."""

    role: Role = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})
    groups: tuple[str, ...] = dataclasses.field(metadata={"static": True})  # Of its rows.
    owner: Path = dataclasses.field(metadata={"static": True})  # Its place, or its step's.
    is_in_step: bool = dataclasses.field(metadata={"static": True})
    state: S
    journal_state: JournalState | None = None  # Of a monitor.
    accumulator_state: AccumulatorState | None = None  # This and the next are of a step's guard.
    last: StepInfo | None = None
    signal_state: SignalState | None = None  # Of a median clip, without its recent norms.

    def where(self, mask: Any) -> list[str]:
        return [self.groups[index] for index in np.flatnonzero(mask)]


def find(tree: Any) -> list[Part[Any]]:
    """In the order of the tree, and of a step's stages. A shared name gets `_1`, `_2`."""
    found = _find(tree, {})
    taken, named = {part.name for part in found}, dict[str, Part[Any]]()
    for part in found:
        name, copies = part.name, 0
        while name in named or (copies and name in taken):
            copies += 1
            name = f"{part.name}_{copies}"
        named[name] = dataclasses.replace(part, name=name)
    return list(named.values())


def _find(tree: Any, names: dict[int, list[str]]) -> list[Part[Any]]:
    found, kinds = [], (StepState, JournalState, *_ROLES, format_1.AccumulateState, Part)
    for path, node in flatten(tree, lambda x: isinstance(x, kinds)):
        if isinstance(node, StepState):
            found += [dataclasses.replace(x, owner=path, is_in_step=True) for x in _of_step(node)]
        elif isinstance(node, JournalState):
            journal = node._replace(monitor_state=None)
            found.append(_part("monitor", node.monitor_state, names, path, journal_state=journal))
        elif role := _ROLES.get(type(node)):
            inner = _find({(*path, "inner_state"): getattr(node, "inner_state", None)}, names)
            found += [_part(role, node, names, path), *inner]
        elif isinstance(node, Part):
            found.append(node)
        elif isinstance(node, format_1.AccumulateState):
            raise TypeError("`opt_state` is from 0.3.0 or earlier. Pass it to oc.upgrade_state.")
        elif _MARKERS.intersection(path[-2:]):
            raise TypeError(
                "`opt_state` holds a clipper's arrays without its names. Pass the state itself "
                "(optimizer.opt_state in NNX), and restore checkpoints into tx.init(params)."
            )
    return found


def _of_step(state: StepState) -> list[Part[Any]]:
    is_nameless = not state.guard_state.prefix and state.stored_names is not None
    names = decode_names(state.stored_names) if is_nameless else {}

    def each(role: Role, stage: Any, **beside: Any) -> list[Part[Any]]:
        return [_part(role, stage, names, (), **beside)] if stage else []

    window = state.accumulator_state and state.accumulator_state._replace(acc_grads=None)
    return [
        *each("monitor", state.monitor_state, journal_state=state.journal_state),
        *each("guard", state.guard_state, accumulator_state=window, last=state.last),
        *_find((state.clip_state, state.opt_state, state.brake_state), names),
        *each("cap", state.cap_state),
        *each("rewind", state.rewind_state),
    ]


def _part(
    role: Role, state: Any, names: dict[int, list[str]], place: Path, **beside: Any
) -> Part[Any]:
    """A checkpoint of arrays alone has lost the names. If `names` lacks them, rows get numbers."""
    if isinstance(state, SkipState):
        state = state.guard_state
    elif isinstance(state, RewindState):
        state = state._replace(snapshot=None)
    elif isinstance(state, ClipState):  # Of a history, only a cap's is read, and the latest norms.
        if isinstance(state.rule_state, SignalState):
            beside["signal_state"] = SignalState._make([None, *state.rule_state[1:]])
        if isinstance(history := latest_norms(recent_norms(state.rule_state)), UpdateRatioState):
            role, state = "cap", state._replace(rule_state=history)
        elif isinstance(history, Window):
            state = state._replace(rule_state=unboxed(history.recent)[..., :RECENT])
        else:
            state = state._replace(rule_state=None)
    state, beside = unboxed((state, beside))
    name, groups = _DEFAULT_NAMES.get(role, role), [WHOLE]
    if getattr(state, "prefix", None):
        name = clip_state.stored_name(state.prefix)
        groups = groups if role == "guard" else clip_state.group_names(state)
    elif role not in ("brake", "rewind"):
        name, *stored = names.get(int(np.ravel(state.signature)[0]), [name])
        norms = getattr(state, "norm_before", getattr(state, "latest_norm", [0]))
        numbered = [f"{UNNAMED}{row}" for row in range(np.shape(norms)[-1])]
        groups = stored or (numbered if len(numbered) > 1 else groups)
    return Part(role, name, tuple(groups), place, False, state, **beside)


def fetch(parts: list[Part[Any]]) -> tuple[list[Part[Any]], Any]:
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
