"""Checkpoints of made-up runs."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optaxclip as oc
from helpers import INF, NAN, run

either = pytest.mark.parametrize("suffix", ["", ".msgpack"], ids=["orbax", "flax"])
TX = oc.stabilize(optax.adam(1e-3), brake=True, stacked="layers")
PARAMS = {"layers": {"kernel": jnp.ones((3, 8)), "bias": jnp.ones(3)}, "head": jnp.ones(8)}


def save(path, tree):
    if path.suffix == ".msgpack":
        path.write_bytes(flax.serialization.to_bytes(tree))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
    return path


@functools.cache
def history(nan_from=INF, nan_until=INF):
    """A checkpoint after each 20 of 100 calls. The NaNs are in the middle layer's bias."""
    saved, state = {}, TX.init(PARAMS)
    for start in range(0, 100, 20):
        grads = jax.tree.map(lambda x: np.ones((20, *x.shape), "f4"), PARAMS)
        calls = start + np.arange(20)
        grads["layers"]["bias"][(calls >= nan_from) & (calls < nan_until), 1] = NAN
        state = run(TX, grads, PARAMS, state, value=np.full(20, 9, "f4"))[1]
        saved[start + 20] = {"params": PARAMS, "opt_state": state}
    return saved


def fill(folder, trees):
    """Saves each under its name. Bytes are written as they are."""
    for name, tree in trees.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(tree) if isinstance(tree, bytes) else save(folder / name, tree)
    return folder


def kinds(report):
    return [finding.kind for finding in report.findings]


def good(report):
    """The name of its last good checkpoint."""
    path = report.last_good_checkpoint
    return path and path.name.removesuffix(".msgpack")
