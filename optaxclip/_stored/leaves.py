"""A state that was saved as a flat list of leaves, as in Equinox's files and Keras's variables."""

import itertools
from typing import Any

import jax
import numpy as np

from optaxclip._step.state import StepState
from optaxclip._stored import format_1
from optaxclip._tree.paths import instances, map_nodes


def unflatten(saved: Any, like: Any) -> Any:
    """`saved`, with a structure if it is a list of arrays and `like` holds a step.

    Only their shapes tell whether they are of that step, of the same in format 1, or of its
    optimizer alone.
    """
    is_flat = isinstance(saved, list) and saved and all(hasattr(x, "shape") for x in saved)
    if not (is_flat and instances(like, StepState)):
        return saved
    bare = map_nodes(lambda x: x.opt_state, like, lambda x: isinstance(x, StepState))
    for layout in itertools.chain([like, bare], format_1.layouts(like)):
        leaves, structure = jax.tree.flatten(layout)
        if list(map(np.shape, leaves)) == list(map(np.shape, saved)):
            return jax.tree.unflatten(structure, saved)
    raise ValueError(
        f"`old_state` is a list of {len(saved)} arrays, whose shapes do not fit `new_state`. Pass "
        "the leaves of the optimizer's state alone, and upgrade them to a step with the options "
        "that it had. Change those in a second call."
    )
