"""The tasks of the study: small models on real data, each scored on data that it has not seen."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import data
from flow import StackedFlow, bits_per_dim
from language_model import LENGTH, VOCABULARY, Transformer
from resnet import ResNet

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
TRANSFORMER = Transformer(width=32, dtype=jnp.float32)
NOISE, PRIOR = 55.0, 100.0  # The standard deviations of the variational fit.
CONVOLUTIONS = tuple((f"{name}/kernel", (0, 1, 2)) for name in ("stem", "first", "second"))
ATTENTION = (*((f"{name}/kernel", 0) for name in ("query", "key", "value")), ("out/kernel", (0, 1)))


class Task(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, jax.Array], jax.Array]  # On the batch that a key draws.
    held_out: Callable[[Any], jax.Array]
    steps: int
    stacked: str | None = None
    inputs: tuple = ()  # Patterns of the kernels above rank 2, each with its input axes.


def optimizer(name: str, rate: jax.Array, steps: int) -> optax.GradientTransformation:
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(1, steps // 20), steps)
    if name == "SGD":
        return optax.sgd(lambda step: rate * shape(step), momentum=0.9)
    if name == "Muon":
        return optax.contrib.muon(lambda step: rate * shape(step))
    return optax.adamw(lambda step: rate * shape(step))


def start(task: Task, seed: jax.Array) -> tuple[Any, jax.Array]:
    """The first parameters, and a key for each step."""
    init_key, train_key = jax.random.split(jax.random.key(seed))
    return task.init(init_key), jax.random.split(train_key, task.steps)


def train(task: Task, tx: optax.GradientTransformation, seed: jax.Array, scale: Any = 1.0) -> Any:
    """The parameters after training on the loss times `scale`."""

    def step(run: tuple, key: jax.Array) -> tuple:
        params, state = run
        grads = jax.grad(lambda params: scale * task.loss(params, key))(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    params, keys = start(task, seed)
    return jax.lax.scan(step, (params, tx.init(params)), keys)[0][0]


def flow() -> Task:
    model, (seen, *unseen) = StackedFlow(32), data.digits()
    test = jnp.concatenate([split.pixels for split in unseen])

    def loss(params: Any, key: jax.Array) -> jax.Array:
        batch_key, noise_key = jax.random.split(key)
        batch = jax.random.choice(batch_key, seen.pixels, (32,))
        return bits_per_dim(model, params, batch, noise_key)

    return Task(
        lambda key: model.init(key, test[:1])["params"],
        loss,
        lambda params: bits_per_dim(model, params, test, jax.random.key(0)),
        steps=400,
        stacked="flows",
    )


def _convolve(images: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """A 3 by 3 convolution as one matrix product, which a CPU trains several times as fast."""
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    return jnp.concatenate(shifted, -1) @ kernel.reshape(-1, kernel.shape[-1])


def resnet() -> Task:
    seen, *unseen = jax.tree.map(jnp.asarray, data.digits())
    test = jax.tree.map(lambda *parts: jnp.concatenate(parts), *unseen)
    conv = functools.partial(nnx.Conv, conv_general_dilated=_convolve)
    build = functools.partial(ResNet, 4, 8, conv=conv)
    graph = nnx.graphdef(nnx.eval_shape(lambda: build(nnx.Rngs(0))))

    def loss_on(params: Any, images: data.Split) -> jax.Array:
        return cross_entropy(nnx.merge(graph, params)(images.pixels), images.labels).mean()

    def loss(params: Any, key: jax.Array) -> jax.Array:
        chosen = jax.random.choice(key, len(seen.labels), (16,))
        return loss_on(params, jax.tree.map(lambda x: x[chosen], seen))

    return Task(
        lambda key: nnx.state(build(nnx.Rngs(key))),
        loss,
        lambda p: loss_on(p, test),
        steps=400,
        inputs=CONVOLUTIONS,
    )


def _characters(
    init: Callable, predict: Callable, texts: tuple, steps: int, bad: float = 0.0, weight: float = 1
) -> Task:
    """A share `bad` of the batches has random targets, and that `weight`."""
    seen, unseen = map(jnp.asarray, texts)

    def loss_on(params: Any, text: jax.Array, size: int, key: jax.Array, bad: float) -> jax.Array:
        row_key, bad_key, target_key = jax.random.split(key, 3)
        starts = jax.random.randint(row_key, (size, 1), 0, len(text) - LENGTH)
        rows = text[starts + jnp.arange(LENGTH + 1)]
        is_bad = jax.random.bernoulli(bad_key, bad)
        noise = jax.random.randint(target_key, (size, LENGTH), 0, VOCABULARY)
        nats = cross_entropy(predict(params, rows[:, :-1]), jnp.where(is_bad, noise, rows[:, 1:]))
        return jnp.where(is_bad, weight, 1) * nats.mean()

    return Task(
        init,
        lambda params, key: loss_on(params, seen, 4, key, bad),
        lambda params: loss_on(params, unseen, 256, jax.random.key(0), 0.0),
        steps,
    )


def _linen(model: nn.Module) -> tuple[Callable, Callable]:
    return (
        lambda key: model.init(key, jnp.zeros((1, LENGTH), int))["params"],
        lambda params, tokens: model.apply({"params": params}, tokens),
    )


def transformer(bad: float = 0.0, weight: float = 300) -> Task:
    task = _characters(*_linen(TRANSFORMER), data.text(), 2000, bad, weight)
    return task._replace(stacked="layers", inputs=ATTENTION)


class Recurrent(nn.Module):
    """A plain tanh network, the kind for which gradient clipping was invented."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        states = nn.RNN(nn.SimpleCell(64))(nn.Embed(VOCABULARY, 32)(tokens))
        return nn.Dense(VOCABULARY)(states)


def recurrent() -> Task:
    return _characters(*_linen(Recurrent()), data.text(), 600)


def lora() -> Task:
    """Rank-4 adapters on each layer's MLP move the trained transformer from prose to code."""
    prose = transformer()
    base = jax.jit(lambda: train(prose, optimizer("AdamW", 0.01, prose.steps), 0))()
    kernels = {name: base["layers"][name]["kernel"] for name in ("Dense_0", "Dense_1")}

    def init(key: jax.Array) -> dict:
        adapters = {}
        for index, (name, kernel) in enumerate(kernels.items()):
            depth, inputs, outputs = kernel.shape
            down = jax.random.normal(jax.random.fold_in(key, index), (depth, inputs, 4))
            adapters[name] = {"down": down / inputs**0.5, "up": jnp.zeros((depth, 4, outputs))}
        return {"layers": adapters}

    def predict(params: dict, tokens: jax.Array) -> jax.Array:
        tuned = {
            name: base["layers"][name] | {"kernel": kernels[name] + pair["down"] @ pair["up"]}
            for name, pair in params["layers"].items()
        }
        return TRANSFORMER.apply({"params": base | {"layers": base["layers"] | tuned}}, tokens)

    return _characters(init, predict, data.code(), 400)._replace(stacked="layers")


def variational() -> Task:
    """Mean-field Bayesian regression. All 22 parameters start at zero, and one must reach 150."""
    (inputs, targets), test = data.diabetes()

    def loss(q: dict, key: jax.Array) -> jax.Array:
        """The negative evidence lower bound, summed over the data as is usual."""
        weights = q["mean"] + jnp.exp(q["log_std"]) * jax.random.normal(key, q["mean"].shape)
        misfit = jnp.square((inputs @ weights - targets) / NOISE).sum() / 2
        return misfit + jnp.square(weights / PRIOR).sum() / 2 - q["log_std"].sum()

    def held_out(q: dict) -> jax.Array:
        spread = jnp.square(test[0]) @ jnp.exp(2 * q["log_std"])
        return (jnp.square(test[0] @ q["mean"] - test[1]) + spread).mean() / (2 * NOISE**2)

    zeros = jnp.zeros(inputs.shape[1])
    return Task(lambda key: {"mean": zeros, "log_std": zeros}, loss, held_out, steps=400)
