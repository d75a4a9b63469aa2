"""The step's clipper, and what the guard and the brake need to know of its result.

One of this package's norm clippers shares its sums, so nothing needs another pass. Any other
clipper's result is measured afresh.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.driver import Clipped, Clipper, View
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._clip.measured import Measured
from optaxclip._methods.qk import QKClipState
from optaxclip._step.batch import Batch
from optaxclip._step.brake import LayerNorms
from optaxclip._step.guard import square_overflows
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options


@dataclasses.dataclass(frozen=True)
class Clip:
    clipper: optax.GradientTransformationExtraArgs
    options: Options  # The step's.

    def init(self, params: Any) -> Any:
        state = self.clipper.init(params)
        if QKClipState in map(type, jax.tree.leaves(state, lambda x: type(x) is QKClipState)):
            raise TypeError(
                "`clipper` holds qk_clip, which acts on updates and not on gradients. Put it after "
                "the optimizer: with_clipping(optax.chain(optimizer, oc.qk_clip()), clipper)."
            )
        return state

    def measure(self, batch: Batch) -> View | None:
        """Call it before anything else asks for a norm, which can then reuse the sums by layer."""
        if isinstance(self.clipper, Clipper):
            return self.clipper.view(batch.grads, batch.params, batch.extra)
        return None

    def apply(self, state: Any, batch: Batch, view: View | None) -> Clipped:
        """Its `grads` are None if the clipper left them alone, as one that only watches does."""
        tree = batch.grads.tree
        if view:
            clipped = self.clipper.clip(view, state, batch.extra)
        else:
            clipped = Clipped(*self.clipper.update(tree, state, batch.params, **batch.extra))
        return clipped._replace(grads=None) if clipped.grads is tree else clipped

    def overflows(self, batch: Batch, view: View | None, clipped: Clipped) -> jax.Array:
        """Whether the result is not finite, or too large for the optimizer to square."""
        plan = batch.plan
        if clipped.grads is None:
            norm = batch.norm
        elif view and clipped.outcome and view.tells_of(plan):
            rest = batch.grads.norm(plan.only(i for i in plan.groups if i not in view.plan.groups))
            norms = jnp.append(as_float(clipped.outcome.norm_after), as_float(rest))
            norm = jnp.linalg.norm(lax.stop_gradient(norms))
        else:
            norm = Measured(clipped.grads).norm(self.options.plan(clipped.grads))
        return square_overflows(norm, plan.chosen)

    def layer_norms(self, batch: Batch, view: View | None, clipped: Clipped) -> LayerNorms:
        """Of the result. Stacks are cut into layers as the clipper has them."""
        stacks = view.plan if view and view.splits_as(batch.plan) else None
        if clipped.grads is None:
            return LayerNorms.of(batch.grads, batch.plan, stacks)
        if view and stacks and view.scales_whole and clipped.outcome:
            given = LayerNorms.of(batch.grads, batch.plan, stacks)
            return given._replace(norms=view.shrink(given.norms, given.layers, clipped.outcome))
        return LayerNorms.of(Measured(clipped.grads), self.options.plan(clipped.grads), stacks)


def for_optimizer(batch: Batch, clipped: Clipped) -> Any:
    """The clipped gradients, with the excluded leaves as they came."""
    tree = batch.grads.tree if clipped.grads is None else clipped.grads
    return batch.plan.left_out.copy(batch.grads.given, tree)


def is_clipper_state(state: Any) -> bool:
    return isinstance(state, ClipState | ClipByValueState)
