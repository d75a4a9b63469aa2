"""Problems whose loss is zero, rises or jumps, as the brake does not expect."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from studies import tasks
from studies.tasks import Task, cross_entropy, descend, linear, zeros

STATES, DISCOUNT = 8, 0.95  # Of the corridor.


def _network(width: int, outputs: int, activation: Callable = nn.relu) -> nn.Module:
    layers = [nn.Dense(width), activation, nn.Dense(width), activation, nn.Dense(outputs)]
    return nn.Sequential(layers)


def grpo(kl_weight: float, lead: float = 0.0) -> Task:
    """A bandit of 10 arms. With normalized advantages, the loss is rounding and the KL term.

    The policy starts `lead` from its reference.
    """
    payouts = jnp.linspace(0, 1, 10)

    def loss(logits: jax.Array, key: jax.Array) -> jax.Array:
        arm_key, reward_key = jax.random.split(key)
        arms = jax.random.categorical(arm_key, logits, shape=(64,))
        rewards = payouts[arms] + 0.1 * jax.random.normal(reward_key, (64,))
        log_chance = jax.nn.log_softmax(logits)[arms]
        ratio = jnp.exp(log_chance - jax.lax.stop_gradient(log_chance))
        gap = -np.log(10) - log_chance
        return (kl_weight * (jnp.expm1(gap) - gap) - ratio * jax.nn.standardize(rewards)).mean()

    def shortfall(logits: jax.Array) -> jax.Array:
        return jnp.maximum(1 - jax.nn.softmax(logits) @ payouts, 0.01)

    return Task(lambda key: lead * payouts, loss, shortfall, 300)


def ppo() -> Task:
    """The cart-pole, with a critic and four passes over each batch of 8 episodes."""
    model, passes = _network(32, 3, nn.tanh), 4

    def policy(params: Any, states: jax.Array) -> jax.Array:
        return model.apply(params, states)[..., :2]

    def loop(tx: optax.GradientTransformation, run: tuple, keys: jax.Array) -> Any:
        def iteration(run: tuple, key: jax.Array) -> tuple:
            states, actions, alive = tasks.play(lambda x: policy(run[0], x), key, 8)
            returns = 1 - 0.99 ** jax.lax.cumsum(alive.astype(float), reverse=True)
            before = cross_entropy(policy(run[0], states), actions)
            gains = returns - model.apply(run[0], states)[..., 2]
            advantages = jax.nn.standardize(gains, (0, 1), where=alive)

            def loss(params: Any) -> jax.Array:
                outputs = model.apply(params, states)
                ratio = jnp.exp(before - cross_entropy(outputs[..., :2], actions))
                gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
                return (jnp.square(outputs[..., 2] - returns) / 2 - gain).mean(where=alive)

            return jax.lax.fori_loop(0, passes, lambda _, x: descend(tx, x, loss), run), None

        return jax.lax.scan(iteration, run, keys[::passes])[0]

    def fallen(params: Any) -> jax.Array:
        alive = tasks.play(lambda x: policy(params, x), jax.random.key(0), 256)[2]
        return jnp.maximum(1 - alive.mean(), 0.01)

    return Task(lambda key: model.init(key, jnp.zeros(4)), None, fallen, 160, loop=loop)


def dqn(slip: float = 0.0) -> Task:
    """Values in a corridor with a reward at its end.

    A share `slip` of the moves lead back to its start, so the loss rises with the values.
    """
    model, places = _network(32, 2), jnp.eye(STATES)
    ahead = (np.arange(STATES)[:, None] + [-1, 1]).clip(0, STATES - 1)
    paid = np.float32(ahead == STATES - 1)
    best = np.zeros((STATES, 2))
    for _ in range(500):
        best = paid + DISCOUNT * ((1 - slip) * best.max(1)[ahead] + slip * best[0].max())

    def loop(tx: optax.GradientTransformation, run: tuple, keys: jax.Array) -> Any:
        def with_one_target(run: tuple, keys: jax.Array) -> tuple:
            values = model.apply(run[0], places).max(1)

            def loss(params: Any, key: jax.Array) -> jax.Array:
                slipped = jax.random.bernoulli(jax.random.fold_in(key, 2), slip, ahead.shape)
                targets = paid + DISCOUNT * values[jnp.where(slipped, 0, ahead)]
                pairs = jax.random.randint(key, (32,), 0, 2 * STATES)
                noise = 0.1 * jax.random.normal(jax.random.fold_in(key, 1), (32,))
                misfit = (model.apply(params, places) - targets).ravel()[pairs]
                return jnp.square(misfit + noise).mean()

            return jax.lax.scan(lambda x, key: (descend(tx, x, loss, key), None), run, keys)[
                0
            ], None

        return jax.lax.scan(with_one_target, run, keys.reshape(-1, 30))[0]

    def error(params: Any) -> jax.Array:
        return abs(model.apply(params, places) - best).mean()

    return Task(lambda key: model.init(key, places), None, error, 3000, loop=loop)


def gan(hinge: bool = True) -> Task:
    """A hinge GAN or a logistic one, on a ring of 8 blobs. The error is their distance from it."""
    maker, critic = _network(32, 2), _network(32, 1)
    cost = (lambda x: nn.relu(1 - x)) if hinge else (lambda x: nn.softplus(-x))
    angles = np.arange(8) * np.pi / 4
    centres = 2 * jnp.stack([np.cos(angles), np.sin(angles)], 1)

    def fakes(params: Any, key: jax.Array, count: int = 64) -> jax.Array:
        return maker.apply(params, jax.random.normal(key, (count, 4)))

    def critic_loss(params: Any, fake: jax.Array, key: jax.Array) -> jax.Array:
        real = jnp.tile(centres, (8, 1)) + 0.05 * jax.random.normal(key, (64, 2))
        return (cost(critic.apply(params, real)) + cost(-critic.apply(params, fake))).mean()

    def maker_loss(params: Any, judge: Any, key: jax.Array) -> jax.Array:
        scores = critic.apply(judge, fakes(params, key))
        return -scores.mean() if hinge else cost(scores).mean()

    def loop(tx: optax.GradientTransformation, run: tuple, keys: jax.Array) -> Any:
        def both(runs: tuple, key: jax.Array) -> tuple:
            keys = jax.random.split(key, 3)
            judging = descend(tx, runs[1], critic_loss, fakes(runs[0][0], keys[0]), keys[1])
            return (descend(tx, runs[0], maker_loss, judging[0], keys[2]), judging), None

        judge = critic.init(keys[0], centres)
        return jax.lax.scan(both, (run, (judge, tx.init(judge))), keys)[0][0]

    def error(params: Any) -> jax.Array:
        apart = jnp.linalg.norm(fakes(params, jax.random.key(0), 512)[:, None] - centres, axis=-1)
        return apart.min(0).mean() + apart.min(1).mean()

    return Task(lambda key: maker.init(key, jnp.zeros(4)), None, error, 3000, loop=loop)


def _changing(scale_at: Callable, steps: int) -> Task:
    """Least squares, whose slopes and noise grow by `scale_at(step)`. The last task is scored."""

    def loss_at(weights: dict, key: jax.Array, step: jax.Array) -> jax.Array:
        x = jax.random.normal(key, (32, 9))
        targets = scale_at(step) * (x[:, :8].sum(1) + x[:, 8]) / 3
        return jnp.square(linear(weights, x[:, :8]) - targets).mean()

    def error(weights: dict) -> jax.Array:
        off = weights["kernel"] - scale_at(steps - 1) / 3
        return jnp.square(off).sum() + weights["bias"] ** 2 + scale_at(steps - 1) ** 2 / 9

    return tasks.by_step(zeros(8), loss_at, error, steps)


def curriculum() -> Task:
    """After 1000 easy steps from a loss of 0.0009, it has 50 to learn a task whose loss is 1."""
    return _changing(lambda step: jnp.where(step < 1000, 0.03, 1.0), 1050)


def blocks() -> Task:
    """Those two tasks take turns of 100 steps."""
    return _changing(lambda step: jnp.where(step // 100 % 2, 1.0, 0.03), 1000)


def corrupt_stretch(length: Any, start: int = 100, scale: float = 0.1) -> Task:
    """The easy task, with targets of that `scale` for `length` batches."""
    return _changing(lambda x: jnp.where((x >= start) & (x < start + length), scale, 0.03), 500)
