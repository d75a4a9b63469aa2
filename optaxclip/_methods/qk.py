"""QK-clip: pairing each attention's query, key and logits, and scaling its heads down."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._clip.elementwise import counting
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, widen
from optaxclip._tree.grouping import Options, Patterns
from optaxclip._tree.leaves import Leaf, Stacked
from optaxclip._tree.limits import Limit, OneLimit
from optaxclip._tree.paths import Path, abridge, flatten, is_hole, nodes, show
from optaxclip._tree.patterns import Matcher, Pattern, some_patterns
from optaxclip._tree.plan import Plan


class QKClipState(NamedTuple):
    qk_steps: jax.Array


def qk_clip(
    threshold: OneLimit = 100.0,
    *,
    query: Patterns = "query",
    key: Patterns = "key",
    head_axis: int = -2,
    alpha: ArrayLike = 0.5,
    nope_dim: int | None = None,
    stacked: Stacked = None,
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales down the query and key weights of each head whose largest logit is above `threshold`.

    From Kimi K2, arXiv 2507.20534. It goes last in the chain, since it scales the weights as they
    are after the step. Heads that share a key all take the factor of the largest logit among them.
    It has no metrics.

    `update` needs `params` and `max_logits={attention's path: each head's largest softmax input}`,
    with the layers of a stack on leading axes. A logit that is not finite leaves its head alone.

    Args:
        threshold: The largest logit allowed.
        query: Patterns for the query projections, matched against paths without layer numbers. An
            attention is the nearest node that holds a query and a key.
        key: The same for the key projections.
        head_axis: The axis of heads in one layer's kernel: -2 for `(in, heads, dim)`, -1 for
            `(in, heads * dim)` and 0 for `(heads * dim, in)`.
        alpha: The query takes the factor to this power, and the key the rest.
        nope_dim: For latent attention, how many of a head's features are not rotary. The query's
            others take the whole factor, and the key's others, which are values, none.
        specs: Needed only if it splits the heads or the layers. `max_logits` still has them all.

    Examples:
        >>> params = {"attention": {"query": jnp.full((2, 1), 2.0), "key": jnp.full((2, 1), 2.0)}}
        >>> tx, logits = oc.qk_clip(100.0), {"attention": jnp.array([400.0, 50.0])}
        >>> zeros = optax.tree.zeros_like(params)
        >>> updates, state = tx.update(zeros, tx.init(params), params, max_logits=logits)
        >>> print(optax.apply_updates(params, updates)["attention"]["query"].ravel())
        [1. 2.]
    """
    limit = Limit(threshold, "threshold")
    limit.require_single("it is the same for every head")
    if not limit.is_scheduled:
        checks.ratio(threshold, "threshold")
    queries, keys = some_patterns(query, "query", "patterns"), some_patterns(key, "key", "patterns")
    axis = checks.integer(head_axis, "head_axis")
    checks.in_range(alpha, "alpha", 0, 1)
    plain = None if nope_dim is None else checks.integer(nope_dim, "nope_dim", 1)
    options = Options(stacked=stacked, specs=specs)

    def find(tree: Any) -> tuple[Plan, dict[Path, Attention]]:
        plan = options.plan(tree)
        return plan, _attentions(plan, queries, keys, axis)

    def apply(updates: Any, step: jax.Array | None, params: Any, extra: dict[str, Any]) -> Any:
        plan, found = find(updates)
        if not plan.groups:
            return updates
        logits = _pair_logits(found, extra.get("max_logits"))
        most, factors = as_float(limit.at(step)[0]).reshape(()), {}
        plan = plan.only(i for one in found.values() for i in (*one.query.axes, *one.key.axes))
        steps = plan.take(updates, measured=False)
        for path, one in found.items():
            heads, shared = _count_heads(path, one, logits[path], plain is not None)
            peak = lax.stop_gradient(jnp.where(jnp.isfinite(logits[path]), logits[path], 0))
            peak = mesh.pmax(mesh.replicated(peak), mesh.to_agree(peak, steps, plan.mesh_axes))
            peak = peak.reshape(*one.stack_shape, shared, heads // shared).max(-1)
            gamma = jnp.where(peak > most, most, 1) / jnp.where(peak > most, peak, 1)
            sides = (one.query, heads, alpha, 1), (one.key, shared, 1 - alpha, 0)
            for side, count, power, rest in sides:
                for position, at in side.axes.items():
                    leaf = plan.leaves[position]
                    powers = jnp.where(_is_plain(leaf, at, count, plain), as_float(power), rest)
                    factors[position] = _by_head(gamma, leaf, at) ** powers
        weights = plan.take_params(params, steps, measured=False)
        return plan.put(updates, list(map(_scaled, plan.chosen, steps, weights, factors.values())))

    return counting(find, apply, [limit], QKClipState)


def _by_head(gamma: jax.Array, leaf: Leaf, axis: int) -> jax.Array:
    """With the leaf's rank, and each key head's factor repeated over its stretch of `axis`."""
    axes, length = (*leaf.layer_axes, axis), leaf.shape[axis]
    spread = gamma[..., np.arange(length) * gamma.shape[-1] // length].transpose(np.argsort(axes))
    return lax.expand_dims(spread, [i for i in range(len(leaf.shape)) if i not in axes])


def _is_plain(leaf: Leaf, axis: int, heads: int, nope_dim: int | None) -> np.ndarray:
    """Which features are not rotary. They lie in blocks along the heads' `axis`, or on the last."""
    if nope_dim is None:
        return np.ones((1,) * len(leaf.shape), bool)
    along = axis if leaf.shape[axis] > heads else leaf.own_axes[-1]
    if nope_dim > (width := leaf.shape[along] // (heads if along == axis else 1)):
        raise ValueError(f"`nope_dim` is {nope_dim}, but a head of {show(leaf.path)} has {width}.")
    shape = [-1 if i == along else 1 for i in range(len(leaf.shape))]
    return (np.arange(leaf.shape[along]) % width < nope_dim).reshape(shape)


def _scaled(leaf: Leaf, update: jax.Array, weight: jax.Array, factor: jax.Array) -> jax.Array:
    split = tuple(() if n == 1 else leaf.split_at(i) for i, n in enumerate(factor.shape))
    u = widen(update)
    f = mesh.sharded_like(mesh.own_piece(factor, split).astype(u.dtype), u)
    scaled = f * u + (f - 1) * weight.astype(u.dtype)  # With the weight, `f * (weight + u)`.
    return jnp.where(f == 1, update, scaled.astype(update.dtype))


class Projection(NamedTuple):
    """The leaves of a query or a key."""

    axes: dict[int, int]  # Position in the plan's leaves -> its axis of heads.
    length: int  # Of that axis.
    flat: bool  # Whether that axis may hold the heads' features too.


class Attention(NamedTuple):
    query: Projection
    key: Projection
    stack_shape: tuple[int, ...]


def _attentions(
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


def _pair_logits(attentions: dict[Path, Attention], max_logits: Any) -> dict[Path, jax.Array]:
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


def _count_heads(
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
