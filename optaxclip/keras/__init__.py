"""`stabilize` inside `model.fit`. Needs Keras 3, on its JAX backend."""

from optaxclip.keras._optimizer import Stabilized
from optaxclip.keras._train_step import protect

__all__ = ["Stabilized", "protect"]
