"""Watching each group's gradient, so that a report can say where and when a run went wrong."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.measured import Measured
from optaxclip._compat import xla
from optaxclip._step.batch import Batch, StepInfo
from optaxclip._step.journal import TRACKS, Entry, JournalState, initial, note
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, cast_like, is_inexact, zeros
from optaxclip._tree.grouping import LEAF, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.paths import inexact_shapes

_UNJUDGED = 2  # A group's first norms.
_WARMUP = 5  # The usual norm starts as the geometric mean of this many.
_MEMORY = 20  # From then on it is a moving average over about this many,
_MOST = 10.0  # to which one norm adds at most this multiple of it.
CALL_NUMBERS = ("last_nonzero", "spike_call", "first_nonfinite")  # The fields that start at -1.


class MonitorState(NamedTuple):
    """Names are stored as in `ClipState`. Calls count from 0, and -1 means never."""

    prefix: dict[str, tuple[()]]
    groups: Any
    signature: jax.Array
    shown: dict[str, tuple[()]]  # `prefix` again, or empty if it has no metrics.
    calls_seen: jax.Array
    spoiled_calls: jax.Array  # Those at which any group was not finite.
    calmest_norm: jax.Array  # The least that the largest usual norm has been; 0 in the warm-up.
    # The rest have one row for each group.
    latest_norm: jax.Array  # Finite if and only if the gradient was.
    weight_norm: jax.Array | None
    usual_norm: jax.Array
    usual_calls: jax.Array  # How many norms went into it: those that were finite and not zero.
    last_nonzero: jax.Array
    spike_factor: jax.Array  # The largest norm relative to the usual one at the time.
    spike_norm: jax.Array
    spike_call: jax.Array
    nonfinite_calls: jax.Array
    first_nonfinite: jax.Array

    def metrics(self, xp: Any) -> dict[str, Any]:
        norm = self.latest_norm
        if not self.shown or self.weight_norm is None:
            return {"norm": norm} if self.shown else {}
        return {"norm": norm, "ratio": norm / xp.where(norm == 0, 1, self.weight_norm)}


@dataclasses.dataclass(frozen=True)
class Monitor:
    options: Options
    relative: bool
    quiet: bool
    journal: bool

    def init(self, params: Any) -> tuple[MonitorState, JournalState | None]:
        plan = self.options.plan(params)

        def rows(value: int, dtype: Any = float) -> Any:
            return jnp.full(len(plan.names), value, dtype)

        state = MonitorState(
            **clip_state.identity(self.options, plan),
            shown={} if self.quiet else clip_state.store_prefix(self.options.name),
            **zeros(jnp.int32, "calls_seen", "spoiled_calls") | zeros(float, "calmest_norm"),
            latest_norm=rows(0),
            weight_norm=rows(0) if self.relative else None,
            usual_norm=rows(0),
            usual_calls=rows(0, jnp.int32),
            spike_factor=rows(0),
            spike_norm=rows(0),
            nonfinite_calls=rows(0, jnp.int32),
            **{field: rows(-1, jnp.int32) for field in CALL_NUMBERS},
        )
        return state, initial(len(plan.names)) if self.journal else None

    def watch(
        self, state: Any, journal: JournalState | None, batch: Batch, info: StepInfo
    ) -> tuple[MonitorState, JournalState | None]:
        tree, params, p = batch.plan.only_selected(batch.grads.given), batch.params, self.options.p
        plan = self.options.plan(tree)
        clip_state.require_groups(state, state.latest_norm, plan)
        if (state.weight_norm is None) == self.relative:
            raise clip_state.foreign_state("it was made with another `relative`")
        norms = as_float(batch.grads.norms(plan, p).saturated)
        new, rises = _record(state, norms, plan.sizes() == 0)
        weights = None
        # Gradients by example have no weights of their shape.
        if self.relative or (journal and set(inexact_shapes(tree)) <= set(inexact_shapes(params))):
            watched = plan.put(tree, plan.take_params(params, plan.take(tree)))
            measured = Measured(watched).norms(plan, p)
            new = new._replace(weight_norm=measured.value if self.relative else None)
            is_mask = jnp.isinf(measured.value) & (norms == 0)  # Such as attention's, of -inf.
            weights = jnp.where(is_mask, 0, measured.saturated)
        if journal:
            entry = Entry(state.calls_seen, norms, rises, weights, batch.loss, info)
            journal = note(journal, entry)
        return cast_like(new, state), journal

    def after(self, journal: JournalState | None, updates: Any) -> Any:
        """The same updates, which wait until a journal has read the weights that they overwrite."""
        if journal is None:
            return updates
        done = journal.course_counts[TRACKS.index("weights"), 0] >= 0
        return jax.tree.map(lambda x: xla.after(done, x) if is_inexact(x) else x, updates)


class BareMonitor(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `monitor` returns. A step takes its `stage`, and so shares its measured gradients."""

    stage: Monitor


def monitor(
    per: Per = LEAF,
    *,
    relative: bool = False,
    quiet: bool = False,
    journal: bool = False,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    specs: Any = None,
    name: str = "monitor",
) -> optax.GradientTransformationExtraArgs:
    """Records each group's norms for `report`, and passes the gradients on untouched.

    For each group it keeps the latest and the usual norm, the worst spike and its call, and the
    non-finite calls. A guard hides bad calls from all that it wraps, so put the monitor first in
    the chain, or pass it as `with_clipping(..., monitor=...)`.

    Args:
        relative: Also report `ratio`, the norm over that of the group's weights. This costs a pass
            over them, and `update` needs `params`.
        quiet: Have no keys in `metrics`, and only feed `report`.
        journal: Also keep the last 32 events, and the course of the loss and the norms, so that
            `report` can tell a lost run and when it went wrong. Give `update` the loss as `value`.
            If it gets `params`, this costs a pass over them. In a step, a monitor always has one.

    Examples:
        >>> grads = {"a": jnp.array([3.0, 4.0]), "b": jnp.array([jnp.nan, 1.0])}
        >>> tx = oc.with_clipping(optax.adam(1e-3), 1.0, monitor=oc.monitor())
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(oc.metrics(state)["monitor/norm/a"], oc.report(state).suspects)
        5.0 ('b',)
    """
    checks.choice(relative, "relative", (True, False))
    checks.choice(quiet, "quiet", (True, False))
    checks.choice(journal, "journal", (True, False))
    options = Options(per, ord, stacked, include, exclude, specs=specs, name=name)
    stage = Monitor(options, relative, quiet, journal)

    def joined(state: MonitorState, events: JournalState | None) -> MonitorState | JournalState:
        return events._replace(monitor_state=state) if events else state

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        clip_state.require_type(state, JournalState if journal else MonitorState)
        events = state._replace(monitor_state=None) if journal else None
        state = state.monitor_state if journal else state
        batch = Batch.of(options.plan(updates), Measured(updates), params, extra if journal else {})
        state, events = stage.watch(state, events, batch, StepInfo.blank())
        return updates if params is None else stage.after(events, updates), joined(state, events)

    transformation = BareMonitor(lambda params: joined(*stage.init(params)), update)
    transformation.stage = stage
    return transformation


def choose_monitor(given: Any, **shared: Any) -> Monitor | None:
    """It always has a journal. `shared` is for the quiet monitor that True stands for."""
    if given is None or given is False:
        return None
    if given is True:
        given = monitor(quiet=True, **shared)
    if not isinstance(given, BareMonitor):
        raise TypeError(f"`monitor` must be oc.monitor(...), True or None; got {given!r}.")
    return dataclasses.replace(given.stage, journal=True)


@jax.jit
def _record(
    state: MonitorState, norm: jax.Array, empty: jax.Array
) -> tuple[MonitorState, jax.Array]:
    """The new state, and each norm over the usual one, or zero if it is not judged."""
    call, bad = state.calls_seen, ~jnp.isfinite(norm)
    counted, warm = ~bad & (norm > 0), state.usual_calls >= _WARMUP
    usual = as_float(state.usual_norm)
    new, old = jnp.where(counted, norm, 1), jnp.where(usual > 0, usual, 1)
    # Logarithms, since the quotient of two norms may be out of range.
    rise = jnp.log(new) - jnp.log(old)
    # A layer behind one that starts at zero wakes up, so at first it is held to the largest.
    is_known = state.usual_calls >= _MEMORY
    surprise = jnp.where(is_known, rise, jnp.log(new) - jnp.log(jnp.maximum(old, usual.max())))
    factor = jnp.minimum(jnp.exp(surprise), jnp.finfo(rise.dtype).max)
    factor = jnp.where(counted & (state.usual_calls >= _UNJUDGED), factor, 0)
    worst = factor > as_float(state.spike_factor)
    share = 1 / as_float(jnp.minimum(state.usual_calls, _MEMORY - 1) + 1)
    moved = jnp.where(
        warm,
        old + share * (jnp.minimum(new, _MOST * old) - old),
        jnp.exp(jnp.log(old) + share * rise),
    )
    usual = jnp.where(counted, jnp.minimum(moved, jnp.finfo(moved.dtype).max), usual)
    level, calmest = usual.max(), as_float(state.calmest_norm)
    calmer = warm.any() & ((calmest == 0) | (level < calmest))
    state = state._replace(
        calls_seen=optax.safe_increment(call),
        spoiled_calls=clip_state.count_if(state.spoiled_calls, bad.any()),
        calmest_norm=jnp.where(calmer, level, calmest),
        latest_norm=norm,
        usual_norm=usual,
        usual_calls=clip_state.count_if(state.usual_calls, counted),
        last_nonzero=jnp.where((norm != 0) | empty, call, state.last_nonzero),
        spike_factor=jnp.where(worst, factor, as_float(state.spike_factor)),
        spike_norm=jnp.where(worst, norm, as_float(state.spike_norm)),
        spike_call=jnp.where(worst, call, state.spike_call),
        nonfinite_calls=clip_state.count_if(state.nonfinite_calls, bad),
        first_nonfinite=jnp.where(bad & (state.first_nonfinite < 0), call, state.first_nonfinite),
    )
    return state, factor
