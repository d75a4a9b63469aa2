"""Limits that apply leaf by leaf, for the methods that take no norms and so need no driver."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._arrays.clamp import clamp
from optaxclip._engine.options import Options
from optaxclip._plan.grouping import LEAF
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.plan import Plan


class Bounds:
    """The checked upper limit, and for value clipping perhaps a lower one."""

    def __init__(self, upper: Limit, min_value: LimitLike, options: Options):
        self.limits = [upper]
        if min_value is not None:
            self.limits.append(Limit(min_value, "min_value", signed=True))
        by_leaf = any(limit.patterns is not None for limit in self.limits)
        self._options = dataclasses.replace(options, per=LEAF) if by_leaf else options
        if not by_leaf:
            _require_ordered([limit.values[0] for limit in self.limits])

    def check(self, tree: Any) -> Plan:
        plan = self._options.grouping.plan(tree)
        if len(self.limits) > 1 and any(np.dtype(x.dtype).kind == "c" for x in plan.chosen):
            raise ValueError(
                "`min_value` has no meaning for complex leaves, whose modulus is bounded. Leave "
                "it out, or exclude them."
            )
        if self._options.per is LEAF and plan.groups:
            columns = [[x.values[i] for i in x.choose(plan.names)] for x in self.limits]
            for bounds in zip(*columns, strict=True):
                _require_ordered(list(bounds))
        return plan

    def by_leaf(self, plan: Plan, leaves: list[jax.Array], step: Any) -> list[list[jax.Array]]:
        """Each limit's value for each of the selected `leaves`, shaped to broadcast against it."""
        return [_by_leaf(limit, plan, leaves, step) for limit in self.limits]

    def clamp(self, tree: Any, step: jax.Array | None) -> Any:
        plan = self.check(tree)
        leaves = plan.take(tree, measured=False)
        uppers, *rest = self.by_leaf(plan, leaves, step)
        lowers = rest[0] if rest else [None] * len(leaves)
        clamped = [
            clamp(*args, self._options.zero_nonfinite)
            for args in zip(leaves, lowers, uppers, strict=True)
        ]
        return plan.put_layers(tree, clamped)


def _require_ordered(bounds: list[Any]) -> None:
    known = [bound for bound in bounds if isinstance(bound, np.ndarray)]
    if len(known) == 2 and np.any(known[1] > known[0]):
        raise ValueError(f"`min_value` {known[1]} is above `max_value` {known[0]}. Swap them.")


def _by_leaf(limit: Limit, plan: Plan, leaves: list[jax.Array], step: Any) -> list[jax.Array]:
    if not leaves:
        return []
    if limit.patterns is not None:
        return plan.routing.spread(limit.per_group(plan, step), 0)
    (bound,) = limit.at(step)
    if bound.size == 1:
        return [jnp.reshape(bound, ())] * len(leaves)
    try:
        return [jnp.broadcast_to(bound, leaf.shape) for leaf in leaves]
    except ValueError as error:
        raise ValueError(
            f"`{limit.argument}` has shape {bound.shape}, which does not broadcast to every leaf. "
            "Give one number, or a dict of numbers."
        ) from error
