"""The rules with a history. Most take one group's norms, and return them as they are clipped."""

from statistics import median_low

import numpy as np

from optaxclip._selfcheck.reference.arrays import Array, f64


def zclip64(norms: Array, z0: float = 2.5, decay: float = 0.97, warmup: int = 25) -> Array:
    mean, variance, clipped = norms[:warmup].mean(), norms[:warmup].var(), list(norms[:warmup])
    for norm in norms[warmup:]:
        z = (norm - mean) / (variance**0.5 + 1e-6)
        clipped.append(norm if z <= z0 else mean + z0**2 * variance**0.5 / z)
        mean = decay * mean + (1 - decay) * clipped[-1]
        variance = decay * variance + (1 - decay) * (clipped[-1] - mean) ** 2
    return np.array(clipped)


def adagc64(norms: Array, ratio: float = 1.04, decay: float = 0.99, warmup: int = 100) -> Array:
    gamma, clipped = norms[:warmup].min(), list(norms[:warmup])
    for norm in norms[warmup:]:
        clipped.append(min(norm, ratio * gamma))
        gamma = decay * gamma + (1 - decay) * clipped[-1]
    return np.array(clipped)


def autoclip64(norms: Array, percentile: float, window: int) -> Array:
    limits = [np.percentile(norms[: i + 1][-window:], percentile) for i in range(len(norms))]
    return np.minimum(norms, limits)


def rolling_std64(norms: Array, sigma: float, window: int) -> Array:
    limits = np.full(len(norms), np.inf)
    for i in range(max(2, window // 2), len(norms)):
        recent = norms[:i][-window:]
        limits[i] = recent.mean() + sigma * max(recent.std(), 1e-6)
    return np.minimum(norms, limits)


def median_limit64(seen: list[float], ratio: float, window: int, recurring: int | None) -> float:
    """The limit of `clip_by_median` after the norms `seen`."""
    if not (recent := sorted(seen[-window:])):
        return np.inf
    median = median_low(recent)
    for _ in range(2):
        if recent[-1] > 100 * median:
            recent.pop()
    if recurring and len(recent) >= recurring and recent[-recurring] > ratio * median:
        return max(ratio * median, min(ratio * recent[-recurring], 100 * median))
    return ratio * median


def median64(
    norms: Array, ratio: float, window: int, max_norm: float, recurring: int | None
) -> Array:
    seen: list[float] = []
    clipped = []
    for norm in f64(norms):
        limit = min(max_norm, median_limit64(seen, ratio, window, recurring))
        clipped.append(min(norm, limit) if np.isfinite(norm) else np.nan)
        seen += [norm] if 0 < norm < np.inf else []
    return np.array(clipped)


def auto_median64(norms: Array, signs: Array) -> Array:
    """`clip_by_median()`, for finite gradients on one line. `signs` says which way each points."""
    highs: list[tuple[int, float]] = []  # The step and the norm of the last eight.
    direction, opposed, is_starved, clipped = 0.0, 0.0, False, []
    for step, (norm, sign) in enumerate(zip(norms, signs, strict=True)):
        seen = list(norms[:step])
        median = median_low(seen[-50:]) if seen else np.inf
        ages = [step - at for at, _ in reversed(highs)]
        whole = 2 * sorted([0, 0, *(size for _, size in highs)])[-2]
        share, along = len(ages) / max(ages, default=1), sign * direction

        is_starved = opposed > 0.95 and (is_starved or median < 3 * share * min(whole, 1))
        is_due = len(ages) >= 3 and 2 <= ages[0] <= 100 and ages[1:3] == [2 * ages[0], 3 * ages[0]]
        is_periodic = is_due and along > 0.5 and share * whole < 20 * median
        raised = whole if is_starved or is_periodic else min(whole, 1)
        clipped.append(min(norm, max(median_limit64(seen, 2, 50, 4), raised)))

        if norm <= 4 * median:
            opposed += (float(along < 0) - opposed) / 50
        elif not (opposed > 0.95 and along < 0):
            highs, direction = [*highs[-7:], (step, norm)], direction + (sign - direction) / 8
    return np.array(clipped)
