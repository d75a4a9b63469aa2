"""Trains a deep normalizing flow on handwritten digits, with each flow clipped on its own."""

import argparse
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import trange

import optaxclip as oc
from optaxclip import plot
from optaxclip.flax import TrainState

LEVELS = 17  # A pixel is an integer from 0 to 16.
CLIPPERS = {
    "none": oc.clip_by_subtree_norm(None, per="flows_*"),  # Measures, and clips nothing.
    "global": oc.clip_by_global_norm(1.0),
    "value": oc.clip_by_value(0.01),
    "per-flow": oc.clip_by_subtree_norm(1.0, per="flows_*"),
    "agc": oc.adaptive_grad_clip(0.1, eps=0.01),
}


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Training (1197) and test (300) images of 8 by 8 pixels, from Alpaydin and Kaynak."""
    pixels = np.random.default_rng(0).permutation(load_digits().data).astype(np.float32)
    return pixels[:-600], pixels[-300:]


class Coupling(nn.Module):
    """An affine coupling layer. It starts as the identity, and then reorders the pixels."""

    width: int = 32

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, jax.Array]:
        kept, moved = jnp.split(x, 2, axis=-1)
        hidden = nn.relu(nn.Dense(self.width)(kept))
        output = nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros)(hidden)
        shift, log_scale = jnp.split(output, 2, axis=-1)
        log_scale = jnp.tanh(log_scale)
        moved = moved * jnp.exp(log_scale) + shift
        return jnp.stack([moved, kept], axis=-1).reshape(x.shape)[:, ::-1], log_scale.sum(-1)


class Flow(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_det = jnp.zeros(len(x))
        for index in range(self.depth):
            x, change = Coupling(name=f"flows_{index}")(x)
            log_det += change
        return x, log_det


def bits_per_dim(model: nn.Module, params: dict, pixels: jax.Array, key: jax.Array) -> jax.Array:
    """An upper bound on the bits that code one pixel, by uniform dequantization."""
    squeeze = 0.98 / LEVELS
    unit = 0.01 + squeeze * (pixels + jax.random.uniform(key, pixels.shape))
    z, log_det = model.apply({"params": params}, jax.scipy.special.logit(unit))
    log_det += jnp.log(squeeze / (unit * (1 - unit))).sum(-1)
    log_density = jax.scipy.stats.norm.logpdf(z).sum(-1) + log_det
    return -log_density.mean() / (pixels.shape[-1] * jnp.log(2.0))


def make_step(model: nn.Module, pixels: jax.Array) -> Callable:
    def step(run: TrainState, key: jax.Array) -> tuple[TrainState, jax.Array]:
        batch_key, noise_key = jax.random.split(key)
        batch = jax.random.choice(batch_key, pixels, (64,))
        loss, grads = jax.value_and_grad(bits_per_dim, 1)(model, run.params, batch, noise_key)
        return run.apply_gradients(grads=grads, value=loss), loss

    return step


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", choices=CLIPPERS, default="per-flow")
    parser.add_argument("--depth", type=int, default=32, help="number of coupling layers")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--plot", default="flow.png", help="where to save the picture")
    args = parser.parse_args(argv)

    train, test = digits()
    model = Flow(args.depth)
    params = model.init(jax.random.key(0), train[:1])["params"]
    # The other methods do not report by flow, so the monitor does that for them.
    by_flow = args.clip in ("none", "per-flow")
    tx = optax.chain(
        oc.monitor("flows_*", quiet=by_flow),
        CLIPPERS[args.clip],
        optax.adam(optax.cosine_decay_schedule(args.lr, args.steps)),
    )
    run = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    step = jax.jit(make_step(model, jnp.asarray(train)))

    records = []
    for index in (bar := trange(args.steps, desc=args.clip)):
        run, loss = step(run, jax.random.key(index))
        records.append(oc.metrics(run) | {"loss": loss})
        bar.set_postfix_str(f"{loss:.3f} bits/dim", refresh=False)

    tabulate(records[-1], args.depth, "clip/norm_before" if by_flow else "monitor/norm")
    print(f"\n{oc.report(run)}")
    plot.history(records, loss="loss").savefig(args.plot)
    bits = float(bits_per_dim(model, run.params, jnp.tile(test, (8, 1)), jax.random.key(0)))
    print(f"\ntest bits per dimension: {bits:.3f}\npicture: {args.plot}")
    return bits


def tabulate(last: dict, depth: int, norms: str) -> None:
    print(f"\n{'flow':<10}{'last norm':>10}{'clip rate':>11}")
    for flow in (f"flows_{index}" for index in range(depth)):
        # The flow's own rate, the mean of its leaves' (AGC) or the global one. Value has none.
        own = f"clip/clip_rate/{flow}/"
        rates = [last[key] for key in last if f"{key}/".startswith(own) or key == "clip/clip_rate"]
        shown = f"{sum(rates) / len(rates):.1%}" if rates else "-"
        print(f"{flow:<10}{last[f'{norms}/{flow}']:>10.3f}{shown:>11}")


if __name__ == "__main__":
    main()
