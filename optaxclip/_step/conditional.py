"""Running an optimizer on some steps only.

A branch would do, but XLA stores whatever crosses one, and the updates are as large as the model.
So a cheap optimizer always runs, and its results are selected. Either way gives the same values
and derivatives.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._compat import versions, xla
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import cast_like, is_inexact

if versions.NEEDS_EDITOR:
    from optaxclip._compat.editor import Editor

T = TypeVar("T")
_COSTLY = {
    *("while", "scan", "pure_callback", "ffi_call", "pallas_call"),
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "fft"),
    *("cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"),
}


def run_if(
    go: jax.Array, step: Callable[[], tuple[Any, T]], state: T, *, branch: bool = False
) -> tuple[Any, T]:
    """`step()`, which returns updates and a new state, if `go`. Otherwise zeros and `state`.

    Only the leaves that `step` replaces are selected, or XLA might copy the others. `branch` is for
    work that is seldom due, and so should not be done in vain.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(state)
    olds: dict[int, Any] = {}  # By position, those that are replaced. Tracing `run` fills it.

    def run() -> tuple[dict[int, Any], Any]:
        updates, new_state = step()
        news = {
            i: x for i, x in enumerate(structure.flatten_up_to(new_state)) if x is not leaves[i]
        }
        olds.update({i: leaves[i] for i in news})
        return cast_like(news, olds), updates

    if not checks.is_traced(go):
        news, updates = run() if go else _idle(jax.jit(run), olds)
    # What is selected away may be NaN, which would set off jax_debug_nans.
    elif (program := _Program(run)).is_cheap and not (branch or jax.debug_nans.value):
        news, updates = _select(xla.settled(go), program, olds)
    else:
        jitted = jax.jit(program.run)
        news, updates = lax.cond(go, jitted, lambda: _idle(jitted, olds))
    return updates, structure.unflatten(news.get(i, old) for i, old in enumerate(leaves))


def tentatively(attempt: Callable[[], tuple[jax.Array, T]]) -> tuple[jax.Array, T]:
    """`attempt()`, which returns `go` and a result. It has no derivative unless `go`.

    This is for work that must come before the decision, because the decision rests on it.
    """
    if not checks.is_traced(jnp.logical_not(False)):  # Outside jit, Python can discard the result.
        go, result = attempt()
        if not checks.is_traced(go):
            return go, result
    program = _Program(attempt)
    if program.has_effects:
        return program.run()
    # This first run matters to derivatives only. Without them, XLA removes it.
    go, _ = program.run_on(lax.stop_gradient(program.inputs))
    return program.run_on(_gate(go, program.inputs))


class _Program:
    """A function of no arguments, traced once. Its `inputs` are the arrays that it closes over."""

    run_on: Callable[[Any], Any]

    def __init__(self, function: Callable[[], Any]):
        self.editor = Editor(function) if versions.NEEDS_EDITOR else None
        traced: Any = self.editor or jax.jit(function).trace()
        self.inputs, self.run_on = (
            (traced.inputs, traced.run) if self.editor else traced.closure_convert()
        )
        # JAX counts a collective as an effect, but it leaves no trace.
        effects = {type(x).__name__ for x in traced.jaxpr.effects} - {"NamedAxisEffect"}
        self.has_effects = bool(effects)
        # Whether running it in vain costs a few passes over memory, and cannot be noticed.
        self.is_cheap = not effects and _COSTLY.isdisjoint(_primitives(traced.jaxpr))

    def run(self) -> Any:
        return self.run_on(self.inputs)


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _primitives(inner)


def _select(go: jax.Array, program: _Program, state: Any) -> tuple[Any, Any]:
    olds, structure = jax.tree.flatten(state)

    def choose(position: int, new: jax.Array) -> jax.Array:
        return select(go, new, olds[position])

    def or_zero(update: Any) -> Any:
        is_float0 = jax.typeof(update).dtype == jax.dtypes.float0
        return update if is_float0 else select(go, update, lax.full_like(update, 0))

    inputs = _gate(go, program.inputs)
    if program.editor:
        leaves, updates = program.editor.run_choosing(inputs, choose, functools.partial(_gate, go))
    else:
        new_state, updates = program.run_on(inputs)
        leaves = [choose(*entry) for entry in enumerate(jax.tree.leaves(new_state))]
    return jax.tree.unflatten(structure, leaves), jax.tree.map(or_zero, updates)


def select(when: jax.Array, new: Any, old: Any) -> jax.Array:
    """`jnp.where` on a scalar. For arrays of one type, that need not be a call to inline."""
    return (lax.select if jax.typeof(new) == jax.typeof(old) else jnp.where)(when, new, old)


def _gate(go: jax.Array, tree: Any) -> Any:
    """`tree`, which passes derivatives only if `go`, since a discarded NaN sends back 0 * NaN."""

    def gate(x: Any) -> Any:
        if checks.is_traced(x) and is_inexact(x) and mesh.varying(go) <= mesh.varying(x):
            return lax.select(go, x, lax.stop_gradient(x))
        return x

    return jax.tree.map(gate, tree)


def _idle(run: Any, state: Any) -> tuple[Any, Any]:
    """The zeros have the types of the optimizer's updates, which can differ from the gradients'."""
    new_state, updates = run.eval_shape()
    return jax.tree.map(versions.varying_like, state, new_state), jax.tree.map(_zeros, updates)


def _zeros(like: jax.ShapeDtypeStruct) -> Any:
    if like.dtype == jax.dtypes.float0:
        return np.zeros(like.shape, like.dtype)
    return versions.varying_like(jnp.zeros_like(like), like)
