"""The form of a finding, and the words that several use."""

import enum
from collections.abc import Sequence
from typing import Literal, NamedTuple

from optaxclip._tree.paths import abridge

ENOUGH = 10  # Calls, before a share of them or a stretch of them means anything.
ABSURD = 1e6  # Times its start. No new task raises a loss or a norm so far.
MOST = 4  # Events of one kind that are told one by one.
GO_BACK = "Resume from a checkpoint that was saved before that."

Kind = Literal[
    "nonfinite",
    "stuck",
    "spike",
    "shift",
    "recurring",
    "rate",
    "loss",
    "weights",
    "moments",
    "dead",
    "limit",
    "rewind",
    "checkpoint",
]


class Harm(enum.IntEnum):
    DAMAGE = 0  # Nothing shows that the run can go on from here. Only this sends it back.
    LASTING = 1
    PASSED = 2


class Note(NamedTuple):
    """A finding, before it is worded for several runs."""

    kind: Kind
    harm: Harm
    evidence: Sequence[str]
    advice: Sequence[str]
    call: int | None = None
    groups: Sequence[str] = ()


def number(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,g}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def within(groups: Sequence[str]) -> str:
    return f" in {abridge(groups, 3)}" if any(groups) else ""
