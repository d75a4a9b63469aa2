"""The cap of `stabilize`: a limit on the update, in proportion to the weights that it moves."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._clip.driver import Clipped, Clipper, Scope, View, clipper
from optaxclip._clip.measured import Measured
from optaxclip._clip.rule import FIXED, Measurement, Rule
from optaxclip._methods.update_ratio import UpdateRatioState, ratio_limit
from optaxclip._norms.norms import measure, vector_norm
from optaxclip._norms.routing import GroupRouting
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options

# Smaller models, such as adapters, must move far for their size. See docs/rules.md.
_MIN_PARAM_NORM = 30.0
# A tuned Muon needs the loose cap, and a rate that is too high the tight one.
_LOOSE, _TIGHT, _STEEPNESS = 0.02, 0.005, 3
# Steps for which it stays loose under the brake. A new head or adapter must move by its own norm.
_GRACE = 50


class TighteningState(NamedTuple):
    """That of the rule of `max_change="auto"`. Every field starts at zero."""

    ratio_state: UpdateRatioState  # What a fixed cap keeps.
    peak_ratio: jax.Array  # The largest update so far, over the weights.


@dataclasses.dataclass(frozen=True)
class Cap:
    """Even with no limit, it measures the update, and zeroes one that is not finite."""

    clipper: Clipper
    has_limit: bool
    is_asked_for: bool = False  # Whether the user chose that limit.

    def apply(self, state: Any, updates: Measured, params: Any, is_braked: Any) -> Clipped:
        if params is None and self.has_limit:
            raise ValueError(
                "stabilize caps each update by the size of the weights, so call "
                "update(grads, state, params). If your loop cannot pass them, turn the cap off: "
                "stabilize(optimizer, max_change=None)."
            )
        view = self.clipper.view(updates, params, {})
        return self.clipper.clip(view, state, {"is_braked": is_braked})


def choose_cap(max_change: Any, **shared: Any) -> Cap:
    options = Options(nonfinite="zero", name="update", **shared)
    if max_change is None:
        return Cap(clipper(FIXED, options, max_norm=None), has_limit=False)
    scope = Scope(_Moved.of)
    if isinstance(max_change, str):
        checks.choice(max_change, "max_change", ["auto"])
        return Cap(clipper(Rule(_loose, _tightening), options, scope), has_limit=True)
    if not callable(max_change):
        checks.ratio(max_change, "max_change")
    rule = Rule(UpdateRatioState.zeros, _fixed)
    return Cap(
        clipper(rule, options, scope, max_change=max_change), has_limit=True, is_asked_for=True
    )


def latest_norms(rule_state: Any) -> Any:
    """The `UpdateRatioState` of any cap. Any other rule's state is returned as it is."""
    return rule_state.ratio_state if isinstance(rule_state, TighteningState) else rule_state


class _Moved(View):
    """Its weights are the finite layers whose update is not zero: no frozen base, and no mask."""

    @classmethod
    def of(cls, options: Options, updates: Measured, params: Any, extra: Any) -> View:
        return cls(options, options.plan(updates.tree), updates, params)

    def param_norm(self, batch: int) -> jax.Array:
        layers = self.plan.by_layer(self.plan)
        weights = self.plan.take_params(self.params, self.leaves)
        (norms,) = measure(weights, GroupRouting.of(layers), 2.0)
        is_moved = self.grads.norms(layers, 2.0).mantissa != 0
        return as_float(vector_norm(jnp.where(is_moved, norms.bounded, 0)))[None]


def _fixed(m: Measurement, last: Any, max_change: jax.Array) -> tuple[jax.Array, Any]:
    return ratio_limit(m.norm, m.param_norm, last, max_change, _MIN_PARAM_NORM, True)


def _loose(groups: int) -> TighteningState:
    return TighteningState(UpdateRatioState.zeros(groups), jnp.zeros(groups, float))


def _tightening(m: Measurement, last: TighteningState) -> tuple[jax.Array, TighteningState]:
    """The more the optimizer has asked for beyond the loose cap, the less it gets."""
    weights = m.param_norm
    asked = lax.stop_gradient(m.norm / jnp.maximum(weights, _MIN_PARAM_NORM))
    peak = jnp.maximum(as_float(last.peak_ratio), asked)
    ratio = jnp.maximum(_LOOSE * (_LOOSE / jnp.maximum(peak, _LOOSE)) ** _STEEPNESS, _TIGHT)
    ratio = jnp.where(m.extra["is_braked"] & (m.step < _GRACE), _LOOSE, ratio)
    limit, norms = ratio_limit(m.norm, weights, last.ratio_state, ratio, _MIN_PARAM_NORM, True)
    return limit, TighteningState(norms, peak)
