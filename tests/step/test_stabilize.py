"""`stabilize`. The catalog's suites cover what it shares with every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, clip64, close, f32, median_limit64, norm64, once, run, same_bits
from optaxclip._selfcheck.reference.step import Cap

pytestmark = pytest.mark.usefixtures("standard_promotion")


@functools.partial(jax.jit, static_argnums=0)
def follow(tx, params, gradients):
    """The weights after each call, and the last state."""

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    (_, state), path = jax.lax.scan(step, (params, tx.init(params)), gradients)
    return path, state


def rough(seed, steps=80):
    """Gradients that drift one way, with spikes and NaNs."""
    rng = np.random.default_rng(seed)
    gradients = 0.3 + rng.standard_normal((steps, 6))
    gradients[1:] *= rng.choice([1, 1e4, NAN], (steps - 1, 1), p=[0.8, 0.1, 0.1])
    return np.float32(rng.standard_normal(6)), np.float32(gradients)


@pytest.mark.parametrize(("rate", "spread"), [(1e-4, 1), (0.03, 1), (100.0, 1), (100.0, 50)])
def test_matches_the_step_in_float64(rate, spread):
    start, gradients = rough(0)
    start *= spread
    weights, momentum, seen, cap, expected = np.float64(start), 0, [], Cap(), []
    for grads in np.float64(gradients):
        if np.isfinite(grads).all():
            momentum = 0.9 * momentum + clip64(grads, median_limit64(seen, 2, 50, 4))
            weights = weights + cap.shorten(-rate * momentum, weights)
            seen.append(norm64(grads))
        expected.append(weights)
    path, state = follow(oc.stabilize(optax.sgd(rate, 0.9)), start, gradients)
    close(path, np.array(expected), rtol=1e-3, atol=1e-5)
    assert oc.metrics(state)["skip/skipped_steps"] == 80 - len(seen) > 0


def test_under_adam_the_scale_of_a_loss_with_norms_above_1_does_not_matter():
    start, gradients = rough(1)
    tx = oc.stabilize(optax.adam(0.1, eps=0.0))
    plain, _ = follow(tx, start, gradients)
    for scale in (1000, 1e12):
        close(follow(tx, start, np.float32(scale) * gradients)[0], plain, atol=1e-5)


def test_with_both_limits_off_it_is_the_optimizer_and_needs_no_params():
    gradients, adam = np.nan_to_num(rough(2)[1]), optax.adam(10.0)
    tx = oc.stabilize(adam, spike_ratio=None, max_change=None)
    close(run(tx, gradients)[0], run(adam, gradients)[0], atol=1e-5)


@pytest.mark.parametrize("max_change", [0.01, None])
def test_a_nonfinite_update_becomes_zero_and_is_counted(max_change):
    broken = optax.sgd(lambda step: jnp.where(step == 1, NAN, 0.001))
    updates, state = run(oc.stabilize(broken, max_change=max_change), f32(1, 1, 1), 1.0)
    close(updates, [-0.001, 0, -0.001])
    assert oc.metrics(state)["update/nonfinite_steps"] == 1


def test_the_cap_and_its_schedule_see_only_the_steps_that_are_taken():
    tx = oc.stabilize(optax.sgd(1e3), max_change=lambda step: 0.1 / (1 + step), accumulate=2)
    updates, state = run(tx, f32(1, 1, NAN, 1, 1), 100.0)
    close(updates, [0, -10, 0, 0, -5])
    assert oc.metrics(state)["update/clip_rate"] == 1


def test_per_groups_the_gradient_clip_and_not_the_cap():
    tx = oc.stabilize(optax.sgd(1e-3), per="layers/*", stacked="layers")
    updates, state = run(tx, {"layers": f32([1, 1], [50, 1.5])}, {"layers": f32(30, 40)})
    close(updates["layers"][1], [-0.002, -0.0015])
    close(oc.metrics(state)["update/ratio"], 0.0025 / 50)


def test_excluded_leaves_are_neither_counted_nor_capped():
    tx = oc.stabilize(optax.identity(), max_change=0.1, exclude="amax")
    updates, _ = once(tx, {"w": f32(8), "amax": f32(448)}, {"w": f32(40), "amax": f32(1e6)})
    close(updates, {"w": [4], "amax": [448]})


def test_the_options_of_the_step_reach_it():
    options = {"accumulate": 2, "weight_by": "n", "skip_above": 50.0, "skip_ratio": 3.0}
    options |= {"skip_sigma": 2.0, "name": "guard"}
    gradients = np.nan_to_num(rough(3, 300)[1])
    extra = {"n": 1 + np.arange(300) % 3, "value": gradients[:, 0], "loss_scale": np.full(300, 8.0)}
    median = oc.clip_by_median()
    ours = run(oc.stabilize(optax.sgd(1.0), max_change=None, **options), gradients, **extra)
    theirs = run(oc.with_clipping(optax.sgd(1.0), median, **options), gradients, **extra)
    close(ours[0], theirs[0])
    assert oc.metrics(ours[1])["guard/steps"] == oc.metrics(theirs[1])["guard/steps"] < 140


def test_a_running_job_can_adopt_it():
    params, adam = f32(1, 2), optax.adam(1e-3)
    _, old = once(oc.with_clipping(adam, 1.0), f32(3, 4), params)
    state = oc.upgrade_state(old, oc.stabilize(adam).init(params))
    same_bits(optax.tree.get(state, "mu"), optax.tree.get(old, "mu"))
    same_bits(oc.upgrade_state(state, adam.init(params))[0].nu, optax.tree.get(old, "nu"))


def test_errors_name_the_fix():
    with pytest.raises(
        ValueError, match=r"stabilize.*update\(grads, state, params\).*max_change=None"
    ):
        once(oc.stabilize(optax.sgd(1.0)), f32(1))
    for mistake in (optax.adam, 1.0):
        with pytest.raises(TypeError, match="`optimizer` must be an Optax transformation"):
            oc.stabilize(mistake)
    with pytest.raises(TypeError, match="`optimizer` is a clipper"):
        oc.stabilize(oc.zclip()).init(f32(1))
    for option in ("spike_ratio", "max_change"):
        for value in (0, -1.0, NAN):
            with pytest.raises(ValueError, match=f"`{option}`.*None"):
                oc.stabilize(optax.sgd(1.0), **{option: value})
    with pytest.raises(ValueError, match="`max_change` must be one of 'auto'"):
        oc.stabilize(optax.sgd(1.0), max_change="default")


def test_a_config_may_spell_the_default_cap():
    tx = oc.from_config({"algorithm": "stabilize", "max_change": "Auto"}, optax.sgd(1.0))
    close(once(tx, f32(3, 4), f32(60, 80))[0], [-0.3, -0.4])


def test_a_keyword_that_the_optimizer_names_reaches_it_without_a_warning():
    own = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda g, state, params, loss: (loss * g, state)
    )
    close(once(oc.stabilize(own), f32(1), f32(1e3), loss=2.0)[0], [2])


@pytest.mark.parametrize(("weight", "least"), [(10, 0.92), (1000, 0.99)])
def test_three_percent_of_corrupt_batches_are_still_cut(weight, least):
    rng = np.random.default_rng(0)
    corrupt = (rng.random(20_000) < 0.03) & (np.arange(20_000) > 5)
    norms = np.float32(rng.uniform(0.9, 1.1, 20_000) * np.where(corrupt, weight, 1))
    updates, _ = run(oc.stabilize(optax.identity(), max_change=None), norms)
    same_bits(updates[~corrupt], norms[~corrupt])
    assert np.mean(updates[corrupt] < 2.2) > least


def test_a_reward_in_some_batches_is_not_cut_away():
    tx = oc.stabilize(optax.adam(3e-3))

    def step(carry, reward):
        updates, state = tx.update(0.1 * carry[0] - reward, carry[1], carry[0])
        return (carry[0] + updates, state), carry[0]

    rewards = np.float32(np.random.default_rng(0).random(20_000) < 0.3)
    _, path = jax.lax.scan(step, (jnp.zeros(()), tx.init(0.0)), rewards)
    close(path[-5000:].mean(), 3, rtol=0.05)
