"""What a step could do to its batch's loss, to first order: the quantity that the brake limits."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._clip.measured import Measured
from optaxclip._methods.agc.units import UnitRouting
from optaxclip._norms.norms import measure
from optaxclip._norms.routing import GroupRouting, Reduction, add_up, take
from optaxclip._norms.sums import Form
from optaxclip._tree.floats import as_float, widest_real
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.plan import LEFT_OUT, Plan

# A table, such as an embedding, has more rows than this, and is longer than a usual hidden layer.
_MANY_ROWS, _USUAL_ASPECT = 4096, 4


class LayerNorms(NamedTuple):
    """All that the risk needs of a tree, so that the gradients need not outlive the optimizer."""

    norms: jax.Array  # For each leaf, or for each layer of a stacked one.
    rows: list[jax.Array]  # For each table, its rows' norms, in any unit.
    layers: Plan  # With a group for each norm.
    stacks: Plan | None  # Where they were cut, if not as the tree's own plan has it.

    @classmethod
    def of(cls, tree: Measured, plan: Plan, stacks: Plan | None = None) -> LayerNorms:
        layers = plan.by_layer(stacks or plan)
        tables, rows = _tables(layers), []
        if tables.groups:  # In the plain form, or a CPU would store the squares for two sums.
            form = Form(2.0, widest_real(tables.chosen))
            rows = [form.norm(x).value for x in tree.sum(tables, _by_row(tables), form)]
        return cls(as_float(tree.norms(layers, 2.0).bounded), rows, layers, stacks)


def risk_of(grads: LayerNorms, updates: Measured, plan: Plan) -> jax.Array:
    """The sum, over the layers, of the gradient's norm times the update's.

    A table counts row by row. A batch's gradient is in a few of its rows, but Adam moves them all,
    so as a whole GPT-2's embedding would seem to risk over ten times as much.
    """
    if [leaf.path for leaf in plan.chosen] != [leaf.path for leaf in grads.layers.chosen]:
        raise ValueError(
            "The brake needs an update for each gradient, but `optimizer` returns another "
            "tree. Put optax.lookahead, or whatever changes the tree, outside the step."
        )
    moves = LayerNorms.of(updates, plan, grads.stacks)
    norms = grads.norms * _overlaps(grads, moves) if grads.rows else grads.norms
    risk = (norms * moves.norms).sum()
    return jnp.minimum(risk, jnp.finfo(risk.dtype).max)


def _overlaps(grads: LayerNorms, moves: LayerNorms) -> jax.Array:
    """For each layer, the cosine between the two trees' norms by row.

    It is 1 for a layer that is no table, and for one whose squares have left the float range.
    """
    tables = _tables(grads.layers)
    routing = _by_row(tables).to_groups
    (shared,) = add_up(routing, list(map(jnp.multiply, grads.rows, moves.rows)))
    whole = math.prod(measure(x.rows, routing, 2.0)[0].bounded for x in (grads, moves))
    is_sure = (whole > 0) & jnp.isfinite(whole)
    cosines = jnp.where(is_sure, shared / jnp.where(is_sure, whole, 1), 1)
    places = (tables.groups.get(i, [LEFT_OUT] * len(x)) for i, x in grads.layers.groups.items())
    return take(as_float(cosines), np.concatenate(list(places)), fill=1)


def _is_table(leaf: Leaf) -> bool:
    shape = leaf.layer_shape
    return len(shape) == 2 and max(shape) > max(_MANY_ROWS, _USUAL_ASPECT * min(shape))


def _tables(layers: Plan) -> Plan:
    return layers.only(i for i in layers.groups if _is_table(layers.leaves[i])).by_layer(layers)


def _by_row(tables: Plan) -> UnitRouting:
    """A row spans the shorter axis, whichever comes first."""
    spans = (Reduction.of(x, (x.own_axes[np.argmin(x.layer_shape)],)) for x in tables.chosen)
    return UnitRouting(tuple(spans), GroupRouting.of(tables), None)
