"""Averaging micro-batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, random_like, run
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


def accumulating(count, clipper=None, **options):
    return oc.with_clipping(optax.identity(), clipper, accumulate=count, **options)


def test_flush_ends_an_epoch():
    flush = jnp.array([False, True])
    close(run(accumulating(4, 1.0), [f32(6, 0), f32(0, 8)], flush=flush)[0], [[0, 0], [0.6, 0.8]])


def test_flush_keeps_windows_aligned_and_an_empty_one_takes_no_step():
    updates, state = run(
        accumulating(2), f32(1, 1, NAN, 5, 6, 6, 7, NAN, NAN, NAN), flush=jnp.arange(10) % 2
    )
    close(updates, [0, 1, 0, 5, 0, 6, 0, 7, 0, 0])
    report = oc.metrics(state)
    assert [report[f"skip/{x}"] for x in ("stepped", "steps", "skipped_steps")] == [0, 4, 4]


def test_micro_batches_are_weighted():
    tx = accumulating(2, 1.0, weight_by="tokens")
    updates, _ = run(tx, [f32(4, 0), f32(0, 4)], tokens=jnp.array([1, 3]))
    close(updates[1], np.array([1, 3]) / 10**0.5)


def test_weights_that_add_nothing_or_drop_the_micro_batch():
    tokens = f32(0, 2, 0, 0, 3e38, -1, NAN, 3e38, 0)
    updates, state = run(accumulating(2, weight_by="n"), jnp.arange(1.0, 10), n=tokens)
    close(updates, [0, 2, 0, 0, 0, 0, 0, 0, 5])
    assert oc.metrics(state)["skip/skipped_steps"] == 4  # The second window, and three calls.


def test_stepped_tells_when_the_optimizer_ran():
    tx = accumulating(2, 1.0, skip_above=10)
    state, stepped = tx.init(0.0), []
    assert oc.metrics(state)["skip/stepped"] == 0
    for norm in (6, 8, 60, 80, 6, 8, NAN):
        _, state = run(tx, f32(norm), state=state)
        stepped.append(oc.metrics(state)["skip/stepped"])
    assert stepped == [0, 1, 0, 0, 0, 1, 0]


@pytest.mark.full_compiler
@pytest.mark.parametrize("norm", [5.0, 5e30])
def test_a_dropped_micro_batch_shows_its_norm(norm):
    _, state = run(accumulating(2), [norm * f32(0.6, 0.8)], value=f32(NAN))
    close(oc.metrics(state)["skip/norm"], norm)


@pytest.mark.parametrize(
    ("losses", "mean"),
    [([None, None, None, 8], 8), ([2, None, None, 2], 2), ([None, 2, 2, 10], 4), ([0, 0, 0, 8], 2)],
    ids=str,
)
def test_a_missing_loss_does_not_count_as_zero(losses, mean):
    echo = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda grads, state, params, value=0.0: (value * grads, state)
    )
    tx = oc.with_clipping(echo, None, accumulate=4)
    update, state = jax.jit(tx.update), tx.init(0.0)
    for loss in [5, 5, 5, 5, *losses]:
        updates, state = update(1.0, state, **({} if loss is None else {"value": float(loss)}))
    close(updates, mean)
