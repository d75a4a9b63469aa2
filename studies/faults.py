"""Four small models on real data, and the faults that can be planted while they train."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optaxclip as oc
from studies import data, tasks

STEPS, DEPTH, WIDTH, BATCH = 600, 3, 32, 32
EVERY = 60  # Calls between two checkpoints.
NAN, INF = float("nan"), float("inf")


class Plant(NamedTuple):
    """What goes wrong on every `every`-th call from `call` on, for `calls` calls. All is traced."""

    call: int = 0
    calls: int = STEPS
    every: int = 1
    layer: int = 0
    backward: float = 1.0  # Multiplies the derivative at the layer's hidden units,
    offset: float = 0.0  # and this is added to them.
    inputs: float = 1.0  # This and the next four are factors.
    loss: float = 1.0
    value: float = 1.0  # Of the loss that `update` is told.
    gradient: float = 1.0
    rate: float = 1.0
    shuffled: bool = False  # Whether the batch is noise.
    weight: float = 0.0  # This and the next two are added to one element of the layer's.
    mu: float = 0.0
    nu: float = 0.0
    overall_rate: float = 1.0  # These three hold throughout.
    limit: float = 1e3
    patience: int = STEPS  # The loop stops after so many skips in a row.


class Fault(NamedTuple):
    kinds: str  # Of the findings that should come first.
    plant: dict
    in_layer: bool | None = None  # Whether the first should name the layer, or none. None for any.
    slack: int | None = 0  # How far off the call may be. None if it cannot or need not be told.


ONCE, ROUGHLY = {"calls": 1}, STEPS // 20
FAULTS = {
    "NaN in one backward pass": Fault("nonfinite", ONCE | {"backward": NAN}, True),
    "NaN in one batch": Fault("nonfinite", ONCE | {"inputs": NAN}, False),
    "infinite loss": Fault("nonfinite", ONCE | {"value": INF}, False),
    "NaN in the schedule": Fault("nonfinite", ONCE | {"rate": NAN}, False),
    "NaN for good": Fault("nonfinite stuck", {"backward": NAN}, True),
    "spike in one layer": Fault("spike", ONCE | {"backward": 1e3}, True),
    "spike of the whole loss": Fault("spike", ONCE | {"loss": 1e4}, False),
    "loss scale not undone": Fault("shift", {"gradient": 50.0}, False, ROUGHLY),
    "heavy batches": Fault("recurring", {"call": 7, "every": 25, "loss": 100.0}, slack=None),
    "rate too high": Fault("rate", {"call": 0, "rate": 100.0}, slack=ROUGHLY),
    "rate jumps": Fault("rate", {"rate": 1000.0}, slack=ROUGHLY),
    "rate changes sign": Fault("loss", {"rate": -1.0}, slack=ROUGHLY),
    "corrupt data": Fault("loss", {"shuffled": True}, slack=ROUGHLY),
    "NaN weight": Fault("weights stuck", ONCE | {"weight": NAN}, True),
    "infinite weight": Fault("weights", ONCE | {"weight": -INF}, True),
    "NaN first moment": Fault("moments stuck", ONCE | {"mu": NAN}, True),
    "infinite second moment": Fault("moments", ONCE | {"nu": INF}, True, None),
    "weights that give NaN": Fault("nonfinite stuck", ONCE | {"weight": 3e38}, slack=ROUGHLY),
    "dead layer": Fault("dead", {"offset": -1e3}, True),
    "limit too low": Fault("limit", {"call": 0, "limit": 1e-3}, slack=None),
    "huge weight": Fault("rewind", ONCE | {"weight": 3e38}, slack=ROUGHLY),
}
# The steps that they are planted in. The second is only for the last two faults.
DEFAULT, LIMITED = "stabilize", "limit and rewind"
STEP_OF = {
    DEFAULT: lambda optimizer, limit, **more: oc.stabilize(optimizer, **more),
    LIMITED: lambda optimizer, limit: oc.with_clipping(optimizer, limit, rewind=True, monitor=True),
}


def plant_of(fault: str | None, seed: int) -> Plant:
    """The seed also chooses the call and the layer."""
    if fault is None:
        return Plant()
    where = {"call": 200 + 67 * (seed % 4), "layer": seed % DEPTH}
    return Plant(**where | FAULTS[fault].plant)


@jax.custom_vjp
def backward_times(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


backward_times.defvjp(lambda x, factor: (x, factor), lambda factor, dx: (factor * dx, None))


def _dense(key: jax.Array, inputs: int, outputs: int, gain: float = 1.0) -> dict:
    kernel = gain * jax.random.normal(key, (inputs, outputs)) / inputs**0.5
    return {"kernel": kernel, "bias": jnp.zeros(outputs)}


def _apply(layer: dict, x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"]


def _block(layer: dict, index: int, x: jax.Array, now: Plant) -> jax.Array:
    here = index == now.layer
    hidden = backward_times(_apply(layer["up"], x), jnp.where(here, now.backward, 1.0))
    return _apply(layer["down"], jax.nn.relu(hidden + here * now.offset))


def _init(key: jax.Array, inputs: int, outputs: int, attends: bool = False) -> dict:
    keys = iter(jax.random.split(key, 2 + 5 * DEPTH))
    names = ["up", "down", *(["query", "key", "value"] if attends else [])]
    return {
        "first": _dense(next(keys), inputs, WIDTH),
        "layers": [{x: _dense(next(keys), WIDTH, WIDTH, 0.5) for x in names} for _ in range(DEPTH)],
        "last": _dense(next(keys), WIDTH, outputs, 0.5),
    }


def _network(params: dict, x: jax.Array, now: Plant) -> jax.Array:
    x = _apply(params["first"], now.inputs * x)
    for index, layer in enumerate(params["layers"]):
        if "query" in layer:
            normed = jax.nn.standardize(x)
            heads = (_apply(layer[name], normed)[:, :, None] for name in ("query", "key", "value"))
            x += jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0]
        x += _block(layer, index, x, now)
    return _apply(params["last"], x)


class Model(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Any, jax.Array, Plant], jax.Array]  # Of parameters, rows, a key, a plant.
    seen: Any
    unseen: Any
    rate: float  # Near the best for AdamW.
    batch: int = BATCH


def _labels(labels: jax.Array, key: jax.Array, now: Plant) -> jax.Array:
    shuffled = jax.random.permutation(key, labels.ravel()).reshape(labels.shape)
    return jnp.where(now.shuffled, shuffled, labels)


def classifier() -> Model:
    def loss(params: dict, rows: data.Split, key: jax.Array, now: Plant) -> jax.Array:
        logits = _network(params, (rows.pixels - 5) / 6, now)
        return tasks.cross_entropy(logits, _labels(rows.labels, key, now)).mean()

    return Model(lambda key: _init(key, 64, 10), loss, *data.digits()[:2], 1e-2)


def language() -> Model:
    def loss(params: dict, rows: jax.Array, key: jax.Array, now: Plant) -> jax.Array:
        logits = _network(params, 11 * jax.nn.one_hot(rows[:, :-1], 128), now)
        return tasks.cross_entropy(logits, _labels(rows[:, 1:], key, now)).mean()

    seen, unseen = (text[: len(text) // 17 * 17].reshape(-1, 17) for text in data.text())
    return Model(lambda key: _init(key, 128, 128, attends=True), loss, seen, unseen[:256], 1e-2, 8)


def denoiser() -> Model:
    def loss(params: dict, pixels: jax.Array, key: jax.Array, now: Plant) -> jax.Array:
        clean = (pixels - 5) / 6
        noisy = clean + 0.5 * jax.random.normal(key, clean.shape)
        return jnp.square(_network(params, noisy, now) - _labels(clean, key, now)).mean()

    seen, unseen, _ = data.digits()
    return Model(lambda key: _init(key, 64, 64), loss, seen.pixels, unseen.pixels, 1e-2)


def flow() -> Model:
    """Affine couplings. Its loss, in nats for each pixel, falls below zero."""

    def init(key: jax.Array) -> dict:
        keys = jax.random.split(key, (DEPTH, 2))
        pairs = [(_dense(up, 32, WIDTH), _dense(down, WIDTH, 64, 0.1)) for up, down in keys]
        return {"layers": [{"up": up, "down": down} for up, down in pairs]}

    def loss(params: dict, pixels: jax.Array, key: jax.Array, now: Plant) -> jax.Array:
        x = now.inputs * (_labels(pixels, key, now) + jax.random.uniform(key, pixels.shape)) / 17
        kept, moved, volume = x[:, ::2], x[:, 1::2], 0.0
        for index, layer in enumerate(params["layers"]):
            scale, shift = jnp.split(_block(layer, index, kept, now), 2, -1)
            kept, moved, volume = (moved + shift) * jnp.exp(scale), kept, volume + scale.mean()
        return (jnp.square(kept).mean() + jnp.square(moved).mean()) / 4 - volume / 2

    seen, unseen, _ = data.digits()
    return Model(init, loss, seen.pixels, unseen.pixels, 3e-3)


MODELS = {"classifier": classifier, "language": language, "denoiser": denoiser, "flow": flow}


class Trained(NamedTuple):
    checkpoints: list[dict]
    held_out: jax.Array
    untrained: jax.Array  # The held-out loss before the first step.


def checkpoints(advance: Callable, run: tuple, inputs: jax.Array, count: int) -> list[dict]:
    """After each of so many equal parts of a scan of the parameters and the state."""

    def part(run: tuple, inputs: jax.Array) -> tuple:
        params, state = run = jax.lax.scan(advance, run, inputs)[0]
        return run, {"params": params, "opt_state": state}

    saved = jax.lax.scan(part, run, inputs.reshape(count, -1))[1]
    return [jax.tree.map(lambda x, index=index: x[index], saved) for index in range(count)]


def skips(state: Any) -> jax.Array:
    return oc.metrics(state, fields="consecutive")["skip/consecutive"]


def _boosted() -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: Any, params: Any = None, *, boost: Any, **_: Any) -> tuple:
        return optax.tree.scale(boost, updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


def _spoiled(tree: Any, now: Plant, moment: str = "") -> Any:
    """With the plant's addition in one bias of its layer, among the weights or this moment."""

    def spoil(path: tuple, leaf: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        for index in range(DEPTH):
            if name.endswith(f"{moment}/layers/{index}/up/bias".lstrip("/")):
                amount = getattr(now, moment or "weight")
                return leaf.at[0].add(jnp.where(index == now.layer, amount, 0))
        return leaf

    return jax.tree.map_with_path(spoil, tree)


@functools.cache
def trainer(name: str, step: str) -> Callable[..., Trained]:
    """From a seed and a plant. With `resumed`, a call and a checkpoint, it goes on from those."""
    model = MODELS[name]()
    seen, unseen = jax.tree.map(jnp.asarray, (model.seen, model.unseen))

    def score(params: Any) -> jax.Array:
        return model.loss(params, unseen, jax.random.key(0), Plant())

    @jax.jit
    def train(seed: jax.Array, plant: Plant, resumed: tuple | None = None) -> Trained:
        adamw = tasks.optimizer("AdamW", plant.overall_rate * model.rate, STEPS)
        tx = STEP_OF[step](optax.chain(adamw, _boosted()), plant.limit)
        init_key, train_key = jax.random.split(jax.random.key(seed))

        def advance(run: tuple, call: jax.Array) -> tuple:
            if resumed:
                saved = resumed[1]["params"], resumed[1]["opt_state"]
                run = optax.tree.where(call == resumed[0], saved, run)
            age = call - plant.call
            active = (age >= 0) & (age < plant.calls) & (age % plant.every == 0)
            now = jax.tree.map(functools.partial(jnp.where, active), plant, Plant())
            params, state = _spoiled(run[0], now), _spoiled(_spoiled(run[1], now, "mu"), now, "nu")
            row_key, key = jax.random.split(jax.random.fold_in(train_key, call))
            rows = jax.tree.map(lambda x: jax.random.choice(row_key, x, (model.batch,)), seen)
            loss, grads = jax.value_and_grad(lambda x: now.loss * model.loss(x, rows, key, now))(
                params
            )
            told = {"value": now.value * loss, "boost": now.rate}
            grads = optax.tree.scale(now.gradient, grads)
            updates, state = tx.update(grads, state, params, **told)
            moved = optax.apply_updates(params, updates), state
            return optax.tree.where(skips(run[1]) >= plant.patience, run, moved), None

        first = model.init(init_key)
        saved = checkpoints(advance, (first, tx.init(first)), jnp.arange(STEPS), STEPS // EVERY)
        return Trained(saved, score(saved[-1]["params"]), score(first))

    return train
