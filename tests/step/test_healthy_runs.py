"""Whole runs under the defaults: each must end as the bare optimizer does on sound data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import close, slow

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.full_compiler]


def train(tx, loss_at, first, steps, seeds=3):
    """The last weights of each seed."""
    tx = optax.with_extra_args_support(tx)

    def step(run, inputs):
        loss, grads = jax.value_and_grad(loss_at)(run[0], *inputs)
        updates, state = tx.update(grads, run[1], run[0], value=loss)
        return (run[0] + updates, state), None

    def one(key):
        inputs = jax.random.split(key, steps), jnp.arange(steps)
        return jax.lax.scan(step, (first, tx.init(first)), inputs)[0][0]

    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), seeds)))


def both(optimizer, *given):
    return train(oc.stabilize(optimizer), *given), train(optimizer, *given)


@pytest.mark.parametrize(
    ("scale", "weighted", "at_prior"), [(1, False, True), slow(32, False, True), (1, True, False)]
)
def test_labels_in_one_batch_of_a_hundred_are_fitted(scale, weighted, at_prior):
    rate = 0.01 / 32

    def loss_at(logit, key, _):
        share = jax.random.bernoulli(key, rate, (32,)).mean()
        positive = share / (rate if weighted else 1) * jax.nn.softplus(-logit)
        return scale * (positive + (1 - share) * jax.nn.softplus(logit))

    adam = optax.adam(optax.cosine_decay_schedule(0.02, 20_000))
    ours, bare = both(adam, loss_at, jnp.log(rate) * at_prior, 20_000)
    close(np.exp(ours), np.exp(bare), rtol=0.1)


def test_a_penalty_at_every_sixteenth_step_pulls_its_weight():
    def loss_at(w, key, step):
        misfit = jnp.square(w - 1 - jax.random.normal(key, (64,))).sum()
        return misfit + 16 * (step % 16 == 15) * jnp.square(w).sum()

    adam = optax.adam(optax.cosine_decay_schedule(0.02, 2000))
    close(train(oc.stabilize(adam), loss_at, jnp.zeros(64), 2000).mean(), 0.5, rtol=0.03)


@pytest.mark.parametrize("kl_weight", [0.04, slow(0.0)])
def test_grpo_learns(kl_weight):
    payouts = jnp.linspace(0, 1, 10)

    def loss_at(logits, key, _):
        arms = jax.random.categorical(key, logits, shape=(64,))
        chance = jax.nn.softmax(logits)[arms]
        gain = chance / jax.lax.stop_gradient(chance) * jax.nn.standardize(payouts[arms])
        return (kl_weight * (0.1 / chance - jnp.log(0.1 / chance) - 1) - gain).mean()

    ours, bare = (
        jax.nn.softmax(x) @ payouts for x in both(optax.adam(0.01), loss_at, jnp.zeros(10), 300, 8)
    )
    assert bare.min() > 0.95
    close(ours, bare, rtol=0.01)


def test_a_curriculum_learns_its_second_task_at_once():
    def loss_at(w, key, step):
        x = jax.random.normal(key, (32, 8))
        return jnp.square(x @ (w - jnp.where(step < 1000, 0.01, 0.35)) + 0.01 * x[::-1, 0]).mean()

    ours, bare = both(optax.adam(0.01), loss_at, jnp.zeros(8), 1060)
    close(ours, bare, atol=0.05)
    close(ours, np.full((3, 8), 0.35), atol=0.08)


@pytest.mark.parametrize(("mean", "noise"), [(50, 1.0), (5, 0.1), slow(5, 0.01)])
def test_codes_among_the_targets_stay_out_under_a_long_warm_up(mean, noise):
    def loss_at(w, key, _):
        x = jax.random.normal(key, (32, 9))
        is_coded = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.03) & (jnp.arange(32) == 0)
        targets = jnp.where(is_coded, -9999, mean + noise * x[:, 0])
        return jnp.square(x[:, 1:] @ w[1:] + w[0] - targets).mean()

    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.3, 2000, 4000))
    weights = train(oc.stabilize(adam), loss_at, jnp.zeros(9), 4000, 8)
    close(weights[:, 0], [mean] * 8, rtol=0, atol=max(0.2 * noise, 0.05))
