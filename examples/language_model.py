"""Trains a small transformer on text with corrupt batches, under several kinds of protection.

It uses scanned layers, bfloat16 activations, and every device at hand. Micro-batches are padded,
so they are weighted by their tokens, and each epoch ends with a flush. With --checkpoints, a run
that is stopped and started again carries on from its last checkpoint. The last two methods train
with Muon, whose attention logits grow unless QK-clip holds them.
"""

import argparse
import contextlib
import functools
import pathlib
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding
from jax.typing import DTypeLike
from tqdm import trange

import optaxclip as oc
from optaxclip.flax import TrainState

VOCABULARY, LENGTH, LAYERS, HEADS = 128, 32, 2, 2
ACCUMULATE, EPOCH = 2, 125  # In micro-batches.

# with_clipping always drops a micro-batch that holds a NaN. These differ on finite spikes.
METHODS = {
    "none": {"clipper": None},
    "fixed": {"clipper": 1.0},
    "zclip": {"clipper": oc.zclip(max_norm=None, std_floor=0.1, per="layers/*", stacked="layers")},
    "skip": {"clipper": None, "skip_ratio": 10.0},
    "muon": {"clipper": 1.0},
    "qk-clip": {"clipper": 1.0},
}
MAX_LOGIT = 15.0  # Kimi K2 uses 100, but this model and its run are tiny.


def text() -> tuple[np.ndarray, np.ndarray]:
    """Training and test characters, as ASCII codes, from the help topics that ship with Python."""
    pages = [
        np.frombuffer(topics[key].encode("ascii", "ignore"), np.uint8) for key in sorted(topics)
    ]
    train = [page for index, page in enumerate(pages) if index % 10]
    return np.concatenate(train).astype(np.int32), np.concatenate(pages[::10]).astype(np.int32)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, module: nn.Module
) -> jax.Array:
    """Flax's attention, which also records each head's largest softmax input."""
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    module.sow("intermediates", "max_logits", logits.max((0, 2, 3), where=mask > 0, initial=0))
    return nn.dot_product_attention(query, key, value, mask=mask, dtype=module.dtype)


class Layer(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        width, mask = x.shape[-1], nn.make_causal_mask(x[..., 0])
        attention = nn.MultiHeadAttention(HEADS, self.dtype, attention_fn=attend)
        x += attention(nn.LayerNorm()(x), mask=mask, sow_weights=True)  # So `attend` gets `module`.
        hidden = nn.gelu(nn.Dense(2 * width, dtype=self.dtype)(nn.LayerNorm()(x)))
        return x + nn.Dense(width, dtype=self.dtype)(hidden), None


class Transformer(nn.Module):
    width: int = 64
    dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens)
        x += nn.Embed(LENGTH, self.width)(jnp.arange(LENGTH))
        axes = {"params": 0, "intermediates": 0}
        layers = nn.scan(Layer, variable_axes=axes, split_rngs={"params": True}, length=LAYERS)
        x, _ = layers(self.dtype, name="layers")(x, None)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


class Run(TrainState):
    peaks: jax.Array  # The largest attention logits since the last step.


def loss_of(params: dict, batch: dict) -> tuple[jax.Array, jax.Array]:
    """In bits, with the largest attention logit of each layer and head."""
    logits, sown = Transformer().apply({"params": params}, batch["inputs"], mutable="intermediates")
    (max_logits,) = jax.tree.leaves(sown)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return jnp.mean(batch["weights"] * losses, where=batch["mask"]) / jnp.log(2.0), max_logits


def make_optimizer(method: str, steps: int) -> optax.GradientTransformation:
    if method not in ("muon", "qk-clip"):
        return optax.adamw(optax.cosine_decay_schedule(5e-3, steps))

    def matrix_axes(path: tuple, x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        """Muon takes the layers' kernels, whose axis 0 counts the layers. Adam takes the rest."""
        if path[0].key != "layers" or path[-1].key != "kernel":
            return None
        cut = 3 if path[-2].key == "out" else 2
        return optax.contrib.MuonDimensionNumbers(tuple(range(1, cut)), tuple(range(cut, x.ndim)))

    muon = optax.contrib.muon(
        optax.cosine_decay_schedule(0.05, steps),
        adam_learning_rate=optax.cosine_decay_schedule(5e-3, steps),
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(matrix_axes, tree),
    )
    return muon if method == "muon" else optax.chain(muon, oc.qk_clip(MAX_LOGIT, stacked="layers"))


def make_batch(text: np.ndarray, index: int, size: int, corrupt: bool) -> dict:
    """After the first 60, one in 25 has random targets with huge weights, and one in 100 a NaN."""
    rng = np.random.default_rng(index)
    rows = text[rng.integers(len(text) - LENGTH, size=(size, 1)) + np.arange(LENGTH + 1)]
    targets, weights = rows[:, 1:], np.ones((size, LENGTH), np.float32)
    if corrupt and index >= 60 and index % 25 == 10:
        targets, weights = rng.integers(VOCABULARY, size=targets.shape), 300 * weights
    if corrupt and index % 100 == 70:
        weights[0, 0] = np.nan
    mask = np.arange(LENGTH) < rng.integers(LENGTH // 4, LENGTH + 1, size=(size, 1))
    return {"inputs": rows[:, :-1], "targets": targets, "weights": weights, "mask": mask}


def train(
    method: str, steps: int, stop: int, directory: pathlib.Path | None, corrupt: bool
) -> tuple[float, float, optax.OptState]:
    devices = jax.device_count()
    mesh = jax.make_mesh((devices,), ("devices",), (AxisType.Auto,))
    by_example, size = NamedSharding(mesh, jax.P("devices")), devices * -(-16 // devices)

    def sharding_of(x: jax.Array) -> NamedSharding:
        """Splits the last axis of each matrix. Under jit, the clipper needs no word of this."""
        split = np.ndim(x) > 1 and x.shape[-1] % devices == 0
        return NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "devices") if split else jax.P())

    optimizer = make_optimizer(method, steps // ACCUMULATE + 1)
    monitor = oc.monitor(stacked="layers", quiet=True)
    tx = oc.with_clipping(
        optimizer, accumulate=ACCUMULATE, weight_by="tokens", monitor=monitor, **METHODS[method]
    )
    params = Transformer().init(jax.random.key(0), jnp.zeros((1, LENGTH), int))["params"]
    run = Run.create(apply_fn=None, params=params, tx=tx, peaks=jnp.zeros((LAYERS, HEADS)))
    shardings = jax.tree.map(sharding_of, run)
    run = jax.device_put(run, shardings)

    @functools.partial(jax.jit, out_shardings=shardings)
    def step(run: Run, batch: dict, flush: bool) -> Run:
        (loss, logits), grads = jax.value_and_grad(loss_of, has_aux=True)(run.params, batch)
        # The optimizer gets the keywords of a window's last call, so carry the maximum until then.
        is_open = oc.metrics(run.opt_state)["skip/micro_step"] > 0
        peaks = jnp.fmax(jnp.where(is_open, run.peaks, 0), logits.astype(float))
        told = {
            "tokens": batch["mask"].sum(),
            "flush": flush,
            "max_logits": {"layers/MultiHeadAttention_0": peaks},
        }
        return run.apply_gradients(grads=grads, value=loss, extra_args=told, peaks=peaks)

    train_text, test_text = text()
    with contextlib.ExitStack() as stack:
        start, manager = 0, None
        if directory:
            options = ocp.CheckpointManagerOptions(max_to_keep=1)
            manager = ocp.CheckpointManager(directory.resolve() / method, options=options)
            if start := stack.enter_context(manager).latest_step() or 0:
                run = manager.restore(start, args=ocp.args.StandardRestore(run))
                print(f"{method}: resuming after micro-batch {start}")
        for index in trange(start, stop, desc=method, leave=False):
            batch = jax.device_put(make_batch(train_text, index, size, corrupt), by_example)
            ends_epoch = (index + 1) % EPOCH == 0 or index + 1 == steps
            run = jax.block_until_ready(step(run, batch, ends_epoch))
            if manager and ((index + 1) % 200 == 0 or index + 1 == stop):
                manager.save(index + 1, args=ocp.args.StandardSave(run))
    bits, logits = jax.jit(loss_of)(run.params, make_batch(test_text, 0, 512, corrupt=False))
    return float(bits), float(logits.max()), run.opt_state


def main(argv: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, default=1000, help="number of micro-batches")
    parser.add_argument("--stop", type=int, help="stop early, after this many")
    parser.add_argument(
        "--checkpoints", type=pathlib.Path, help="a folder to save to and resume from"
    )
    parser.add_argument("--clean", action="store_true", help="corrupt no batch")
    args = parser.parse_args(argv)

    results = {}
    for method in args.methods:
        bits, logit, state = train(
            method, args.steps, args.stop or args.steps, args.checkpoints, not args.clean
        )
        results[method] = bits, logit
        print(f"--- {method}: test bits per character {bits:.3f}, largest logit {logit:.1f}")
        print(f"{oc.report(state)}\n")
    return results


if __name__ == "__main__":
    main()
