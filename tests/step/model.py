"""`with_clipping` around a global limit, written out in float64 NumPy, one call at a time."""

import dataclasses
import statistics

import numpy as np

LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass
class Model:
    accumulate: int = 1
    weight_by: str | None = None
    skip_above: float = np.inf
    skip_ratio: float | None = None

    def __post_init__(self):
        self.window, self.norms, self.steps, self.refusals = [], [], 0, 0

    def call(self, grads, *, value, loss_scale, skip, flush, limit, tokens=1.0):
        """The gradient and loss that the optimizer gets, or None; and the guard's metrics."""
        scale_is_valid = 0 < loss_scale < np.inf
        grads = grads.astype(np.float64) / (loss_scale if scale_is_valid else 1)
        finite = np.isfinite(grads).all()
        void = skip or not scale_is_valid or not 0 <= tokens < np.inf
        if self.accumulate == 1:
            handed = self.step(grads, value, limit, void or tokens == 0)
        else:
            if void or not finite or not np.isfinite(value):
                self.refusals += 1
            else:
                self.window.append((grads, value, tokens))
            due = len(self.window) == self.accumulate or (flush and self.window)
            handed = self.close_window(limit) if due else None
        return handed, {
            "skip/stepped": handed is not None,
            "skip/steps": self.steps,
            "skip/skipped_steps": self.refusals,
            "skip/micro_step": len(self.window),
            "skip/nonfinite": not finite,
        }

    def close_window(self, limit):
        grads, losses, weights = (np.array(x, np.float64) for x in zip(*self.window, strict=True))
        self.window, shares = [], weights / (weights.sum() or 1)
        return self.step(shares @ grads, shares @ losses, limit, not weights.any())

    def step(self, grads, loss, limit, void):
        norm, recent = np.linalg.norm(grads), self.norms[-128:]
        bad = void or not np.isfinite([norm, loss]).all() or norm > self.skip_above
        if self.skip_ratio and len(recent) >= 5:
            bad = bad or norm > self.skip_ratio * statistics.median_low(recent)
        if 0 < norm < np.inf and not void:
            self.norms.append(norm)
        if bad or np.isnan(limit) or min(norm, max(limit, 0)) ** 2 > LARGEST:
            self.refusals += 1
            return None
        self.steps += 1
        return grads * (max(limit, 0) / norm if norm > max(limit, 0) else 1), loss
