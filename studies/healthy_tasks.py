"""Small problems that need no protection. Each is scored by an error that is 0 at its optimum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from studies import data, shifting_tasks, tasks
from studies.rare_tasks import counts, labels, penalty, rewards, weighted
from studies.tasks import Task, cross_entropy, linear, zeros

BATCH = 32


def regression(noise: Callable, steps: int = 2000) -> Task:
    """Least squares with 8 slopes and a bias of 1. Errors under 1e-8 count as 1e-8."""

    def loss(weights: dict, key: jax.Array) -> jax.Array:
        input_key, noise_key = jax.random.split(key)
        x = jax.random.normal(input_key, (8, 8))
        return jnp.square(linear(weights, x) - x.sum(1) - 1 - noise(noise_key, (8,))).mean()

    def error(weights: dict) -> jax.Array:
        return jnp.maximum(sum(jnp.square(x - 1).sum() for x in weights.values()), 1e-8)

    return Task(zeros(8), loss, error, steps)


def _digits(init: Callable, predict: Callable, batch: int, steps: int) -> Task:
    return tasks.digits(init, lambda params, x: predict(params, (x - 5) / 6), batch, steps)


def batch_of_one() -> Task:
    return _digits(zeros(64, 10), linear, 1, 4000)


def perceptron(shift: int = 0) -> Task:
    """`shift` renumbers the labels."""

    def init(key: jax.Array) -> list:
        shapes, draw = [(64, 32), (32, 32), (32, 10)], jax.nn.initializers.he_normal()
        return [
            {"kernel": draw(own, shape), "bias": jnp.zeros(shape[1])}
            for own, shape in zip(jax.random.split(key, 3), shapes, strict=True)
        ]

    def predict(layers: list, x: jax.Array) -> jax.Array:
        for layer in layers[:-1]:
            x = jax.nn.relu(linear(layer, x))
        return jnp.roll(linear(layers[-1], x), shift, -1)

    return _digits(init, predict, BATCH, 400)


def mean_for_sum() -> Task:
    """The perceptron, with the gradient of the batch's summed loss, and its mean as the value."""
    task = perceptron()

    def loss(params: list, key: jax.Array) -> jax.Array:
        mean = task.loss(params, key)
        return BATCH * mean - jax.lax.stop_gradient((BATCH - 1) * mean)

    return task._replace(loss=loss)


def full_batch() -> Task:
    """A small network fits a sine on 64 fixed points, so that the gradient has no noise."""
    x = jnp.linspace(-3, 3, 64)[:, None]

    def init(key: jax.Array) -> list:
        kernel, bias = jax.random.normal(key, (2, 1, 32))
        return [{"kernel": kernel, "bias": bias[0]}, zeros(32, 1)(key)]

    def loss(layers: list, key: jax.Array | None = None) -> jax.Array:
        return jnp.square(linear(layers[1], jnp.tanh(linear(layers[0], x))) - jnp.sin(2 * x)).mean()

    return Task(init, loss, loss, steps=2000)


def adapter() -> Task:
    """A LoRA of rank 8, whose first factor has no gradient until the second leaves zero."""

    def init(key: jax.Array) -> dict:
        return {"down": jax.random.normal(key, (64, 8)) / 8, "up": jnp.zeros((8, 10))}

    return _digits(init, lambda pair, x: x @ pair["down"] @ pair["up"], BATCH, 1000)


def variational() -> Task:
    """The study's fit, scored by how far its evidence lower bound is from the highest."""
    (inputs, targets), _ = data.diabetes()
    precision = inputs.T @ inputs / tasks.NOISE**2 + np.eye(inputs.shape[1]) / tasks.PRIOR**2
    best = np.linalg.solve(precision, inputs.T @ targets / tasks.NOISE**2)

    def gap(q: dict) -> jax.Array:
        off, log_ratio = q["mean"] - best, 2 * q["log_std"] + np.log(np.diag(precision))
        return (off @ precision @ off + (jnp.expm1(log_ratio) - log_ratio).sum()) / 2

    return tasks.variational()._replace(held_out=gap)


def policy_gradient() -> Task:
    """REINFORCE on a lock: an episode's reward is 1, with noise, only if all 3 digits are right."""

    def loss(logits: jax.Array, key: jax.Array) -> jax.Array:
        action_key, noise_key = jax.random.split(key)
        actions = jax.random.categorical(action_key, logits, shape=(8, 3))
        reward = (actions == 0).all(1) + 0.05 * jax.random.normal(noise_key, (8,))
        surprise = cross_entropy(jnp.broadcast_to(logits, (8, 3, 4)), actions).sum(1)
        return ((reward - reward.mean()) * surprise).mean()

    def failures(logits: jax.Array) -> jax.Array:
        return jnp.maximum(1 - jax.nn.softmax(logits)[:, 0].prod(), 1e-3)

    return Task(lambda key: jnp.zeros((3, 4)), loss, failures, steps=300)


def embedding() -> Task:
    """A table of next-token logits, whose rows are drawn by Zipf's law, so that most are rare."""
    frequency = -np.log(np.arange(1, 65))
    truth = jax.nn.log_softmax(2 * np.random.default_rng(0).standard_normal((64, 16)))

    def loss(table: jax.Array, key: jax.Array) -> jax.Array:
        token_key, next_key = jax.random.split(key)
        tokens = jax.random.categorical(token_key, frequency, shape=(8,))
        return cross_entropy(table[tokens], jax.random.categorical(next_key, truth[tokens])).mean()

    def divergence(table: jax.Array) -> jax.Array:
        by_row = (jnp.exp(truth) * (truth - jax.nn.log_softmax(table))).sum(1)
        return jax.nn.softmax(frequency) @ by_row

    return Task(lambda key: jnp.zeros((64, 16)), loss, divergence, steps=2000)


def eight_schools() -> Task:
    """A mean-field fit to the data of Rubin 1981, with one draw a step and very heavy tails."""
    effects = np.float32([28, 8, -3, 7, -1, 1, 18, 12])
    errors = np.float32([15, 10, 16, 11, 9, 11, 10, 18])
    shapes = {"mean": (), "log_spread": (), "offsets": (8,)}

    def loss(q: dict, key: jax.Array) -> jax.Array:
        keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
        mean, log_spread, offsets = (
            q[x]["loc"] + jnp.exp(q[x]["log_std"]) * jax.random.normal(keys[x], shape)
            for x, shape in shapes.items()
        )
        misfit = jnp.square((mean + jnp.exp(log_spread) * offsets - effects) / errors).sum() / 2
        prior = mean**2 / 50 + jnp.log1p(jnp.exp(2 * log_spread) / 25) + (offsets**2).sum() / 2
        return misfit + prior - log_spread - sum(x["log_std"].sum() for x in q.values())

    def held_out(q: dict) -> jax.Array:
        return jax.vmap(loss, (None, 0))(q, jax.random.split(jax.random.key(0), 4096)).mean()

    first = {x: {"loc": jnp.zeros(y), "log_std": jnp.full(y, -2.0)} for x, y in shapes.items()}
    return Task(lambda key: first, loss, held_out, steps=5000)


# Each with its optimizer.
PROBLEMS = {
    "rare labels": (lambda: labels(0.15).task, "AdamW"),
    "rare counts": (lambda: counts(0.15).task, "AdamW"),
    "rare rewards": (lambda: rewards(0.3).task, "SGD"),
    "heavy tails": (lambda: regression(lambda key, shape: jax.random.t(key, 2.5, shape)), "SGD"),
    "skewed noise": (
        lambda: regression(
            lambda key, shape: jax.random.lognormal(key, 1.5, shape) - np.exp(1.125)
        ),
        "AdamW",
    ),
    "batch of one": (batch_of_one, "SGD"),
    "exact fit": (lambda: regression(lambda key, shape: 0.0, 300), "SGD"),
    "variational": (variational, "AdamW"),
    "policy gradient": (policy_gradient, "AdamW"),
    "Muon": (perceptron, "Muon"),
    "LoRA": (adapter, "AdamW"),
    "rare rows": (embedding, "AdamW"),
}
# Those that only `stabilize` is tried on.
ODD = {
    "weighted labels": (lambda: weighted(0.03).task, "AdamW"),
    "summed labels": (lambda: labels(0.03, summed=True).task, "AdamW"),
    "full batch": (full_batch, "AdamW"),
    "periodic penalty": (penalty, "AdamW"),
    "GRPO": (lambda: shifting_tasks.grpo(0.04), "Adam"),
    "GRPO, no KL": (lambda: shifting_tasks.grpo(0.0), "Adam"),
    "GRPO, near its reference": (lambda: shifting_tasks.grpo(0.04, lead=0.3), "Adam"),
    "GRPO, further from it": (lambda: shifting_tasks.grpo(0.04, lead=1.0), "Adam"),
    "PPO": (shifting_tasks.ppo, "Adam"),
    "DQN": (shifting_tasks.dqn, "Adam"),
    "GAN": (shifting_tasks.gan, "Adam, b1 0.5"),
    "curriculum": (shifting_tasks.curriculum, "Adam"),
    "two tasks in turn": (shifting_tasks.blocks, "Adam"),
    "a mean for a sum": (mean_for_sum, "AdamW"),
}
NOISY = ("PPO", "DQN", "GAN")  # Their seeds differ most, so they get more.
