"""What is clipped with what in one tree, and the way between that tree and its leaves."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._tree import mesh
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.paths import flatten, is_hole, show

LEFT_OUT = -1  # The group of a layer that has none.
WHOLE = ""  # The name of the global group.
LOOKAHEAD = (
    "`params` holds the fast and the slow weights of optax.lookahead, but the gradients are of one "
    "copy. Put lookahead outside: optax.lookahead(oc.with_clipping(optimizer, clipper), ...)."
)


@dataclasses.dataclass(frozen=True)
class Plan:
    names: tuple[str, ...]  # In natural order. With nothing selected, just `WHOLE`.
    leaves: list[Leaf]  # Every entry of the tree.
    groups: dict[int, tuple[int, ...]]  # Position in `leaves` -> the group of each layer.
    has_specs: bool

    @property
    def chosen(self) -> list[Leaf]:
        return [self.leaves[position] for position in self.groups]

    def only(self, positions: Iterable[int]) -> "Plan":
        """The plan that has these leaves, whole, as its one group."""
        groups = {position: (0,) * len(self.leaves[position].layers) for position in positions}
        return Plan((WHOLE,), self.leaves, groups, self.has_specs)

    def by_layer(self, like: "Plan") -> "Plan":
        """This plan's leaves, cut into layers as `like` has them, with a group for each layer."""
        numbers = itertools.count()
        groups = {i: tuple(next(numbers) for _ in like.leaves[i].layers) for i in self.groups}
        names = tuple(map(str, range(next(numbers)))) or (WHOLE,)
        return Plan(names, like.leaves, groups, self.has_specs)

    @functools.cached_property
    def left_out(self) -> "Plan":
        """The plan of the float and complex leaves that this one does not select."""
        floats = (i for i, leaf in enumerate(self.leaves) if leaf.dtype is not None)
        return self.only(position for position in floats if position not in self.groups)

    @functools.cached_property
    def mesh_axes(self) -> mesh.Axes:
        return mesh.union(axes for leaf in self.chosen for axes in leaf.split)

    def sizes(self) -> np.ndarray:
        """The number of elements in each group."""
        sizes = np.zeros(len(self.names) + 1, np.int64)
        for leaf, groups in zip(self.chosen, self.groups.values(), strict=True):
            size = math.prod(leaf.layer_shape) * mesh.shards(
                mesh.union(leaf.split[len(leaf.shape) :])
            )
            np.add.at(sizes, list(groups), size)
        return sizes[:LEFT_OUT]

    def take(self, tree: Any, *, measured: bool = True) -> list[jax.Array]:
        """The selected leaves of the tree that the plan was made for."""
        values = jax.tree.leaves(tree, is_hole)
        if measured and not self.has_specs:
            for position in self.groups:
                mesh.require_invariant(self.leaves[position].path, values[position])
        return [mesh.not_reduced(jnp.asarray(values[position])) for position in self.groups]

    def put(self, tree: Any, new: Sequence[Any]) -> Any:
        """`tree` with its selected leaves replaced."""
        values, structure = jax.tree.flatten(tree, is_hole)
        for position, value in zip(self.groups, new, strict=True):
            values[position] = mesh.reduced_like(value, values[position])
        return jax.tree.unflatten(structure, values)

    def copy(self, source: Any, target: Any) -> Any:
        """`target` with its selected leaves replaced by those of `source`."""
        return self.put(target, self.take(source, measured=False))

    def only_selected(self, tree: Any) -> Any:
        """`tree` with None in place of the float and complex leaves that are not selected."""
        return self.left_out.put(tree, [None] * len(self.left_out.groups))

    def take_params(
        self, params: Any, grads: Sequence[jax.Array], *, measured: bool = True
    ) -> list[jax.Array]:
        """The parameters that belong to the selected gradients."""
        if params is None:
            raise ValueError(
                "`params` is missing. AGC, clip_by_update_ratio, qk_clip, stable_adamw, a relative "
                "monitor and a rule that reads `param_norm` all need the weights. Call "
                "update(grads, state, params)."
            )
        given = dict(flatten(params))
        fix = "Pass the tree that the gradients were taken of."
        known = {leaf.path for leaf in self.leaves}
        if isinstance(params, optax.LookaheadParams) and known.isdisjoint(given):
            raise ValueError(LOOKAHEAD)
        for path in given:
            if path not in known and not is_hole(given[path]):
                raise ValueError(f"`params` has {show(path)}, but the gradients do not. {fix}")
        for leaf, grad in zip(self.chosen, grads, strict=True):
            value: Any = given.get(leaf.path)
            if is_hole(value) or np.shape(value) != grad.shape:
                found = "missing" if is_hole(value) else f"of shape {np.shape(value)}"
                raise ValueError(
                    f"In `params`, {show(leaf.path)} is {found}, but its gradient has shape "
                    f"{grad.shape}. {fix}"
                )
            if measured and not self.has_specs:
                mesh.require_invariant(leaf.path, value)
        return [mesh.not_reduced(jnp.asarray(given[leaf.path])) for leaf in self.chosen]
