"""Two remedies for the published rules that follow a moving average of the norms."""

import jax
import jax.numpy as jnp

from optaxclip._engine.rule import Measurement

_FAR, _LIFT = 10.0, 1.1


def tiny_std(mean: jax.Array) -> jax.Array:
    """The published 1e-6, which shrinks with small norms so that it cannot hide their spikes."""
    return jnp.minimum(1e-6, 1e-5 * mean)


def catch_up(m: Measurement, stored: jax.Array, ready: jax.Array) -> jax.Array:
    """The factor for a group's new average: 1, or -1.1 while the average is far behind.

    An average of clipped norms cannot follow a large rise. It counts as behind from two norms in a
    row above ten times its value, until it has reached a norm. The stored format has no field for
    that flag, so it is the sign of the `stored` average, whose value is `abs(stored)`.
    """
    average, last = jnp.abs(stored), m._last_norm
    far = (m.norm > _FAR * average) & ((last > _FAR * average) | (last == 0))
    behind = ready & jnp.where(stored < 0, m.norm > average, far)
    return jnp.where(behind, -_LIFT, jnp.ones_like(stored))
