"""SPAM's spike clip."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state
from optaxclip._clip.elementwise import Bounds, clamp, put_layers
from optaxclip._clip.rule import times
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, safe_hypot, safe_sqrt, widen
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Selector, Stacked
from optaxclip._tree.limits import Limit, LimitLike
from optaxclip._tree.paths import flatten, inexact_shapes


class SpamState(NamedTuple):
    spam_steps: jax.Array
    element_rms: Any  # The root of the second moment, whose square may be out of range.


def spam_clip(
    threshold: LimitLike = 5000.0,
    *,
    decay: ArrayLike = 0.999,
    warmup: int = 20,
    reset_every: int = 500,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Clamps each element to the root of `threshold` times its own second moment.

    The spike clip of Huang et al. 2025, arXiv 2501.06842, without their sparse and reset momentum.
    Here an element whose moment is zero passes, so that rare embedding rows can learn. The state is
    a float32 copy of the parameters, and there are no metrics.

    Args:
        threshold: The largest ratio of an element's square to its moment.
        decay: Of the moment, which follows the clamped squares and has no bias correction.
        warmup: For how many steps nothing is clamped, at the start and after each reset.
        reset_every: The moments are zeroed once in this many steps.
        nonfinite: As for `clip_by_value`. A NaN or Inf never enters a moment.

    Examples:
        >>> tx = oc.spam_clip(4.0, decay=0.0, warmup=2)
        >>> state = tx.init(jnp.zeros(2))
        >>> for grads in ([1.0, 0.0], [50.0, 50.0]):
        ...     clipped, state = tx.update(jnp.array(grads), state)
        >>> print(clipped)
        [ 2. 50.]
    """
    checks.in_range(decay, "decay", 0, 1)
    checks.step_count(warmup, "warmup", 0)
    if not checks.is_traced(reset_every):
        checks.count(reset_every, "reset_every", 1)
    if not any(map(checks.is_traced, (warmup, reset_every))) and warmup >= reset_every:
        raise ValueError(f"`warmup` must be below `reset_every`, {reset_every}, or it never ends.")
    options = Options(GLOBAL, None, stacked, include, exclude, nonfinite, specs)
    bounds = Bounds(Limit(threshold, "threshold"), None, options)

    def init(params: Any) -> SpamState:
        selected = bounds.check(params).only_selected(params)
        rms = mesh.map_floats(lambda x: jnp.zeros_like(widen(x).real), selected)
        return SpamState(jnp.zeros((), jnp.int32), rms)

    def update(
        updates: Any, state: SpamState, params: Any = None, **extra: Any
    ) -> tuple[Any, SpamState]:
        clip_state.require_type(state, SpamState)
        plan, step = bounds.check(updates), optax.safe_increment(state.spam_steps)
        grads = plan.take(updates, measured=False)
        (thresholds,) = bounds.by_leaf(plan, grads, state.spam_steps)
        held, moments = dict(inexact_shapes(state.element_rms)), dict(flatten(state.element_rms))
        phase = step % jnp.asarray(reset_every, jnp.int32)
        warm = phase >= jnp.asarray(warmup, jnp.int32)
        clipped = []
        for leaf, grad, most in zip(plan.chosen, grads, thresholds, strict=True):
            if held.get(leaf.path) != grad.shape:
                raise clip_state.foreign_state("its moments are those of other leaves")
            rms = jnp.where(phase == 0, 0, moments[leaf.path])
            limit = jnp.where(warm & (rms > 0), times(jnp.sqrt(most), as_float(rms)), jnp.inf)
            clipped.append(clamp(grad, None, limit, options.zero_nonfinite))
            moments[leaf.path] = _follow(rms, clipped[-1], jnp.isfinite(grad), as_float(decay))
        new = [moments[path] for path in held]
        moved = jax.tree.unflatten(jax.tree.structure(state.element_rms), new)
        return put_layers(plan, updates, clipped), SpamState(step, moved)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _follow(rms: jax.Array, clipped: jax.Array, finite: jax.Array, decay: jax.Array) -> jax.Array:
    old, new = (safe_sqrt(share).astype(rms.dtype) for share in (decay, 1 - decay))
    size = jnp.abs(jnp.where(finite, widen(clipped), 0)).astype(rms.dtype)
    return jnp.where(finite, safe_hypot(old * rms, new * size), rms)
