"""The most recent values of each group, and their statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from optaxclip._clip.clip_state import keep_rows
from optaxclip._tree.floats import as_float, quotient, safe_sqrt


class Window(NamedTuple):
    recent: jax.Array  # (groups, length), newest first, zero where not yet filled.
    filled: jax.Array


def empty(groups: int, length: int) -> Window:
    return Window(jnp.zeros((groups, length), float), jnp.zeros(groups, jnp.int32))


def push(window: Window, values: jax.Array, when: jax.Array) -> Window:
    """Adds a value to the groups where `when` holds."""
    newest = values.astype(window.recent.dtype)[:, None]
    recent = jnp.concatenate([newest, window.recent[:, :-1]], axis=1)
    return keep_rows(when, Window(recent, jnp.minimum(window.filled + 1, recent.shape[1])), window)


def _is_filled(window: Window) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, window.recent.shape, 1) < window.filled[:, None]


def mean_and_std(window: Window, ddof: int) -> tuple[jax.Array, jax.Array]:
    # Relative to the largest value, so that the square of a spike cannot overflow.
    largest = lax.stop_gradient(jnp.abs(as_float(window.recent)).max(axis=1))
    magnitude = jnp.where(largest > 0, largest, 1)
    values, count = quotient(as_float(window.recent), magnitude[:, None]), as_float(window.filled)
    mean = values.sum(axis=1) / jnp.maximum(count, 1)
    deviations = jnp.where(_is_filled(window), values - mean[:, None], 0)
    variance = jnp.square(deviations).sum(axis=1) / jnp.maximum(count - ddof, 1)
    return mean * magnitude, safe_sqrt(variance) * magnitude


def lower_median(window: Window) -> jax.Array:
    """Of the values that are not zero; inf where there are none."""
    recent = as_float(window.recent)
    ranked = jnp.sort(jnp.where(recent != 0, recent, jnp.inf), axis=1)
    middle = jnp.maximum((recent != 0).sum(axis=1, keepdims=True, dtype=jnp.int32) - 1, 0) // 2
    return jnp.take_along_axis(ranked, middle, axis=1, mode="clip")[:, 0]


def largest(window: Window, rank: jax.Array) -> jax.Array:
    """Each group's value of that rank, counted from 0; zero if it has too few."""
    ranked = jnp.sort(as_float(window.recent), axis=1, descending=True)
    return _at(ranked, rank)


def oldest(window: Window) -> jax.Array:
    return _at(as_float(window.recent), window.filled - 1)


def _at(rows: jax.Array, index: jax.Array) -> jax.Array:
    places = lax.broadcasted_iota(jnp.int32, rows.shape, 1)
    return jnp.where(places == index[:, None], rows, 0).sum(1)


def percentile(window: Window, percent: ArrayLike) -> jax.Array:
    """Linearly interpolated; inf for an empty window.

    `jnp.nanpercentile` would need NaN in the unfilled slots, which trips `jax_debug_nans`.
    """
    recent = as_float(window.recent)
    ranked = jnp.sort(jnp.where(_is_filled(window), recent, jnp.finfo(recent.dtype).max), axis=1)
    last = jnp.maximum(window.filled - 1, 0)
    position = as_float(percent) * as_float(last) / 100
    below = jnp.clip(position.astype(jnp.int32), 0, last)
    index = jnp.stack([below, jnp.minimum(below + 1, last)], axis=1)
    low, high = jnp.take_along_axis(ranked, index, axis=1, mode="clip").T
    value = jnp.where(below == last, low, low + (high - low) * (position - as_float(below)))
    return jnp.where(window.filled > 0, value, jnp.inf)
