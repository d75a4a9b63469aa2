"""Healthy runs that look like trouble: a layer has no gradient, or the loss rises by design."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from studies import data, healthy_tasks, tasks
from studies.tasks import Task, cross_entropy

STEPS = 1000


def _perceptron(loss_at: Callable) -> Task:
    """`loss_at` also gets the perceptron's own loss, in front."""
    task = healthy_tasks.perceptron()
    return tasks.by_step(task.init, lambda *x: loss_at(task.loss, *x), task.held_out, STEPS)


def unused_leaf() -> Task:
    task = healthy_tasks.perceptron()
    return Task(
        lambda key: {"net": task.init(key), "unused": jnp.ones(4)},
        lambda params, key: task.loss(params["net"], key),
        lambda params: task.held_out(params["net"]),
        STEPS,
    )


def frozen(since: int) -> Task:
    """The first layer has no gradient from that step on."""

    def loss_at(loss: Callable, layers: list, key: jax.Array, step: jax.Array) -> jax.Array:
        first = jax.lax.cond(step < since, lambda x: x, jax.lax.stop_gradient, layers[0])
        return loss([first, *layers[1:]], key)

    return _perceptron(loss_at)


def added_term() -> Task:
    """A penalty on the weights is switched on halfway."""

    def loss_at(loss: Callable, layers: list, key: jax.Array, step: jax.Array) -> jax.Array:
        penalty = sum(jnp.square(x["kernel"]).sum() for x in layers)
        return loss(layers, key) + 0.03 * (2 * step >= STEPS) * penalty

    return _perceptron(loss_at)


def new_labels() -> Task:
    """The labels are renumbered just before the fourth checkpoint."""
    other = healthy_tasks.perceptron(shift=3)

    def loss_at(loss: Callable, layers: list, key: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.where(step < 770, loss(layers, key), other.loss(layers, key))

    return _perceptron(loss_at)._replace(held_out=other.held_out)


def _images() -> tuple[data.Split, jax.Array]:
    seen, unseen, _ = jax.tree.map(jnp.asarray, data.digits())
    return seen._replace(pixels=seen.pixels / 16), unseen.pixels / 16


def _network(outputs: int) -> nn.Module:
    return nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(outputs)])


def rising_noise(stages: int) -> Task:
    """A denoiser, whose noise rises from nothing in so many stages."""
    model, (seen, unseen) = _network(64), _images()

    def error(params: Any, clean: jax.Array, key: jax.Array, noise: Any) -> jax.Array:
        noisy = clean + noise * jax.random.normal(key, clean.shape)
        return jnp.square(model.apply(params, noisy) - clean).mean()

    def loss_at(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        rows = jax.random.choice(key, seen.pixels, (32,))
        return error(params, rows, jax.random.fold_in(key, 1), step * stages // STEPS / stages)

    def held_out(params: Any) -> jax.Array:
        return error(params, unseen, jax.random.key(0), 1.0)

    return tasks.by_step(lambda key: model.init(key, unseen), loss_at, held_out, STEPS)


def more_classes() -> Task:
    """A classifier meets two more digits at each fifth of the run."""
    model, (seen, _) = _network(10), _images()

    def loss_at(params: Any, key: jax.Array, step: Any) -> jax.Array:
        is_known = seen.labels < 2 + 2 * ((step + 40) * 5 // STEPS)
        rows = jax.random.categorical(key, jnp.log(is_known), shape=(32,))
        return cross_entropy(model.apply(params, seen.pixels[rows]), seen.labels[rows]).mean()

    def held_out(params: Any) -> jax.Array:
        return loss_at(params, jax.random.key(0), STEPS)

    return tasks.by_step(lambda key: model.init(key, seen.pixels), loss_at, held_out, STEPS)


def annealed_autoencoder() -> Task:
    """A VAE, whose KL term is faded in over the second and third quarters."""
    encoder, decoder, (seen, unseen) = _network(16), _network(64), _images()

    def bound(params: tuple, x: jax.Array, key: jax.Array, weight: Any) -> jax.Array:
        mean, log_std = jnp.split(encoder.apply(params[0], x), 2, -1)
        code = mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape)
        divergence = ((mean**2 + jnp.expm1(2 * log_std)) / 2 - log_std).sum(1)
        return (
            10 * jnp.square(decoder.apply(params[1], code) - x).sum(1) + weight * divergence
        ).mean()

    def loss_at(params: tuple, key: jax.Array, step: jax.Array) -> jax.Array:
        rows, weight = (
            jax.random.choice(key, seen.pixels, (32,)),
            (2 * step / STEPS - 0.5).clip(0, 1),
        )
        return bound(params, rows, jax.random.fold_in(key, 1), 4 * weight)

    return tasks.by_step(
        lambda key: (encoder.init(key, unseen), decoder.init(key, unseen[:, :8])),
        loss_at,
        lambda params: bound(params, unseen, jax.random.key(0), 4),
        STEPS,
    )
