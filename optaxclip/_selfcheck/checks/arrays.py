"""The methods that work by element, unit, head or matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import optaxclip as oc
from optaxclip._selfcheck import device
from optaxclip._selfcheck.compare import REPEATED, SENSITIVE, Check, Pair
from optaxclip._selfcheck.device import draw, first_step, many_steps
from optaxclip._selfcheck.reference.arrays import agc64, f64, qk64, soft64, spam64, stable_adamw64


def _clamped(clamp: Callable[[Any], Any], least: float) -> Pair:
    grads = draw((70, 64))
    grads[3, :3] = np.nan, np.inf, -np.inf
    return clamp(grads), np.clip(f64(grads), least, 0.6)


def by_value() -> Pair:
    return _clamped(partial(first_step, oc.clip_by_value(0.6, min_value=-0.4)), -0.4)


def clip() -> Pair:
    return _clamped(partial(first_step, oc.clip(0.6)), -0.6)


def clip_grad_value() -> Pair:
    return _clamped(partial(device.run, lambda x: oc.clip_grad_value(x, 0.6)), -0.6)


def unscale() -> Pair:
    grads = draw((70, 64), scale=np.logspace(-3, 4, 70)[:, None], dtype=np.float16)
    return first_step(oc.unscale(), grads, loss_scale=np.float32(3000)), f64(grads) / 3000


def agc() -> Pair:
    shapes = {"conv": (3, 3, 64, 8), "dense": (37, 5), "query": (128, 4, 8), "bias": (8,)}
    axes = {"conv": (0, 1, 2), "dense": 0, "query": 0, "bias": 0}
    grads, params = draw(shapes), draw(shapes, 1) | {"bias": np.zeros(8, np.float32)}
    expected = jax.tree.map(partial(agc64, clipping=0.95), grads, params, axes)
    return first_step(oc.adaptive_grad_clip(0.95), grads, params), expected


def agc_magnitudes() -> Pair:
    """A GPU sums such long columns in blocks. Each is compared at its own size."""
    sizes = np.logspace(-28, 28, 48)
    grads = draw((1536, 48), scale=sizes)
    params = draw((1536, 48), 1, sizes * np.resize([1, 1, 4], 48))
    found = first_step(oc.adaptive_grad_clip(0.5, eps=0.0), grads, params)
    return found.T, agc64(grads, params, 0, 0.5, eps=0).T


def qk() -> Pair:
    shapes = {"query": (16, 6, 8), "key": (16, 3, 8)}
    updates, params = draw(shapes, scale=0.1), draw(shapes, 1)
    logits = np.array([400, 30, -5, 60, np.nan, 170], np.float32)
    found = first_step(oc.qk_clip(100.0, alpha=0.25), updates, params, max_logits=logits)
    powers = {"query": 0.25, "key": 0.75}
    return found, {x: qk64(updates[x], params[x], logits, 3, 100, powers[x]) for x in powers}


def spectral() -> Pair:
    """It asks for float32 matrix products. Those of TF32 or bfloat16 would fail here."""
    grads = draw({"wide": (48, 96), "tall": (2, 24, 16), "bias": (9,)})
    expected = jax.tree.map(lambda x: soft64(x, 3), grads)
    return first_step(oc.soft_spectral_clip(3.0), grads), expected


def spam() -> Pair:
    spikes = np.where(np.random.default_rng(0).random((50, 64)) < 0.03, 40, 1)
    grads = draw((50, 64), scale=spikes)
    grads[:12, 0] = 0
    options: dict[str, Any] = {"decay": 0.9, "warmup": 5, "reset_every": 20}
    return many_steps(oc.spam_clip(25.0, **options), grads)[0], spam64(grads, 25, **options)


def stable_adamw() -> Pair:
    grads = draw((30, 64), scale=np.resize([1, 0.5, 1, 1, 0.5, 1, 30], 30)[:, None])
    start, settings = draw((64,), 1), (0.01, 0.8, 0.9, 1e-6, 0.1)
    found, _ = many_steps(oc.stable_adamw(*settings), grads, start)
    return found, stable_adamw64(grads, start, *settings)


CHECKS = [
    Check("clip_by_value", "", by_value),
    Check("clip", "", clip),
    Check("clip_grad_value", "", clip_grad_value),
    Check("unscale", "float16", unscale),
    Check("adaptive_grad_clip", "", agc),
    Check("adaptive_grad_clip", "1e-28 to 1e28", agc_magnitudes),
    Check("qk_clip", "", qk, SENSITIVE),
    Check("soft_spectral_clip", "", spectral, REPEATED),
    Check("spam_clip", "", spam, REPEATED),
    Check("stable_adamw", "", stable_adamw, SENSITIVE),
]
