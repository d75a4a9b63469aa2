"""Takes a clipping step with an installed optaxclip and its runtime dependencies alone."""

import importlib.metadata
import importlib.resources
import importlib.util
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import optax

import optaxclip as oc

assert "site-packages" in oc.__file__
assert oc.__version__ == importlib.metadata.version("optaxclip")
assert (importlib.resources.files(oc) / "py.typed").is_file()
assert not any(map(importlib.util.find_spec, ["flax", "matplotlib", "orbax"]))

grads = {"flows_0": jnp.array([3.0, 4.0])}
tx = oc.with_clipping(optax.sgd(1.0), oc.clip_by_subtree_norm(1.0, per="flows_*"))
updates, state = jax.jit(tx.update)(grads, tx.init(grads))
assert jnp.allclose(updates["flows_0"], jnp.array([-0.6, -0.8]))
assert oc.metrics(state)["clip/norm_before/flows_0"] == 5

with tempfile.TemporaryDirectory() as folder:
    (pathlib.Path(folder) / "_METADATA").touch()
    command = [sys.executable, "-I", "-m", "optaxclip", folder]
    done = subprocess.run(command, capture_output=True, text=True)
assert done.returncode == 2 and ".[checkpoints]" in done.stderr, done
print("The installed package clips, and its command names the extra that it lacks.")
