"""From the clipped gradients to the updates: the optimizer, then the brake, then the cap."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.driver import Clipper
from optaxclip._clip.measured import Measured
from optaxclip._compat import xla
from optaxclip._methods.spam import SpamState
from optaxclip._step.brake import Brake, BrakeState
from optaxclip._step.guard import Moved, is_clipper_state
from optaxclip._step.journal import Taken
from optaxclip._tree import mesh
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import Options


class Mover:
    """The state is the optimizer's. With a brake or a cap, it is a tuple that goes on with theirs.

    Those two share one stored copy of the updates, and its sums.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        options: Options,
        brake: Brake | None,
        cap: Clipper | None = None,
    ):
        self.optimizer, self.options, self.brake, self.cap = optimizer, options, brake, cap

    def init(self, params: Any) -> Any:
        own = self.optimizer.init(params)
        # Swapped arguments would train, but clip the updates in place of the gradients.
        if is_clipper_state(own) or isinstance(own, SpamState):
            raise TypeError(
                "`optimizer` is a clipper. The order is with_clipping(optimizer, clipper), and "
                "stabilize takes only the optimizer."
            )
        brake = self.brake.init() if self.brake else None
        return self.join(own, brake, self.cap.init(params) if self.cap else None)

    def join(self, own: Any, brake: Any, cap: Any) -> Any:
        rest = [x for x, stage in ((brake, self.brake), (cap, self.cap)) if stage]
        return (own, *rest) if rest else own

    def split(self, state: Any) -> tuple[Any, Any, Any]:
        """The states of the optimizer, the brake and the cap, with None for what is not there."""
        brakes = isinstance(state, tuple | list) and BrakeState in map(type, state[1:2])
        if brakes != bool(self.brake):
            raise clip_state.foreign_state(f"it has {'a' if brakes else 'no'} brake")
        if not (self.brake or self.cap):
            return state, None, None
        if len(state) != 1 + brakes + bool(self.cap):
            raise clip_state.foreign_state("it is not of this step's optimizer and cap")
        return state[0], state[1] if self.brake else None, state[-1] if self.cap else None

    def update(
        self,
        grads: Any,
        states: tuple[Any, ...],
        params: Any,
        extra: dict[str, Any],
        risk_of: Callable[[Measured], jax.Array] | None,
        loss: jax.Array | None,
        tells: bool,
    ) -> Moved:
        """`states` is as `split` gives them, and `risk_of` and `loss` are for the brake.

        If it `tells`, a journal gets what the brake and the cap have measured anyway.
        """
        own, braked, capped = states
        optimizer = optax.with_extra_args_support(self.optimizer)
        updates, own = optimizer.update(grads, own, params, **extra)
        if not (self.brake or self.cap):
            return Moved(updates, own, taken=Taken() if tells else None)

        plan = self.options.plan(updates)
        stored = [xla.stored_once(x, mesh.is_on_mesh(x)) for x in plan.take(updates)]
        steps = Measured(plan.put(updates, stored))
        asked = steps
        if self.brake and risk_of:
            if self.cap:  # It asks for its sums first, so that the brake cannot change their bits.
                steps.norm(plan)
            factor, braked = self.brake.update(risk_of(steps), loss, braked)
            steps = steps.times(factor, plan)
        updates, outcome = steps.tree, None
        if self.cap:
            updates, capped, outcome = self.cap.clip(self.cap.view(steps, params, {}), capped, {})
        lost = ~outcome.finite[0] if outcome else None
        moved = Moved(updates, self.join(own, braked, capped), lost)
        if not tells:
            return moved
        before = as_float(asked.norm(plan))
        after = as_float(outcome.norm_after[0] if outcome else steps.norm(plan))
        left = after / jnp.where(before > 0, before, 1)
        return moved._replace(taken=Taken(step=after, factor=left, lost=~jnp.isfinite(before)))

    def probed(self, moved: Moved) -> Moved:
        """Without a cap, tells lost updates by the smallest leaf, which a NaN rate also reaches.

        To look at them all, a CPU would store them, and take over twice as long.
        """
        plan = self.options.plan(moved.updates)
        sizes = {i: size for i in plan.groups if (size := math.prod(plan.leaves[i].shape))}
        smallest = plan.only(sorted(sizes, key=sizes.__getitem__)[:1])
        lost = ~jnp.isfinite(Measured(moved.updates).norm(smallest))
        steps = [jnp.where(lost, 0, x) for x in plan.take(moved.updates)]
        return moved._replace(updates=plan.put(moved.updates, steps), lost=lost)
