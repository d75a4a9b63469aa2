"""A step as an Optax transformation, with only the stages that suit its optimizer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._methods.spam import SpamState
from optaxclip._step import needs
from optaxclip._step.cap import Cap
from optaxclip._step.clip import CLIPPER_STATES, Clip
from optaxclip._step.keywords import named_keywords, spell_checker
from optaxclip._step.snapshot import RewindState
from optaxclip._step.state import StepState
from optaxclip._step.step import Step
from optaxclip._tree import checks
from optaxclip._tree.paths import instances


def adapted(
    step: Step, optimizer: Any, unclipped: Clip | None = None, uncapped: Cap | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optimizer` is as the user gave it. The last two are the step's stages without their limits.

    Only its state tells what an optimizer needs, so that is looked up at `init` and at each trace.
    """
    optional = [step.weight_by, "rewind" if step.rewind else None]
    known = [*checks.STEP_KEYWORDS, *filter(None, optional)]
    check_spelling = spell_checker(known, optimizer, step.clip.clipper)

    def suited(opt_state: Any) -> Step:
        own = step
        if unclipped and needs.needs_whole_gradients(opt_state):
            own = dataclasses.replace(own, clip=unclipped, restart=None)
        if reason := needs.why_whole_steps(opt_state):
            if options := _asked_for(step):
                raise needs.refusal(reason, f"Leave out {' and '.join(options)}")
            own = dataclasses.replace(own, brake=None, cap=uncapped)
        return own

    def init(params: Any) -> StepState:
        opt_state = optimizer.init(params)
        # Swapped arguments would train, but clip the updates in place of the gradients.
        if isinstance(opt_state, CLIPPER_STATES | SpamState):
            raise TypeError(
                "`optimizer` is a clipper. The order is with_clipping(optimizer, clipper), and "
                "stabilize takes only the optimizer."
            )
        needs.check_guardable(opt_state)
        weights = params.fast if _looks_ahead(params, opt_state) else params
        return suited(opt_state).init(weights, opt_state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, StepState]:
        check_spelling(extra)
        asks = extra.get("rewind") is not None and extra["rewind"] is not False
        opt_state = getattr(state, "opt_state", None)
        if asks and not (step.rewind or _takes_rewind(optimizer, opt_state)):
            raise ValueError("This step cannot go back. Build it with rewind=True.")
        if _looks_ahead(params, opt_state):
            return _on_fast_weights(suited(opt_state), updates, state, params, extra)
        return suited(opt_state).update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _asked_for(step: Step) -> list[str]:
    """The options, other than "auto", by which the user had steps shortened or taken back."""
    options = {
        "the brake": step.brake and step.brake.is_asked_for,
        "`max_change`": step.cap and step.cap.is_asked_for,
        "`rewind`": step.rewind,
    }
    return [option for option, is_given in options.items() if is_given]


def _takes_rewind(optimizer: Any, opt_state: Any) -> bool:
    return "rewind" in named_keywords(optimizer) or bool(instances(opt_state, RewindState))


def _looks_ahead(params: Any, opt_state: Any) -> bool:
    is_pair = isinstance(params, optax.LookaheadParams)
    return is_pair and bool(instances(opt_state, optax.LookaheadState))


def _on_fast_weights(
    step: Step, grads: Any, state: StepState, params: Any, extra: dict[str, Any]
) -> tuple[Any, StepState]:
    """Lookahead's gradients are of its fast weights, so the stages see only those.

    For this one call, the updates of the slow weights travel beside the optimizer's state.
    """

    def init(_: Any) -> Any:
        return step.optimizer.init(params), None

    def update(grads: Any, state: Any, _: Any, **extra: Any) -> tuple[Any, Any]:
        updates, opt_state = step.optimizer.update(grads, state[0], params, **extra)
        return updates.fast, (opt_state, updates.slow)

    own = dataclasses.replace(step, optimizer=optax.GradientTransformationExtraArgs(init, update))
    state = state._replace(opt_state=(state.opt_state, optax.tree.zeros_like(params.slow)))
    fast, state = own.update(grads, state, params.fast, **extra)
    opt_state, slow = state.opt_state
    slow = jax.tree.map(lambda x: jnp.where(state.last.stepped, x, 0), slow)
    return optax.LookaheadParams(fast, slow), state._replace(opt_state=opt_state)
