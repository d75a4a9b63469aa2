"""A loop for the tests of rewinding, and the problems that it runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN

clipped = functools.partial(oc.with_clipping, clipper=1.0)
both = pytest.mark.parametrize("step", [clipped, oc.stabilize], ids=["clipped", "stabilize"])
START = {"w": np.float32([1, 2, 3]), "b": np.float32(-0.5)}


def bowl(params):
    return jnp.sum((params["w"] - 9) ** 2) + (params["b"] + 4) ** 2


def root(w):
    """Least at 0.01, and NaN below 0."""
    return w - 0.2 * jnp.sqrt(w)


def spoiled(length, *stretches):
    """What each call's loss is multiplied by."""
    scales = np.ones(length, np.float32)
    for stretch in stretches:
        scales[stretch] = NAN
    return scales


def at(length, *calls):
    return np.isin(np.arange(length), calls)


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(tx, loss, params, scales, state=None, **extra):
    """The last weights and state, and each call's metrics, `updates` and first `params`."""

    def step(carry, inputs):
        params, state = carry
        value, grads = jax.value_and_grad(lambda x: inputs[0] * loss(x))(params)
        updates, state = tx.update(grads, state, params, value=value, **inputs[1])
        record = oc.metrics(state) | {"params": params, "updates": updates}
        return (optax.apply_updates(params, updates), state), record

    first = params, tx.init(params) if state is None else state
    (params, state), records = jax.lax.scan(step, first, (scales, extra))
    return params, state, records


def call(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def rewinds(records):
    """The calls that went back."""
    return np.flatnonzero(np.diff(records["rewind/count"], prepend=0) > 0).tolist()
