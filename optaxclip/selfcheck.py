"""`python -m optaxclip.selfcheck` checks and times the package on JAX's default device."""

import sys

import jax

from optaxclip._selfcheck.command import main

if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)  # Compiling is timed too.
    sys.exit(main())
