"""ZClip."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip.clip_state import keep_rows
from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import Measurement, Rule, tiny_std
from optaxclip._methods.catch_up import FAR_BEHIND, CatchUp
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, pack, safe_hypot, safe_sqrt, unpack
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.limits import LimitLike

Mode = Literal["reciprocal", "mean", "max"]


class ZClipState(NamedTuple):
    norm_mean: jax.Array  # Packed with whether it is catching up.
    norm_std: jax.Array  # Not the variance, which overflows for norms above 1e19.
    norms_seen: jax.Array


def zclip(
    z_threshold: ArrayLike = 2.5,
    *,
    decay: ArrayLike = 0.97,
    warmup: int = 25,
    mode: Mode = "reciprocal",
    max_norm: LimitLike = 1.0,
    std_floor: ArrayLike = 0.0,
    catch_up: ArrayLike | None = FAR_BEHIND,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips spikes: norms more than `z_threshold` standard deviations above their moving mean.

    From Kumar et al. 2025, arXiv 2504.02507. Here, statistics that fall 1000 times behind the norms
    catch up, and the paper's epsilon shrinks with norms below 0.1.

    Args:
        z_threshold: The z-score above which a norm is a spike.
        decay: Of the moving mean and variance, which follow the norms after clipping.
        warmup: How many non-zero norms to gather first. Until then only `max_norm` applies.
        mode: A spike's new norm: `mean + std * z_threshold**2 / z` (`"reciprocal"`), the mean
            (`"mean"`), or `mean + std * z_threshold` (`"max"`).
        max_norm: A fixed limit on top, which is all that acts where the usual norm is above it.
            None for no such limit.
        std_floor: The least standard deviation, as a share of the mean. The published rule (0)
            takes a lasting rise for one endless spike, and its limit freezes. With 0.2, the limit
            follows a threefold rise in about 100 steps.
        catch_up: After two norms in a row above this many times the average, the average grows by
            10% a step until it has reached them. None for the paper's rule, which stalls a
            gradient that starts small, as a LoRA's does.

    Examples:
        >>> tx = oc.zclip(warmup=2, mode="mean", max_norm=None)
        >>> state = tx.init(0.0)
        >>> for norm in (1.0, 3.0, 64.0):
        ...     clipped, state = tx.update(norm, state)
        >>> print(clipped)
        2.0
    """
    checks.in_range(z_threshold, "z_threshold", 0, strict=True)
    checks.in_range(decay, "decay", 0, 1)
    checks.step_count(warmup, "warmup", 1)
    checks.word(mode, "mode", Mode)
    checks.in_range(std_floor, "std_floor", 0)
    lift_for = CatchUp(catch_up)

    def init(groups: int) -> ZClipState:
        return ZClipState(jnp.zeros(groups), jnp.zeros(groups), jnp.zeros(groups, jnp.int32))

    def update(
        m: Measurement, state: ZClipState, max_norm: jax.Array
    ) -> tuple[jax.Array, ZClipState]:
        stored, std, seen = (as_float(field) for field in state)
        mean, was_behind = unpack(stored)
        z0, warming = as_float(z_threshold), seen < as_float(warmup)
        sigma = jnp.maximum(std, as_float(std_floor) * mean)
        threshold = jnp.where(warming, jnp.inf, mean + z0 * (sigma + tiny_std(mean)))
        spike = (m.norm > threshold) & (m.norm - mean > 0)  # Near 1e-38, the gap can round to 0.
        one_over_z = (sigma + tiny_std(mean)) / jnp.where(spike, m.norm - mean, jnp.inf)
        above = {"reciprocal": z0**2 * one_over_z, "mean": 0 * z0, "max": z0}[mode]
        limit = jnp.where(spike, mean + above * sigma, threshold)

        x = jnp.minimum(m.norm, limit)
        weight = jnp.where(warming, 1 / (seen + 1), 1 - as_float(decay))
        new_mean = mean + weight * (x - mean)
        # Welford's update gives the warm-up its population variance.
        deviation = jnp.where(warming, safe_sqrt(1 - weight) * (x - mean), x - new_mean)
        new_std = safe_hypot(safe_sqrt(1 - weight) * std, safe_sqrt(weight) * deviation)
        lift, behind = lift_for(m, mean, was_behind, ~warming)
        count = optax.safe_increment(state.norms_seen)
        new = ZClipState(pack(lift * new_mean, behind), lift * new_std, count)
        return jnp.minimum(limit, max_norm), keep_rows(m.norm > 0, new, state)

    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)
    return clipper(Rule(init, update), options, max_norm=max_norm)
