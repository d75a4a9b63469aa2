"""A norm for each unit: the weights that feed one output. Each leaf or layer is a group."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import mesh
from optaxclip._arrays.norms import Norm, measure, pool
from optaxclip._arrays.rescale import Factors, Verdict
from optaxclip._arrays.routing import GroupRouting, Reduction, UnitRouting
from optaxclip._base.dtypes import as_float
from optaxclip._engine.clip_state import Outcome
from optaxclip._engine.options import Options
from optaxclip._engine.view import Scope, View
from optaxclip._plan.units import UnitAxes


def each_unit(axes: UnitAxes) -> Scope:
    return Scope(functools.partial(UnitView, axes), check=axes.reductions, has_limit=False)


class UnitView(View):
    """The leaves whose units have one shape form a batch."""

    def __init__(self, axes: UnitAxes, options: Options, updates: Any, params: Any, extra: Any):
        super().__init__(options, updates, params)
        self.axes, self.idle = axes, not self.plan.groups

    @functools.cached_property
    def weights(self) -> list[jax.Array]:
        return self.plan.take_params(self.params, self.grads)

    @functools.cached_property
    def routing(self) -> UnitRouting:
        return self.axes.routing(self.plan, self.grads, self.weights)

    @functools.cached_property
    def param_norms(self) -> list[Norm]:
        return measure(self.weights, self.routing, self.options.p)

    def param_norm(self, batch: int) -> jax.Array:
        return as_float(self.param_norms[batch].value)

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        return _expand(by_group, self.routing, self.plan.routing)

    def rescale(self, factors: list[Factors]) -> list[jax.Array]:
        return self.plan.routing.restore_left_out(super().rescale(factors), self.grads)

    def summarize(self, verdicts: list[Verdict]) -> Outcome:
        options, routings = self.options, (self.routing, self.plan.routing)
        return _summarize(verdicts, *routings, options.p, options.zero_nonfinite)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _expand(by_group: jax.Array, units: UnitRouting, groups: GroupRouting) -> list[jax.Array]:
    by_leaf = zip(groups.spread(by_group, 1), groups.slots, strict=True)
    return units.stack([lax.broadcast_to_rank(x, slot.rank) for x, slot in by_leaf])


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _summarize(
    verdicts: list[Verdict], units: UnitRouting, groups: GroupRouting, p: float, zeroed: bool
) -> Outcome:
    figures = []
    for batch, verdict in zip(units.batches, lax.stop_gradient(verdicts), strict=True):
        unit, leaf = units.reductions[batch[0]], groups.reductions[batch[0]]
        between_units = Reduction(
            tuple(axis + 1 for axis in leaf.axes),
            tuple(axis for axis in leaf.across if axis not in unit.across),
        )
        figures.append(_by_leaf(verdict, between_units, p, zeroed))
    by_leaf = units.spread_results(figures)
    ((before, after, spoiled, clipped, *finite),) = groups.collect(
        by_leaf, lambda rows: [row[:, 0] for row in rows]
    )
    return Outcome(before, after, None, spoiled == 0, clipped, finite[0] > 0 if zeroed else None)


def _by_leaf(verdict: Verdict, over: Reduction, p: float, zeroed: bool) -> list[jax.Array]:
    """Each leaf's norm before and after, and the shares of its units spoiled and clipped.

    Units that were `zeroed` are left out, unless all were. The share of the others then comes last.
    """

    def share(flags: jax.Array) -> jax.Array:
        count = max(math.prod(flags.shape[axis] for axis in over.axes), 1)
        return mesh.pmean(as_float(flags).sum(over.axes, keepdims=True) / count, over.across)

    norm, clipped, rest = verdict.norm, share(verdict.clipped), []
    if zeroed:
        rest = [finite := share(verdict.finite)]
        norm = norm._replace(mantissa=jnp.where(verdict.finite | (finite == 0), norm.mantissa, 0))
        clipped /= jnp.where(finite > 0, finite, 1)
    before, after = pool(norm, over, p), pool(Norm.of(verdict.norm_after), over, p)
    return [before.value, after.value, share(~verdict.finite), clipped, *rest]
