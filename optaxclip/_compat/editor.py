"""Editing a traced program, for JAX before 0.12.2. Delete this file with support for those.

There a select after the optimizer is three times as slow as the optimizer alone, and stores a copy
of its state. No other file uses `jax.extend`, and later versions never import this one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

Choose = Callable[[int, Any], Any]  # From the position of a leaf of the state, and its new value.


class Editor:
    """A function of no arguments. Its `inputs` are the arrays that it closes over."""

    def __init__(self, function: Callable[[], Any]):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        whole = closed.jaxpr
        self.jaxpr = _piece(whole, whole.constvars, whole.eqns, whole.outvars)
        self.inputs, self._shapes = closed.consts, shapes

    def run_choosing(
        self, inputs: Sequence[Any], choose: Choose, gate: Callable[[Any], Any]
    ) -> tuple[list[Any], Any]:
        """For a function that returns a state and updates: the chosen leaves, and the updates.

        Each large leaf is chosen as soon as its new value exists, and the updates are computed from
        `gate` of the choice. So nothing else reads the old array, and XLA can overwrite it.
        """
        chosen = {}

        def edit(position: int, new: Any) -> Any:
            chosen[position] = choice = choose(position, new)
            return gate(choice) if jax.typeof(choice) == jax.typeof(new) else new

        shapes = jax.tree.leaves(self._shapes[0])
        state, updates = self.run(inputs, {i: edit for i, x in enumerate(shapes) if np.size(x) > 1})
        leaves = enumerate(jax.tree.leaves(state))
        return [chosen[i] if i in chosen else choose(i, new) for i, new in leaves], updates

    def run(self, inputs: Sequence[Any], edits: Mapping[int, Choose] | None = None) -> Any:
        """The function's result. `edits` has functions for some of its leaves, by position.

        Such a leaf is replaced as soon as it is computed, so all that follows reads the
        replacement, which must have the same type. An edit is not called if its leaf is merely an
        input or a constant, or is also a later leaf that has an edit.
        """
        jaxpr, edits = self.jaxpr, edits or {}
        place = {jaxpr.outvars[i]: i for i in edits if isinstance(jaxpr.outvars[i], core.Var)}
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        start = 0
        for end, equation in enumerate(jaxpr.eqns, 1):
            edited = {var: place[var] for var in equation.outvars if var in place}
            if edited or end == len(jaxpr.eqns):
                values |= _evaluate(jaxpr, jaxpr.eqns[start:end], values)
                values |= {var: edits[i](i, values[var]) for var, i in edited.items()}
                start = end
        leaves = [values[x] if isinstance(x, core.Var) else x.val for x in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(self._shapes), leaves)


def _piece(whole: core.Jaxpr, inputs: Any, equations: Any, outputs: Any) -> core.Jaxpr:
    names = whole.debug_info.with_unknown_names()
    return whole.replace(
        constvars=[], invars=inputs, eqns=equations, outvars=outputs, debug_info=names
    )


def _evaluate(whole: core.Jaxpr, equations: Any, known: dict[Any, Any]) -> dict[Any, Any]:
    """Every value that a run of equations computes."""
    read = (x for equation in equations for x in equation.invars if isinstance(x, core.Var))
    inputs = [var for var in dict.fromkeys(read) if var in known]
    outputs = [var for equation in equations for var in equation.outvars]
    function = core.jaxpr_as_fun(core.ClosedJaxpr(_piece(whole, inputs, equations, outputs), []))
    return dict(zip(outputs, function(*(known[var] for var in inputs)), strict=True))
