"""StableAdamW, against Optax's AdamW."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import close, f32, random_like, run

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_while_gradients_shrink_it_is_adamw_and_takes_its_state():
    params = random_like({"w": (3, 2), "b": (2,)})
    steps = [optax.tree.scale(0.8**t, params) for t in range(6)]
    arguments = optax.linear_schedule(0.1, 0, 9), 0.8, 0.9, 1e-3
    options = {"weight_decay": 0.3, "mask": lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)}
    adamw = optax.adamw(*arguments, **options)
    _, state = run(adamw, steps[:3], params)
    found = run(oc.stable_adamw(*arguments, **options), steps[3:], params, state)
    close(found, run(adamw, steps[3:], params, state))


def test_a_spike_shortens_the_step_of_its_own_layer_only():
    steps = jnp.ones((20, 2, 3)).at[-1, 1].set(1e3)
    found, _ = run(oc.stable_adamw(1.0, stacked="/"), steps, jnp.ones((2, 3)))
    plain, _ = run(optax.adamw(1.0, 0.9, 0.99, 1e-6, weight_decay=0.01), steps, jnp.ones((2, 3)))
    moment = 1 + 0.01 * (1e6 - 1) / (1 - 0.99**20)
    close(found[-1], plain[-1] * f32(1, moment**0.5 / 1e3)[:, None])


def test_half_precision_gradients_do_not_overflow():
    steps = jnp.full((2, 1), 6e4, jnp.float16)
    close(run(oc.stable_adamw(0.5, weight_decay=0), steps, steps[0])[0], [[-0.5]] * 2)
