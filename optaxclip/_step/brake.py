"""The brake: a limit on what one step may do to the loss. docs/rules.md has the rule."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state, windows
from optaxclip._clip.measured import Measured
from optaxclip._clip.windows import Window
from optaxclip._norms.norms import vector_norm
from optaxclip._step.risk import LayerNorms, risk_of
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, cast_like, zeros
from optaxclip._tree.plan import Plan

SHARE = 0.1
_WINDOW = 9  # Risks and losses are read as medians of this many, so a spike leaves no trace.
_EARLY = 5  # Until more are known, nothing is held against later steps.
_HEADROOM = 2  # One step may risk this many times the share.
_MOST_DECAY = 30  # The risk that is held is at most this many times the usual one.
_EARNED = 10  # The scale of the loss is at least this many times what the run has gained,
_MOST_SCALE = 100  # and at most this many times the usual loss, if that has stayed above zero.
_RISE = 2  # The brake lets go of a loss that has risen to this many times the first,
_NEGLIGIBLE = 1e-3  # and of one that a step of this length along the gradient would remove.


class BrakeState(NamedTuple):
    """Every field starts at zero. Risks and losses of zero are not recorded."""

    brake_steps: jax.Array  # Those that came with a loss.
    slowed_steps: jax.Array  # Those with a factor below 1.
    last_factor: jax.Array
    last_risk: jax.Array
    held_risk: jax.Array  # It rises to the usual risk at once, and falls slowly.
    first_loss: jax.Array  # The median of the early ones.
    lowest_loss: jax.Array  # Of the medians since.
    has_let_go: jax.Array
    risks: Window
    losses: Window

    def metrics(self, xp: Any) -> dict[str, Any]:
        has_run = self.brake_steps > 0
        return {
            "factor": xp.where(has_run, self.last_factor, 1),
            "risk": self.last_risk,
            "active": (has_run & ~self.has_let_go).astype(xp.int32),
        }


@dataclasses.dataclass(frozen=True)
class Brake:
    share: ArrayLike
    typical_loss: ArrayLike | None
    insists: bool = True  # Whether a step without a loss is an error, or is only not braked.

    @property
    def is_asked_for(self) -> bool:
        return self.insists or self.typical_loss is not None

    def applies(self, loss: jax.Array | None) -> bool:
        if (is_blind := loss is None and self.typical_loss is None) and self.insists:
            raise TypeError(
                "The brake needs the loss: call update(grads, state, params, value=loss). If your "
                "loop hides it, give the brake a typical_loss=, such as the untrained model's "
                "loss. optaxclip.flax.TrainState and optaxclip.keras.protect pass the loss on."
            )
        return not is_blind

    def fits(self, grads: LayerNorms, updates: Plan) -> bool:
        """Whether each gradient has an update of its shape, as those by example have not."""
        given, made = ([(x.path, x.shape) for x in plan.chosen] for plan in (grads.layers, updates))
        if given != made and self.is_asked_for:
            raise ValueError(
                "The brake needs an update in the shape of each gradient, and `optimizer` returns "
                "others. Put whatever changes them, such as clip_per_example, outside the step."
            )
        return given == made

    def init(self) -> BrakeState:
        return BrakeState(
            **zeros(jnp.int32, "brake_steps", "slowed_steps"),
            **zeros(float, "last_factor", "last_risk", "held_risk", "first_loss", "lowest_loss"),
            **zeros(bool, "has_let_go"),
            risks=windows.empty(1, _WINDOW),
            losses=windows.empty(1, _WINDOW),
        )

    def update(
        self, state: Any, grads: LayerNorms, updates: Measured, plan: Plan, loss: Any
    ) -> tuple[jax.Array, BrakeState]:
        """The factor for these `updates`, and the new state."""
        risk, slope = risk_of(grads, updates, plan), as_float(vector_norm(grads.norms))
        given = self.share, self.typical_loss, risk, slope, loss, state
        factor, new = _update(*lax.stop_gradient(given))
        return factor, cast_like(new, state)


def choose_brake(brake: Any, typical_loss: Any, *, by_default: bool = True) -> Brake | None:
    """`by_default` is whether "auto" stands for a brake."""
    if isinstance(brake, str) and brake == "auto":
        if by_default:
            return dataclasses.replace(checked_brake(SHARE, typical_loss, "brake"), insists=False)
        brake = False
    if isinstance(brake, bool | np.bool_ | None):
        if not brake and typical_loss is not None:
            raise ValueError("`typical_loss` is only for the brake. Add brake=True, or drop it.")
        if not brake:
            return None
        brake = SHARE
    return checked_brake(brake, typical_loss, "brake", '"auto", True, False, or ')


def checked_brake(share: Any, typical_loss: Any, argument: str, others: str = "") -> Brake:
    expected = f"{others}a share of the loss between 0 and 1, such as 0.1"
    checks.scalar(share, argument, expected, lambda x: 0 < x < 1)
    if typical_loss is not None:
        checks.in_range(typical_loss, "typical_loss", 0, strict=True)
    return Brake(share, typical_loss)


@jax.jit
def _update(
    share: ArrayLike,
    typical_loss: Any,
    risk: jax.Array,
    slope: jax.Array,
    loss: jax.Array | None,
    state: BrakeState,
) -> tuple[jax.Array, BrakeState]:
    state = state._replace(brake_steps=optax.safe_increment(state.brake_steps), last_risk=risk)
    state, usual_risk = _hold(state, risk)
    if loss is not None:  # A step that risks nothing, as at a rate of zero, is no start.
        state, usual_loss = _follow(state, jnp.where(risk > 0, loss, 0))
    if typical_loss is None:
        first, lowest = as_float(state.first_loss), as_float(state.lowest_loss)
        scale = jnp.maximum(first, _EARNED * (first - lowest))
        scale = jnp.where(lowest > 0, jnp.minimum(scale, _MOST_SCALE * usual_loss), scale)
        allowed = as_float(share) * scale
        slope *= jnp.minimum(usual_risk / jnp.where(risk > 0, risk, 1), 1)  # Without any spike.
        is_negligible = (first < _NEGLIGIBLE * slope) & (state.risks.filled[0] > _EARLY)
        (losses,) = state.losses.recent
        hovers = (losses[0] > 0) & (losses < 0).any()  # As a policy gradient's does.
        is_unfit = (first <= 0) | hovers | (usual_loss > _RISE * first) | is_negligible
        has_let_go = state.has_let_go | (is_unfit & (risk > 0))
    else:
        allowed, has_let_go = as_float(share) * as_float(typical_loss), jnp.array(False)

    asked = jnp.maximum(state.held_risk, risk / _HEADROOM)
    binds = (asked > jnp.maximum(allowed, 0)) & ~has_let_go
    factor = jnp.where(binds, allowed / jnp.where(binds, asked, 1), 1)
    slowed = clip_state.count_if(state.slowed_steps, factor < 1)
    return factor, state._replace(last_factor=factor, slowed_steps=slowed, has_let_go=has_let_go)


def _record(window: Window, value: jax.Array) -> tuple[Window, jax.Array, jax.Array]:
    """The new window, its median or zero, and whether it is still early."""
    window = windows.push(window, value[None], (jnp.isfinite(value) & (value != 0))[None])
    (filled,), (median,) = window.filled, windows.lower_median(window)
    return window, jnp.where(filled > 0, median, 0), filled <= _EARLY


def _hold(state: BrakeState, risk: jax.Array) -> tuple[BrakeState, jax.Array]:
    """Falling as 1 / steps, it forgets an early surge, but does not undo the rate's own decay."""
    risks, usual, early = _record(state.risks, risk)
    faded = as_float(state.held_risk) / (1 + 1 / as_float(state.brake_steps))
    held = jnp.where(early, usual, jnp.clip(faded, usual, _MOST_DECAY * usual))
    return state._replace(risks=risks, held_risk=held), usual


def _follow(state: BrakeState, loss: jax.Array) -> tuple[BrakeState, jax.Array]:
    losses, usual, early = _record(state.losses, loss)
    first = jnp.where(early, usual, as_float(state.first_loss))
    lowest = jnp.where(early, usual, jnp.minimum(as_float(state.lowest_loss), usual))
    return state._replace(losses=losses, first_loss=first, lowest_loss=lowest), usual
