"""Adaptive gradient clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, RANKS, clip64, close, f32, norm64, once, random_like, run
from optaxclip._selfcheck.reference.arrays import agc64


@pytest.mark.parametrize("p", [1, 2, 3])
def test_agc_axes_by_pattern(p):
    shapes = {"conv": {"kernel": (3, 4, 5), "bias": (5,)}, "query": (3, 4, 5), "wide": (2,) * 6}
    grads, params = random_like(shapes, 1), random_like(shapes, 2)
    axes = {"conv": {"kernel": (0, 1), "bias": 0}, "query": 0, "wide": (0, 1, 2, 3, 4)}
    updates, _ = once(oc.adaptive_grad_clip(0.9, axis={"conv": (0, -2)}, ord=p), grads, params)
    close(updates, jax.tree.map(lambda *args: agc64(*args, 0.9, p), grads, params, axes))


def test_agc_with_two_axes_and_a_bias():
    params = {"w": jnp.full((2, 2), 0.5), "b": f32(3, 4)}
    updates, _ = once(oc.adaptive_grad_clip(0.1, axis=(0, 1)), params, params)
    close(updates, {"w": [[0.05] * 2] * 2, "b": [0.3, 0.4]})


def test_agc_with_outputs_first_and_its_metrics():
    params = {"w": jnp.array([[3, 4], [0.03, 0.04]])}
    grads = {"w": jnp.array([[0.03, 0.04]] * 2)}
    updates, state = run(oc.adaptive_grad_clip(0.1, layout="out_first"), [grads] * 3, params)
    close(updates["w"][0], [[0.03, 0.04], [0.003, 0.004]])
    expected = {"norm_before": norm64(grads), "norm_after": norm64(updates["w"][0])}
    expected |= {"clip_rate": 0.5, "nonfinite_steps": 0}
    expected["scale"] = expected["norm_after"] / expected["norm_before"]
    close(oc.metrics(state), {f"clip/{field}/w": value for field, value in expected.items()})


@pytest.mark.parametrize("p", [1, 2, INF])
def test_agc_over_the_whole_model(p):
    grads, params = random_like(RANKS, 1), random_like(RANKS, 2)
    updates, _ = once(oc.adaptive_grad_clip(0.1, per=oc.GLOBAL, ord=p), grads, params)
    close(updates, clip64(grads, 0.1 * norm64(params, p), p))


@pytest.mark.full_compiler
def test_agc_units_have_their_own_range_and_fate():
    grads = jnp.array([[3e30, 3e-30, NAN, 3], [4e30, 4e-30, 1, 4]])
    params = jnp.array([[1, 1e-30, 1, 1e30], [0, 0, 0, 0]])
    for nonfinite, bad in (("propagate", NAN), ("zero", 0)):
        updates, state = once(oc.adaptive_grad_clip(1.0, 0.0, nonfinite=nonfinite), grads, params)
        close(updates, [[0.6, 6e-31, bad, 3], [0.8, 8e-31, bad, 4]])
        assert oc.metrics(state)["clip/nonfinite_steps/_root"] == 1


@pytest.mark.parametrize("per", [oc.UNIT, oc.GLOBAL])
def test_agc_without_a_limit_leaves_zero_weights_alone(per):
    close(once(oc.adaptive_grad_clip(None, 0.0, per=per), f32(3, 4), f32(0, 0))[0], [3, 4])


def test_a_zeroed_unit_is_left_out_of_the_figures():
    grads = {"w": jnp.array([[jnp.nan, 3, 0], [0, 4, 0]]), "lost": jnp.full((2, 3), jnp.nan)}
    tx = oc.adaptive_grad_clip(1.0, nonfinite="zero")
    found = oc.metrics(once(tx, grads, optax.tree.ones_like(grads))[1])
    fields = "norm_before", "norm_after", "clip_rate", "nonfinite_steps"
    close([found[f"clip/{field}/w"] for field in fields], [5, 2**0.5, 0.5, 1])
    close([found[f"clip/{field}/lost"] for field in fields], [jnp.nan, 0, 0, 1])


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("b", (2, 1, 1), [0.3, 0.4]),
        ("bias", (2, 1), [0.3, 0.4]),
        ("w", (2, 1), [1e-4, 0.5]),
        ("weight", (2, 1, 1, 1), [1e-4, 0.5]),
    ],
)
def test_a_convolutions_bias_is_one_unit_with_outputs_first(name, shape, expected):
    grads, params = ({name: x.reshape(shape)} for x in (f32(3, 4), f32(0, 5)))
    updates, _ = once(oc.adaptive_grad_clip(0.1, layout="out_first"), grads, params)
    close(updates[name].ravel(), expected)


@pytest.mark.full_compiler
@pytest.mark.parametrize(
    "scales", [(1, 1), (0, 1), (1, 0), (1e-28, 1e-30), (1e30, 1), (1e30, 1e28)]
)
def test_one_unit_far_from_the_others_is_measured_rightly(scales):
    grads, params = (np.array(x) for x in random_like([(80, 70)] * 2))
    grads[:, 66], params[:, 66] = scales[0] * grads[:, 66], scales[1] * params[:, 66]
    own, weights = (np.linalg.norm(np.float64(x), axis=0) for x in (grads, params))
    clipped, _ = once(oc.adaptive_grad_clip(0.5, eps=0.0), grads, params)
    close(clipped, grads * np.minimum(1, 0.5 * weights / np.where(own, own, 1)))
