"""Per-example clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxclip as oc
from helpers import NAN, clip64, close, f64, once, random_like, run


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


def test_a_zeroed_example_is_left_out_of_the_figures():
    grads = jnp.full((100, 1), 5.0).at[7].set(NAN)
    found = oc.metrics(once(oc.clip_per_example(1.0, nonfinite="zero"), grads, grads[0])[1])
    close([found[f"clip/{x}"] for x in ("clip_rate", "norm_before", "norm_after")], [1, 5, 1])


@pytest.mark.parametrize("seed", range(3))
def test_the_clip_rate_is_the_mean_over_steps_with_a_finite_example(seed):
    steps = np.random.default_rng(seed).choice(np.float32([0.5, 3, NAN]), (60, 2))
    steps[seed] = NAN
    tx = oc.clip_per_example(lambda step: 1 + step / 100, nonfinite="zero")
    found = oc.metrics(run(tx, steps, 0.0)[1])
    shares = [np.mean(row[np.isfinite(row)] > 1) for row in steps if np.isfinite(row).any()]
    close(found["clip/clip_rate"], np.mean(shares))
    assert found["clip/nonfinite_steps"] == np.isnan(steps).any(1).sum()
    close(found["clip/limit"], 1.59)


def test_per_example_refuses_a_plain_gradient():
    params = {"w": jnp.ones((4, 3)), "b": jnp.ones(4)}
    with pytest.raises(ValueError, match=r"One example of b .* has shape \(\)"):
        once(oc.clip_per_example(1.0), params, params)
