"""The guard and the brake on their own, as ordinary wrappers for any `optax.chain`."""

from __future__ import annotations

from typing import Any, NamedTuple

import optax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state
from optaxclip._clip.measured import Measured
from optaxclip._step.batch import Batch
from optaxclip._step.brake import SHARE, BrakeState, checked_brake
from optaxclip._step.clip import CLIPPER_STATES
from optaxclip._step.conditional import run_if
from optaxclip._step.guard import SkipState, choose_guard, square_overflows
from optaxclip._step.keywords import spell_checker, with_keywords
from optaxclip._step.needs import check_guardable, refusal, why_whole_steps
from optaxclip._step.risk import LayerNorms
from optaxclip._tree import checks
from optaxclip._tree.grouping import Options, Ord, Selector, Stacked
from optaxclip._tree.limits import OneLimit
from optaxclip._tree.paths import instances


def skip_bad_steps(
    inner: optax.GradientTransformation,
    *,
    max_norm: OneLimit = None,
    ratio: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    window: int = 128,
    ord: Ord = None,
    include: Selector = None,
    exclude: Selector = None,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """On a bad step, returns zero updates and leaves the state of `inner` untouched.

    A non-finite gradient is always bad, however many come in a row. So is a call that `update` is
    told to `skip=True`, or whose loss, given as `value=`, is not finite. A gradient whose square
    overflows is bad unless `inner` holds one of this package's clippers. This guard cannot see what
    that clipper makes of it, whereas `with_clipping` does.

    Args:
        inner: The transformation to protect, usually the clipper and the optimizer.
        max_norm: Also skip when the global norm is above this.
        ratio: Also skip when the norm is above this many times its recent median, once five norms
            are known.
        sigma: Also skip when the norm or the loss lies more than this many sample standard
            deviations above its recent mean, as MaxText does, once `max(2, window // 2) - 1` are
            known. One spike hides smaller ones until it leaves the window; `ratio` sees them.
        window: How many values to keep. Finite ones that were skipped are kept too, so a lasting
            shift is soon accepted. Steps with a zero gradient or with `skip=True` are not.
        exclude: Leaves that are not watched. A NaN in one of them does reach `inner`.

    Examples:
        >>> tx = oc.skip_bad_steps(optax.adam(0.1))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
        >>> print(updates, oc.metrics(state)["skip/skipped_steps"])
        [0. 0.] 1
    """
    checks.transformation(inner, "inner")
    wrapped = with_keywords(inner)
    guard = choose_guard(name, max_norm, sigma, ratio, window, ("max_norm", "sigma", "ratio"))
    options = Options(ord=ord, include=include, exclude=exclude, specs=specs)
    check_spelling = spell_checker(["value", "skip"], inner)

    def init(params: Any) -> SkipState:
        options.plan(params)
        check_guardable(inner_state := wrapped.init(params))
        return SkipState(*guard.init(), inner_state)

    def update(
        updates: Any, state: SkipState, params: Any = None, **extra: Any
    ) -> tuple[Any, SkipState]:
        clip_state.require_type(state, SkipState)
        check_spelling(extra)
        batch = Batch.of(options.plan(updates), Measured(updates), params, extra)
        batch = batch._replace(force_skip=batch.flag(extra.pop("skip", None), "skip"))
        norm, before = batch.grads.norm(batch.plan, options.p), state.inner_state
        go = guard.allows(state.guard_state, batch, norm)
        if not instances(before, CLIPPER_STATES):
            go &= ~square_overflows(batch.norm(), batch.plan.chosen)
        result, after = run_if(go, lambda: wrapped.update(updates, before, params, **extra), before)
        return result, SkipState(*guard.record(state.guard_state, batch, norm, ~go), after)

    return optax.GradientTransformationExtraArgs(init, update)


class BrakedState(NamedTuple):
    """That of `brake`. Its fields are named as the step's are."""

    opt_state: optax.OptState
    brake_state: BrakeState


def brake(
    optimizer: optax.GradientTransformation,
    share: ArrayLike = SHARE,
    *,
    typical_loss: ArrayLike | None = None,
    stacked: Stacked = None,
    exclude: Selector = None,
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Shortens the optimizer's steps when its learning rate is too high.

    This is the brake of `stabilize` alone. `update` needs `value=loss`, unless `typical_loss` is
    given, and passes on the keywords that the optimizer takes. It does not stop a NaN, so put a
    guard around it, and any clipper in front. It reports under `brake/`.

    Args:
        optimizer: An Optax optimizer with its learning rate, but none that needs its steps whole.
        share: The share of the first loss that a step may put at risk, between 0 and 1. Once the
            run has gained more than a tenth of that loss, it may risk more in proportion.
        typical_loss: In place of `value`: about the untrained model's loss.
        stacked: The nodes whose leaves hold scanned layers. Otherwise a stack counts as one layer.
        exclude: Leaves that are neither counted nor slowed.

    Examples:
        >>> tx = optax.chain(oc.clip_by_global_norm(5.0), oc.brake(optax.sgd(1.0)))
        >>> updates, state = tx.update(jnp.array([6.0, 8.0]), tx.init(jnp.zeros(2)), value=50.0)
        >>> print(f"{updates[1]:.2f} {oc.metrics(state)['brake/factor']:.2f}")
        -0.80 0.20
    """
    checks.transformation(optimizer, "optimizer")
    wrapped = with_keywords(optimizer)
    stage = checked_brake(share, typical_loss, "share")
    options = Options(stacked=stacked, exclude=exclude, specs=specs)

    def init(params: Any) -> BrakedState:
        options.plan(params)
        if reason := why_whole_steps(opt_state := wrapped.init(params)):
            raise refusal(reason, "Leave oc.brake out")
        return BrakedState(opt_state, stage.init())

    def update(
        updates: Any, state: BrakedState, params: Any = None, **extra: Any
    ) -> tuple[Any, BrakedState]:
        clip_state.require_type(state, BrakedState)
        batch = Batch.of(options.plan(updates), Measured(updates), params, extra)
        stage.applies(batch.loss)
        grad_norms = LayerNorms.of(batch.grads, batch.plan)
        updates, opt_state = wrapped.update(updates, state.opt_state, params, **extra)
        proposed = Measured.of_updates(updates, plan := options.plan(updates))
        stage.fits(grad_norms, plan)
        factor, brake_state = stage.update(
            state.brake_state, grad_norms, proposed, plan, batch.loss
        )
        return proposed.times(factor, plan).tree, BrakedState(opt_state, brake_state)

    return optax.GradientTransformationExtraArgs(init, update)
