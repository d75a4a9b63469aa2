"""The step's clipper, and what the guard and the brake need to know of its result.

One of this package's norm clippers shares its sums, so nothing needs another pass. Any other
clipper's result is measured afresh.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.driver import Clipped, Clipper, View
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._clip.measured import Measured
from optaxclip._methods.qk import QKClipState
from optaxclip._norms.norms import vector_norm
from optaxclip._step.batch import Batch
from optaxclip._step.conditional import tentatively
from optaxclip._step.guard import square_overflows
from optaxclip._step.risk import LayerNorms
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options
from optaxclip._tree.paths import instances

CLIPPER_STATES = ClipState | ClipByValueState


class ClippedBatch(NamedTuple):
    grads: Any  # For the optimizer, so with the excluded leaves as they came.
    clip_state: Any
    before: Any  # This and the next are the clipper's own norms, or zero if it takes none.
    after: Any
    layer_norms: Any  # For a brake, or else None.


@dataclasses.dataclass(frozen=True)
class Clip:
    clipper: optax.GradientTransformationExtraArgs
    options: Options  # The step's.

    def init(self, params: Any) -> Any:
        if instances(state := self.clipper.init(params), QKClipState):
            raise TypeError(
                "`clipper` holds qk_clip, which acts on updates and not on gradients. Put it after "
                "the optimizer: with_clipping(optax.chain(optimizer, oc.qk_clip()), clipper)."
            )
        return state

    def measure(self, batch: Batch) -> View | None:
        """Call it before `batch.norm`, which can then reuse the clipper's sums by layer."""
        if not isinstance(self.clipper, Clipper):
            return None
        view = self.clipper.view(batch.grads, batch.params, batch.extra)
        view.loss = batch.loss
        return view

    def attempt(
        self, state: Any, batch: Batch, view: View | None, allowed: jax.Array, *, for_brake: bool
    ) -> tuple[jax.Array, ClippedBatch]:
        """Whether to step: if that is `allowed`, and the optimizer can square the result."""
        given, plan = batch.grads, batch.plan
        stacks = view.plan if view and view.splits_as(plan) else None
        unchanged = False  # Whether the clipper returns its very input, as one that watches does.

        def clip() -> tuple[jax.Array, Clipped]:
            nonlocal unchanged
            if view:
                done = self.clipper.clip(view, state, batch.extra)
            else:
                done = Clipped(*self.clipper.update(given.tree, state, batch.params, **batch.extra))
            if unchanged := done.grads is given.tree:
                norm = batch.norm()
            elif view and done.outcome and view.tells_of(plan):
                rest = given.norm(plan.only(i for i in plan.groups if i not in view.plan.groups))
                norms = jnp.append(as_float(done.outcome.norm_after), as_float(rest))
                norm = jnp.linalg.norm(lax.stop_gradient(norms))
            else:
                norm = Measured(done.grads).norm(self.options.plan(done.grads))
            return allowed & ~square_overflows(norm, plan.chosen), done

        def layer_norms() -> LayerNorms:
            if unchanged:
                return LayerNorms.of(given, plan, stacks)
            if view and stacks and view.scales_whole and outcome:
                whole = LayerNorms.of(given, plan, stacks)
                return whole._replace(norms=view.shrink(whole.norms, whole.layers, outcome))
            return LayerNorms.of(Measured(grads), self.options.plan(grads), stacks)

        go, (grads, new_state, outcome) = tentatively(clip)
        before, after = map(vector_norm, outcome[:2]) if outcome else (0.0, 0.0)
        handed = plan.left_out.copy(given.given, grads)
        by_layer = layer_norms() if for_brake else None
        return go, ClippedBatch(handed, new_state, before, after, by_layer)
