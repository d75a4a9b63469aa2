"""The soft spectral clip, against an SVD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, f64, once, random_like, same_bits, slow
from meshes import make_mesh, on_shards, place
from optaxclip._selfcheck.reference.arrays import soft64


def with_spectrum(values, seed=0):
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((n, len(values))))[0] for n in (64, 96))
    return np.float32((u * values) @ v.T)


def spectrum(x):
    return np.linalg.svd(f64(x), compute_uv=False)


@pytest.mark.parametrize("shape", [(), (4,), (3, 5), (5, 3), (2, 4, 3), (0, 3)])
def test_each_rank(shape):
    grads = random_like(shape)
    close(once(oc.soft_spectral_clip(1.5), grads)[0], soft64(grads, 1.5), atol=1e-6)


def test_a_complex_matrix():
    grads = np.complex64(f64(random_like((4, 3), 1)) + 1j * f64(random_like((4, 3), 2)))
    close(once(oc.soft_spectral_clip(1.0), grads)[0], soft64(grads, 1.0), atol=1e-6)


def test_the_layers_of_a_stack_are_clipped_apart():
    grads = random_like({"s": {"bias": (4, 2), "kernel": (3, 2, 4)}})
    tx = oc.soft_spectral_clip({"s/0": 1, "s/1/kernel": 2}, stacked={"s": 1}, exclude="s/1/bias")
    found, given = once(tx, grads)[0]["s"], grads["s"]
    close(found["bias"].T, [soft64(given["bias"][:, 0], 1), given["bias"][:, 1]])
    for layer in range(2):
        close(found["kernel"][:, layer], soft64(given["kernel"][:, layer], layer + 1), atol=1e-6)


@pytest.mark.full_compiler
@pytest.mark.parametrize(
    ("scale", "limit"), [(1e30, 1e30), (1e-30, 1e-30), (1e-30, 1e30), (1e37, 1e-20)]
)
def test_any_magnitude(scale, limit):
    grads = np.float32(scale) * np.float32([[3, 1], [-1, 2]])
    close(once(oc.soft_spectral_clip(limit), grads)[0], soft64(grads, limit))


def test_ten_steps_are_within_one_percent_up_to_fifteen_times_the_limit():
    for values in (np.geomspace(15, 0.01, 64), np.r_[[15] * 63, 0.01]):
        found = spectrum(once(oc.soft_spectral_clip(1.0), with_spectrum(values))[0])
        close(found, values / np.hypot(1, values), rtol=0.01)


@pytest.mark.full_compiler
@pytest.mark.parametrize("steps", [1, 10, 60])
def test_the_bound_holds_for_a_huge_matrix_of_low_rank(steps):
    for seed in range(3):
        clipped, _ = once(oc.soft_spectral_clip(1.0, steps=steps), with_spectrum([1e9, 1e8], seed))
        assert 0.99 < spectrum(clipped)[0] < 1.0001


def test_no_limit_and_a_limit_of_zero():
    grads = random_like((2, 3, 3)).at[0].set(0)
    same_bits(once(oc.soft_spectral_clip(None), grads)[0], grads)
    close(once(oc.soft_spectral_clip(0.0), grads)[0], np.zeros(grads.shape))


@pytest.mark.parametrize(("nonfinite", "bad"), [("propagate", NAN), ("zero", 0)])
def test_a_nan_or_inf_spoils_its_own_matrix(nonfinite, bad):
    grads = jnp.stack([f32(NAN, 1), f32(1, -INF), f32(0, 3)])[:, None]
    clipped, _ = once(oc.soft_spectral_clip(4.0, nonfinite=nonfinite), grads)
    close(clipped[:, 0], [[bad, bad], [bad, bad], [0, 2.4]])


@pytest.mark.full_compiler
@pytest.mark.parametrize("side", [32, 160, slow(1024)])
def test_ten_steps_are_within_one_percent_at_any_size(side):
    gaussian = f64(random_like((side, side)))
    u, s, v = np.linalg.svd(gaussian)
    for values in (14.9 * s / s[0], np.where(s > np.median(s), 14.9, 0.01)):
        clipped, _ = once(oc.soft_spectral_clip(1.0), np.float32((u * values) @ v))
        close(np.diag(u.T @ f64(clipped) @ v.T), values / np.hypot(1, values), 0.01, 1e-5)


def test_axis_folds_a_kernel_into_one_matrix():
    shapes = {"query": (6, 3, 2, 4), "out": (2, 3, 4, 6), "gate": (2, 3, 4, 6), "bias": (5, 3)}
    grads = random_like({"s": shapes})
    tx = oc.soft_spectral_clip(1.5, axis={"query": 0, "out": (1, 0), "bias": 0}, stacked={"s": 1})
    found = once(tx, grads)[0]["s"]
    for name, matrices in {"query": (6, 8), "out": (8, 6), "gate": (2, 4, 6), "bias": (5,)}.items():
        for layer in range(3):
            expected = soft64(grads["s"][name][:, layer].reshape(matrices), 1.5)
            close(found[name][:, layer].reshape(matrices), expected, atol=1e-5)


def test_the_input_axes_may_be_anywhere_and_split():
    grads, spec = random_like((4, 3, 2)), jax.P("x", None, "y")
    expected = soft64(np.moveaxis(f64(grads), 1, 0).reshape(3, 8), 1.0)
    expected = np.moveaxis(expected.reshape(3, 4, 2), 0, 1)
    by_specs, by_types = (oc.soft_spectral_clip(1.0, axis=-2, specs=x) for x in (spec, None))
    close(on_shards(lambda x: once(by_specs, x)[0], spec, spec)(grads), expected, atol=1e-5)
    placed = place(grads, make_mesh("2d", jax.sharding.AxisType.Explicit), spec)
    close(jax.jit(lambda x: once(by_types, x)[0])(placed), expected, atol=1e-5)


@pytest.mark.parametrize("axis", [3, (0, 0), {"nothing": 0}], ids=str)
def test_a_wrong_axis_is_named_at_init(axis):
    with pytest.raises(ValueError, match="`axis`"):
        oc.soft_spectral_clip(1.0, axis=axis).init(random_like({"kernel": (2, 3, 4)}))
