"""What is particular to value clipping, AGC, per-example and backward clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, clip64, close, f32, f64, norm64, once, random_like, run

RANKS = {f"r{len(shape)}": shape for shape in [(), (3,), (3, 4), (2, 3, 4), (2, 2, 3, 4)]}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip", {"max_delta": 0.5}),
        ("clip_by_global_norm", {"max_norm": 2.0}),
        ("clip_by_block_rms", {"threshold": 0.7}),
        ("adaptive_grad_clip", {"clipping": 0.9, "eps": 0.5, "axis": None}),
    ],
)
def test_drop_in_for_optax(name, options):
    grads, params = random_like(RANKS, 1), random_like(RANKS, 2)
    expected, _ = once(getattr(optax, name)(**options), grads, params)
    close(once(getattr(oc, name)(**options), grads, params)[0], expected)
    close(once(getattr(oc, name)(*options.values()), grads, params)[0], expected)


@pytest.mark.parametrize(
    "make", [oc.clip_by_global_norm, oc.clip_by_block_rms, oc.clip, oc.adaptive_grad_clip]
)
def test_a_schedule_counts_every_step(make):
    updates, _ = run(make(optax.linear_schedule(4.0, 1.0, 3)), f32(9, NAN, 9, 9, 9), jnp.ones(()))
    close(updates, [4, NAN, 2, 1, 1])


def test_value_clipping_of_non_finite_elements():
    x = f32(NAN, INF, -INF, 0.5, 2)
    close(oc.clip_grad_value(x, 1.0), [NAN, 1, -1, 0.5, 1])
    close(oc.clip_grad_value(x, 1.0, nonfinite="zero"), [0, 0, 0, 0.5, 1])
    close(oc.clip_grad_value(x, None, min_value=1.0), [NAN, INF, 1, 1, 2])
    close(oc.clip_grad_value(x.astype(jnp.float16), 1e6), [NAN, 65504, -65504, 0.5, 2])


def test_value_clipping_keeps_the_phase():
    x = jnp.array([3 + 4j, 0.1j, 0, 3e38 + 3e38j, complex(0, -INF)], jnp.complex64)
    close(oc.clip_grad_value(x, 1.0), [0.6 + 0.8j, 0.1j, 0, (1 + 1j) / 2**0.5, -1j])
    with pytest.raises(ValueError, match="`min_value` has no meaning for complex"):
        oc.clip_grad_value(x, 1.0, min_value=0.0)


def test_value_bounds_by_leaf_and_by_element():
    grads = {"a": f32(-5, 5), "b": f32(-5, 5)}
    close(oc.clip_grad_value(grads, {"a": 1, "*": 2}, min_value=0), {"a": [0, 1], "b": [0, 2]})
    close(oc.clip_grad_value(grads, f32(1, 2)), {"a": [-1, 2], "b": [-1, 2]})


def agc64(grad, weight, axes, clipping, p=2.0):
    def norm(x):
        return (np.abs(f64(x)) ** p).sum(axes, keepdims=True) ** (1 / p)

    return f64(grad) * np.minimum(1, clipping * np.maximum(norm(weight), 1e-3) / norm(grad))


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
    close(oc.metrics(state), {f"clip/{field}/w": value for field, value in expected.items()})


@pytest.mark.parametrize("p", [1, 2, INF])
def test_agc_over_the_whole_model(p):
    grads, params = random_like(RANKS, 1), random_like(RANKS, 2)
    updates, _ = once(oc.adaptive_grad_clip(0.1, per=oc.GLOBAL, ord=p), grads, params)
    close(updates, clip64(grads, 0.1 * norm64(params, p), p))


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


def test_clip_backward_tames_a_recurrence():
    def last(x, limit):
        def step(carry, _):
            carry = oc.clip_backward(carry, limit)
            return {"h": 10 * carry["h"], "n": carry["n"] + 1}, None

        return jax.lax.scan(step, {"h": x, "n": 0}, length=8)[0]["h"] @ f32(3, 4)

    value, slope = jax.jit(jax.value_and_grad(last))(f32(1, 0), 1.0)
    close((value, slope), (3e8, [0.6, 0.8]))
    close(jax.vmap(jax.grad(last), (None, 0))(f32(1, 0), f32(5, INF)), [[3, 4], [3e8, 4e8]])
