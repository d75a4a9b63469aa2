"""What a step could do to its batch's loss, to first order: the quantity that the brake limits."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._clip.measured import Measured
from optaxclip._norms.routing import GroupRouting, add_up, take
from optaxclip._norms.sums import Norm, real
from optaxclip._tree.floats import as_float, widest_real
from optaxclip._tree.plan import LEFT_OUT, Plan

_LARGE = 512 * 512  # Weights in one layer.


class LayerNorms(NamedTuple):
    """A tree's norm for each leaf, or for each layer of a stacked one."""

    norms: jax.Array
    layers: Plan  # With a group for each.
    stacks: Plan | None  # Where they were cut, if not as the tree's own plan has it.
    source: Measured  # Each layer is a multiple of this one's, so a clipped tree is never stored.

    @classmethod
    def of(cls, tree: Measured, plan: Plan, stacks: Plan | None = None) -> LayerNorms:
        layers = plan.by_layer(stacks or plan)
        return cls(as_float(tree.norms(layers, 2.0).bounded), layers, stacks, tree)


def risk_of(grads: LayerNorms, updates: Measured, plan: Plan) -> jax.Array:
    """The sum of `‖g‖·‖u‖` over the small layers, and of `|g·u|` over the weights of the others.

    Both bound the change. In a language model's large layers the first is up to a hundred times
    the second: the gradient is in a few tokens' rows or a few channels, but Adam moves them all.
    """
    layers = grads.layers
    lengths = LayerNorms.of(updates, plan, grads.stacks).norms
    if large := [i for i in layers.groups if math.prod(layers.leaves[i].layer_shape) >= _LARGE]:
        # The norms also stand in for a sum that has overflowed.
        lengths = jnp.fmin(lengths, _along(grads.source, updates, layers, large))
    risk = (grads.norms * lengths).sum()
    return jnp.minimum(risk, jnp.finfo(risk.dtype).max)


def _along(grads: Measured, updates: Measured, layers: Plan, large: list[int]) -> jax.Array:
    """For each layer, the sum of `|g·u|` over `‖g‖`. It is inf for those of other leaves."""
    own = layers.only(large).by_layer(layers)
    pairs = lax.stop_gradient([own.take(tree.given) for tree in (grads, updates)])
    dtype = widest_real(jax.tree.leaves(pairs))
    terms = [real(abs(g), dtype) * real(abs(u), dtype) for g, u in zip(*pairs, strict=True)]
    (sums,), norms = add_up(GroupRouting.of(own), terms), grads.norms(layers, 2.0).bounded
    places = [own.groups.get(i, [LEFT_OUT] * len(x)) for i, x in layers.groups.items()]
    sums = take(grads.unscale(Norm.of(sums)).value, np.concatenate(places), fill=math.inf)
    return as_float(sums) / as_float(jnp.where(norms > 0, norms, 1))
