"""One call's gradients, whose leaves are each summed once for all who need their norms."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._compat import xla
from optaxclip._norms.direction import directions
from optaxclip._norms.rescale import rescale
from optaxclip._norms.routing import GroupRouting, Routing, Slot, by_group
from optaxclip._norms.sums import Form, Norm
from optaxclip._tree import mesh
from optaxclip._tree.floats import unscaled
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.plan import LEFT_OUT, Plan


class Measured:
    """The gradients, the loss scale that they came with, and the sums that were taken of them.

    Whoever first asks for a leaf's norm has it summed, by layer. Others get those sums, unless
    they ask for another `ord`, other `specs` or finer layers. The sums belong to the trace in which
    they were taken, so do not be the first to ask inside a branch.
    """

    def __init__(self, tree: Any):
        self.tree = self.given = tree
        self._scale: jax.Array | None = None
        self._blank: Collection[int] = ()
        self._sums: dict[Form, _Sums] = {}

    @classmethod
    def of_step(cls, given: Any, scale: jax.Array | None, excluded: Plan) -> "Measured":
        """Its `tree` is widened and divided by `scale`, and has zeros in the `excluded` leaves."""
        grads = cls(given)
        zeros = [jnp.zeros_like(x) for x in excluded.take(given, measured=False)]
        grads.tree = unscaled(excluded.put(given, zeros), scale)
        grads._scale, grads._blank = scale, excluded.groups
        return grads

    @classmethod
    def of_updates(cls, updates: Any, plan: Plan) -> "Measured":
        """An optimizer's updates must be stored to be measured. All readers share that one copy."""
        leaves = plan.take(updates)
        return cls(plan.put(updates, xla.stored_once(leaves, any(map(mesh.is_on_mesh, leaves)))))

    def times(self, factor: jax.Array, plan: Plan) -> "Measured":
        """With the leaves of a plan of one group shortened, and no need to sum them again."""
        short, leaves = copy.copy(self), plan.take(self.tree)
        if leaves:
            leaves = rescale(leaves, [factor[None]], GroupRouting.of(plan), False)
        short.tree, short._scale = plan.put(self.tree, leaves), 1 / factor
        return short

    def norm(self, plan: Plan, p: float = 2.0) -> jax.Array:
        """Of a plan with one group. It is finite if and only if all the elements are."""
        return self.norms(plan, p).saturated[0]

    def norms(self, plan: Plan, p: float) -> Norm:
        """Of each of the plan's groups, as constants."""
        if not plan.groups:
            return Norm.of(jnp.zeros(1, jnp.float32))
        form, slots = Form.of(p, plan.chosen), GroupRouting.of(plan).slots
        sums, pairs = self._sums_in(form), list(zip(plan.chosen, slots, strict=True))
        new = plan.only(i for i, x in zip(plan.groups, pairs, strict=True) if not sums.find(*x))
        if new.groups:
            routing = GroupRouting.of(new)
            (block,) = self.sum(new, routing, form)
            sums.add(block, new.chosen, routing.rows)
        groups = dict(entry for pair in pairs for entry in sums.find(*pair))
        by_row = tuple(groups.get(row, LEFT_OUT) for row in range(sums.length))
        return self.unscale(_pool(sums.blocks, by_row, len(plan.names), form))

    def directions(self, plan: Plan) -> jax.Array:
        """A short unit vector for each of the plan's groups, as constants."""
        return directions(self.tree, plan, self._blank)

    def sum(self, plan: Plan, routing: Routing, form: Form) -> list[Any]:
        """The pass over the plan's leaves, as they were given: a CPU would store unscaled ones.

        For the same reason, an excluded leaf is cut down to one zero for each of its sums.
        """
        leaves = [
            jnp.zeros_like(x.sum(over.axes, keepdims=True)) if position in self._blank else x
            for position, x, over in zip(
                plan.groups, plan.take(self.given), routing.reductions, strict=True
            )
        ]
        return form.sums(leaves, routing)

    def unscale(self, norm: Norm) -> Norm:
        """From a norm of what was given to that of `tree`."""
        return norm if self._scale is None else _divide(norm, lax.stop_gradient(self._scale))

    def keep(self, plan: Plan, form: Form, by_layer: Any) -> None:
        """Takes in sums that were made elsewhere, for a plan whose groups are single layers."""
        rows = [slot.groups for slot in GroupRouting.of(plan).slots]
        self._sums_in(form).add(by_layer, plan.chosen, rows)

    def _sums_in(self, form: Form) -> "_Sums":
        return self._sums.setdefault(form, _Sums())


class _Sums:
    """Blocks with a row for each layer, numbered on from one block to the next."""

    def __init__(self) -> None:
        self.blocks: list[Any] = []
        self.length = 0
        self._rows: dict[Any, dict[frozenset[int], list[int]]] = {}

    def add(self, block: Any, leaves: list[Leaf], rows: Sequence[Sequence[int]]) -> None:
        """`rows` says where in `block` each leaf's layers are, in the order of its array."""
        for leaf, own in zip(leaves, rows, strict=True):
            if LEFT_OUT not in own:
                cuts = self._rows.setdefault((leaf.path, leaf.split), {})
                cuts[frozenset(leaf.layer_axes)] = [self.length + row for row in own]
        self.blocks.append(block)
        self.length += len(jax.tree.leaves(block)[0])

    def find(self, leaf: Leaf, slot: Slot) -> list[tuple[int, int]]:
        """The rows that make up the leaf, each with its group. Empty if it has yet to be summed."""
        cuts = self._rows.get((leaf.path, leaf.split), {})
        if rows := cuts.get(frozenset(leaf.layer_axes)):
            return list(zip(rows, slot.groups, strict=True))
        if cuts and len(set(slot.groups)) == 1:  # Then any layers will do.
            return [(row, slot.groups[0]) for row in next(iter(cuts.values()))]
        return []


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _pool(blocks: list[Any], groups: tuple[int, ...], count: int, form: Form) -> Norm:
    rows = jax.tree.map(lambda *xs: jnp.concatenate(xs), *blocks)
    return form.norm(by_group(rows, groups, count, form.pool))


@jax.jit
def _divide(norm: Norm, scale: jax.Array) -> Norm:
    quotient = Norm(norm.mantissa * (1 / scale).astype(norm.mantissa.dtype), norm.magnitude)
    # A scale below 1 can take finite elements out of range.
    lost = (scale < 1) & (quotient.value > float(jnp.finfo(jnp.float32).max))
    return quotient._replace(mantissa=jnp.where(lost, jnp.inf, quotient.mantissa))
