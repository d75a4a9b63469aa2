"""The step's state as 0.1.0 to 0.3.0 saved it, and its migration to `StepState`.

It was the tuple `(monitor, guard)`, with a rewind's state as a third:

    monitor  an `EmptyState`, a `MonitorState`, or a `JournalState` around that
    guard    a `SkipState` around `(clipper, mover)`. With accumulation, a `SkipState` for the
             micro-batches held an `AccumulateState`, which held that one
    mover    the optimizer's state, or a tuple that went on with the brake's and the cap's

A chain that ends in `skip_bad_steps` can have the same shape. It is then read as a step, whose
parts keep their order, and so each still finds its place.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.windows import Window
from optaxclip._methods.median import recent_norms
from optaxclip._methods.signal import SignalState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.batch import StepInfo
from optaxclip._step.brake import SHARE, Brake, BrakeState
from optaxclip._step.cap import TighteningState, latest_norms
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.journal import JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.needs import why_whole_steps
from optaxclip._step.rewind import Rewind
from optaxclip._step.snapshot import RewindState
from optaxclip._step.state import StepState
from optaxclip._tree import checks
from optaxclip._tree.paths import flatten, is_hole, map_nodes, records, unboxed

# Three fields of `RewindState`, and one of `BrakeState`: a loss that began at zero is let go of.
RENAMED = {"point": "snapshot", "points": "snapshots", "far": "tried_twice"}
RENAMED |= {"began_at_zero": "has_let_go"}
_NO_LOSS = np.finfo(np.float32).tiny  # The `acc_loss` of a window that had been given none.
_COPIES = ("cache", "z", "x0")  # Where SAM, schedule-free and Mechanic keep weights.
_OPTIONAL = ("journal_state", "brake_state", "rewind_state", "accumulator_state", "monitor_state")


class AccumulateState(NamedTuple):
    """Between windows, `acc_loss` was 1 if a dropped micro-batch had just flushed one."""

    mini_step: Any
    gradient_step: Any
    acc_grads: Any
    acc_loss: Any
    inner_opt_state: Any
    acc_weight: Any = None  # With this field, the class was called `WeightedState`.


def migrate(tree: Any) -> Any:
    """`tree`, whose states have their types, with a `StepState` for each step of format 1."""
    return map_nodes(_step, tree, _is_step)


def _items(node: Any) -> dict[int, Any]:
    """Of a tuple, which Orbax restores as a list, and Flax and NNX as a dict. Empty for others."""
    if isinstance(node, Mapping) and all(str(key).isdigit() for key in node):
        return {int(key): x for key, x in node.items()}
    return dict(enumerate(node)) if type(node) in (tuple, list) else {}


def _is_step(node: Any) -> bool:
    items = _items(node)
    if not isinstance(guard := items.get(1), SkipState | GuardState) or max(items) > 2:
        return False
    inner = getattr(guard, "inner_state", None)  # NNX leaves it out if it holds no array.
    is_pair = inner is None or (max(_items(inner), default=2) < 2 and not _is_step(inner))
    return (is_pair or isinstance(inner, AccumulateState)) and all(
        isinstance(items.get(index), kind) or not jax.tree.leaves(items.get(index))
        for index, kind in ((0, MonitorState | JournalState), (2, RewindState))
    )


def _step(node: Any) -> StepState:
    items = _items(node)
    monitor, outer, rewind = items.get(0), items[1], items.get(2)
    inner = getattr(outer, "inner_state", None)
    window = inner if isinstance(inner, AccumulateState) else None
    guard = window.inner_opt_state if window else outer
    clip, mover = map(_items(getattr(guard, "inner_state", None)).get, range(2))
    journal = monitor if isinstance(monitor, JournalState) else None
    monitor = journal.monitor_state if journal else monitor
    opt_state, brake, cap = _split(mover, clip)
    accumulator, last = _counts(outer, window, guard)
    if rewind:  # `far` said that a second update was due, which the next call now sees for itself.
        no = np.zeros(last.stepped.shape, bool)
        rewind = rewind._replace(tried_twice=no, missed=no)
    return StepState(
        opt_state=migrate(opt_state),
        clip_state=clip,
        guard_state=GuardState(*guard[: len(GuardState._fields)]),
        accumulator_state=accumulator,
        brake_state=brake,
        cap_state=cap,
        rewind_state=rewind or None,
        monitor_state=monitor or None,
        journal_state=journal._replace(monitor_state=None) if journal else None,
        last=last,
        stored_names=None,
    )


def _split(mover: Any, clip: Any) -> tuple[Any, BrakeState | None, ClipState | None]:
    """Only `stabilize` had a cap, and its clipper kept a window."""
    items = _items(mover)
    brake = items[1] if isinstance(items.get(1), BrakeState) else None
    cap = items.get(end := 2 if brake else 1)
    has_window = isinstance(getattr(clip, "rule_state", None), Window)
    if has_window and isinstance(cap, ClipState) and max(items) == end:
        return items.get(0), brake, cap
    return (items.get(0), brake, None) if brake else (mover, None, None)


def _counts(outer: Any, window: Any, guard: Any) -> tuple[AccumulatorState | None, StepInfo]:
    """Format 1 did not record what the latest call did, so that is worked out from its counters."""
    xp: Any = jnp if any(map(checks.is_traced, jax.tree.leaves(outer))) else np

    def read(field: Any) -> Any:
        return xp.asarray(unboxed(field))

    norm, refused = read(outer.last_norm), read(guard.consecutive_skips) > 0
    accumulator, dropped, closed = None, xp.zeros_like(refused), read(guard.steps_seen) > 0
    if window:
        is_open, loss = read(window.mini_step) > 0, read(window.acc_loss)
        dropped = read(outer.consecutive_skips) > 0
        closed &= ~is_open & (~dropped | (loss == 1))
        accumulator = AccumulatorState(
            **{field: getattr(window, field) for field in AccumulateState._fields[:4]},
            has_loss=is_open & (loss != _NO_LOSS),
            acc_weight=window.acc_weight,
            batches_seen=outer.steps_seen,
            dropped_batches=outer.skipped_steps,
            consecutive_drops=outer.consecutive_skips,
        )
    blank = StepInfo(*(xp.zeros(norm.shape, x.dtype) for x in jax.eval_shape(StepInfo.blank)))
    facts = {"stepped": closed & ~refused, "skipped": closed & refused, "dropped": dropped}
    return accumulator, blank._replace(grad_norm=norm, **facts)


def layouts(tree: Any) -> Iterator[Any]:
    """`tree` as format 1 held it: with all its steps' stages, and then without some of them."""

    def nested(tree: Any, absent: dict[str, Any]) -> Any:
        def of_step(state: StepState) -> Any:
            return _nested(state._replace(opt_state=nested(state.opt_state, absent), **absent))

        return map_nodes(of_step, tree, lambda x: isinstance(x, StepState))

    plain = map_nodes(recent_norms, tree, lambda x: isinstance(x, SignalState))
    plain = map_nodes(latest_norms, plain, lambda x: isinstance(x, TighteningState))
    for has_limit in (False, True):
        full = map_nodes(functools.partial(_with_refused, has_limit), plain, _is_whole)
        for count in range(len(_OPTIONAL) + 1):
            for absent in itertools.combinations(_OPTIONAL, count):
                yield nested(full, dict.fromkeys(absent))


def _is_whole(node: Any) -> bool:
    return isinstance(node, StepState) and bool(why_whole_steps(node.opt_state))


def _with_refused(has_limit: bool, state: StepState) -> StepState:
    """Format 1 let an optimizer that needs its steps whole have the brake, rewind and a cap."""
    copies = (getattr(x, field, None) for _, x in records(state.opt_state) for field in _COPIES)
    weights = next((x for x in copies if x is not None), None)
    if has_limit and (cap := state.cap_state):
        state = state._replace(cap_state=cap._replace(rule_state=UpdateRatioState.zeros(1)))
    rewind = jax.eval_shape(Rewind(2).init, weights, state.opt_state)
    return state._replace(brake_state=Brake(SHARE, None).init(), rewind_state=rewind)


def _nested(state: StepState) -> tuple[Any, ...]:
    after = [x for x in (state.brake_state, state.cap_state) if x]
    mover = (state.opt_state, *after) if after else state.opt_state
    guard = SkipState(*state.guard_state, (state.clip_state, mover))
    if window := state.accumulator_state:
        inner = AccumulateState._make([*window[:4], guard, window.acc_weight])
        guard = guard._replace(history=None, inner_state=inner)
    monitor: Any = state.monitor_state or optax.EmptyState()
    if state.journal_state:
        monitor = state.journal_state._replace(monitor_state=monitor)
    if rewind := state.rewind_state:  # It took any leaf called `hyperparams` for Optax's.
        copies = rewind.snapshot.kept_state
        leaves = [None if "hyperparams" in path else x for path, x in flatten(copies)]
        kept = jax.tree.unflatten(jax.tree.structure(copies, is_hole), leaves)
        rewind = rewind._replace(snapshot=rewind.snapshot._replace(kept_state=kept), missed=None)
    return monitor, guard, rewind
