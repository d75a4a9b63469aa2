"""Clipping inside the backward pass."""

import jax

import optaxclip as oc
from helpers import INF, close, f32


def test_clip_backward_tames_a_recurrence():
    def last(x, limit):
        def step(carry, _):
            carry = oc.clip_backward(carry, limit)
            return {"h": 10 * carry["h"], "n": carry["n"] + 1}, None

        return jax.lax.scan(step, {"h": x, "n": 0}, length=8)[0]["h"] @ f32(3, 4)

    value, slope = jax.jit(jax.value_and_grad(last))(f32(1, 0), 1.0)
    close((value, slope), (3e8, [0.6, 0.8]))
    close(jax.vmap(jax.grad(last), (None, 0))(f32(1, 0), f32(5, INF)), [[3, 4], [3e8, 4e8]])
