"""Per-example clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxclip as oc
from helpers import NAN, clip64, close, f64, once, random_like


def test_per_example_against_numpy():
    grads = random_like({"w": (5, 3), "b": (5,), "head": (5, 2)})
    params = jax.tree.map(lambda x: x[0], grads)
    rows = [clip64({key: grads[key][i] for key in "wb"}, 1.5) for i in range(5)]
    expected = jax.tree.map(lambda *xs: np.mean(xs, 0), *rows) | {
        "head": f64(grads["head"]).mean(0)
    }
    close(once(oc.clip_per_example(1.5, exclude="head"), grads, params)[0], expected)


def test_per_example_with_a_nan_example():
    grads = jnp.array([[NAN, 9.0], [3.0, 4.0]])
    close(once(oc.clip_per_example(1.0), grads, grads[0])[0], [NAN, NAN])
    updates, state = once(oc.clip_per_example(1.0, nonfinite="zero"), grads, grads[0])
    close(updates, [0.3, 0.4])
    assert oc.metrics(state)["clip/nonfinite_steps"] == 1


def test_per_example_refuses_a_plain_gradient():
    params = {"w": jnp.ones((4, 3)), "b": jnp.ones(4)}
    with pytest.raises(ValueError, match=r"One example of b .* has shape \(\)"):
        once(oc.clip_per_example(1.0), params, params)
