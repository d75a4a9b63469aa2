"""The step, written out from the manual, one call at a time."""

import dataclasses
from statistics import median_low as median
from typing import Any, NamedTuple

import numpy as np

from optaxclip._selfcheck.reference.arrays import Array, clip64, f64, norm64
from optaxclip._selfcheck.reference.rules import median_limit64

LARGEST = float(np.finfo(np.float32).max)

Handed = tuple[Array, float] | None  # The gradient and loss that the optimizer gets, if it runs.
Metrics = dict[str, float]


@dataclasses.dataclass
class Model:
    """`with_clipping` around a global limit, as far as the optimizer."""

    accumulate: int = 1
    weight_by: str | None = None
    skip_above: float = np.inf
    skip_ratio: float | None = None

    def __post_init__(self) -> None:
        self.window: list[tuple[Array, float, float]] = []
        self.norms: list[float] = []
        self.steps = self.refusals = 0
        self.dropped = self.refused = False  # The latest micro-batch, and the latest step.

    def call(
        self,
        grads: Array,
        *,
        value: float,
        limit: float,
        loss_scale: float = 1.0,
        skip: bool = False,
        flush: bool = False,
        tokens: float = 1.0,
    ) -> tuple[Handed, Metrics]:
        scale_is_valid = 0 < loss_scale < np.inf
        grads = f64(grads) / (loss_scale if scale_is_valid else 1)
        finite = np.isfinite(grads).all()
        force_skip = skip or not scale_is_valid or not 0 <= tokens < np.inf
        if self.accumulate == 1:
            self.closed, handed = True, self.step(grads, value, limit, force_skip or tokens == 0)
        else:
            self.dropped = bool(force_skip or not finite or not np.isfinite(value))
            self.refusals += self.dropped
            self.window += [(grads, value, tokens)] * (not self.dropped)
            self.closed = len(self.window) == self.accumulate or bool(flush and self.window)
            handed = self.close_window(limit) if self.closed else None
        return handed, self.metrics(handed is not None) | {"skip/nonfinite": not finite}

    def metrics(self, stepped: bool) -> Metrics:
        return {
            "skip/stepped": stepped,
            "skip/skipped": self.dropped or self.refused,
            "skip/steps": self.steps,
            "skip/skipped_steps": self.refusals,
            "skip/micro_step": len(self.window),
        }

    def close_window(self, limit: float) -> Handed:
        grads, losses, weights = map(f64, zip(*self.window, strict=True))
        self.window, shares = [], weights / (weights.sum() or 1)
        return self.step(shares @ grads, float(shares @ losses), limit, not weights.any())

    def step(self, grads: Array, loss: float, limit: float, force_skip: bool) -> Handed:
        self.norm = norm = float(np.linalg.norm(grads))
        recent = self.norms[-128:]
        bad = force_skip or not np.isfinite([norm, loss]).all() or norm > self.skip_above
        if self.skip_ratio and len(recent) >= 5:
            bad = bad or norm > self.skip_ratio * median(recent)
        if 0 < norm < np.inf and not force_skip:
            self.norms.append(norm)
        self.refused = bool(bad or np.isnan(limit) or min(norm, max(limit, 0)) ** 2 > LARGEST)
        self.refusals, self.steps = self.refusals + self.refused, self.steps + (not self.refused)
        return None if self.refused else (clip64(grads, max(limit, 0)), loss)


class Brake:
    """For losses that are not zero."""

    def __init__(self, share: float = 0.1):
        self.share, self.steps, self.active = share, 0, True
        self.risks: list[float] = []
        self.losses: list[float] = []

    def factor(self, risk: float, loss: float, norm: float = 0) -> float:
        self.steps += 1
        if np.isfinite(risk):
            self.risks.append(risk)
            self.losses.append(loss)
        if not self.risks:
            return 1
        usual, level = median(self.risks[-9:]), median(self.losses[-9:])
        if early := len(self.risks) <= 5:
            self.held, self.first, self.lowest = usual, level, level
        self.held = np.clip(self.held * self.steps / (self.steps + 1), usual, 30 * usual)
        self.lowest = min(self.lowest, level)
        if not np.isfinite(risk):
            return 1
        allowed = self.share * max(self.first, 10 * (self.first - self.lowest))
        allowed = min(allowed, self.share * 100 * level if self.lowest > 0 else np.inf)
        unfit = [self.first <= 0, level > 2 * self.first, loss > 0 > min(self.losses[-9:])]
        self.active &= not any(unfit) and (
            early or self.first >= 1e-3 * norm * min(usual / risk, 1)
        )
        return min(1, allowed / self.held, 2 * allowed / risk) if self.active else 1


@dataclasses.dataclass
class Cap:
    size: float = 0
    step: float = 0
    peak: float = 0
    steps: int = 0

    def shorten(self, update: Array, weights: Array, braked: bool = False) -> Array:
        size, length = norm64(weights), norm64(update)
        self.peak, self.steps = max(self.peak, length / max(size, 30)), self.steps + 1
        is_loose = self.peak <= 0.02 or (braked and self.steps <= 50)
        share = 0.02 if is_loose else max(0.02**4 / self.peak**3, 0.005)
        limit = share * max(size, 30) + np.clip(size - self.size, 0, self.step)
        self.size, self.step = size, min(length, limit)
        return clip64(update, limit)


class Snapshot(NamedTuple):
    weights: Array
    momentum: Array
    norm: float


class Rewind:
    """For weights that stay near the snapshot, and so go back in one call."""

    snapshot: Snapshot

    def __init__(self, every: int):
        self.every = every
        self.has_snapshot = self.moved = self.on_trial = False
        self.count = self.bad = self.survived = self.age = 0
        self.drag = self.largest_loss = 0.0

    @property
    def patience(self) -> int:
        return max(10, self.survived + 3)

    def is_high(self, loss: float) -> bool:
        return loss > (10 if self.drag else 1e6) * max(self.largest_loss, 1)

    def goes_back(self, asked: bool) -> bool:
        if not (self.moved and (asked or (self.bad >= self.patience and self.drag < 511.5))):
            return False
        self.count, self.drag = self.count + 1, min(2 * self.drag + 1, 1023)
        self.moved, self.on_trial, self.age = False, True, 0
        return True

    def judge(self, good: bool, high: bool, stepped: bool) -> None:
        if self.on_trial and (high or not good):
            self.drag = (self.drag - 1) / 2
        if good:
            self.survived = max(self.survived, min(self.bad, 10) if self.on_trial else self.bad)
            self.drag, self.age = max(self.drag - stepped / 1000, 0), self.age + 1
        self.bad, self.on_trial = 0 if good else self.bad + 1, False

    def wants(self, norm: float, is_early: bool) -> bool:
        if not self.has_snapshot or (is_early and 10 * norm < self.snapshot.norm):
            return True
        intervals = self.age / self.every
        return intervals >= 1 and norm <= 10**intervals * self.snapshot.norm


class Stabilized:
    """`stabilize` around SGD with a momentum of 0.5, whose rate comes with each call.

    Its clip has only the count of high norms, which is all there is while the limit is above 1 and
    the gradients are noisy.
    """

    def __init__(self, brake: bool = True, rewind: int | None = None, **guard: Any):
        self.guard, self.momentum, self.windows = Model(**guard), f64(0), 0
        self.seen: list[float] = []
        self.brake, self.cap = Brake() if brake else None, Cap()
        self.rewind = Rewind(rewind) if rewind else None

    def call(
        self, grads: Array, weights: Array, *, rate: float, rewind: bool = False, **told: Any
    ) -> tuple[Array, Metrics]:
        """The update, and some of the metrics."""
        guard, r, loss = self.guard, self.rewind, told["value"]
        if not r:
            update, stepped = self.forward(grads, weights, rate, told)
            return update, guard.metrics(stepped)

        high = r.is_high(loss)
        rose, back = high and r.moved, r.goes_back(rewind)
        if back:
            self.momentum, guard.window = r.snapshot.momentum, []
        excused = told["skip"] or rewind or back
        told["skip"] = excused or (rose and r.bad >= r.patience)
        update, stepped = self.forward(grads, weights, rate, told)

        update = r.snapshot.weights - weights if back else update / (1 + r.drag)
        failed = guard.dropped or (guard.closed and guard.refused) or rose
        if not excused and (failed or not guard.refused):
            r.judge(not failed, high, stepped)
            is_due = stepped and (self.restarted or r.wants(guard.norm, self.windows <= 5))
            if keep := is_due and not failed:
                r.snapshot = Snapshot(weights, self.momentum, guard.norm)
                r.has_snapshot, r.age = True, 0
            if keep or (stepped and not r.moved):
                r.largest_loss = max(r.largest_loss, abs(loss))
        r.moved = r.moved or (stepped and r.has_snapshot)
        own = {"count": r.count, "pace": 1 / (1 + r.drag), "stuck": r.bad > r.patience}
        return update, guard.metrics(stepped) | {f"rewind/{key}": x for key, x in own.items()}

    def forward(
        self, grads: Array, weights: Array, rate: float, told: dict[str, Any]
    ) -> tuple[Array, bool]:
        """The update of a run that does not rewind, and whether it is a step."""
        handed, _ = self.guard.call(grads, limit=median_limit64(self.seen, 2, 50, 4), **told)
        self.windows += self.guard.closed
        update = self.optimize(*handed, weights, rate) if handed else None
        return 0 * weights if update is None else update, update is not None

    def optimize(self, grads: Array, loss: float, weights: Array, rate: float) -> Array | None:
        """None if the update is not finite, which counts as a skipped step."""

        def is_wild(seen: list[float]) -> bool:
            return bool(seen) and seen[0] > 10 ** max(len(seen) / 5, 1) * median(seen)

        self.seen.append(self.guard.norm)
        self.restarted = len(self.seen) <= 50 and is_wild(self.seen) and not is_wild(self.seen[:-1])
        self.momentum = (0 if self.restarted else 0.5) * self.momentum + grads
        update = -rate * self.momentum
        if self.brake:
            norm = norm64(grads)
            update *= self.brake.factor(norm * norm64(update), loss, norm)
        if np.isfinite(update).all():
            return self.cap.shorten(update, weights, bool(self.brake and self.brake.active))
        self.guard.refused = True
        self.guard.steps, self.guard.refusals = self.guard.steps - 1, self.guard.refusals + 1
        return None
