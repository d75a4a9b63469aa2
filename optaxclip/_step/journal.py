"""A monitor's journal: the latest events, and the course of the whole run, in a fixed size."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._clip import clip_state, windows
from optaxclip._clip.windows import Window
from optaxclip._norms.norms import vector_norm
from optaxclip._step.batch import StepInfo
from optaxclip._tree.floats import as_float, cast_like

EVENTS = 32
RECENT = 128  # Calls whose loss and norm are kept one by one.
_BINS = 256  # Of the course. When they are full, neighbours merge, and each covers twice the calls.
SPIKE = 25  # Times the usual norm.
_HIGH = 5  # Likewise.
_SURE_SPIKE = 1e5
_SPAN = 5000  # Calls. In a longer run, the high norms are counted for each so many.
# The rows of the course. A bin holds their mean, and of `LOGGED` ones the mean of the logarithm.
TRACKS = ("loss", "clip_before", "clip_after", "gradient", "weights", "step", "factor")
LOGGED = TRACKS[4:]


class Event(enum.IntEnum):
    """A call has the first of these that applies. The numbers are stored."""

    REWIND = 1
    WEIGHTS = 2  # This and the next three were not finite.
    LOSS = 3
    GRADIENT = 4
    UPDATE = 5
    SPIKE = 6


class JournalState(NamedTuple):
    """Its own fields start at zero. Events are newest first, and a stretch of one kind is one."""

    event_kinds: jax.Array
    event_calls: jax.Array
    event_lengths: jax.Array
    event_sizes: jax.Array  # A spike's factor, or how many calls a rewind went back.
    event_groups: jax.Array  # (events, groups): those that were hit when it began.
    high_calls: jax.Array  # For each group.
    course_means: jax.Array  # (tracks, bins)
    course_counts: jax.Array
    latest: Window  # Row 0 holds norms and row 1 losses.
    monitor_state: Any  # A monitor on its own keeps its state here. In a step, this is None.


class Entry(NamedTuple):
    """One call. Norms and `rises`, the gradient's over the usual ones, are by group."""

    call: jax.Array
    norms: jax.Array
    rises: jax.Array
    weights: jax.Array | None
    loss: jax.Array | None
    info: StepInfo


def initial(groups: int) -> JournalState:
    return JournalState(
        event_kinds=jnp.zeros(EVENTS, jnp.int32),
        event_calls=jnp.zeros(EVENTS, jnp.int32),
        event_lengths=jnp.zeros(EVENTS, jnp.int32),
        event_sizes=jnp.zeros(EVENTS, float),
        event_groups=jnp.zeros((EVENTS, groups), bool),
        high_calls=jnp.zeros(groups, jnp.int32),
        course_means=jnp.zeros((len(TRACKS), _BINS), float),
        course_counts=jnp.zeros((len(TRACKS), _BINS), jnp.int32),
        latest=windows.empty(2, RECENT),
        monitor_state=None,
    )


def spike_bar(high_calls: Any, calls: Any, xp: Any = jnp) -> Any:
    """The rise that makes a spike. In a heavy tail, the worst of n high norms grows with n."""
    high = high_calls.astype(float) * _SPAN / xp.maximum(calls, _SPAN).astype(float)
    return xp.clip(high * (SPIKE - 1 + high), SPIKE, _SURE_SPIKE)


def bin_width(call: int) -> int:
    """How many calls a bin covers, once this one is in."""
    return 1 << (call // _BINS).bit_length()


@jax.jit
def note(state: JournalState, entry: Entry) -> JournalState:
    """`state` holds no monitor's. One that starts afresh, after an upgrade, clears the journal."""
    entry = lax.stop_gradient(entry)
    old = jax.tree.map(lambda x: jnp.where(entry.call == 0, jnp.zeros_like(x), x), state)
    new = old._replace(high_calls=clip_state.count_if(old.high_calls, entry.rises > _HIGH))
    return cast_like(_follow(_add_event(_retract(new, entry.info), entry), entry), state)


def _retract(state: JournalState, info: StepInfo) -> JournalState:
    """A rewind that has missed is no event."""
    latest = jnp.arange(EVENTS) == jnp.argmax(is_rewind := state.event_kinds == int(Event.REWIND))
    kinds = jnp.where(info.rewind_missed & is_rewind & latest, 0, state.event_kinds)
    return state._replace(event_kinds=kinds)


def _add_event(state: JournalState, entry: Entry) -> JournalState:
    call, norms, rises, weights, loss, info = entry
    nowhere, nonfinite = jnp.zeros(norms.shape, bool), ~jnp.isfinite(norms)
    broken = nowhere if weights is None else ~jnp.isfinite(weights)
    spiked = rises >= spike_bar(state.high_calls, call)
    cases = {
        Event.REWIND: (info.rewound > 0, nowhere, info.rewound),
        Event.WEIGHTS: (broken.any(), broken, 0),
        Event.LOSS: (loss is not None and ~jnp.isfinite(loss), nonfinite, 0),
        Event.GRADIENT: (nonfinite.any(), nonfinite, 0),
        Event.UPDATE: (info.update_nonfinite, nowhere, 0),
        Event.SPIKE: (spiked.any(), rises >= SPIKE, jnp.where(spiked, rises, 0).max()),
    }
    kind, groups, size = jnp.int32(0), nowhere, as_float(0)
    for event, (applies, hit, amount) in reversed(cases.items()):
        kind, groups = jnp.where(applies, int(event), kind), jnp.where(applies, hit, groups)
        size = jnp.where(applies, as_float(amount), size)

    follows = state.event_calls[0] + state.event_lengths[0] == call
    goes_on = (kind > 0) & (kind == state.event_kinds[0]) & follows

    def pushed(rows: jax.Array, newest: Any) -> jax.Array:
        shifted = jnp.concatenate([jnp.asarray(newest, rows.dtype)[None], rows[:-1]])
        return jnp.where((kind > 0) & ~goes_on, shifted, rows)

    longer = goes_on & (jnp.arange(EVENTS) == 0)
    sizes = as_float(pushed(state.event_sizes, size))
    return state._replace(
        event_kinds=pushed(state.event_kinds, kind),
        event_calls=pushed(state.event_calls, call),
        event_lengths=clip_state.count_if(pushed(state.event_lengths, 1), longer),
        event_sizes=jnp.where(longer, jnp.maximum(sizes, size), sizes),
        event_groups=pushed(state.event_groups, groups),
    )


def _follow(state: JournalState, entry: Entry) -> JournalState:
    figures = {
        "loss": 0 if entry.loss is None else entry.loss,
        "clip_before": entry.info.norm_before_clip,
        "clip_after": entry.info.norm_after_clip,
        "gradient": vector_norm(entry.norms),
        "weights": 0 if entry.weights is None else vector_norm(entry.weights),
        "step": entry.info.update_norm,
        "factor": entry.info.update_factor,
    }
    values = jnp.stack([as_float(figures[track]) for track in TRACKS])
    is_loss = jnp.array([track == "loss" and entry.loss is not None for track in TRACKS])
    known = jnp.isfinite(values) & (is_loss | (values > 0))
    values = jnp.where(known, values, 1)
    norm, loss = TRACKS.index("gradient"), TRACKS.index("loss")
    latest = windows.push(state.latest, *(jnp.stack([x[norm], x[loss]]) for x in (values, known)))

    values = jnp.where(jnp.array([x in LOGGED for x in TRACKS]), jnp.log(abs(values)), values)
    means, counts = _merged(as_float(state.course_means), state.course_counts, entry.call)
    doublings = 32 - lax.clz(entry.call // _BINS)
    bins = lax.broadcasted_iota(jnp.int32, means.shape, 1)
    here = known[:, None] & (bins == entry.call >> doublings)
    counts = clip_state.count_if(counts, here)
    share = 1 / as_float(jnp.maximum(counts, 1))
    means = jnp.where(here, means + (share * values[:, None] - share * means), means)
    return state._replace(course_means=means, course_counts=counts, latest=latest)


def _merged(means: jax.Array, counts: jax.Array, call: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With each two bins as one, if this call would fall beyond the last."""
    is_full = (call >= _BINS) & (lax.population_count(call) == 1)
    total = counts[:, ::2] + counts[:, 1::2]
    share = as_float(counts[:, ::2]) / as_float(jnp.maximum(total, 1))
    mean = share * means[:, ::2] + (1 - share) * means[:, 1::2]
    mean, total = (jnp.pad(x, ((0, 0), (0, _BINS // 2))) for x in (mean, total))
    return jnp.where(is_full, mean, means), jnp.where(is_full, total, counts)
