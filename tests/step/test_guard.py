"""Skipping bad steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, random_like, run, same_bits
from regression import CLIP, W

pytestmark = pytest.mark.usefixtures("standard_promotion")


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
