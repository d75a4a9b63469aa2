"""Runs of steps around Adam, as each library trains and saves them.

`PYTHONPATH=tests python tests/release/trainers.py VERSION` saves each run after `SAVED` calls, and
beside it what the next calls give. Never rewrite a folder that it has saved.
"""

import json
import os
import sys

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import optaxclip as oc
from helpers import DATA
from optaxclip.flax import TrainState

ADAM = optax.adamw(optax.linear_schedule(0.2, 0.02, 60))
STEPS = {
    "clipped": oc.with_clipping(ADAM, 1.0),
    "stabilized": oc.stabilize(ADAM, brake=False, max_change=0.005),
    "default": oc.stabilize(ADAM),
    "everything": oc.stabilize(
        ADAM, max_change=0.02, rewind=4, accumulate=3, weight_by="tokens", skip_ratio=50.0
    ),
}
# By then, "everything" has gone back once and holds two micro-batches. It goes back again after.
SAVED, LAST = 24, 40
NAN_AT, SPIKE_AT, REWINDS_AT = 7, 12, (15, 27)


def call(kind, index, params):
    """The gradients and keywords of one call. They pull each weight toward a target that moves."""
    scale = {NAN_AT: np.nan, SPIKE_AT: 30.0}.get(index, 1.0)
    grads = jax.tree.map(lambda x: scale * (x - np.float32(np.sin(index + x.size))), params)
    extra = {"value": jnp.float32(3 - index / 20)}
    if kind == "everything":
        extra |= {"tokens": jnp.float32(1 + index % 4), "rewind": jnp.array(index in REWINDS_AT)}
    return grads, extra


def save_with_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    (path / "commit_success.txt").write_text("")  # It names the folder.


class Plain:
    """A dict of weights, saved with Orbax."""

    def __init__(self, kind):
        self.kind, self.params = kind, self.first_params()
        self.opt_state = STEPS[kind].init(self.params)

    def first_params(self):
        return {"head": jnp.ones(3), "layers": [{"kernel": jnp.eye(2) * x} for x in (1, 2)]}

    def advance(self, calls):
        update = jax.jit(STEPS[self.kind].update)
        for index in calls:
            grads, extra = call(self.kind, index, self.params)
            updates, self.opt_state = update(grads, self.opt_state, self.params, **extra)
            self.params = optax.apply_updates(self.params, updates)

    def save(self, path):
        save_with_orbax(path, {"params": self.params, "opt_state": self.opt_state})


class Equinox(Plain):
    def first_params(self):
        return eqx.filter(eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), eqx.is_array)

    def save(self, path):
        with path.open("wb") as file:
            eqx.tree_serialise_leaves(file, (self.params, self.opt_state))


class NNX:
    def __init__(self, kind):
        self.kind, self.model = kind, nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        self.optimizer = nnx.Optimizer(self.model, STEPS[kind], wrt=nnx.Param)

    @property
    def params(self):
        return nnx.state(self.model)

    @property
    def opt_state(self):
        return self.optimizer.opt_state

    def advance(self, calls):
        update = nnx.jit(lambda *args, **extra: nnx.Optimizer.update(*args, **extra))
        for index in calls:
            grads, extra = call(self.kind, index, self.params)
            update(self.optimizer, self.model, grads, **extra)

    def save(self, path):
        save_with_orbax(path, {"model": self.params, "optimizer": nnx.state(self.optimizer)})


class Linen(Plain):
    """Our `TrainState`, saved as Flax's bytes."""

    def state(self):
        fields = {"params": self.params, "opt_state": self.opt_state, "batch_stats": jnp.ones(2)}
        return TrainState(step=SAVED, apply_fn=None, tx=STEPS[self.kind], **fields)

    def save(self, path):
        path.write_bytes(flax.serialization.to_bytes(self.state()))


TRAINERS = {"orbax": Plain, "nnx": NNX, "equinox": Equinox, "linen": Linen}


def numbers(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]).tolist()


def figures(params, opt_state):
    moments = [optax.tree.get(opt_state, name) for name in ("mu", "nu")]
    metrics = {key: x.item() for key, x in oc.metrics(opt_state).items()}
    return {"params": numbers(params), "moments": numbers(moments), "metrics": metrics}


def fit_keras(network):
    """Eight calls, of which one has a NaN."""
    inputs = np.sin(np.arange(64, dtype=np.float32)).reshape(32, 2)
    targets = np.where(np.arange(32) == 9, np.nan, inputs.sum(1))
    network.fit(inputs, targets, batch_size=4, shuffle=False, verbose=0)
    return figures(network.get_weights(), network.optimizer.state())


def main(version):
    (folder := DATA / "checkpoints" / version).mkdir(parents=True)
    expected = {}
    for library, make in TRAINERS.items():
        for kind in STEPS:
            (run := make(kind)).advance(range(SAVED))
            run.save(folder / f"{library}_{kind}")
            saved = figures(run.params, run.opt_state)
            run.advance(range(SAVED, LAST))
            expected[f"{library}_{kind}"] = [saved, figures(run.params, run.opt_state)]

    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    from optaxclip.keras import Stabilized, protect

    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")], name="net")
    network.compile(Stabilized(0.05, optimizer="adamw", accumulate=2), loss="mse")
    protect(network)
    saved = fit_keras(network)
    network.save(folder / "model.keras")
    expected["keras"] = [saved, fit_keras(network)]
    (folder / "expected.json").write_text(f"{json.dumps(expected)}\n")


if __name__ == "__main__":
    main(sys.argv[1])
