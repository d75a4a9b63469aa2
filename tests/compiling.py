"""Nearly all of the tests' time goes into compiling. This file keeps that cheap.

Compiled programs are kept on disk, for the other workers and for the next run. And most tests get
unoptimized machine code: XLA still simplifies, partitions and fuses as usual, and only its last
stage is cut short. That stage decides rounding, flushing and what a maximum does with NaN, so tests
of those, and of the compiled program itself, are marked `full_compiler`.
"""

import gc
import os
import pathlib

import jax
from jax.extend.backend import get_backend

jax.config.update(
    "jax_compilation_cache_dir", str(pathlib.Path(__file__).parents[1] / ".jax_cache")
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Tracing makes millions of objects. By default, the collector would keep walking through them.
gc.set_threshold(100_000, 50, 100)

# Each flag, with XLA's default and the quick value.
FLAGS = {
    "xla_backend_optimization_level": (3, 0),
    "xla_llvm_disable_expensive_passes": ("false", "true"),
    "xla_cpu_parallel_codegen_split_count": (32, 1),
}
if jax.__version_info__ < (0, 11):  # Later versions lack the older, quicker emitters.
    FLAGS["xla_cpu_use_fusion_emitters"] = ("true", "false")

# With this flag, XLA reads the variable again for each compilation.
GIVEN = os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_flags_reset=true"
MOST_PROGRAMS = 3000
latest = None


def prepare(full):
    """Sets the compiler up for a test."""
    global latest
    # Programs of the other kind must go. And each holds memory maps, of which a process has 65,530.
    if latest != full or len(get_backend().live_executables()) > MOST_PROGRAMS:
        latest = full
        jax.clear_caches()
        flags = [f"--{name}={usual if full else quick}" for name, (usual, quick) in FLAGS.items()]
        os.environ["XLA_FLAGS"] = " ".join([GIVEN, *flags])
