"""The kinds of state that clipping puts in an optimizer's, and finding them there.

`metrics` and `upgrade_state` both go by `KINDS`, so a new kind of state needs one row.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import optax

from optaxclip._base.paths import flatten
from optaxclip._engine.clip_state import ClipState
from optaxclip._inspect.reading import Reading, read_clipper, read_guard
from optaxclip._methods.value import ClipByValueState
from optaxclip._step.accumulate import AccumulateState
from optaxclip._step.judge import SkipState


class Kind(NamedTuple):
    marker: str  # A field that no other kind has, to know it by in a checkpoint without types.
    wraps: str | None = None  # The field that holds the state of what runs inside it.
    reader: Callable[[Any], tuple[Reading, Any]] | None = None


KINDS: dict[type, Kind] = {
    ClipState: Kind("clipped_fraction", reader=read_clipper),
    ClipByValueState: Kind("clamp_steps"),
    SkipState: Kind("consecutive_skips", "inner_state", read_guard),
    AccumulateState: Kind("mini_step", "inner_opt_state"),  # Also the fields of optax.MultiSteps.
    optax.ApplyIfFiniteState: Kind("total_notfinite", "inner_state"),
}


def read(opt_state: Any) -> list[Reading]:
    """A reading of each clipper and guard, in the order of the tree, under names that differ."""
    found = list(_find(opt_state))
    taken = {reading.name for reading in found}
    named: dict[str, Reading] = {}
    for reading in found:
        name, copies = reading.name, 0
        while name in named or (copies and name in taken):
            copies += 1
            name = f"{reading.name}_{copies}"
        named[name] = reading._replace(name=name)
    return list(named.values())


def _find(tree: Any) -> Iterator[Reading]:
    readers = {state: kind.reader for state, kind in KINDS.items() if kind.reader}
    for path, node in flatten(tree, lambda x: type(x) in readers):
        if type(node) in readers:
            reading, unread = readers[type(node)](node)
            yield reading
            yield from _find(unread)
        elif path[-1:] == (KINDS[ClipState].marker,):
            raise TypeError(
                "`opt_state` holds a clipper's arrays without its names. Pass the state itself "
                "(optimizer.opt_state in NNX), and restore checkpoints into tx.init(params)."
            )
