"""One of the two processes of test_processes.py: `distributed_worker.py PORT RANK NAME...`."""

import sys

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType, NamedSharding

import optaxclip as oc
from catalog import CATALOG, make_params
from helpers import NAN, close, run


def main(port, rank, names):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    for name in names:
        check(CATALOG[name], mesh)
    print(f"{len(names)} transformations agree", flush=True)
    jax.distributed.shutdown()


def check(entry, mesh):
    def spread(tree, specs):
        return jax.tree.map(
            lambda x, spec: jax.make_array_from_callback(
                x.shape, NamedSharding(mesh, spec), x.__getitem__
            ),
            tree,
            specs,
        )

    params = jax.device_get(make_params())
    steps = jax.tree.map(lambda *xs: np.stack(xs), *entry.steps())
    steps["flows_0"]["kernel"][3, ..., -1, -1] = NAN  # On the second process.
    specs = jax.tree.map(lambda x: P("x") if x.ndim > 1 else P(), params)
    lead = (None,) * entry.per_example
    grad_specs = jax.tree.map(lambda spec: P(*lead, *spec), specs)
    step_specs, out_specs = (jax.tree.map(lambda s: P(None, *s), t) for t in (grad_specs, specs))

    def train(steps, params, **options):
        updates, state = run(entry.build(**options), steps, params)
        return updates, oc.metrics(state)

    expected, report = jax.jit(train)(steps, params)
    manual = jax.shard_map(
        lambda *args: train(*args, specs=grad_specs),
        mesh=mesh,
        in_specs=(step_specs, specs),
        out_specs=(out_specs, P()),
    )
    for function in (train, manual):
        actual = jax.jit(function)(spread(steps, step_specs), spread(params, specs))
        for got, want in zip(*map(jax.tree.leaves, (actual, (expected, report))), strict=True):
            for shard in got.addressable_shards:
                close(shard.data, np.asarray(want)[shard.index], 1e-4, 1e-5)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
