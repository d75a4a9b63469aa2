"""Prints what XLA makes of a step for an H100. It is compiled, not run, so it needs no GPU.

pip install -e ".[h100]" && JAX_PLATFORMS=cpu python benchmarks/h100.py
"""

import argparse
import math
import re
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.experimental import topologies

import optaxclip as oc
import trees
from optaxclip._selfcheck.speed import adamw, row

# The 80 GB SXM card, in the text form of XLA's GpuTargetConfigProto.
CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
TREES = {
    "8 matrices, 24M": {f"layer_{i}": (2048, 1024 + 128 * i) for i in range(8)},
    "transformer 35M": trees.transformer(),
}
# Ours, and its peer.
STEPS = {
    "global clip": [adamw(x.clip_by_global_norm(1.0)) for x in (oc, optax)],
    "unit-wise AGC": [adamw(x.adaptive_grad_clip(0.01)) for x in (oc, optax)],
    "guarded step": [
        oc.with_clipping(adamw(), 1.0),
        optax.apply_if_finite(adamw(optax.clip_by_global_norm(1.0)), 5),
    ],
}
# It has branches, and its peer is our own step without it.
REWINDING = [oc.with_clipping(adamw(), 1.0, rewind=x) for x in (True, False)]


class Program(NamedTuple):
    kernels: int
    branches: int  # Conditionals and loops.
    all_reduces: int
    gathers: int  # Any other exchange between devices.
    scratch: int  # Bytes on each device.


def cards(count: int) -> list[jax.Device]:
    jax.devices()  # Starts the backends, and with them the CUDA plugin.
    facts = " ".join(f"{key}: {value}" for key, value in CARD.items())
    config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {facts} }}"
    )
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=shape
    ).devices


def program(tx: optax.GradientTransformation, shapes: trees.Shapes, devices: int) -> Program:
    """Of the donated step. On several devices, each large matrix is sharded by rows."""
    mesh = jax.sharding.Mesh(np.array(cards(devices)), ("x",))

    def placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = jax.P("x") if x.ndim > 1 and math.prod(x.shape) > 2**14 else jax.P()
        alone = jax.sharding.SingleDeviceSharding(mesh.devices[0])
        return x.update(sharding=jax.NamedSharding(mesh, spec) if devices > 1 else alone)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = trees.outline(shapes)
    arguments = jax.tree.map(placed, (params, jax.eval_shape(tx.init, params), params))
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    text = compiled.as_text()
    kinds = (
        "fusion",
        "conditional|while",
        "all-reduce",
        "all-gather|all-to-all|collective-permute",
    )
    counts = (len(re.findall(rf" (?:{kind})(?:-start)?\(", text)) for kind in kinds)
    return Program(*counts, compiled.memory_analysis().temp_size_in_bytes)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="trees whose title has this text")
    only = parser.parse_args(argv).only

    print(f"H100, compiled, not run. JAX {jax.__version__}, Optax {optax.__version__}\n")
    header = ["Tree", "GPUs", "Step", "Kernels, ours / Optax", "÷ Optax", "Conditionals"]
    header += ["All-reduces", "Scratch MB"]
    row(*header)
    row(*["---"] * len(header))
    for title in (title for title in TREES if only in title):
        for devices in (1, 8):
            for name, pair in (STEPS | {"rewind, and without it": REWINDING}).items():
                ours, peer = (program(tx, TREES[title], devices) for tx in pair)
                row(
                    title,
                    str(devices),
                    name,
                    f"{ours.kernels} / {peer.kernels}",
                    f"{ours.kernels / peer.kernels:.2f}",
                    f"{ours.branches} / {peer.branches}",
                    f"{ours.all_reduces} / {peer.all_reduces}",
                    f"{ours.scratch / 1e6:.2f} / {peer.scratch / 1e6:.2f}",
                )


if __name__ == "__main__":
    main()
