"""Skipping a step whose gradient or loss is not to be trusted."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._arrays import mesh
from optaxclip._arrays.norms import measure
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, cast_like
from optaxclip._engine import clip_state, windows
from optaxclip._engine.options import Options, Ord
from optaxclip._engine.windows import Window
from optaxclip._plan.limits import Limit, OneLimit
from optaxclip._plan.selection import Selector
from optaxclip._step.conditional import update_if


class SkipState(NamedTuple):
    prefix: dict[str, tuple[()]]
    signature: jax.Array
    last_norm: jax.Array
    steps_seen: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    history: Window | None  # Row 0 holds norms and row 1 losses. None without `sigma`.
    inner_state: Any


def skip_bad_steps(
    inner: optax.GradientTransformation,
    *,
    max_norm: OneLimit = None,
    sigma: ArrayLike | None = None,
    window: int = 128,
    ord: Ord = None,
    include: Selector = None,
    exclude: Selector = None,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """On a bad step, returns zero updates and leaves the state of `inner` untouched.

    A non-finite gradient is always bad, however many come in a row. If `update` is given the loss
    as `value=`, a non-finite loss is too.

    For the shared options, see `help(optaxclip)`.

    Args:
        inner: The transformation to protect, usually the clipper and the optimizer.
        max_norm: Also skip when the global norm is above this.
        sigma: Also skip when the norm or the loss lies more than this many sample standard
            deviations above its recent mean, as MaxText does. A skipped finite value is still
            recorded, so a lasting shift is soon accepted.
        window: How many values to keep. `sigma` applies once `max(2, window // 2) - 1` exist.
        exclude: Leaves that are not watched. A NaN in one of them does reach `inner`.

    Examples:
        >>> tx = oc.skip_bad_steps(optax.adam(0.1))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
        >>> print(updates, oc.metrics(state)["skip/skipped_steps"])
        [0. 0.] 1
    """
    checks.transformation(inner, "inner")
    wrapped = optax.with_extra_args_support(inner)
    limit = Limit(max_norm, "max_norm")
    limit.require_single("a step is skipped as a whole")
    checks.step_count(window, "window", 2)
    if sigma is not None:
        checks.in_range(sigma, "sigma", 0)
        window = checks.integer(window, "window")
    options = Options(ord=ord, include=include, exclude=exclude, specs=specs, name=name)

    def first_history() -> Window | None:
        return None if sigma is None else windows.empty(2, window)

    def init(params: Any) -> SkipState:
        options.grouping.plan(params)
        return SkipState(
            prefix=clip_state.store_prefix(name),
            signature=clip_state.signature(name),
            last_norm=jnp.zeros((), float),
            steps_seen=jnp.zeros((), jnp.int32),
            skipped_steps=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            history=first_history(),
            inner_state=wrapped.init(params),
        )

    def update(
        updates: Any, state: SkipState, params: Any = None, **extra: Any
    ) -> tuple[Any, SkipState]:
        clip_state.require_type(state, SkipState)
        if clip_state.outline(state.history) != clip_state.outline(jax.eval_shape(first_history)):
            raise clip_state.foreign_state("it was made with another `sigma` or `window`")
        plan = options.grouping.plan(updates)
        grads = lax.stop_gradient(plan.take(updates))
        (norm,) = measure(grads, plan.routing, options.p)
        loss = shared_loss(extra.get("value"), grads, plan.mesh_axes)

        values = jnp.concatenate([as_float(norm.bounded), lax.stop_gradient(loss)[None]])
        finite = jnp.concatenate([norm.finite, jnp.isfinite(loss)[None]])
        skip = ~finite.all() | ~(values[0] <= limit.per_group(plan, state.steps_seen)[0])
        history = state.history
        if history is not None:
            watched = jnp.array([True, extra.get("value") is not None])
            mean, std = windows.mean_and_std(history, ddof=1)
            ready = watched & (history.filled >= max(2, window // 2) - 1)
            skip |= (ready & (values > mean + as_float(sigma) * std)).any()
            history = windows.push(history, values, watched & finite)

        updates, inner_state = update_if(
            ~skip,
            lambda: wrapped.update(updates, state.inner_state, params, **extra),
            state.inner_state,
        )
        return updates, state._replace(
            last_norm=cast_like(norm.value[0], state.last_norm),
            steps_seen=optax.safe_increment(state.steps_seen),
            skipped_steps=clip_state.count_if(state.skipped_steps, skip),
            consecutive_skips=jnp.where(skip, optax.safe_increment(state.consecutive_skips), 0),
            history=history,
            inner_state=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def shared_loss(value: Any, grads: list[jax.Array], split_over: mesh.Axes) -> jax.Array:
    """The loss, or zero, averaged over the devices that must reach the same decision."""
    if value is None:
        return as_float(0)
    loss = as_float(value)
    if loss.size != 1:
        raise ValueError(f"`value` must be the scalar loss, got shape {loss.shape}. Average it.")
    replicas = mesh.varying(loss).difference(*map(mesh.varying, grads))
    return mesh.pmean(loss.reshape(()), mesh.union([split_over, replicas]))
