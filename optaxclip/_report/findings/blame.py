"""Which of the groups that a fault reached is its likeliest source, by their names."""

import bisect
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from optaxclip._step.journal import SPIKE

_ALIKE = 30  # If all groups rose, and none by this many times more than most, none is the source.

_Layer = tuple[str, int]  # What stands before a number in a name, and the number.


def _layers(name: str) -> list[_Layer]:
    return [(name[: number.start()], int(number[0])) for number in re.finditer("[0-9]+", name)]


def likeliest_first(
    affected: Sequence[str], sound: Iterable[str], *, wholly: bool = False
) -> list[str]:
    """Sorts `affected`. Where no sound layer tells, higher numbers come first and no number last.

    With `wholly`, a layer counts as sound if any of its groups is, and otherwise only if all are.
    """
    clear = {layer for name in sound for layer in _layers(name)}
    if not wholly:
        clear -= {layer for name in affected for layer in _layers(name)}
    numbers: dict[str, list[int]] = {}
    for family, number in sorted(clear):
        numbers.setdefault(family, []).append(number)

    def distance(family: str, number: int) -> float:
        at = bisect.bisect(own := numbers.get(family, []), number)
        nearest = min((abs(number - x) for x in own[max(at - 1, 0) : at + 1]), default=math.inf)
        return nearest or 1.5  # A layer that is partly sound comes after its neighbours.

    def rank(name: str) -> list[tuple[float, int]]:
        return [(distance(*layer), -layer[1]) for layer in _layers(name)] + [(math.inf, 1)]

    return sorted(affected, key=rank)


def source_of_spike(
    groups: list[str], factors: np.ndarray, alive: np.ndarray
) -> tuple[list[str], bool]:
    """The groups that spiked at one call, the likeliest source first; and whether there is one."""
    order = np.argsort(-factors, kind="stable")
    near, high = factors >= factors.max() / 4, factors >= SPIKE
    alike, rose = near & high, near | high
    worst, lesser = ([groups[i] for i in order if mask[i]] for mask in (alike, rose & ~alike))
    if sound := [groups[index] for index in np.flatnonzero(~rose & alive)]:
        return likeliest_first(worst, sound) + lesser, True
    return worst + lesser, rose.sum() == 1 or factors.max() / _ALIKE > np.median(factors[rose])
