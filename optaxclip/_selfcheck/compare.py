"""What a check is, and how far its result may be from the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from optaxclip._selfcheck.reference.arrays import f64

# The same on every device. No check depends on a subnormal number, which a device may flush.
FLOAT32 = 1e-5  # What the manual promises of a norm.
REPEATED = 1e-4  # Where rounding builds up over many steps.
SENSITIVE = 1e-3  # For powers, which an accelerator approximates, and differences of near norms.

Pair = tuple[Any, Any]  # Trees of arrays: what the device found, and what the reference expects.


class Check(NamedTuple):
    method: str  # The export that it calls.
    case: str
    run: Callable[[], Pair]
    tolerance: float = FLOAT32
    devices: int = 1  # The fewest that it needs.

    @property
    def name(self) -> str:
        return f"{self.method}, {self.case}" if self.case else self.method


def error(found: Any, expected: Any) -> float:
    """The largest gap, as a share of the largest number expected in its row (the last axis).

    It is inf unless each NaN, each Inf and each row of zeros is just where it is expected.
    """
    return max(jax.tree.leaves(jax.tree.map(_array_error, found, expected)))


def _array_error(found: Any, expected: Any) -> float:
    if np.shape(found) != np.shape(expected):
        raise ValueError(f"Found shape {np.shape(found)}, and expected {np.shape(expected)}.")
    found, expected = np.atleast_1d(f64(found), f64(expected))
    scale = np.where(np.isfinite(expected), abs(expected), 0).max(-1, keepdims=True)
    agrees = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(divide="ignore", invalid="ignore"):
        gaps = np.where(agrees, 0, abs(found - expected) / scale)
    return float(np.where(np.isnan(gaps), np.inf, gaps).max())
