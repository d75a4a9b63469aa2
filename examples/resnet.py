"""Trains a normalizer-free ResNet in NNX on handwritten digits, with and without AGC."""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from tqdm import trange

import optaxclip as oc


class Block(nnx.Module):
    """A residual block that starts as the identity, in place of batch normalization."""

    def __init__(self, width: int, rngs: nnx.Rngs, conv: Callable):
        he = nnx.initializers.he_normal()
        self.first = conv(width, width, (3, 3), kernel_init=he, rngs=rngs)
        self.second = conv(width, width, (3, 3), kernel_init=he, rngs=rngs)
        self.gain = nnx.Param(jnp.zeros(()))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.gain[...] * self.second(nnx.relu(self.first(nnx.relu(x))))


class ResNet(nnx.Module):
    def __init__(self, depth: int, width: int, rngs: nnx.Rngs, conv: Callable = nnx.Conv):
        self.stem = conv(1, width, (3, 3), rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs, conv) for _ in range(depth))
        self.head = nnx.Linear(4 * width, 10, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = self.stem((pixels.reshape(-1, 8, 8, 1) - 5) / 6)
        for block in self.blocks:
            x = block(x)
        x = nnx.avg_pool(nnx.relu(x), (4, 4), strides=(4, 4))
        return self.head(x.reshape(len(x), -1))


@nnx.jit
def step(
    model: ResNet, optimizer: nnx.Optimizer, pixels: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss_of(model: ResNet) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(pixels), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=6, help="number of residual blocks")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.5)
    args = parser.parse_args(argv)

    pixels, labels = load_digits(return_X_y=True)  # Alpaydin and Kaynak's.
    train, _, test = np.split(np.random.default_rng(0).permutation(len(labels)), [-600, -300])
    sgd = optax.sgd(optax.cosine_decay_schedule(args.lr, args.steps), momentum=0.9)
    agc = optax.chain(oc.monitor(), oc.adaptive_grad_clip(0.02, exclude="head"), sgd)
    choices = {"none": sgd, "agc": agc}
    accuracies: dict[str, list[float]] = {name: [] for name in choices}
    for name, tx in choices.items():
        for seed in range(args.seeds):
            model, rng = ResNet(args.depth, 16, nnx.Rngs(seed)), np.random.default_rng(seed)
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            for _ in trange(args.steps, desc=f"{name}, seed {seed}", leave=False):
                batch = rng.choice(train, 64)
                loss = float(step(model, optimizer, pixels[batch], labels[batch]))
            accuracy = float(np.mean(model(pixels[test]).argmax(-1) == labels[test]))
            accuracies[name].append(accuracy)
            print(f"{name:<5} seed {seed}: last loss {loss:.3f}, test accuracy {accuracy:.1%}")
    stem_rate = oc.metrics(optimizer.opt_state)["clip/clip_rate/stem/kernel"]
    print(f"In the last run, AGC clipped {stem_rate:.1%} of the stem's units.\n")
    print(oc.report(optimizer.opt_state))
    return accuracies


if __name__ == "__main__":
    main()
