"""The clippers whose limit follows from earlier steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
from optaxclip._selfcheck.compare import REPEATED, SENSITIVE, Check, Pair
from optaxclip._selfcheck.device import draw, many_steps
from optaxclip._selfcheck.reference import rules
from optaxclip._selfcheck.reference.arrays import Array, f64, update_ratio64


def _clipped(grads: Array, rule: Callable[[Array], Array]) -> Array:
    norms = np.linalg.norm(f64(grads), axis=1)
    return grads * (rule(norms) / norms)[:, None]


def _on_spikes(tx: optax.GradientTransformation, rule: Callable[[Array], Array]) -> Pair:
    """Two groups, each with its own size and its own lone spikes and bursts."""
    heights = np.ones((160, 1))
    heights[[60, 110, 111, 130, 131, 132, 133, 134, 150]] = 12
    grads = {"a": draw((160, 8), 0, heights), "b": draw((160, 8), 1, 1e3 * np.roll(heights, 5))}
    return many_steps(tx, grads)[0], {name: _clipped(x, rule) for name, x in grads.items()}


def zclip() -> Pair:
    return _on_spikes(oc.zclip(max_norm=None, per="*"), rules.zclip64)


def adagc() -> Pair:
    return _on_spikes(oc.adagc(max_norm=None), rules.adagc64)


def autoclip() -> Pair:
    rule = partial(rules.autoclip64, percentile=30, window=40)
    return _on_spikes(oc.autoclip(30.0, window=40, per="*"), rule)


def rolling_std() -> Pair:
    rule = partial(rules.rolling_std64, sigma=2, window=32)
    return _on_spikes(oc.clip_by_rolling_std(2.0, window=32, per="*"), rule)


def own_rule() -> Pair:
    def twice_the_last(m: oc.Measurement, last: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(m.step > 0, 2 * last, jnp.inf), m.norm

    tx = oc.clip_by_rule(oc.Rule(jnp.zeros, twice_the_last), per="*")
    return _on_spikes(tx, lambda norms: np.minimum(norms, [np.inf, *2 * norms[:-1]]))


def counting_median() -> Pair:
    rule = partial(rules.median64, ratio=2, window=50, max_norm=np.inf, recurring=4)
    return _on_spikes(oc.clip_by_median(recurring=4, per="*"), rule)


def default_median() -> Pair:
    """A group for each thing that high norms can prove to be."""
    rng, calls = np.random.default_rng(0), np.arange(300)
    rare, both_ways = rng.random(300) < 0.04, np.resize([1, -1], 300)
    sizes = {
        "signal": np.where(rare, 50, -0.01),
        "fault": np.where(rare, 50, 0.01 * both_ways),
        "penalty": np.where(calls % 20 == 19, 40, both_ways),
    }
    line = draw((8,))
    grads: dict[str, Any] = {
        name: np.outer(x * rng.uniform(0.9, 1.1, 300), line / np.linalg.norm(line)).astype("f4")
        for name, x in sizes.items()
    }
    expected = {
        name: _clipped(grads[name], partial(rules.auto_median64, signs=np.sign(x)))
        for name, x in sizes.items()
    }
    return many_steps(oc.clip_by_median(per="*"), grads)[0], expected


def update_ratio() -> Pair:
    start = draw((64,))
    steps = (draw((20, 64), 1) + start) * np.resize([1, 1, 1, 1e-3], (20, 1)).astype("f4")
    found, _ = many_steps(oc.clip_by_update_ratio(0.05, allow_growth=True), steps, start)
    return found, update_ratio64(steps, start, 0.05, allow_growth=True)


CHECKS = [
    Check("zclip", "", zclip, REPEATED),
    Check("adagc", "", adagc, REPEATED),
    Check("autoclip", "", autoclip),
    Check("clip_by_rolling_std", "", rolling_std),
    Check("clip_by_rule", "", own_rule),
    Check("clip_by_median", "", default_median),
    Check("clip_by_median", "recurring=4", counting_median),
    Check("clip_by_update_ratio", "", update_ratio, SENSITIVE),
]
