"""`stabilize` after a wild first gradient, against the bare optimizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, run, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAM = optax.adam(1e-2)
STABLE = oc.stabilize(ADAM)
SOUND = 1 + 0.1 * np.random.default_rng(0).standard_normal((12, 2, 2), np.float32)


@pytest.mark.parametrize(
    "start",
    [[1e6], [30], [1e18], [1e6, 1e6], [1e6, 1, 1e6], [1e3, 1e6], [NAN, 1e6], [0, 1e6, 0]],
    ids=str,
)
def test_a_wild_start_does_not_freeze_adam(start):
    updates, _ = run(STABLE, f32(*start, *[1] * (3000 - len(start))), 0.0)
    close(updates.sum(), -30, rtol=0.002)


@pytest.mark.parametrize("count", [3, 8])
def test_after_several_wild_gradients_adam_reaches_the_optimum(count):
    tx = oc.stabilize(optax.adam(0.02))

    def step(run, size):
        updates, state = tx.update(size * (run[0] - 3), run[1], run[0])
        return (run[0] + updates, state), None

    sizes = f32(*[1e4] * count, *[1] * (1000 - count))
    close(jax.lax.scan(step, (0.0, tx.init(0.0)), sizes)[0][0], 3, rtol=1e-3)


@pytest.mark.parametrize("first", [1e-3, 1, 8])
def test_a_sound_start_is_the_optimizers_own(first):
    grads = SOUND * np.float32([first] + [min(first, 1)] * 11)[:, None, None]
    close(run(STABLE, grads, SOUND[0])[0], run(ADAM, grads)[0], rtol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.01),
        optax.sgd(0.01, 0.9),
        slow(optax.adafactor(0.01, min_dim_size_to_factor=2)),
        slow(optax.contrib.muon(0.01)),
        slow(optax.contrib.schedule_free_adamw(0.01)),
        slow(optax.MultiSteps(ADAM, 3)),
        slow(optax.chain(optax.apply_every(3), optax.sgd(0.01))),
    ],
)
def test_the_run_goes_on_as_if_it_began_after_the_wild_gradient(optimizer):
    grads = np.concatenate([1e6 * SOUND[:1], SOUND])
    updates, _ = run(oc.stabilize(optimizer, max_change=None), grads, SOUND[0])
    close(updates[1:], run(optimizer, SOUND, SOUND[0])[0], atol=1e-6)


@pytest.mark.parametrize("make", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_its_schedule_goes_on(make):
    rate = optax.linear_schedule(0.01, 0.001, 12)
    updates, _ = run(oc.stabilize(make(rate)), np.concatenate([1e6 * SOUND[:1], SOUND]), SOUND[0])
    close(updates[1:], run(optax.adam(lambda count: rate(count + 1)), SOUND)[0], atol=1e-6)


def test_one_wild_group_is_enough_also_when_accumulating():
    grads = {"a": f32(1, 1e9, *[1] * 8), "b": f32(*[1] * 10)}
    updates, _ = run(oc.stabilize(ADAM, per="*", accumulate=2), grads, {"a": 0.0, "b": 0.0})
    close(updates["a"][1::2], [-0.01] * 5, rtol=1e-4)


def test_each_run_of_a_vmap_decides_for_itself():
    _, state = jax.vmap(functools.partial(run, STABLE))(f32([1e6, 1, 1], [1, 1, 1]), f32(0, 0))
    close(optax.tree.get(state, "count"), [2, 3])


@pytest.mark.parametrize("norms", [[30] * 4 + [1] * 8, 0.5 ** np.arange(12)], ids=range(2))
def test_a_later_fall_is_taken_for_progress(norms):
    assert optax.tree.get(run(STABLE, f32(*norms), 0.0)[1], "count") == 12


@pytest.mark.parametrize("ratio", [None, np.inf])
def test_without_the_gradient_clip_there_is_no_restart(ratio):
    _, state = run(oc.stabilize(ADAM, spike_ratio=ratio), f32(1e6, 1, 1), 0.0)
    assert optax.tree.get(state, "count") == 3


def test_a_job_that_adopts_it_keeps_its_moments_and_its_schedule():
    state = oc.upgrade_state(run(ADAM, jnp.ones(9), 0.0)[1], STABLE.init(0.0))
    close(run(STABLE, f32(1, 0.01), 0.0, state)[0], run(ADAM, f32(*[1] * 10, 0.01))[0][9:])


def test_a_hyperparameter_that_was_set_stays():
    tx = oc.stabilize(optax.inject_hyperparams(optax.adam)(1.0))
    state = optax.tree.set(tx.init(0.0), learning_rate=jnp.float32(0.01))
    close(run(tx, f32(1e6, 1, 1), 0.0, state)[0], [-0.01] * 3, rtol=1e-4)


def test_params_may_hold_what_has_no_gradient():
    params, grads = {"w": f32(0), "act": jnp.tanh}, {"w": f32(1e6), "act": None}
    _, state = STABLE.update(grads, STABLE.init(grads), params)
    close(STABLE.update(grads | {"w": f32(1)}, state, params)[0]["w"], [-0.01], rtol=1e-4)


def test_an_optimizer_whose_init_cannot_be_traced_still_runs():
    def init(params):
        return ADAM.init(jnp.zeros(params.shape, device=params.sharding))

    tx, params = oc.stabilize(optax.GradientTransformation(init, ADAM.update)), f32(0)
    grads = f32([1e6], [1])
    close(run(tx, grads, params, tx.init(params))[0], run(ADAM, grads)[0])


def folding_in(state_of):
    """Noise from a key that never changes and a count. `state_of` says where both are kept."""

    def update(grads, state, params=None):
        count, key = jax.tree.leaves([state, KEY])[:2]
        noise = jax.random.normal(jax.random.fold_in(key, count.astype(int)))
        return grads + noise, state_of(count + 1)

    return optax.GradientTransformation(lambda _: state_of(jnp.int32(0)), update)


KEY = jax.random.key(7)
NOISES = {
    "typed key": optax.add_noise(1.0, 0.0, KEY),
    "raw key": folding_in(lambda count: optax.AddNoiseState(count, jax.random.PRNGKey(7))),
    "folded beside its key": folding_in(lambda count: optax.AddNoiseState(count, KEY)),
    "a float count": folding_in(lambda count: (count.astype(float), KEY)),
    "Optax's count below a key": folding_in(lambda count: (optax.ScaleByScheduleState(count), KEY)),
    "folded into a constant": folding_in(lambda count: count),
    "a schedule's count alone": folding_in(optax.ScaleByScheduleState),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_no_two_steps_share_their_noise(noise):
    """Adam starts afresh at the second call, and the run goes back at the fifth."""
    tx = oc.stabilize(optax.chain(ADAM, optax.scale(0.0), noise), max_change=None, rewind=True)
    updates, state = run(tx, f32(1e6, *[1] * 7), 0.0, rewind=np.arange(8) == 4)
    paces = np.array([1] * 4 + [0.5] * 3)
    close(np.delete(updates, 4), paces * run(noise, jnp.zeros(7))[0], rtol=0.002)
    assert optax.tree.get(state, "ScaleByAdamState").count == 6


def test_dp_sgd_draws_new_noise_at_every_step():
    dpsgd = optax.chain(optax.contrib.differentially_private_aggregate(1, 1, KEY), optax.sgd(0.01))
    tx, examples = oc.stabilize(dpsgd, max_change=None), f32(1e6, 1, 1, 1).reshape(4, 1, 1)
    close(run(tx, examples, f32(0))[0], run(dpsgd, examples, f32(0))[0])
