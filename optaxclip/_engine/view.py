"""One call's gradients as the driver sees them: cut into the pieces that each get a norm."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from optaxclip._arrays.norms import Norm, measure
from optaxclip._arrays.rescale import Verdict, rescale
from optaxclip._arrays.units import Routing
from optaxclip._base.dtypes import as_float
from optaxclip._engine.clip_state import Outcome
from optaxclip._engine.options import Options
from optaxclip._engine.source import Source
from optaxclip._plan.plan import Plan


class View:
    """Here the pieces are the groups. `UnitView` and `ExampleView` cut each group further.

    Lists of norms, limits, factors and verdicts have one array for each batch of pieces. All the
    groups are one batch.
    """

    idle = False  # Whether this call leaves the state as it is.

    def __init__(self, options: Options, updates: Any, params: Any, extra: Any = None):
        self.options, self.updates, self.params = options, updates, params
        self.plan = self.make_plan()

    def make_plan(self) -> Plan:
        return self.options.grouping.plan(self.updates)

    @functools.cached_property
    def grads(self) -> list[jax.Array]:
        return self.plan.take(self.updates)

    @functools.cached_property
    def routing(self) -> Routing:
        return self.plan.routing

    def measure(self, source: Source, **limits: jax.Array) -> list[Norm]:
        measured = functools.partial(
            measure, routing=self.routing, p=self.options.p, floor=self.floor(**limits)
        )
        return source.shrunk(self.plan, self.routing.reductions).norms(self.plan, measured)

    def floor(self, **limits: jax.Array) -> ArrayLike:
        """A norm below which no unit is clipped, under the groups' `limits`. This view has none."""
        return math.inf

    def param_norm(self, batch: int) -> jax.Array:
        """Not cached: a rule may read it inside a branch, and again outside."""
        weights = self.plan.take_params(self.params, self.grads)
        return as_float(measure(weights, self.routing, self.options.p)[batch].value)

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        """A value for each group, shaped to broadcast against the norms."""
        return [by_group]

    def rescale(self, factors: list[jax.Array]) -> list[jax.Array]:
        return rescale(self.grads, factors, self.routing, self.options.zero_nonfinite)

    def finish(self, clipped: list[jax.Array]) -> Any:
        """The tree that `update` returns."""
        return self.plan.put(self.updates, clipped)

    def summarize(self, verdicts: list[Verdict]) -> Outcome:
        (v,) = verdicts
        return Outcome(v.norm.value, v.norm_after, v.limit, v.finite, v.clipped)


class Scope(NamedTuple):
    """A kind of piece: how to view a call, and what `init` must know before there is one."""

    view: Callable[[Options, Any, Any, Any], View]  # Of the updates, `params` and the keywords.
    check: Callable[[Plan], object] = lambda plan: None
    has_limit: bool = True  # Whether a group has one limit to report.
    averages: bool = False  # Whether a group reports the mean of its pieces' norms.


EACH_GROUP = Scope(View)
