"""Logging from inside a loop that keeps the state to itself: the package's only host callback."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxclip._clip import clip_state
from optaxclip._compat import xla
from optaxclip._report import parts
from optaxclip._report.case import Case
from optaxclip._report.metrics import PEAK, figures, read, spell
from optaxclip._report.report import of_case
from optaxclip._report.text import say
from optaxclip._step.keywords import with_keywords
from optaxclip._stored.kinds import LoggingState
from optaxclip._tree import checks, floats


def with_logging(
    tx: optax.GradientTransformation,
    log: Callable[[int, dict[str, Any]], object] | None = None,
    *,
    every: int = 100,
) -> optax.GradientTransformationExtraArgs:
    """Reports from inside a training loop that hides the state, as FlowJAX's and NumPyro's do.

    Put it outermost, since a guard would hide its skipped calls from it.

    Args:
        tx: The whole optimizer, with its clippers, guard or monitor.
        log: Called on the host as `log(step, metrics)`, where `step` is the number of calls so far
            and the values are NumPy's. Under `vmap` it is called once, and they have an axis of
            runs. Under `pmap` or `shard_map` it is called for each device. It should not raise. By
            default, the `report` is printed whenever it has a new finding.
        every: How many calls of `update` lie between two logs. So that none is missed, a journal or
            a clipper with a window, as `stabilize` has, also logs its largest norm as `peak`.

    Examples:
        >>> tx = oc.clip_by_global_norm(1.0)
        >>> tx = oc.with_logging(tx, lambda step, x: print(step, x["clip/norm_before"]), every=2)
        >>> state = tx.init(0.0)
        >>> for norm in (1.0, 2.0, 3.0, 4.0):
        ...     updates, state = tx.update(norm, state)
        2 2.0
        4 4.0
    """
    checks.transformation(tx, "tx")
    if log is not None and not callable(log):
        raise TypeError(f"`log` must be a function of (step, metrics), or None; got {log!r}.")
    period = checks.count(every, "every", 1)
    inner, printer = with_keywords(tx), _Printer()

    def on_host(calls: Any, states: Any) -> np.bool_:
        step = int(np.asarray(calls).max())
        if log is None:
            printer.show(step, states)
        else:
            log(step, _with_peaks(states, period))
        return np.True_

    @jax.jit
    def send(calls: jax.Array, states: Any) -> jax.Array:
        # A callback with an effect would send each call of the jitted step, due or not, through
        # JAX's dispatch in Python, at about 30 µs for each array. So this one is declared pure.
        call_host = functools.partial(jax.pure_callback, on_host, jax.ShapeDtypeStruct((), bool))
        return xla.when_any(calls % period == 0, call_host, calls, states)

    def init(params: Any) -> LoggingState:
        printer.forget()
        return LoggingState(jnp.zeros((), jnp.int32), inner.init(params))

    def update(
        updates: Any, state: LoggingState, params: Any = None, **extra: Any
    ) -> tuple[Any, LoggingState]:
        clip_state.require_type(state, LoggingState)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        calls = optax.safe_increment(state.logged_calls)
        sent = send(calls, lax.stop_gradient(parts.find(inner_state)))
        updates = jax.tree.map(lambda x: xla.after(sent, x) if floats.is_inexact(x) else x, updates)
        return updates, LoggingState(xla.after(sent, calls), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _with_peaks(found: list[parts.Part[Any]], calls: int) -> dict[str, Any]:
    """The metrics, and the largest of that many recent norms wherever those are kept."""
    readings = read(found)
    for part, reading in zip(found, readings, strict=True):
        if part.role == "clipper" and part.state.rule_state is not None:
            reading.fields[PEAK] = np.asarray(part.state.rule_state)[..., :calls].max(-1)
    journals = (np.asarray(x.journal_state.latest.recent) for x in found if x.journal_state)
    return figures(readings) | {
        spell(f"journal_{copy}" if copy else "journal", PEAK): recent[..., 0, :calls].max(-1)
        for copy, recent in enumerate(journals)
    }


class _Printer:
    """Prints a report when it holds an event that this run has not yet printed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._step, self._told = 0, frozenset[Any]()

    def show(self, step: int, states: list[Any]) -> None:
        if step < self._step:  # A compiled loop starts again without calling `init`.
            self.forget()
        case = Case(states)
        # What lasts is the same event while its counts go up, and its estimated call moves.
        events = {
            (which, x.kind, x.call if x.kind in ("nonfinite", "spike", "rewind") else x.harm)
            for which, notes in case.notes.items()
            for x in notes
        }
        if events - self._told or not (states or self._step):
            say(f"optaxclip: {of_case(case)}\n")
        self._step, self._told = step, self._told | events
