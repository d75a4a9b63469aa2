"""Clipping for a guard, which learns what it can from the clipper's norms instead of its own."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays.norms import measure, vector_norm
from optaxclip._arrays.routing import LEFT_OUT
from optaxclip._base.dtypes import as_float
from optaxclip._engine.clip_state import ClipState
from optaxclip._engine.counting import ClipByValueState
from optaxclip._engine.driver import Clipper
from optaxclip._engine.options import Options
from optaxclip._engine.source import Source
from optaxclip._methods.qk import QKClipState
from optaxclip._methods.spam import SpamState
from optaxclip._plan.plan import Plan
from optaxclip._step import overflow


def is_clipper_state(state: Any) -> bool:
    return isinstance(state, ClipState | ClipByValueState)


def optimizer_state(optimizer: Any, params: Any) -> Any:
    """Swapped arguments would train, but clip the updates in place of the gradients."""
    state = optimizer.init(params)
    if is_clipper_state(state) or isinstance(state, SpamState):
        raise TypeError(
            "`optimizer` is a clipper. The order is with_clipping(optimizer, clipper), and "
            "stabilize takes only the optimizer."
        )
    return state


def clipper_state(clipper: Any, params: Any) -> Any:
    state = clipper.init(params)
    if QKClipState in map(type, jax.tree.leaves(state, lambda x: type(x) is QKClipState)):
        raise TypeError(
            "`clipper` holds qk_clip, which acts on updates and not on gradients. Put it after the "
            "optimizer: with_clipping(optax.chain(optimizer, oc.qk_clip()), clipper)."
        )
    return state


class Clipped(NamedTuple):
    grads: Any
    state: Any
    norm: jax.Array  # The saturated L2 norm of what the clipper was given.
    unsafe: jax.Array  # Whether what it returned is not finite, or overflows when squared.


def clip(
    clipper: Any, plan: Plan, source: Source, grads: Any, state: Any, params: Any, extra: Any
) -> Clipped:
    """Runs `clipper`. Whatever its own norms do not tell about `plan`'s leaves is measured here."""
    is_ours = isinstance(clipper, Clipper) and clipper.options is not None
    update = functools.partial(clipper.update_from, source) if is_ours else clipper.update
    clipped, new = update(grads, state, params, **extra)

    known = _measured_by(clipper.options, plan, grads) if is_ours else set()
    rest = plan.only(position for position in plan.groups if position not in known)
    (whole,) = source.norms(
        rest, lambda leaves: measure(lax.stop_gradient(leaves), rest.routing, 2.0)
    )
    norm, leaves = lax.stop_gradient(as_float(whole.saturated)), plan.take(grads)
    if clipped is grads:
        return Clipped(clipped, new, norm[0], overflow.norm_overflows(norm[0], leaves))
    if not known:
        return Clipped(clipped, new, norm[0], overflow.tree_overflows(clipped, plan.mesh_axes))

    # A norm of inf that was not counted as such belongs to finite elements.
    given = as_float(new.norm_before)
    given = jnp.where(new.nonfinite_steps == state.nonfinite_steps, _below_inf(given), given)
    unclipped = [norm] if rest.groups else []
    handed = jnp.linalg.norm(jnp.concatenate([as_float(new.norm_after), *unclipped]))
    norm = _join(jnp.concatenate([given, *unclipped]))
    return Clipped(clipped, new, norm, overflow.norm_overflows(handed, leaves))


def _measured_by(options: Options, plan: Plan, grads: Any) -> set[int]:
    """The leaves whose L2 norm a clipper's state holds, if it sees them as the guard would."""
    own = options.grouping.plan(grads)
    whole = not any(LEFT_OUT in groups for groups in own.groups.values())
    alike = all(own.leaves[i].split == plan.leaves[i].split for i in own.groups)
    return set(own.groups) if options.p == 2 and whole and alike else set()


def _below_inf(norms: jax.Array) -> jax.Array:
    return jnp.minimum(norms, jnp.finfo(norms.dtype).max)


def _join(norms: jax.Array) -> jax.Array:
    if len(norms) == 1:
        return norms[0]
    return jnp.where(jnp.isfinite(norms).all(), vector_norm(norms, 2.0)[0], norms.sum())
