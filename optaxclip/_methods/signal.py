"""Telling a rare signal from bad batches, which a norm alone cannot do.

A model whose signal is clipped drifts, until every ordinary gradient pushes against the high ones
and has withered to balance what the clip leaves of them. Under a clipped fault it settles, and the
ordinary gradients push both ways. docs/rules.md has the rule.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxclip._clip import windows
from optaxclip._clip.clip_state import keep_rows
from optaxclip._clip.rule import Measurement, times
from optaxclip._clip.windows import Window
from optaxclip._norms.direction import WIDTH
from optaxclip._norms.norms import vector_norm
from optaxclip._tree.floats import as_float

_HIGH = 4  # Times the median.
_KEPT = 8  # High gradients.
FLOOR = 1.0  # What recurs is cut no harder than the customary global limit would cut it.
_MEMORY, _OPPOSED = 50, 0.95  # Of about so many ordinary gradients, this share must push back.
_BALANCE = 3  # They have withered below this many times the mean pull of the clipped high ones.
_LONGEST_PERIOD = 100  # Steps. What comes back after longer may be one bad batch in each epoch.
_MOST_PULL = 10  # Times the median: a periodic term's norm over its period.
_ALONG = 0.5  # Its least mean cosine with the earlier ones. Noise may be clipped with no bias.
_REACH = 100  # A loss over its gradient's norm is about how far the weights must go to remove it.


class SignalState(NamedTuple):
    """A row for each group. Every field starts at zero."""

    norms_state: Window  # The recent norms, as `clip_by_median` keeps them.
    high_norms: Window
    high_ages: jax.Array  # For each of those, the steps since.
    high_direction: jax.Array  # A running mean of their directions.
    opposed_share: jax.Array  # Of the ordinary gradients, those that pointed against it.
    is_starved: jax.Array  # Whether the high gradients have proved to be a signal.
    admitted_norm: jax.Array  # Of the latest high gradient if it was taken for one, or else zero.


def initial(norms: Window) -> SignalState:
    groups = len(norms.filled)
    return SignalState(
        norms_state=norms,
        high_norms=windows.empty(groups, _KEPT),
        high_ages=jnp.zeros((groups, _KEPT), jnp.int32),
        high_direction=jnp.zeros((groups, WIDTH), float),
        opposed_share=jnp.zeros(groups, float),
        is_starved=jnp.zeros(groups, bool),
        admitted_norm=jnp.zeros(groups, float),
    )


def raise_limit(
    state: SignalState, m: Measurement, limit: jax.Array, ratio: jax.Array, median: jax.Array
) -> tuple[jax.Array, SignalState]:
    """The limit for this gradient, and the state that has seen it, but for its recent norms."""
    loss = as_float(0 if m._loss is None else m._loss)
    is_within_reach = abs(loss) <= _REACH * vector_norm(m.norm)  # A target of -9999 is not.
    return _raise_limit(state, limit, ratio, median, m.norm, m._directions(), is_within_reach)


@jax.jit
def _raise_limit(
    state: SignalState,
    limit: jax.Array,
    ratio: jax.Array,
    median: jax.Array,
    norm: jax.Array,
    direction: jax.Array,
    is_within_reach: jax.Array,
) -> tuple[jax.Array, SignalState]:
    highs, ages = state.high_norms, optax.safe_increment(state.high_ages)
    high_way, opposed = as_float(state.high_direction), as_float(state.opposed_share)
    along, is_opposed = (direction * high_way).sum(1), opposed > _OPPOSED
    size = windows.largest(highs, jnp.ones_like(highs.filled))  # A lone spike raises nothing.
    share = as_float(highs.filled) / jnp.maximum(windows.oldest(Window(ages, highs.filled)), 1)
    whole = times(ratio, size)
    floor = jnp.minimum(whole, FLOOR)

    is_starved = is_opposed & (state.is_starved | (median < _BALANCE * share * floor))
    is_periodic = _is_due(ages, highs.filled) & (share * size < _MOST_PULL * median)
    is_periodic &= along > _ALONG
    is_signal = (is_starved | is_periodic) & is_within_reach
    limit = jnp.maximum(limit, jnp.where(is_signal, whole, floor))

    is_high, is_against = norm > _HIGH * median, along < 0
    recurs = is_high & ~(is_opposed & is_against)  # One that goes with the others is only a rise.
    ages, high_way = keep_rows(
        recurs,
        (jnp.pad(ages[:, :-1], ((0, 0), (1, 0))), high_way + (direction - high_way) / _KEPT),
        (ages, high_way),
    )
    opposed += jnp.where(is_high, 0, (as_float(is_against) - opposed) / _MEMORY)
    highs = windows.push(highs, norm, recurs)
    admitted = jnp.where(recurs, jnp.where(is_signal, norm, 0), as_float(state.admitted_norm))
    new = highs, ages, high_way, opposed, is_starved, admitted
    return limit, SignalState(state.norms_state, *keep_rows(norm > 0, new, tuple(state[1:])))


def _is_due(ages: jax.Array, known: jax.Array) -> jax.Array:
    """Whether the last three high gradients and this step are evenly spaced."""
    period = ages[:, 0]
    is_even = (ages[:, 1] == 2 * period) & (ages[:, 2] == 3 * period)
    return (known >= 3) & is_even & (period > 1) & (period <= _LONGEST_PERIOD)
