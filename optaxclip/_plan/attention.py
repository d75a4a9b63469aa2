"""Finding each attention's query and key, their heads, and the logits that belong to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._base.dtypes import as_float
from optaxclip._base.paths import Path, abridge, flatten, is_hole, nodes, show
from optaxclip._base.patterns import Matcher, Pattern
from optaxclip._plan.leaves import Leaf
from optaxclip._plan.plan import Plan


class Projection(NamedTuple):
    """The leaves of a query or a key."""

    axes: dict[int, int]  # Position in the plan's leaves -> its axis of heads.
    length: int  # Of that axis.
    flat: bool  # Whether that axis may hold the heads' features too.


class Attention(NamedTuple):
    query: Projection
    key: Projection
    stack_shape: tuple[int, ...]


def find(
    plan: Plan, query: Sequence[Pattern], key: Sequence[Pattern], head_axis: int
) -> dict[Path, Attention]:
    """An attention is the nearest node above a query that has a key beneath it, and the reverse."""
    queries, keys = _matches(plan, query, "query"), _matches(plan, key, "key")
    if both := queries.keys() & keys.keys():
        raise ValueError(
            f"`query` and `key` both match {show(plan.leaves[min(both)].path)}. They must be "
            "separate leaves, so split a fused projection."
        )
    members: dict[Path, tuple[list[int], list[int]]] = {}
    for side, (own, other) in enumerate([(queries, keys), (keys, queries)]):
        holders = {above for node in other.values() for above in nodes(node)} | {()}
        for position, node in own.items():
            path = max(holders.intersection(nodes(node)), key=len)
            members.setdefault(path, ([], []))[side].append(position)

    found = {}
    for path, sides in members.items():
        leaves = [plan.leaves[position] for side in sides for position in side]
        if not all(sides):
            has, lacks = ("query", "key") if sides[0] else ("key", "query")
            raise ValueError(
                f"`{has}` matches {show(leaves[0].path)}, which has no {lacks} beside it. Narrow "
                f'the pattern, as in "attention/{has}".'
            )
        if len({leaf.stack_shape for leaf in leaves}) > 1:
            raise ValueError(f"`stacked` must cut the query and the key of {show(path)} alike.")
        projections = [_projection({i: plan.leaves[i] for i in x}, head_axis) for x in sides]
        found[path] = Attention(projections[0], projections[1], leaves[0].stack_shape)
    return found


def _matches(plan: Plan, patterns: Sequence[Pattern], argument: str) -> dict[int, Path]:
    """For each float leaf under a match, by position, the node that matched."""
    matcher = Matcher(patterns, argument, [leaf.path for leaf in plan.leaves])
    found = [matcher.matches(leaf.path) for leaf in plan.leaves]
    if plan.groups:
        matcher.require_all_matched()
    return {i: plan.leaves[i].path[: found[i][0][0]] for i in plan.groups if found[i]}


def _projection(leaves: dict[int, Leaf], head_axis: int) -> Projection:
    rank = max(len(leaf.own_axes) for leaf in leaves.values())
    axis = head_axis - rank if 0 < head_axis < rank else head_axis  # A bias lacks the inputs' axis.
    fits = all(-len(x.own_axes) <= axis < len(x.own_axes) for x in leaves.values())
    lengths = {leaf.layer_shape[axis] for leaf in leaves.values()} if fits else set()
    if len(lengths) != 1:
        shapes = abridge([f"{show(leaf.path)} {leaf.layer_shape}" for leaf in leaves.values()])
        raise ValueError(
            f"`head_axis` {head_axis} is not one axis of heads in {shapes}. It is -2 for "
            "(in, heads, dim), -1 for (in, heads * dim) and 0 for (heads * dim, in). Name scanned "
            "layers in `stacked`."
        )
    axes = {position: leaf.own_axes[axis] for position, leaf in leaves.items()}
    return Projection(axes, lengths.pop(), rank < 3 or axis == -1)


def pair_logits(attentions: dict[Path, Attention], max_logits: Any) -> dict[Path, jax.Array]:
    """A path may leave out its first keys, and may go on below its attention, as `sow`'s do."""
    by_ending: dict[Path, list[Path]] = {}
    for path in attentions:
        for start in range(max(len(path), 1)):
            by_ending.setdefault(path[start:], []).append(path)
    known = f"The attentions are: {abridge(list(map(show, attentions)))}."
    paired = {}
    for given, value in flatten(max_logits, lambda x: is_hole(x) or _is_numbers(x)):
        if is_hole(value):
            continue
        path = tuple(key for key in given if key not in ("", "_root"))
        ending = max(by_ending.keys() & nodes(path), key=len, default=path)
        owners = [ending] if ending in attentions else by_ending.get(ending, [])
        if len(owners) != 1 or owners[0] in paired:
            raise ValueError(
                f"`max_logits` has {show(given)}, which is not the path of one attention, or names "
                f"one twice. {known}"
            )
        paired[owners[0]] = as_float(value)
    if missing := [show(path) for path in attentions if path not in paired]:
        raise ValueError(
            f"`max_logits` has nothing for {abridge(missing)}. Call update(updates, state, params, "
            "max_logits={attention's path: each head's largest logit})."
        )
    return paired


def _is_numbers(node: Any) -> bool:
    """A list of numbers, or of such lists, which stands for an array."""
    return type(node) is list and all(_is_numbers(x) or (jnp.isscalar(x)) for x in node)


def count_heads(
    path: Path, attention: Attention, logits: jax.Array, latent: bool
) -> tuple[int, int]:
    """How many heads the query has, and how many the key."""
    query, key, layers = attention
    heads = logits.shape[-1] if logits.ndim else 0
    block = query.length // max(heads, 1) if query.flat else 1
    if logits.shape[:-1] == layers and 0 < heads * block == query.length:
        # A latent key's block holds values too, and so tells nothing of the number of heads.
        key_block = key.length // heads if latent and block > 1 else block
        if key_block and key.length and key.length % key_block == 0:
            shared = key.length // key_block
            if heads % shared == 0:
                return heads, shared
    wanted = ", ".join([*map(str, layers), "heads"])
    raise ValueError(
        f"`max_logits` has shape {np.shape(logits)} for {show(path)}, where `head_axis` has length "
        f"{query.length} in the query and {key.length} in the key. Give shape ({wanted}) with the "
        "query's heads, or correct `head_axis` or `stacked`."
    )
