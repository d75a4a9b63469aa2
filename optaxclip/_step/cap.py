"""The cap of `stabilize`: a limit on the update, in proportion to the weights."""

import dataclasses
from typing import Any

from optaxclip._clip.driver import Clipped, Clipper
from optaxclip._clip.measured import Measured
from optaxclip._methods.fixed import clip_by_global_norm
from optaxclip._methods.update_ratio import clip_by_update_ratio
from optaxclip._tree import checks

# Smaller models, such as adapters, must move far for their size. See docs/stabilize.md.
_MIN_PARAM_NORM = 30.0
# Under the brake the cap is only a backstop, and a tighter one holds Muon back.
_CHANGE, _BRAKED_CHANGE = 0.005, 0.02


@dataclasses.dataclass(frozen=True)
class Cap:
    """Even with no limit, it measures the update, and zeroes one that is not finite."""

    clipper: Clipper
    has_limit: bool

    def apply(self, state: Any, updates: Measured, params: Any) -> Clipped:
        if params is None and self.has_limit:
            raise ValueError(
                "stabilize caps each update by the size of the weights, so call "
                "update(grads, state, params). If your loop cannot pass them, turn the cap off: "
                "stabilize(optimizer, max_change=None)."
            )
        return self.clipper.clip(self.clipper.view(updates, params, {}), state, {})


def choose_cap(max_change: Any, *, braked: bool, **shared: Any) -> Cap:
    shared["nonfinite"] = "zero"
    if max_change is None:
        return Cap(clip_by_global_norm(None, name="update", **shared), has_limit=False)
    if isinstance(max_change, str):
        checks.choice(max_change, "max_change", ["auto"])
        max_change = _BRAKED_CHANGE if braked else _CHANGE
    if not callable(max_change):
        checks.ratio(max_change, "max_change")
    shared |= {"min_param_norm": _MIN_PARAM_NORM, "allow_growth": True}
    return Cap(clip_by_update_ratio(max_change, **shared), has_limit=True)
