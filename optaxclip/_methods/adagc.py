"""AdaGC."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import Measurement, Rule
from optaxclip._methods.catch_up import FAR_BEHIND, CatchUp
from optaxclip._norms.norms import vector_norm
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, pack, quotient, unpack
from optaxclip._tree.grouping import LEAF, Nonfinite, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.limits import Limit, OneLimit


class AdaGCState(NamedTuple):
    # The paper's gamma, packed with whether it is catching up. Zero until a norm is not.
    typical_norm: jax.Array


def adagc(
    ratio: ArrayLike = 1.04,
    *,
    decay: ArrayLike = 0.99,
    warmup: int = 100,
    max_norm: OneLimit = 1.0,
    catch_up: ArrayLike | None = FAR_BEHIND,
    per: Per = LEAF,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each group to `ratio` times the moving average of its own clipped norms.

    From Wang et al. 2025, arXiv 2502.11034. Here a zero gradient leaves the average alone, and an
    average that falls 1000 times behind the norms catches up. So a leaf behind a zero-initialised
    layer is not silenced for good.

    Args:
        ratio: How far above its average a norm may rise.
        decay: Of the moving average.
        warmup: For this many steps, all groups are clipped together. Each average starts from the
            group's least clipped norm in that time, or else from its first non-zero norm.
        max_norm: The limit on the global norm during warm-up.
        catch_up: After two norms in a row above this many times the average, the average grows by
            10% a step until it has reached them. At the step that follows the warm-up, ten times
            is enough. None for the paper's rule, which stalls a gradient that starts small, as a
            LoRA's does.

    Examples:
        >>> tx = oc.adagc(1.5, warmup=1)
        >>> state = tx.init(0.0)
        >>> for norm in (0.5, 64.0):
        ...     clipped, state = tx.update(norm, state)
        >>> print(clipped)
        0.75
    """
    checks.in_range(ratio, "ratio", 0, strict=True)
    checks.in_range(decay, "decay", 0, 1)
    checks.step_count(warmup, "warmup", 0)
    Limit(max_norm, "max_norm").require_single("the warm-up clips all groups together")
    lift_for = CatchUp(catch_up)
    options = Options(per, ord, stacked, include, exclude, nonfinite, specs, name)

    def init(groups: int) -> AdaGCState:
        return AdaGCState(jnp.zeros(groups))

    def update(
        m: Measurement, state: AdaGCState, max_norm: jax.Array
    ) -> tuple[jax.Array, AdaGCState]:
        stored = as_float(state.typical_norm)
        gamma, was_behind = unpack(stored)
        warming, seeded = as_float(m.step) < as_float(warmup), gamma > 0
        total = vector_norm(m.norm, options.p)
        over = total > max_norm
        share = quotient(m.norm, jnp.where(over, total, 1)) * jnp.where(over, max_norm, 0)
        own = as_float(ratio) * jnp.where(seeded, gamma, m.norm)
        limit = jnp.where(warming, jnp.where(over, share, max_norm), own)

        clipped = jnp.minimum(m.norm, limit)
        average = gamma + (1 - as_float(decay)) * (clipped - gamma)
        new = jnp.where(seeded, jnp.where(warming, jnp.minimum(gamma, clipped), average), clipped)
        just_warm = as_float(m.step) == as_float(warmup)
        lift, behind = lift_for(m, gamma, was_behind, seeded & ~warming, is_least=just_warm)
        return limit, AdaGCState(jnp.where(clipped > 0, pack(lift * new, behind), stored))

    return clipper(Rule(init, update), options, max_norm=max_norm)
