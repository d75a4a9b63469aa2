"""Trains a small GAN on handwritten digits: two optimizers, each with a clipper of its own."""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import trange

import optaxclip as oc
from optaxclip.flax import TrainState

NOISE, BATCH = 16, 64


class Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.leaky_relu(nn.Dense(128)(x), 0.2)
        return nn.Dense(self.outputs)(x)


def near_the_average(m: oc.Measurement, average: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A custom rule: a norm may reach 1.5 times the moving average of the earlier ones."""
    known = average > 0
    limit = jnp.where(known, 1.5 * average, jnp.inf)
    return limit, jnp.where(known, 0.95 * average + 0.05 * jnp.minimum(m.norm, limit), m.norm)


def generate(params: dict, key: jax.Array, count: int) -> jax.Array:
    return nn.sigmoid(Network(64).apply(params, jax.random.normal(key, (count, NOISE))))


@jax.jit
def step(generator: TrainState, critic: TrainState, images: jax.Array, key: jax.Array) -> tuple:
    real_key, fake_key = jax.random.split(key)
    real = jax.random.choice(real_key, images, (BATCH,))

    def critic_loss(params: dict) -> jax.Array:
        fake = generate(generator.params, fake_key, BATCH)
        on_real, on_fake = critic.apply_fn(params, real), critic.apply_fn(params, fake)
        return jnp.mean(nn.softplus(-on_real) + nn.softplus(on_fake))

    def generator_loss(params: dict) -> jax.Array:
        return nn.softplus(
            -critic.apply_fn(critic.params, generate(params, fake_key, BATCH))
        ).mean()

    loss, grads = jax.value_and_grad(critic_loss)(critic.params)
    critic = critic.apply_gradients(grads=grads, value=loss)
    loss, grads = jax.value_and_grad(generator_loss)(generator.params)
    return generator.apply_gradients(grads=grads, value=loss), critic


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000)
    args = parser.parse_args(argv)

    def create(inputs: int, outputs: int, clipper: optax.GradientTransformation) -> TrainState:
        model = Network(outputs)
        params = model.init(jax.random.key(inputs), jnp.zeros((1, inputs)))
        tx = optax.chain(oc.monitor(quiet=True), clipper, optax.adam(5e-4, b1=0.5))
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    rule = oc.Rule(init=jnp.zeros, update=near_the_average)
    generator = create(NOISE, 64, oc.clip_by_rule(rule, per="Dense_*", name="generator"))
    critic = create(64, 1, oc.clip_by_global_norm(3.0, name="critic"))
    pixels = np.random.default_rng(0).permutation(load_digits().data)  # Alpaydin and Kaynak's.
    train, _, test = jnp.split(jnp.asarray(pixels / 16), [len(pixels) - 600, len(pixels) - 300])

    def distance(images: jax.Array) -> float:
        """From each test digit to the nearest of `images`, on average."""
        return float(jnp.linalg.norm(test[:, None] - images[None], axis=-1).min(1).mean())

    before = distance(generate(generator.params, jax.random.key(0), len(train)))
    for index in trange(args.steps):
        generator, critic = step(generator, critic, train, jax.random.key(index))
    samples = generate(generator.params, jax.random.key(0), len(train))

    for row in samples[:5].reshape(5, 8, 8).transpose(1, 0, 2).tolist():
        print("  ".join("".join(2 * " .:*#"[round(4 * x)] for x in line) for line in row))
    states = generator.opt_state, critic.opt_state
    for key, value in oc.metrics(states, fields="clip_rate").items():
        print(f"{key}: {value:.1%}")
    print(*map(oc.report, states), sep="\n\n")
    after = distance(samples)
    print(
        f"Distance from a test digit to the nearest sample: {before:.2f} before, {after:.2f} after"
    )
    print(f"To the nearest training digit: {distance(train):.2f}")
    return before, after


if __name__ == "__main__":
    main()
