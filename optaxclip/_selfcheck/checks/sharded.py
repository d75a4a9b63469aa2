"""Trees that are split over all of this host's devices."""

from functools import partial
from typing import Any

import jax
import numpy as np

import optaxclip as oc
from optaxclip._selfcheck import device
from optaxclip._selfcheck.compare import Check, Pair
from optaxclip._selfcheck.device import draw, first_step
from optaxclip._selfcheck.reference.arrays import agc64, clip64

SPECS = {"rows": jax.P("x"), "columns": jax.P(None, "x"), "whole": jax.P()}


def _mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.local_devices()), ("x",))


def _tree(seed: int = 0, scale: float = 1.0) -> Any:
    long = 128 * jax.local_device_count()
    return draw({"rows": (long, 48), "columns": (64, long), "whole": (64, 48)}, seed, scale)


def _placed(tree: Any) -> Any:
    return jax.device_put(tree, {name: jax.NamedSharding(_mesh(), x) for name, x in SPECS.items()})


def under_jit() -> Pair:
    grads = _tree(scale=1e25)
    return first_step(oc.clip_by_global_norm(2.0), _placed(grads)), clip64(grads, 2)


def under_shard_map() -> Pair:
    grads, tx = _tree(), oc.clip_by_global_norm(2.0, specs=SPECS)
    step = jax.shard_map(
        lambda x: tx.update(x, tx.init(x))[0], mesh=_mesh(), in_specs=(SPECS,), out_specs=SPECS
    )
    return device.run(step, _placed(grads)), clip64(grads, 2)


def nan_on_one_device() -> Pair:
    """A maximum between devices can drop it."""
    grads = _tree()
    expected = jax.tree.map(lambda x: clip64(x, 0.5, np.inf), grads)
    grads["rows"][-1, -1] = expected["rows"][:] = np.nan
    return first_step(oc.clip_by_leaf_norm(0.5, ord="inf"), _placed(grads)), expected


def agc() -> Pair:
    grads, params = _tree(), _tree(1)
    found = first_step(oc.adaptive_grad_clip(0.95), _placed(grads), _placed(params))
    return found, jax.tree.map(partial(agc64, axes=0, clipping=0.95), grads, params)


CHECKS = [
    Check("clip_by_global_norm", "sharded", under_jit, devices=2),
    Check("clip_by_global_norm", "in shard_map", under_shard_map, devices=2),
    Check("clip_by_leaf_norm", "NaN on one device", nan_on_one_device, devices=2),
    Check("adaptive_grad_clip", "sharded", agc, devices=2),
]
