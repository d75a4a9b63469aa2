"""A step's risk: the sum, over the layers, of the gradient's norm times the update's.

To first order, the step cannot change its batch's loss by more.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._clip.driver import Clipped, View
from optaxclip._clip.measured import Measured
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options
from optaxclip._tree.plan import Plan


class Risk:
    """Of one call. Stacks are cut into layers as the clipper's `view` has them.

    Make it outside any branch, since it may be the first to ask `grads` for some sums.
    """

    def __init__(self, options: Options, plan: Plan, grads: Measured, view: View | None):
        self._options, self._plan, self._grads = options, plan, grads
        self._view = view if view and view.splits_as(plan) else None
        self._unclipped = self._norms(grads) if not view or view.scales_whole else None

    def slopes(self, done: Clipped) -> jax.Array:
        """The clipped gradient's norms. Most clippers need no further pass to tell them."""
        if self._unclipped is not None and done.grads is self._grads.tree:
            return self._unclipped
        if self._unclipped is not None and self._view and done.outcome:
            return self._view.shrink(self._unclipped, self._layers(self._plan), done.outcome)
        return self._norms(Measured(done.grads))

    def of(self, slopes: jax.Array, updates: Measured) -> jax.Array:
        if _paths(self._options.plan(updates.tree)) != _paths(self._plan):
            raise ValueError(
                "The brake needs an update for each gradient, but `optimizer` returns another "
                "tree. Put optax.lookahead, or whatever changes the tree, outside the step."
            )
        return jnp.minimum((slopes * self._norms(updates)).sum(), jnp.finfo(slopes.dtype).max)

    def _layers(self, plan: Plan) -> Plan:
        return plan.by_layer(self._view.plan if self._view else plan)

    def _norms(self, tree: Measured) -> jax.Array:
        return as_float(tree.norms(self._layers(self._options.plan(tree.tree)), 2.0).bounded)


def _paths(plan: Plan) -> list[Any]:
    return [leaf.path for leaf in plan.chosen]
