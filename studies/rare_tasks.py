"""Problems in which a few batches stand out: with a signal that must be kept, or with a fault."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from studies import tasks
from studies.tasks import Task, linear, zeros

BATCH = 32


class Rare(NamedTuple):
    """A problem in which only a share of the batches hold the signal."""

    task: Task
    fitted: Callable[[Any], jax.Array]  # The fitted rate over the true one.


def _events(
    share: Any,
    draw: Callable,
    loss_of: Callable,
    mean_of: Callable,
    start: Any = 0.0,
    hidden: int = 0,
) -> Rare:
    """The logits begin near `start`. With `hidden` units, the model is a perceptron."""
    bias = jnp.log(_rate(share)) - 0.125  # The slope raises the mean by as much.
    test = jax.random.normal(jax.random.key(0), (4096, 8))
    truth, first = bias + test[:, 0] / 2, nn.Dense(hidden)

    def init(key: jax.Array) -> dict:
        return zeros(hidden or 8)(key) | (first.init(key, test) if hidden else {})

    def predict(weights: dict, x: jax.Array) -> jax.Array:
        features = nn.relu(first.apply({"params": weights["params"]}, x)) if hidden else x
        return start + linear(weights, features)

    def loss(weights: dict, key: jax.Array) -> jax.Array:
        input_key, event_key = jax.random.split(key)
        x = jax.random.normal(input_key, (BATCH, 8))
        return loss_of(predict(weights, x), draw(event_key, mean_of(bias + x[:, 0] / 2))).mean()

    def excess(weights: dict) -> jax.Array:
        means = mean_of(truth)
        return (loss_of(predict(weights, test), means) - loss_of(truth, means)).mean()

    return Rare(
        Task(init, loss, excess, steps=10_000),
        lambda weights: mean_of(predict(weights, test)).mean() / mean_of(truth).mean(),
    )


def _rate(share: Any) -> jax.Array:
    """Of the examples, if that `share` of the batches hold an event."""
    return -jnp.log1p(-share) / BATCH


def labels(share: Any, *, at_prior: bool = False, summed: bool = False) -> Rare:
    def loss_of(logits: jax.Array, label: jax.Array) -> jax.Array:
        return (BATCH if summed else 1) * optax.sigmoid_binary_cross_entropy(logits, label)

    start = jnp.log(_rate(share)) if at_prior else 0.0
    return _events(share, jax.random.bernoulli, loss_of, jax.nn.sigmoid, start)


def weighted(share: Any, *, at_prior: bool = False, hidden: int = 0) -> Rare:
    """Positives count 1 / their rate. The balanced logits start at zero, or at the plain prior."""
    rate = _rate(share)

    def loss_of(logits: jax.Array, label: jax.Array) -> jax.Array:
        balanced = logits - jnp.log(rate)
        return label / rate * jax.nn.softplus(-balanced) + (1 - label) * jax.nn.softplus(balanced)

    start = (1 + at_prior) * jnp.log(rate)
    return _events(share, jax.random.bernoulli, loss_of, jax.nn.sigmoid, start, hidden)


def counts(share: Any) -> Rare:
    return _events(share, jax.random.poisson, lambda z, n: jnp.exp(z) - n * z, jnp.exp)


def rewards(share: Any, size: float = 1.0, noise: float = 0.0) -> Rare:
    """A reward in `share` of the batches pulls a weight up to 3, against an L2 term."""

    def loss(weight: jax.Array, key: jax.Array) -> jax.Array:
        pull = jax.random.bernoulli(key, share) + noise * jax.random.normal(
            jax.random.fold_in(key, 1)
        )
        return size * (share / 6 * weight**2 - pull * weight)

    task = Task(lambda key: jnp.zeros(()), loss, lambda weight: (weight - 3) ** 2, steps=10_000)
    return Rare(task, lambda weight: weight / 3)


def two_heads(share: Any) -> Rare:
    """Weighted rare labels beside a regression whose gradient is mostly noise."""
    rare, noisy = weighted(share), coded(0.0, 0.0, 1.0)
    task = Task(
        lambda key: [rare.task.init(key), noisy.init(key)],
        lambda heads, key: (
            rare.task.loss(heads[0], key) + noisy.loss(heads[1], jax.random.fold_in(key, 1))
        ),
        lambda heads: rare.task.held_out(heads[0]),
        rare.task.steps,
    )
    return Rare(task, lambda heads: rare.fitted(heads[0]))


def penalty(period: int = 16, noise: float = 1.0) -> Task:
    """Noisy targets pull 64 weights to 1. A lazy penalty, at every `period`-th step, pulls to 0."""

    def loss_at(weights: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        misfit = jnp.square(weights - 1 - noise * jax.random.normal(key, (64,))).sum()
        return (misfit + period * (step % period == period - 1) * jnp.square(weights).sum()) / 2

    return tasks.by_step(
        lambda key: jnp.zeros(64), loss_at, lambda weights: jnp.square(weights - 0.5).mean(), 4000
    )


def coded(share: Any, mean: Any, noise: Any, period: Any = 0, code: float = -9999.0) -> Task:
    """Least squares in which a `share` of the batches has one target that is a code for "missing".

    With a `period`, that batch comes round once in so many steps. The score is the error on sound
    data over the noise.
    """

    def loss_at(weights: dict, key: jax.Array, step: jax.Array) -> jax.Array:
        input_key, noise_key, code_key = jax.random.split(key, 3)
        x = jax.random.normal(input_key, (BATCH, 8))
        targets = x.sum(1) + mean + noise * jax.random.normal(noise_key, (BATCH,))
        comes_round = (period > 0) & (step % jnp.maximum(period, 1) == period - 1)
        is_coded = (jax.random.bernoulli(code_key, share) | comes_round) & (jnp.arange(BATCH) == 0)
        return jnp.square(linear(weights, x) - jnp.where(is_coded, code, targets)).mean()

    def error(weights: dict) -> jax.Array:
        off = jnp.square(weights["kernel"] - 1).sum() + jnp.square(weights["bias"] - mean)
        return jnp.sqrt(1 + off / noise**2)

    task = tasks.by_step(zeros(8), loss_at, error, 4000)
    return task._replace(loss=lambda weights, key: loss_at(weights, key, 0))


def recurring(period: int, weight: float = 1.0, shift: float = 0.0) -> Task:
    """Sound least squares, but every `period`-th batch has that `weight`, or shifted targets.

    The score is the error over the noise, less 1.
    """
    task = coded(0.0, 5.0, 1.0)

    def loss_at(weights: dict, key: jax.Array, step: jax.Array) -> jax.Array:
        is_due = step % period == period - 1
        shifted = weights | {"bias": weights["bias"] - is_due * shift}
        return jnp.where(is_due, weight, 1) * task.loss(shifted, key)

    return tasks.by_step(task.init, loss_at, lambda x: task.held_out(x) - 1, task.steps)
