"""Which of a checkpoint's weights, moments and batch statistics hold a NaN or Inf."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._report.leaves import sort_out
from optaxclip._report.parts import is_at_hand
from optaxclip._tree.paths import Path, instances, natural_order, show, unboxed


class Arrays(NamedTuple):
    """The names of the leaves that are not finite, and what was there to look at."""

    weights: list[str]
    moments: dict[str, list[str]]  # Each with those of its moments.
    statistics: list[str]
    others: list[str]  # Arrays that are none of those.
    refused: int  # The latest steps in a row that `optax.apply_if_finite` has skipped.
    seen: frozenset[Path]  # The last key of each weight.
    saw_moments: bool


def inspect(tree: Any, groups: set[str]) -> Arrays:
    """`groups` are those of its monitors."""
    trained, others = sort_out(tree, groups)
    others = [x for x in others if not is_sound(x.value)]
    has_several = len({x.owner for x in trained if not x.moment}) > 1
    spoiled = [
        (show(x.owner * has_several + x.name), x.moment) for x in trained if not is_sound(x.value)
    ]
    moments: dict[str, list[str]] = {}
    for name, moment in sorted(spoiled, key=lambda x: natural_order(x[0])):
        if moment:
            moments.setdefault(name, []).append(moment)
    counts = unboxed([x.notfinite_count for x in instances(tree, optax.ApplyIfFiniteState)])
    return Arrays(
        sorted({name for name, moment in spoiled if not moment}, key=natural_order),
        moments,
        [show(x.above + x.name) for x in others if x.is_statistic],
        [show(x.above + x.name) for x in others if not x.is_statistic],
        refused=max((int(np.max(x)) for x in counts if is_at_hand(x)), default=0),
        seen=frozenset(x.name[-1:] for x in trained if not x.moment),
        saw_moments=any(x.moment for x in trained),
    )


def is_sound(leaf: Any) -> bool:
    """Whether it is finite, or a mask: zeros and minus infinities.

    An outline counts as sound. So does what other hosts hold, which may not call with us.
    """
    if isinstance(leaf, jax.ShapeDtypeStruct) or not is_at_hand(leaf):
        return True
    if isinstance(leaf, jax.Array):
        return bool(_on_device(leaf if leaf.is_fully_addressable else leaf.addressable_data(0)))
    return bool(np.isfinite(leaf).all() or _is_mask(np.asarray(leaf)))


def _is_mask(leaf: Any) -> Any:
    return ((leaf == 0) | (leaf == -np.inf)).all()


@jax.jit
def _on_device(leaf: jax.Array) -> jax.Array:
    return jnp.logical_or(jnp.isfinite(leaf).all(), _is_mask(leaf))
