"""A traced function that can be looked into, and edited as it runs. Only here is `jax.extend`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from optaxclip._arrays import norms

_COSTLY = {
    *("while", "scan", "pure_callback", "ffi_call", "pallas_call"),
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "fft"),
    *("cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"),
}


def trace(function: Callable[[], Any]) -> tuple["Program", list[Any]]:
    """The program of `function`, and its inputs: the arrays that `function` closes over."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    whole = closed.jaxpr
    return Program(_piece(whole, whole.constvars, whole.eqns, whole.outvars), shapes), closed.consts


class Program:
    def __init__(self, jaxpr: core.Jaxpr, shapes: Any):
        self._jaxpr, self._structure = jaxpr, jax.tree.structure(shapes)

    def has_effects(self) -> bool:
        # JAX counts a collective as one, but it leaves no trace.
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self._jaxpr.effects)

    def is_cheap(self) -> bool:
        """Whether running it in vain costs a few passes over memory, and cannot be noticed."""
        return not self.has_effects() and _COSTLY.isdisjoint(_primitives(self._jaxpr))

    def run(
        self, inputs: Sequence[Any], edits: Mapping[int, Callable[[Any], Any]] | None = None
    ) -> Any:
        """The function's result. `edits` has functions for some of its leaves, by position.

        Such a leaf is replaced as soon as it is computed, so all that follows reads the
        replacement, which must have the same type. An edit is not called if its leaf is merely an
        input or a constant, or is also a later leaf that has an edit.
        """
        jaxpr = self._jaxpr
        outputs = [(jaxpr.outvars[position], edit) for position, edit in (edits or {}).items()]
        edit_of = {var: edit for var, edit in outputs if isinstance(var, core.Var)}
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        start = 0
        for end, equation in enumerate(jaxpr.eqns, 1):
            edited = [var for var in equation.outvars if var in edit_of]
            if edited or end == len(jaxpr.eqns):
                values |= _evaluate(jaxpr, jaxpr.eqns[start:end], values)
                values |= {var: edit_of[var](values[var]) for var in edited}
                start = end
        leaves = [values[x] if isinstance(x, core.Var) else x.val for x in jaxpr.outvars]
        return jax.tree.unflatten(self._structure, leaves)


def _primitives(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if equation.params.get("name") == norms.JIT_NAME:  # Its loop seldom runs.
            continue
        yield equation.primitive.name
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                    yield from _primitives(inner)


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
