"""The kinds of state that clipping puts in an optimizer's, and finding them there.

`metrics`, `report` and `upgrade_state` all go by `KINDS`, so a new kind of state needs one row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._base import checks
from optaxclip._base.paths import flatten, unboxed
from optaxclip._engine.clip_state import ClipState
from optaxclip._engine.counting import ClipByValueState
from optaxclip._inspect import reading
from optaxclip._inspect.reading import Reading
from optaxclip._methods.monitor import MonitorState
from optaxclip._methods.qk import QKClipState
from optaxclip._methods.spam import SpamState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.accumulate import AccumulateState, WeightedState
from optaxclip._step.judge import SkipState


class LoggingState(NamedTuple):
    logged_calls: jax.Array
    inner_state: Any


class Kind(NamedTuple):
    marker: str  # A field that no other kind has, to know it by in a checkpoint without types.
    wraps: str | None = None  # The field that holds the state of what runs inside it.
    reader: Callable[[Any, Any], Reading] | None = None
    trimmer: Callable[[Any], tuple[Any, Any]] = lambda state: (state, ())


KINDS: dict[type, Kind] = {
    ClipState: Kind("clipped_fraction", None, reading.read_clipper, reading.trim_clipper),
    ClipByValueState: Kind("clamp_steps"),
    SpamState: Kind("spam_steps"),
    QKClipState: Kind("qk_steps"),
    MonitorState: Kind("spike_factor", None, reading.read_monitor),
    SkipState: Kind("consecutive_skips", "inner_state", reading.read_guard, reading.trim_guard),
    AccumulateState: Kind("mini_step", "inner_opt_state"),  # Also the fields of optax.MultiSteps.
    LoggingState: Kind("logged_calls", "inner_state"),
    optax.ApplyIfFiniteState: Kind("total_notfinite", "inner_state"),
}
_READERS = {state: kind.reader for state, kind in KINDS.items() if kind.reader}
_BY_FIELDS = {
    frozenset(state._fields): state  # type: ignore[attr-defined]
    for state in (*_READERS, AccumulateState, WeightedState, UpdateRatioState)
}


def extract(opt_state: Any) -> list[Any]:
    """Each clipper, guard and monitor, less all that is not read. It reads as `opt_state` does."""
    markers, found = {KINDS[state].marker for state in _READERS}, []
    for path, node in flatten(opt_state, lambda x: type(x) in _READERS):
        if type(node) in _READERS:
            own, wrapped = KINDS[type(node)].trimmer(node)
            found += [unboxed(own), *extract(wrapped)]
        elif markers.intersection(path[-2:]):
            raise TypeError(
                "`opt_state` holds a clipper's arrays without its names. Pass the state itself "
                "(optimizer.opt_state in NNX), and restore checkpoints into tx.init(params)."
            )
    return found


def revive(tree: Any) -> Any:
    """Gives our states their types back, in a checkpoint that was restored without a target."""

    def is_ours(node: Any) -> bool:
        return isinstance(node, dict) and frozenset(node) in _BY_FIELDS

    def typed(node: Any) -> Any:
        if not is_ours(node):
            return node
        return _BY_FIELDS[frozenset(node)](**{key: revive(node[key]) for key in node})

    return jax.tree.map(typed, tree, is_leaf=is_ours)


def read(opt_state: Any) -> list[Reading]:
    """A reading of each, in the order of the tree and under names that differ.

    They hold NumPy arrays, fetched together, unless the state is traced or partly on other hosts.
    """
    states = extract(opt_state)
    xp: Any = np if all(map(_is_at_hand, jax.tree.leaves(states))) else jnp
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


def _is_at_hand(leaf: Any) -> bool:
    if checks.is_traced(leaf):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
