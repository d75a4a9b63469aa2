"""`python -m optaxclip PATH [--json]` prints the report of a checkpoint."""

import logging
import sys

import jax

from optaxclip._report.command import main

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # A job may be training on this machine's GPU.
    # After one of Orbax's reads has failed, each of the others would print a traceback.
    logging.disable()
    sys.unraisablehook = lambda _: None
    sys.exit(main())
