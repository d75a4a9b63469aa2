"""Averaging micro-batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import close, f32, random_like, run
from regression import CLIP, W, X, Y, loss_of

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_the_mean_is_clipped_and_not_each_micro_batch():
    tx = oc.with_clipping(optax.identity(), CLIP, accumulate=2)
    close(run(tx, [f32(4, 0), f32(0, 1)])[0], [[0, 0], [4 / 17**0.5, 1 / 17**0.5]])


def test_micro_batches_equal_one_large_batch():
    def train(parts):
        tx = oc.with_clipping(optax.adamw(0.1), oc.zclip(warmup=2), accumulate=parts)
        w, state, update = W, tx.init(W), jax.jit(tx.update)
        for _ in range(5):
            for x, y in zip(np.split(X, parts), np.split(Y, parts), strict=True):
                updates, state = update(jax.grad(loss_of)(w, x, y), state, w)
                w = optax.apply_updates(w, updates)
        assert optax.tree.get(state, "norms_seen") == optax.tree.get(state, "count") == 5
        return w, oc.metrics(state)

    close(train(3), train(1), rtol=1e-4)


def test_accumulation_agrees_with_multi_steps():
    steps, every = random_like((9, 3), scale=3.0), lambda step: step + 2
    theirs = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), every)
    ours = oc.with_clipping(optax.adam(0.1), CLIP, accumulate=every)
    close(run(ours, steps)[0], run(theirs, steps)[0])


def test_examples_are_clipped_before_they_are_accumulated():
    mean = oc.with_clipping(optax.identity(), optax.identity(), accumulate=2)
    tx = optax.chain(oc.clip_per_example(1.0), mean)
    state = tx.init(jnp.zeros(2))
    for examples in ([[8.0, 0.0], [0.0, 0.5]], [[-0.5, 0.0], [0.0, 8.0]]):
        updates, state = tx.update(jnp.array(examples), state)
    close(updates, [0.125, 0.375])


def test_lookahead_around_accumulation():
    tx = optax.lookahead(oc.with_clipping(optax.sgd(1.0), CLIP, accumulate=2), 2, 0.5)
    params = optax.LookaheadParams.init_synced(jnp.zeros(2))
    state = tx.init(params)
    for grads in (f32(6, 0), f32(0, 8)):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    close(params.slow, [-0.3, -0.4])


def test_accumulation_of_complex_and_extreme_values():
    tx = oc.with_clipping(optax.identity(), optax.identity(), accumulate=2)
    updates, _ = run(tx, {"c": jnp.array([1j, 1, 1j, 1]), "r": f32(3e38, -3e38, 1, 3)})
    close(updates, {"c": [0, 0.5 + 0.5j] * 2, "r": [0, 0, 0, 2]})


def test_extra_arguments_reach_the_clipper_and_the_loss_is_averaged():
    clipper = oc.clip_by_rule(lambda m: m.extra["value"] * m.extra["gain"])
    tx = oc.with_clipping(optax.identity(), clipper, accumulate=2)
    close(run(tx, f32(99, 99), value=f32(1, 3), gain=f32(10, 10))[0], [0, 20])
