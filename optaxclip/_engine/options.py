"""The options that the clippers share, checked once and passed on as one."""

import dataclasses
from typing import Any, Literal

from optaxclip._base import checks
from optaxclip._plan.grouping import GLOBAL, Grouping, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.selection import Selector

Ord = float | Literal["inf", "infinity"] | None
Nonfinite = Literal["propagate", "zero"]


@dataclasses.dataclass(eq=False)
class Options:
    """The fields are in the order of the public signatures.

    Those spell each option out, because `optax.inject_hyperparams` and `from_config` read them.
    """

    per: Per = GLOBAL
    ord: Ord = None
    stacked: Stacked = None
    include: Selector = None
    exclude: Selector = None
    nonfinite: Nonfinite = "propagate"
    specs: Any = None
    name: str = "clip"

    def __post_init__(self) -> None:
        self.grouping = Grouping(self.per, self.stacked, self.include, self.exclude, self.specs)
        self.p = checks.order(self.ord)
        checks.word(self.nonfinite, "nonfinite", Nonfinite)
        self.zero_nonfinite = self.nonfinite == "zero"
        checks.metric_name(self.name)
