"""Mixed precision with a loss scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import optaxclip as oc
from helpers import clip64, close, f32, once, run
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
