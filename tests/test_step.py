"""Accumulation, loss scaling and skipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import optaxclip as oc
from helpers import INF, NAN, clip64, close, f32, once, random_like, run, same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

CLIP = oc.clip_by_global_norm(1.0)
X, Y, W = random_like([(12, 3), (12,), (3,)])


def loss_of(w, x=X, y=Y):
    return jnp.mean((x.astype(w.dtype) @ w - y.astype(w.dtype)) ** 2).astype(jnp.float32)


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


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_nan_reaches_nothing(accumulate, dtype, wrap):
    tx = oc.with_clipping(optax.adamw(0.1, weight_decay=0.5), oc.autoclip(), accumulate=accumulate)
    good, update = list(random_like((6, 3), dtype=dtype)), wrap(tx.update)
    _, state = run(tx, good[:4], W)
    kept = jax.tree.leaves(state[1].inner_state)
    for streak in range(1, 8 if wrap is jax.jit else 3):
        updates, state = update(good[0].at[1].set([NAN, INF][streak % 2]), state, W)
        same_bits(updates, jnp.zeros(3))
        same_bits(jax.tree.leaves(state[1].inner_state), kept)
        report = oc.metrics(state)
        assert [report[f"skip/{x}"] for x in ("skipped", "skipped_steps", "consecutive")] == [
            1,
            streak,
            streak,
        ]
        assert not np.isfinite(report["skip/norm"])
    updates, state = run(tx, good[4:], W, state)
    close(updates, run(tx, good, W)[0][4:])
    assert oc.metrics(state)["skip/skipped"] == oc.metrics(state)["skip/consecutive"] == 0


def test_it_never_gives_up():
    updates, state = run(oc.skip_bad_steps(optax.adam(0.1)), jnp.full(1000, NAN))
    assert not updates.any() and oc.metrics(state)["skip/consecutive"] == 1000


@pytest.mark.parametrize("params_dtype", [jnp.float32, jnp.bfloat16])
def test_bfloat16_gradients_keep_the_optimizers_dtypes(params_dtype):
    params, steps = W.astype(params_dtype), random_like((4, 3), dtype=jnp.bfloat16)
    plain = optax.chain(CLIP, optax.adam(0.1))
    expected = run(plain, steps.astype(jnp.float32))[0]
    for tx in (oc.skip_bad_steps(plain), oc.with_clipping(optax.adam(0.1), CLIP)):
        close(run(tx, steps, params)[0], expected, atol=3e-3)


def test_outliers_are_judged_after_accumulation():
    tx = oc.with_clipping(optax.identity(), CLIP, accumulate=2, skip_above=3.0)
    updates, state = run(tx, f32(5, 0, 4, 4, NAN, 4, 4))
    close(updates, [0, 1, 0, 0, 0, 0, 0])
    report = oc.metrics(state)
    assert [report[f"skip/{x}"] for x in ("norm", "skipped_steps", "consecutive")] == [4, 3, 2]


def test_a_loss_spike_skips_and_a_lasting_shift_is_accepted():
    tx = oc.with_clipping(optax.identity(), CLIP, skip_sigma=3.0)
    losses = jnp.concatenate([-5 + 0.1 * jnp.sin(jnp.arange(80.0)), jnp.full(40, -1.0)])
    updates, _ = run(tx, jnp.ones(120), value=losses)
    assert updates[:80].all() and not updates[80] and updates[-20:].all()


def test_two_optimizers_clip_differently():
    first = oc.with_clipping(optax.sgd(1.0), oc.clip_by_global_norm(1.0, name="g"))
    second = oc.with_clipping(optax.sgd(1.0), oc.clip(2.0), name="d")
    both = optax.partition({"g": first, "d": second}, {"g": "g", "d": "d"})
    steps = {"g": [f32(3, 4), f32(NAN, 0)], "d": [f32(3, 1), f32(1, 1)]}
    steps = {name: jnp.stack(grads) for name, grads in steps.items()}
    expected = {"g": [[-0.6, -0.8], [0, 0]], "d": [[-2, -1], [-1, -1]]}
    close({"g": run(first, steps["g"])[0], "d": run(second, steps["d"])[0]}, expected)
    updates, state = run(both, steps)
    close(updates, expected)
    report = oc.metrics(state)
    assert [report[x] for x in ("g/norm_before", "d/skipped", "skip/skipped")] == [5, 0, 1]


def test_the_wrapped_optimizer_is_traced_once():
    traces = []
    inner = optax.stateless(lambda updates, _: traces.append(1) or updates)
    tx = oc.with_clipping(inner, CLIP, accumulate=2)
    jax.jit(tx.update)(W, tx.init(W))
    assert len(traces) == 1
