"""Running an optimizer on some steps only.

A branch would do, but XLA stores whatever crosses one, and the updates are as large as the model.
So a cheap optimizer always runs, and its results are selected. Either way gives the same values
and derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._arrays import mesh
from optaxclip._base import checks
from optaxclip._base.dtypes import cast_like, is_inexact
from optaxclip._step.program import Program, trace


def update_if(go: jax.Array, update: Callable[[], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
    """`update()` if `go`, and otherwise zero updates and `state` as it was."""

    def run() -> tuple[Any, Any]:
        updates, new_state = update()
        return cast_like(new_state, state), updates

    if not checks.is_traced(go):
        new_state, updates = run() if go else _idle(jax.jit(run), state)
        return updates, new_state
    program, inputs = trace(run)
    # What is selected away may be NaN, which would set off jax_debug_nans.
    select = program.is_cheap() and not jax.debug_nans.value
    new_state, updates = (_select if select else _branch)(go, program, inputs, state)
    return updates, new_state


def _branch(go: jax.Array, program: Program, inputs: list[Any], state: Any) -> tuple[Any, Any]:
    run = jax.jit(lambda: program.run(inputs))
    return lax.cond(go, run, lambda: _idle(run, state))


def _idle(run: Any, state: Any) -> tuple[Any, Any]:
    """The zeros have the types of the optimizer's updates, which can differ from the gradients'."""
    new_state, updates = run.eval_shape()
    return jax.tree.map(mesh.varying_like, state, new_state), jax.tree.map(_zeros, updates)


def _zeros(like: jax.ShapeDtypeStruct) -> Any:
    if like.dtype == jax.dtypes.float0:
        return np.zeros(like.shape, like.dtype)
    return mesh.varying_like(jnp.zeros_like(like), like)


def _select(go: jax.Array, program: Program, inputs: list[Any], state: Any) -> tuple[Any, Any]:
    """Chooses between each old and new array of the state as soon as the new one exists.

    The updates are then computed from the choice, so nothing else reads the old array, and XLA can
    overwrite it. Choosing at the end would cost a copy of the state.
    """
    olds, structure = jax.tree.flatten(state)
    chosen = {}

    def choose_early(position: int, new: jax.Array) -> jax.Array:
        chosen[position] = choice = jnp.where(go, new, olds[position])
        return _gate(go, choice) if jax.typeof(choice) == jax.typeof(new) else new

    def or_zero(update: Any) -> Any:
        is_float0 = jax.typeof(update).dtype == jax.dtypes.float0
        return update if is_float0 else jnp.where(go, update, jnp.zeros_like(update))

    edits = {i: functools.partial(choose_early, i) for i, x in enumerate(olds) if np.size(x) > 1}
    new_state, updates = program.run(_gate(go, inputs), edits)
    leaves = [
        chosen[position] if position in chosen else jnp.where(go, new, olds[position])
        for position, new in enumerate(jax.tree.leaves(new_state))
    ]
    return jax.tree.unflatten(structure, leaves), jax.tree.map(or_zero, updates)


def _gate(go: jax.Array, tree: Any) -> Any:
    """`tree`, which passes derivatives only if `go`, since a discarded NaN sends back 0 * NaN."""

    def gate(x: Any) -> Any:
        if checks.is_traced(x) and is_inexact(x) and mesh.varying(go) <= mesh.varying(x):
            return lax.select(go, x, lax.stop_gradient(x))
        return x

    return jax.tree.map(gate, tree)


def tentatively(attempt: Callable[[], tuple[jax.Array, Any]]) -> tuple[jax.Array, Any]:
    """`attempt()`, which returns `go` and a result. It has no derivative unless `go`.

    This is for work that must come before the decision, because the decision rests on it.
    """
    if not checks.is_traced(jnp.logical_not(False)):  # Outside jit, Python can discard the result.
        go, result = attempt()
        if not checks.is_traced(go):
            return go, result
    program, inputs = trace(attempt)
    if not program.has_effects():
        # This first run matters to derivatives only. Without them, XLA removes it.
        go, _ = program.run(lax.stop_gradient(inputs))
        inputs = _gate(go, inputs)
    return program.run(inputs)
