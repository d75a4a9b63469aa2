"""A norm for each unit: the weights that feed one output. Each leaf or layer is a group."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from optaxclip._arrays import sums, xla
from optaxclip._arrays.norms import Norm, measure
from optaxclip._arrays.rescale import Verdict
from optaxclip._arrays.units import UnitRouting
from optaxclip._base.dtypes import as_float
from optaxclip._engine.clip_state import Outcome
from optaxclip._engine.options import Options
from optaxclip._engine.rule import times
from optaxclip._engine.view import Scope, View
from optaxclip._plan.units import UnitAxes


def each_unit(axes: UnitAxes, eps: ArrayLike) -> Scope:
    """`eps` is the least norm that a unit's weights are taken to have."""
    return Scope(functools.partial(UnitView, axes, eps), check=axes.reductions, has_limit=False)


class UnitView(View):
    """All units are one batch, except on a mesh, where each leaf's are."""

    def __init__(
        self, axes: UnitAxes, eps: ArrayLike, options: Options, updates: Any, params: Any, _: Any
    ):
        super().__init__(options, updates, params)
        self.axes, self.eps, self.idle = axes, as_float(eps), not self.plan.groups

    @functools.cached_property
    def weights(self) -> list[jax.Array]:
        return self.plan.take_params(self.params, self.grads)

    @functools.cached_property
    def routing(self) -> UnitRouting:
        return self.axes.routing(self.plan, self.grads, self.weights)

    @functools.cached_property
    def param_norms(self) -> list[Norm]:
        return measure(self.weights, self.routing, self.options.p, self.eps)

    def floor(self, **limits: jax.Array) -> ArrayLike:
        return times(limits["clipping"].min(), self.eps)

    def param_norm(self, batch: int) -> jax.Array:
        return as_float(self.param_norms[batch].value)

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        return self.routing.to_groups.spread(by_group, 1)

    def rescale(self, factors: list[jax.Array]) -> list[jax.Array]:
        return self.plan.routing.restore_left_out(super().rescale(factors), self.grads)

    def summarize(self, verdicts: list[Verdict]) -> Outcome:
        options = self.options
        return _summarize(verdicts, self.routing, options.p, options.zero_nonfinite)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _summarize(verdicts: list[Verdict], units: UnitRouting, p: float, zeroed: bool) -> Outcome:
    """Units that were `zeroed` are left out of their group's figures, unless all were."""
    routing, is_unit = units.to_groups, units.table.places()[1] if units.table else True
    norms, counts = [], []
    for verdict, over in zip(lax.stop_gradient(verdicts), routing.reductions, strict=True):
        norm, finite = verdict.norm.value, verdict.finite
        sizes = [norm, verdict.norm_after, *[jnp.where(finite, norm, 0)] * zeroed]
        flags = [finite & is_unit, ~finite & is_unit, verdict.clipped]
        norms.append(xla.side_by_side(sizes))
        counts.append(sums.total(as_float(xla.side_by_side(flags)), over))
    before, after, *rest = jax.vmap(lambda each: measure(each, routing, p)[0].value, -1)(norms)
    finite, spoiled, clipped = routing.collect(counts, lambda rows: rows.sum(1))[0].T
    before = jnp.where(finite > 0, rest[0], before) if zeroed else before
    share = clipped / jnp.maximum(finite, 1)
    return Outcome(before, after, None, spoiled == 0, share, finite > 0 if zeroed else None)
