"""The methods that work on arrays."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def f64(x: Any) -> Array:
    array = np.asarray(x)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def norm64(tree: Any, p: float = 2.0) -> float:
    sizes = np.concatenate([np.abs(f64(x)).ravel() for x in jax.tree.leaves(tree)])
    peak = sizes.max(initial=0)
    return peak if p == np.inf or peak == 0 else peak * np.sum((sizes / peak) ** p) ** (1 / p)


def clip64(tree: Any, limit: float, p: float = 2.0) -> Any:
    norm = norm64(tree, p)
    return jax.tree.map(lambda x: f64(x) * (limit / norm if norm > limit else 1), tree)


def agc64(
    grad: Any, weight: Any, axes: Any, clipping: float, p: float = 2.0, eps: float = 1e-3
) -> Array:
    """For units that span `axes`."""

    def norm(x: Any) -> Array:
        return (np.abs(f64(x)) ** p).sum(axes, keepdims=True) ** (1 / p)

    return f64(grad) * np.minimum(1, clipping * np.maximum(norm(weight), eps) / norm(grad))


def soft64(x: Any, limit: float) -> Array:
    """The soft spectral clip, by an SVD."""
    u, s, v = np.linalg.svd(np.atleast_2d(f64(x)), full_matrices=False)
    return ((u * (s / np.hypot(1, s / limit))[..., None, :]) @ v).reshape(np.shape(x))


def qk64(update: Any, weight: Any, logits: Any, keys: int, threshold: float, power: float) -> Array:
    """For a projection `(in, heads, dim)` of an attention with so many heads of `keys`."""
    peaks = np.where(np.isfinite(logits), f64(logits), 0).reshape(keys, -1).max(1)
    gamma = np.repeat(threshold / np.maximum(peaks, threshold), np.shape(weight)[-2] // keys)
    return gamma[:, None] ** power * (f64(weight) + f64(update)) - f64(weight)


def spam64(steps: Any, threshold: float, decay: float, warmup: int, reset_every: int) -> Array:
    moment, clipped = f64(0), []
    for count, grad in enumerate(f64(steps), 1):
        moment = moment * (count % reset_every > 0)
        is_held = (moment > 0) & (count % reset_every >= warmup)
        limit = np.where(is_held, np.sqrt(threshold * moment), np.inf)
        clipped.append(np.clip(grad, -limit, limit))
        moment = decay * moment + (1 - decay) * clipped[-1] ** 2
    return np.array(clipped)


def stable_adamw64(
    steps: Any, start: Any, rate: float, b1: float, b2: float, eps: float, decay: float
) -> Array:
    """The updates of one leaf, whose weights follow them from `start`."""
    weights, first, second, updates = f64(start), f64(0), f64(0), []
    for count, grad in enumerate(f64(steps), 1):
        first, second = b1 * first + (1 - b1) * grad, b2 * second + (1 - b2) * grad**2
        mean, square = first / (1 - b1**count), second / (1 - b2**count)
        lag = np.sqrt(np.mean(grad**2 / np.maximum(square, eps**2)))
        updates.append(-rate / max(1, lag) * (decay * weights + mean / (np.sqrt(square) + eps)))
        weights = weights + updates[-1]
    return np.array(updates)


def update_ratio64(steps: Any, start: Any, ratio: float, allow_growth: bool) -> Array:
    """The capped updates, which the weights follow from `start`."""
    weights, last, capped = f64(start), np.inf, []
    for step in steps:
        size = norm64(weights)
        capped.append(clip64(step, ratio * max(size, 1) + allow_growth * max(size - last, 0)))
        weights, last = weights + capped[-1], size
    return np.array(capped)
