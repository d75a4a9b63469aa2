"""Mixed precision with a loss scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, clip64, close, f32, once, random_like, run
from regression import CLIP, W, loss_of

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_the_true_gradient_is_clipped():
    tx = oc.with_clipping(optax.identity(), CLIP)
    close(once(tx, 1024 * f32(0.3, 0.4), loss_scale=1024)[0], [0.3, 0.4])
    close(once(oc.unscale(), jnp.float16(2**-14), loss_scale=2.0**16)[0], 2**-30)


def test_float16_with_a_changing_loss_scale():
    scales = f32(8, 2.0**20, 512)  # The second overflows.
    grads = [jax.grad(lambda w, s=s: s * loss_of(w))(W.astype(jnp.float16)) for s in scales]
    tx = oc.with_clipping(optax.identity(), oc.clip_by_global_norm(0.5), accumulate=2)
    updates, state = run(tx, grads, W, loss_scale=scales)
    true = jax.grad(loss_of)(W)
    close(updates, [[0] * 3, [0] * 3, clip64(true, 0.5)], atol=2e-3)
    close(oc.metrics(state)["clip/norm_before"], np.linalg.norm(true), rtol=5e-3)
    assert oc.metrics(state)["skip/skipped_steps"] == 1


def test_beside_flax_dynamic_scale():
    DynamicScale = pytest.importorskip("flax.training.dynamic_scale").DynamicScale
    tx = oc.with_clipping(optax.sgd(0.1), oc.clip_by_global_norm(0.1))

    @jax.jit
    def step(w, state, scaler):
        scaled = scaler.value_and_grad(lambda w: loss_of(w.astype(jnp.float16)))
        scaler, finite, loss, grads = scaled(w)  # Already unscaled.
        updates, state = tx.update(grads, state, w, value=loss)
        return optax.apply_updates(w, updates), state, scaler, finite

    w, state, scaler, overflows = W, tx.init(W), DynamicScale(scale=2.0**19), 0
    for _ in range(12):
        before = w
        w, state, scaler, finite = step(w, state, scaler)
        close(w - before, -0.1 * finite * clip64(jax.grad(loss_of)(before), 0.1), atol=1e-4)
        overflows += not finite
    assert 0 < overflows == oc.metrics(state)["skip/skipped_steps"] < 12


@pytest.mark.full_compiler
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_scale_that_cannot_be_undone_is_refused(accumulate):
    scales, grads = f32(-1, 0, INF, NAN, 3e38, 1e-30, 2), f32(1, 1, 1, 1, 1, 1e20, 1)
    tx = oc.with_clipping(optax.identity(), CLIP, accumulate=accumulate)
    updates, state = run(tx, grads, loss_scale=scales, flush=jnp.ones(7, bool))
    close(updates, [0] * 6 + [0.5])
    assert oc.metrics(state)["skip/skipped_steps"] == 6


def test_unscale_alone_leaves_an_invalid_scale_to_a_guard():
    tx = optax.chain(oc.unscale(), oc.skip_bad_steps(optax.identity()))
    close(run(tx, jnp.ones(3), loss_scale=f32(-1, INF, 2))[0], [0, 0, 0.5])


@pytest.mark.parametrize(
    "clipper", [oc.adaptive_grad_clip(0.1), oc.clip_by_leaf_norm(1, ord="inf")]
)
def test_any_clipper_sees_the_unscaled_norms(clipper):
    grads, params = random_like((3, 2), dtype=jnp.float16), random_like((3, 2), seed=1)
    step = run(oc.with_clipping(optax.identity(), clipper), [grads], params, loss_scale=f32(0.3))
    updates, state = run(clipper, [grads.astype(jnp.float32) / 0.3], params)
    close(step[0], updates)
    close({key: oc.metrics(step[1])[key] for key in oc.metrics(state)}, oc.metrics(state))
