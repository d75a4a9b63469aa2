"""The step, written out from the manual in float64 NumPy, one call at a time."""

import dataclasses
import statistics

import numpy as np

from helpers import clip64, median_limit64

LARGEST = float(np.finfo(np.float32).max)
median = statistics.median_low


@dataclasses.dataclass
class Model:
    """`with_clipping` around a global limit, as far as the optimizer."""

    accumulate: int = 1
    weight_by: str | None = None
    skip_above: float = np.inf
    skip_ratio: float | None = None

    def __post_init__(self):
        self.window, self.norms, self.steps, self.refusals = [], [], 0, 0
        self.dropped = self.refused = False  # The latest micro-batch, and the latest step.

    def call(self, grads, *, value, limit, loss_scale=1.0, skip=False, flush=False, tokens=1.0):
        """The gradient and loss that the optimizer gets, or None; and the guard's metrics."""
        scale_is_valid = 0 < loss_scale < np.inf
        grads = grads.astype(np.float64) / (loss_scale if scale_is_valid else 1)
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

    def metrics(self, stepped):
        return {
            "skip/stepped": stepped,
            "skip/skipped": self.dropped or self.refused,
            "skip/steps": self.steps,
            "skip/skipped_steps": self.refusals,
            "skip/micro_step": len(self.window),
        }

    def close_window(self, limit):
        grads, losses, weights = (np.array(x, np.float64) for x in zip(*self.window, strict=True))
        self.window, shares = [], weights / (weights.sum() or 1)
        return self.step(shares @ grads, shares @ losses, limit, not weights.any())

    def step(self, grads, loss, limit, force_skip):
        self.norm = norm = np.linalg.norm(grads)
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

    def __init__(self, share=0.1):
        self.share, self.risks, self.losses, self.steps, self.active = share, [], [], 0, True

    def factor(self, risk, loss, norm=0):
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


class Cap:
    def __init__(self):
        self.size = self.step = self.peak = self.steps = 0

    def shorten(self, update, weights, braked=False):
        size, length = np.linalg.norm(weights), np.linalg.norm(update)
        self.peak, self.steps = max(self.peak, length / max(size, 30)), self.steps + 1
        is_loose = self.peak <= 0.02 or (braked and self.steps <= 50)
        share = 0.02 if is_loose else max(0.02**4 / self.peak**3, 0.005)
        limit = share * max(size, 30) + np.clip(size - self.size, 0, self.step)
        self.size, self.step = size, min(length, limit)
        return clip64(update, limit)


class Rewind:
    """For weights that stay near the snapshot, and so go back in one call."""

    def __init__(self, every):
        self.every, self.snapshot, self.moved, self.on_trial = every, None, False, False
        self.count = self.drag = self.bad = self.survived = self.age = self.largest_loss = 0

    @property
    def patience(self):
        return max(10, self.survived + 3)

    def is_high(self, loss):
        return loss > (10 if self.drag else 1e6) * max(self.largest_loss, 1)

    def goes_back(self, asked):
        if not (self.moved and (asked or (self.bad >= self.patience and self.drag < 511.5))):
            return False
        self.count, self.drag = self.count + 1, min(2 * self.drag + 1, 1023)
        self.moved, self.on_trial, self.age = False, True, 0
        return True

    def judge(self, good, high, stepped):
        if self.on_trial and (high or not good):
            self.drag = (self.drag - 1) / 2
        if good:
            self.survived = max(self.survived, min(self.bad, 10) if self.on_trial else self.bad)
            self.drag, self.age = max(self.drag - stepped / 1000, 0), self.age + 1
        self.bad, self.on_trial = 0 if good else self.bad + 1, False

    def wants(self, norm, is_early):
        if self.snapshot is None or (is_early and 10 * norm < self.snapshot["norm"]):
            return True
        intervals = self.age / self.every
        return intervals >= 1 and norm <= 10**intervals * self.snapshot["norm"]


class Stabilized:
    """`stabilize` around SGD with a momentum of 0.5, whose rate comes with each call.

    Its clip has only the count of high norms, which is all there is while the limit is above 1 and
    the gradients are noisy.
    """

    def __init__(self, brake=True, rewind=None, **guard):
        self.guard, self.momentum, self.seen, self.windows = Model(**guard), 0, [], 0
        self.brake, self.cap = brake and Brake(), Cap()
        self.rewind = rewind and Rewind(rewind)

    def call(self, grads, weights, *, rate, rewind=False, **told):
        """The update, and some of the metrics."""
        guard, r, loss = self.guard, self.rewind, told["value"]
        high = r and r.is_high(loss)
        rose, back = high and r.moved, r and r.goes_back(rewind)
        if back:
            self.momentum, guard.window = r.snapshot["momentum"], []
        excused = told["skip"] or rewind or back
        told["skip"] = excused or (rose and r.bad >= r.patience)
        handed, _ = guard.call(grads, limit=median_limit64(self.seen, 2, 50, 4), **told)
        self.windows += guard.closed
        update = self.optimize(*handed, weights, rate) if handed else None
        stepped, update = update is not None, 0 * weights if update is None else update
        if not r:
            return update, guard.metrics(stepped)

        update = r.snapshot["weights"] - weights if back else update / (1 + r.drag)
        failed = guard.dropped or (guard.closed and guard.refused) or rose
        if not excused and (failed or not guard.refused):
            r.judge(not failed, high, stepped)
            is_due = stepped and (self.restarted or r.wants(guard.norm, self.windows <= 5))
            if keep := is_due and not failed:
                r.snapshot = {"weights": weights, "momentum": self.momentum, "norm": guard.norm}
                r.age = 0
            if keep or (stepped and not r.moved):
                r.largest_loss = max(r.largest_loss, abs(loss))
        r.moved = r.moved or (stepped and r.snapshot is not None)
        own = {"count": r.count, "pace": 1 / (1 + r.drag), "stuck": r.bad > r.patience}
        return update, guard.metrics(stepped) | {f"rewind/{key}": x for key, x in own.items()}

    def optimize(self, grads, loss, weights, rate):
        """None if the update is not finite, which counts as a skipped step."""

        def is_wild(seen):
            return seen and seen[0] > 10 ** max(len(seen) / 5, 1) * median(seen)

        self.seen.append(self.guard.norm)
        self.restarted = len(self.seen) <= 50 and is_wild(self.seen) and not is_wild(self.seen[:-1])
        if self.restarted:
            self.momentum = 0
        self.momentum = 0.5 * self.momentum + grads
        update = -rate * self.momentum
        if self.brake:
            norm = np.linalg.norm(grads)
            update *= self.brake.factor(norm * np.linalg.norm(update), loss, norm)
        if np.isfinite(update).all():
            return self.cap.shorten(update, weights, self.brake and self.brake.active)
        self.guard.refused = True
        self.guard.steps, self.guard.refusals = self.guard.steps - 1, self.guard.refusals + 1
        return None
