"""Per-example clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from helpers import NAN, clip64, close, f32, f64, once, random_like, run
from meshes import make_mesh, on_shards, place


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


@pytest.mark.parametrize("nonfinite", ["propagate", "zero"])
@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_padding_is_as_if_it_were_not_there(reduce, nonfinite):
    real = random_like({"w": (3, 2), "b": (3,), "head": (3,)})
    padded = jax.tree.map(lambda x: np.insert(x, [0, 2], NAN, 0), real)
    options = {"reduce": reduce, "nonfinite": nonfinite, "per": "*", "exclude": "head"}
    params, mask = jax.tree.map(lambda x: x[0], real), np.array([0, 1, 1, 0, 1], bool)
    found = once(oc.clip_per_example(0.5, weight_by="mask", **options), padded, params, mask=mask)
    close(found, once(oc.clip_per_example(0.5, **options), real, params))


def weighted(grads, weights, **options):
    tx = oc.clip_per_example(1.0, weight_by="n", **options)
    updates, state = run(tx, np.float32(grads), 0.0, n=np.float32(weights))
    return updates, oc.metrics(state)


def test_weights_apply_after_clipping():
    updates, found = weighted([[8, 0.5]], [[1, 3]])
    close([updates[0], found["clip/clip_rate"], found["clip/norm_before"]], [0.625, 0.25, 2.375])
    close(weighted([[8, 0.5]], [[1, 3]], reduce="sum")[0], [2.5])


@pytest.mark.parametrize("nonfinite", ["propagate", "zero"])
def test_a_batch_of_padding_gives_zeros_and_is_no_step(nonfinite):
    updates, found = weighted([[8, 3], [NAN, 1]], [[1, 1], [0, 0]], nonfinite=nonfinite)
    close((updates, found), ([1, 0], weighted([[8, 3]], [[1, 1]])[1]))


@pytest.mark.parametrize("weight", [-1, NAN, np.inf])
@pytest.mark.parametrize(("nonfinite", "expected"), [("propagate", NAN), ("zero", 1)])
def test_a_bad_weight_spoils_its_example(weight, nonfinite, expected):
    updates, found = weighted([[8, 0.5]], [[2, weight]], nonfinite=nonfinite)
    close([updates[0], found["clip/nonfinite_steps"]], [expected, 1])


def test_padding_has_no_derivative():
    def total(grads):
        return once(oc.clip_per_example(1.0, weight_by="n"), grads, 0.0, n=f32(1, 0))[0]

    close(jax.grad(total)(f32(0.5, NAN)), [1, 0])


def test_padding_on_some_devices():
    grads, mask = f32(8, 0.5, NAN, NAN, 0, NAN, -0.25, NAN), np.int32([1, 1, 0, 0, 1, 0, 1, 0])
    tx = oc.clip_per_example(1.0, weight_by="mask", specs=P("x"))
    step = on_shards(lambda g, m: once(tx, g, 0.0, mask=m), P("x"), P())
    updates, state = step(grads, mask)
    close([updates, oc.metrics(state)["clip/clip_rate"]], [1.25 / 4, 0.25])
    on_mesh = place((grads, mask), make_mesh("2d", AxisType.Explicit), (P("x"), P("x")))
    tx = oc.clip_per_example(1.0, weight_by="mask")
    for given in (mask, on_mesh[1]):
        close(jax.jit(lambda g, m: once(tx, g, 0.0, mask=m)[0])(on_mesh[0], given), 1.25 / 4)
