"""Skipping a step whose gradient or loss is not to be trusted."""

from __future__ import annotations

from typing import Any

import jax
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._arrays.norms import measure
from optaxclip._base import checks
from optaxclip._engine.options import Options, Ord
from optaxclip._plan.limits import OneLimit
from optaxclip._plan.selection import Selector
from optaxclip._step import overflow
from optaxclip._step.clipped import is_clipper_state
from optaxclip._step.conditional import update_if
from optaxclip._step.judge import Judge, SkipState
from optaxclip._step.keywords import Call, spell_checker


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

    For the shared options, see `help(optaxclip)`.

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
    wrapped = optax.with_extra_args_support(inner)
    judge = Judge(name, max_norm, sigma, ratio, window)
    options = Options(ord=ord, include=include, exclude=exclude, specs=specs)
    check_spelling = spell_checker(["value", "skip"], inner)

    def init(params: Any) -> SkipState:
        options.grouping.plan(params)
        return judge.init(wrapped.init(params))

    def update(
        updates: Any, state: SkipState, params: Any = None, **extra: Any
    ) -> tuple[Any, SkipState]:
        judge.check(state)
        check_spelling(extra)
        plan = options.grouping.plan(updates)
        call, grads = Call(plan, updates), lax.stop_gradient(plan.take(updates))
        loss, void = call.loss(extra.get("value")), call.flag(extra.pop("skip", None), "skip")
        clips = any(map(is_clipper_state, jax.tree.leaves(state.inner_state, is_clipper_state)))
        # XLA merges the sums with those of a clipper in `inner`, if they are the same.
        (whole,) = measure(grads, plan.routing, options.p)
        norm = whole.saturated[0]
        unsafe: Any = False
        if not clips:
            unsafe = (
                overflow.norm_overflows(norm, grads)
                if options.p == 2
                else overflow.tree_overflows(grads, plan.mesh_axes)
            )
        go, judged = judge.decide(state, plan, norm, loss, void, unsafe)
        updates, inner_state = update_if(
            go,
            lambda: wrapped.update(updates, state.inner_state, params, **extra),
            state.inner_state,
        )
        return updates, judged._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
