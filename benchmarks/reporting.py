"""How the report's time and memory grow with the leaves, the checkpoints and their size."""

import pathlib
import tempfile
import time
import tracemalloc

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import optaxclip as oc


def checkpoint(leaves: int, size: int, fill: float) -> dict:
    """Every other layer holds `fill`, and has had a gradient of that."""
    params = {f"layer_{i}": np.full(size, fill if i % 2 else 1, "f4") for i in range(leaves)}
    state = jax.device_get(oc.monitor().init(params))
    first = np.where(np.isfinite(fill) | (np.arange(leaves) % 2 == 0), -1, 0).astype("i4")
    state = state._replace(first_nonfinite=first, last_nonzero=0 * first, calls_seen=np.array(9))
    moments = optax.ScaleByAdamState(np.array(9), params, params)
    return {"params": params, "opt_state": (state, moments)}


def save(path: pathlib.Path, tree: dict, library: str) -> None:
    if library == "Flax":
        path.write_bytes(flax.serialization.to_bytes(tree))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, tree)


def measure(library: str, leaves: int, count: int, size: int) -> str:
    """Only the oldest checkpoint is sound, so that all are read."""
    with tempfile.TemporaryDirectory() as folder:
        for step in range(count):
            tree = checkpoint(leaves, size, np.nan if step else 1.0)
            save(pathlib.Path(folder, str(step)), tree, library)
        began = time.perf_counter()
        good = oc.report(folder).last_good_checkpoint
        seconds = time.perf_counter() - began
        tracemalloc.start()
        oc.report(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    if good != pathlib.Path(folder, "0"):
        raise ValueError(f"The report named {good}.")
    return f"{seconds:.2g} s, {peak / 1e6:.3g} MB"


def main() -> None:
    rows = {
        "500 → 5000 leaves": [(500, 2, 4), (5000, 2, 4)],
        "30 → 300 checkpoints": [(10, 30, 4), (10, 300, 4)],
        "120 → 1200 MB each": [(100, 2, 100_000), (100, 2, 1_000_000)],
    }
    libraries = ("Flax", "Orbax")
    for library in libraries:  # The first call imports them.
        measure(library, 2, 2, 4)
    print("| Input | Flax | Orbax |\n|---|---|---|")
    for title, sizes in rows.items():
        cells = (" → ".join(measure(library, *x) for x in sizes) for library in libraries)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
