"""Keeping what a bad batch would spoil outside the optimizer, such as batch statistics."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from optaxclip._step.guard import SkipState
from optaxclip._step.state import StepState
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import instances, is_variable, unboxed

T = TypeVar("T")


def unless_skipped(opt_state: Any, new: T, old: T) -> T:
    """Gives `new`, or `old` if the latest call of `update` was bad.

    A guard skips a batch with a NaN, but by then the forward pass has spoiled BatchNorm's running
    statistics, and with them every later evaluation. This keeps the old ones.

    A call is bad if it was skipped, or if its micro-batch was dropped. One that is only accumulated
    is good. You also get `old` if `new` has a NaN or Inf where `old` has none, since a variance can
    overflow while the gradient stays finite. Either way you get the whole of one tree, so leave out
    what must always advance, such as a random key. Inputs that are huge but finite do get in, since
    BatchNorm hides them from the gradient, and they fade only with its momentum.

    Args:
        opt_state: The state after that call, of `stabilize`, `with_clipping` or `skip_bad_steps`.
            If it holds several of these, the call must be good for all.
        new: Any tree of arrays, as the call's forward pass left it.
        old: The same tree from before. NNX updates its variables in place, so `nnx.clone` them.

    Examples:
        >>> params, tx = jnp.ones(2), oc.stabilize(optax.adam(1e-3))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
        >>> print(oc.unless_skipped(state, {"mean": 7.0}, {"mean": 0.5})["mean"])
        0.5
    """
    if not instances(opt_state, StepState | SkipState):
        raise ValueError(
            "`opt_state` has no guard, so it cannot tell a bad call. Pass the state that `update` "
            "returned, of oc.stabilize, oc.with_clipping or oc.skip_bad_steps."
        )
    return newest_sound(opt_state, new, old)


def newest_sound(opt_state: Any, new: T, old: T) -> T:
    """The same for any optimizer. Without a guard, only a NaN or Inf in `new` counts."""
    _check_trees(new, old)
    if (bad := _was_bad(opt_state)).ndim:
        raise ValueError("`opt_state` holds several runs. Call this inside your vmap or pmap.")
    for x, y in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if x is not y and is_inexact(x):
            bad |= jnp.any(jnp.isfinite(y) & ~jnp.isfinite(x))
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(bad, y, x), new, old)


def _was_bad(opt_state: Any) -> jax.Array:
    """A guard within another tells of the latest call only if that call reached it."""
    bad = jnp.array(False)
    for state in unboxed(instances(opt_state, StepState | SkipState)):
        if isinstance(state, SkipState):
            bad |= (state.consecutive_skips > 0) | _was_bad(state.inner_state)
        else:
            last = state.last
            bad |= last.dropped | last.skipped | (last.stepped & _was_bad(state.opt_state))
    return bad


def _check_trees(new: Any, old: Any) -> None:
    trees: list[Any] = [jax.tree.structure(x) for x in (new, old)]
    if trees[0] != trees[1]:
        raise ValueError("`new` and `old` must be alike, but are {} and {}.".format(*trees))
    for x, y in zip(*(jax.tree.leaves(x, is_variable) for x in (new, old)), strict=True):
        if x is y and is_variable(x):
            raise ValueError(
                "`old` holds the model's own variables, which NNX has since updated in place. "
                "Copy them before the forward pass: nnx.clone(nnx.state(model, nnx.BatchStat))."
            )
    for x, y in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if x is not y and jnp.shape(x) != jnp.shape(y):
            raise ValueError(f"A leaf's shape has changed from {jnp.shape(y)} to {jnp.shape(x)}.")
