"""The tasks of the study: small models on real data, each scored on data that it has not seen."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples.flow import Coupling, bits_per_dim
from examples.language_model import LENGTH, VOCABULARY, Transformer
from examples.resnet import ResNet
from studies import data, networks

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
TRANSFORMER = Transformer(width=32, dtype=jnp.float32)
NOISE, PRIOR = 55.0, 100.0  # The standard deviations of the variational fit.


class Task(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, jax.Array], jax.Array] | None  # On the batch that a key draws.
    held_out: Callable[[Any], jax.Array]
    steps: int
    stacked: str | None = None
    loop: Callable | None = None  # From `tx`, the first run and the keys, to the last run.


def linear(weights: dict, inputs: jax.Array) -> jax.Array:
    return inputs @ weights["kernel"] + weights["bias"]


def zeros(inputs: int, *outputs: int) -> Callable:
    return lambda key: {"kernel": jnp.zeros((inputs, *outputs)), "bias": jnp.zeros(outputs)}


def schedule(rate: jax.Array, steps: int, parts: int = 20) -> optax.Schedule:
    """It warms up over the first of so many `parts`."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(1, steps // parts), steps)
    return lambda step: rate * shape(step)


def optimizer(name: str, rate: jax.Array, steps: int) -> optax.GradientTransformation:
    """The plain Adams have no warm-up and no decay."""
    return {
        "SGD": lambda: optax.sgd(schedule(rate, steps), momentum=0.9),
        "AdamW": lambda: optax.adamw(schedule(rate, steps)),
        "AdamW, long warm-up": lambda: optax.adamw(schedule(rate, steps, parts=2)),
        "Muon": lambda: optax.contrib.muon(schedule(rate, steps)),
        "Adam": lambda: optax.adam(rate),
        "Adam, with a surge": lambda: optax.adam(
            lambda step: jnp.where(abs(step - steps + 10) <= 1, 300 * rate, rate)
        ),
        "Adam, b1 0.5": lambda: optax.adam(rate, b1=0.5),
    }[name]()


def without_loss(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """As in a loop that hides the loss, such as FlowJAX's."""
    return optax.with_extra_args_support(optax.GradientTransformation(*tx))


def start(task: Task, seed: jax.Array) -> tuple[Any, jax.Array]:
    """The first parameters, and a key for each step."""
    init_key, train_key = jax.random.split(jax.random.key(seed))
    return task.init(init_key), jax.random.split(train_key, task.steps)


def descend(tx: optax.GradientTransformation, run: tuple, loss_of: Callable, *given: Any) -> tuple:
    """From the parameters and the state to the next ones."""
    params, state = run
    loss, grads = jax.value_and_grad(loss_of)(params, *given)
    updates, state = tx.update(grads, state, params, value=loss)
    return optax.apply_updates(params, updates), state


def make_step(task: Task, tx: optax.GradientTransformation) -> Callable:
    """For `lax.scan` over the keys."""
    return lambda run, key: (descend(tx, run, task.loss, key), None)


def finish(task: Task, tx: optax.GradientTransformation, seed: jax.Array) -> tuple:
    """The parameters and the state after training."""
    params, keys = start(task, seed)
    if task.loop:
        return task.loop(tx, (params, tx.init(params)), keys)
    return jax.lax.scan(make_step(task, tx), (params, tx.init(params)), keys)[0]


def by_step(init: Callable, loss_at: Callable, held_out: Callable, steps: int) -> Task:
    """A task whose loss also takes the number of the step."""

    def loop(tx: optax.GradientTransformation, run: tuple, keys: jax.Array) -> Any:
        numbered = keys, jnp.arange(len(keys))
        return jax.lax.scan(lambda x, y: (descend(tx, x, loss_at, *y), None), run, numbered)[0]

    return Task(init, None, held_out, steps, loop=loop)


class StackedFlow(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        layers = nn.scan(
            Coupling, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth
        )
        z, changes = layers(name="flows")(x, None)
        return z, changes.sum(0)


def flow(offset: float = 0.0) -> Task:
    """`offset` is taken off the training loss, as if its constant terms were left out."""
    model, (seen, *unseen) = StackedFlow(32), data.digits()
    test = jnp.concatenate([split.pixels for split in unseen])

    def loss(params: Any, key: jax.Array) -> jax.Array:
        batch_key, noise_key = jax.random.split(key)
        batch = jax.random.choice(batch_key, seen.pixels, (32,))
        return bits_per_dim(model, params, batch, noise_key) - offset

    return Task(
        lambda key: model.init(key, test[:1])["params"],
        loss,
        lambda params: bits_per_dim(model, params, test, jax.random.key(0)),
        steps=400,
        stacked="flows",
    )


def digits(init: Callable, predict: Callable, batch: int, steps: int) -> Task:
    """`predict` gives the logits of rows of 64 pixels."""
    seen, *unseen = jax.tree.map(jnp.asarray, data.digits())
    test = jax.tree.map(lambda *parts: jnp.concatenate(parts), *unseen)

    def loss_on(params: Any, images: data.Split) -> jax.Array:
        return cross_entropy(predict(params, images.pixels), images.labels).mean()

    def loss(params: Any, key: jax.Array) -> jax.Array:
        chosen = jax.random.choice(key, len(seen.labels), (batch,))
        return loss_on(params, jax.tree.map(lambda x: x[chosen], seen))

    return Task(init, loss, lambda params: loss_on(params, test), steps)


def resnet() -> Task:
    def convolve(images: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return networks.convolve(images, kernel)

    conv = functools.partial(nnx.Conv, conv_general_dilated=convolve)
    build = functools.partial(ResNet, 4, 8, conv=conv)
    graph = nnx.graphdef(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return digits(
        lambda key: nnx.state(build(nnx.Rngs(key))),
        lambda params, pixels: nnx.merge(graph, params)(pixels),
        batch=16,
        steps=400,
    )


def next_token(
    init: Callable,
    predict: Callable,
    texts: Sequence,
    steps: int,
    batch: int = 4,
    scored: int = 256,
    bad: float = 0.0,
    weight: float = 1,
) -> Task:
    """`scored` rows are held out. A share `bad` of the batches has random targets and `weight`."""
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
        lambda params, key: loss_on(params, seen, batch, key, bad),
        lambda params: loss_on(params, unseen, scored, jax.random.key(0), 0.0),
        steps,
    )


def _linen(model: nn.Module) -> tuple[Callable, Callable]:
    return (
        lambda key: model.init(key, jnp.zeros((1, LENGTH), int))["params"],
        lambda params, tokens: model.apply({"params": params}, tokens),
    )


def transformer(bad: float = 0.0, weight: float = 300) -> Task:
    task = next_token(*_linen(TRANSFORMER), data.text(), 2000, bad=bad, weight=weight)
    return task._replace(stacked="layers")


def wide() -> Task:
    """Pythia's architecture and width, from scratch. Its matrices are leaves, as Muon needs."""
    return next_token(
        lambda key: networks.fresh_neox(key, VOCABULARY, width=128, depth=2),
        lambda params, tokens: networks.neox(params, tokens, heads=4),
        data.text(),
        steps=200,
        batch=8,
    )


class Recurrent(nn.Module):
    """A plain tanh network, the kind for which gradient clipping was invented."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        states = nn.RNN(nn.SimpleCell(64))(nn.Embed(VOCABULARY, 32)(tokens))
        return nn.Dense(VOCABULARY)(states)


def recurrent() -> Task:
    return next_token(*_linen(Recurrent()), data.text(), 600)


def play(policy: Callable, key: jax.Array, episodes: int) -> tuple:
    """The states, actions and uprightness of 200 ticks of Barto, Sutton and Anderson's pole."""

    def tick(now: tuple, key: jax.Array) -> tuple:
        state, alive = now
        action = jax.random.categorical(key, policy(state))
        _, speed, angle, spin = state.T
        push = (20 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = 9.8 * jnp.sin(angle) - jnp.cos(angle) * push
        turn /= 2 / 3 - jnp.cos(angle) ** 2 / 22
        change = jnp.stack([speed, push - turn * jnp.cos(angle) / 22, spin, turn], -1)
        after = jnp.where(alive[:, None], state + 0.02 * change, state)
        upright = (abs(after[:, 0]) < 2.4) & (abs(after[:, 2]) < 0.21)
        return (after, alive & upright), (state, action, alive)

    keys = jax.random.split(key, 201)
    first = jax.random.uniform(keys[0], (episodes, 4), minval=-0.05, maxval=0.05)
    return jax.lax.scan(tick, (first, jnp.ones(episodes, bool)), keys[1:])[1]


def cart_pole() -> Task:
    """REINFORCE with standardized returns, so the loss hovers about zero and says nothing of them.

    The score is the share of the time for which the pole is down.
    """
    policy = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(2)])

    def playing(params: Any) -> Callable:
        return functools.partial(policy.apply, params)

    def loss(params: Any, key: jax.Array) -> jax.Array:
        states, actions, alive = play(playing(jax.lax.stop_gradient(params)), key, 8)
        returns = 1 - 0.99 ** jax.lax.cumsum(alive.astype(float), reverse=True)
        advantage = jax.nn.standardize(returns, (0, 1), where=alive)
        return (advantage * cross_entropy(policy.apply(params, states), actions)).mean(where=alive)

    return Task(
        lambda key: policy.init(key, jnp.zeros(4)),
        loss,
        lambda params: 1 - play(playing(params), jax.random.key(0), 256)[2].mean(),
        steps=150,
    )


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
