"""Carrying a run over to an optimizer whose clipping has changed.

Clippers and guards are lifted out of both states, and what remains must agree.
"""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._adopt import nodes
from optaxclip._adopt.nodes import Node, first_value, is_outline, wraps
from optaxclip._stored.kinds import ACCUMULATOR, GUARD, revive
from optaxclip._stored.leaves import unflatten
from optaxclip._tree import checks, mesh
from optaxclip._tree.paths import abridge

# An old array, the new one that it replaces, and whether it does, which may be traced.
_Move = tuple[Node, Node, Any]
_COUNTS = {"gradient_step", "batches_seen", "dropped_batches", "consecutive_drops"}


def upgrade_state(old_state: Any, new_state: Any) -> Any:
    """Resumes a run from an earlier release, or with a clipper added, changed or removed.

    A clipper or guard keeps its old state if its name, groups, shapes and partition label are
    unchanged. Otherwise it starts afresh, and so does a schedule of its limit. Everything else,
    such as Adam's moments and counts, is carried over exactly. Neither argument is modified.

    Args:
        old_state: The optimizer state of the run, or what Orbax or Flax restores of it without a
            target. For `stabilize` and `with_clipping`, also a flat list of its leaves.
        new_state: `new_tx.init(params)`, or its shapes from `jax.eval_shape`. The result has its
            structure, dtypes and shardings. Under `jit`, both states may be traced.

    Raises:
        ValueError: If the two differ in more than clipping, skipping and accumulation, or if a
            partly accumulated gradient would be lost. Also if that cannot be told under `jit`, or
            if shapes lack values that only `init` knows, such as your own rule's.

    Examples:
        >>> params = jnp.ones(2)
        >>> old_tx = optax.adam(1e-3)
        >>> updates, old_state = old_tx.update(params, old_tx.init(params))
        >>> new_tx = optax.chain(oc.zclip(), optax.adam(1e-3))
        >>> print(optax.tree.get(oc.upgrade_state(old_state, new_tx.init(params)), "count"))
        1
    """
    if any(map(is_outline, jax.tree.leaves(old_state))):
        raise TypeError("`old_state` holds only shapes. Restore the checkpoint into it first.")
    old, old_lifted = nodes.read(revive(unflatten(old_state, new_state)), "old_state")
    new, new_lifted = nodes.read(new_state, "new_state")
    moves = _moves(old, new, True)
    for (place, identity), olds in old_lifted.items():
        match = _match_windows if identity is ACCUMULATOR else _match_names
        moves += itertools.chain(*match(olds, new_lifted.get((place, identity), [])))

    was, now = (any(x == "max_change" for _, x in side) for side in (old_lifted, new_lifted))
    if was and not now and any("hyperparams" in x[0].fields for x in new_lifted.values()):
        advice = 'is dropped, since "auto" is no hyperparameter. To keep it, pass max_change=0.005.'
        warnings.warn(f"The injected `max_change` {advice}", stacklevel=2)

    leaves, structure = jax.tree.flatten(new_state)
    filled = {target.position for _, target, when in moves if not checks.is_traced(when)}
    for record in itertools.chain(*new_lifted.values()):
        for field, held in record.fields.items():
            for x in itertools.chain(*map(Node.arrays, held)):
                if is_outline(x.value) and x.position not in filled:
                    start = x.value.dtype.type(first_value(record, field))
                    leaves[x.position] = _place(np.broadcast_to(start, x.value.shape), x.value)
    for source, target, when in moves:
        leaves[target.position] = _convert(source, target, leaves[target.position], when)
    return jax.tree.unflatten(structure, leaves)


def _mismatch(problem: str) -> ValueError:
    return ValueError(
        f"Cannot tell what belongs where: {problem}. Apart from clipping, `old_state` and "
        "`new_state` must come from the same optimizer and the same parameters."
    )


def _moves(old: list[Node], new: list[Node], when: Any) -> list[_Move]:
    wanted = checks.is_traced(when) or when
    return [(*pair, when) for pair in _pair(old, new, "new_state")] if wanted else []


def _pair(
    old: list[Node], new: list[Node], where: str, in_params: bool = False
) -> Iterator[tuple[Node, Node]]:
    """Pairs up arrays. A link may move within a chain, but not a parameter within a list."""
    links = all(type(node.value).__name__.endswith("State") for node in new)
    has_moved = in_params and not links and [n.indices for n in old] != [n.indices for n in new]
    if len(old) != len(new) or has_moved:
        olds, news = (abridge([n.where for n in side]) or "nothing" for side in (old, new))
        raise _mismatch(f"at {where}, there is [{olds}] to fill [{news}]")
    for source, target in zip(old, new, strict=True):
        types = {type(n.value).__name__ for n in (source, target) if hasattr(n.value, "_fields")}
        fields = source.fields.keys() | target.fields.keys()
        differ = len(types) > 1 and GUARD.marker not in fields  # A guard may join or leave a step.
        if ACCUMULATOR.marker in fields:  # Ours and Optax's each have a field the other lacks.
            fields = source.fields.keys() & target.fields.keys()
        elif differ or bool(source.fields) != bool(target.fields):
            names = [type(node.value).__name__ for node in (source, target)]
            raise _mismatch(f"{source.where} is a {names[0]} but {target.where} is a {names[1]}")
        if target.position >= 0:
            yield source, target
        in_optimizer = bool(in_params or types or source.indices or target.indices)
        for key in sorted(fields):
            below = source.fields.get(key, []), target.fields.get(key, [])
            yield from _pair(*below, f"{target.where}/{key}", in_optimizer and not wraps(key))


def _match_names(olds: list[Node], news: list[Node]) -> Iterator[list[_Move]]:
    """Those with one signature move in order, if there are as many of them on both sides."""
    old_names, new_names = (list(map(_signature, side)) for side in (olds, news))
    xp: Any = jnp if any(map(checks.is_traced, old_names + new_names)) else np
    before, after = (xp.array(names, np.uint32) for names in (old_names, new_names))
    for (i, old), (j, new) in itertools.product(enumerate(olds), enumerate(news)):
        was, now = before == before[i], after == before[i]
        in_turn = (was.sum() == now.sum()) & (was[:i].sum() == now[:j].sum())
        yield _moves([old], [new], now[j] & in_turn)


def _signature(node: Node) -> Any:
    if "signature" not in node.fields:
        return np.uint32(0)
    if is_outline(stored := node.read("signature")):
        return np.uint32(first_value(node, "signature"))
    return _at_hand(stored).ravel()[0].astype(np.uint32)


def _at_hand(value: Any) -> Any:
    """Under `jit`, JAX would trace even what is done to a constant."""
    return value if checks.is_traced(value) else np.asarray(value)


def _match_windows(olds: list[Node], news: list[Node]) -> Iterator[list[_Move]]:
    """An open window moves whole or not at all. Of a closed one, only the counts matter."""
    placed = len(olds) == len(news)
    for old, new in zip(olds, news if placed else [None] * len(olds), strict=True):
        is_open = _at_hand(old.read("mini_step")).any()
        if new:
            counts = _COUNTS.intersection(old.fields, new.fields)
            yield from (_moves(old.fields[x], new.fields[x], True) for x in counts)
        if new and _contents(old) == _contents(new):
            if ("acc_loss" in old.fields) != ("acc_loss" in new.fields):
                _warn_of_sums(old.read("mini_step"))
            # optax.MultiSteps, which has no `acc_loss`, wants zeros in a closed window.
            yield _moves([old], [new], "acc_loss" in new.fields or is_open)
        elif checks.is_traced(is_open) or is_open:
            traced = checks.is_traced(is_open)
            raise ValueError(
                f"`old_state` {'may hold' if traced else 'holds'} a partly accumulated gradient, "
                "and `new_state` has no place for it, or has another `weight_by` or `exclude`. "
                f"Upgrade{', outside jit,' * traced} a state that was saved right after an "
                "optimizer step or a `flush`."
            )


def _warn_of_sums(count: Any) -> None:
    if checks.is_traced(count) or (np.asarray(count) > 1).any():
        warnings.warn(
            "An open window moves between optax.MultiSteps and with_clipping as a mean, and no "
            "state says whether MultiSteps had use_grad_mean=False. If it had, the next step is "
            "wrong: upgrade a state that was saved right after an optimizer step.",
            stacklevel=4,
        )


def _contents(window: Node) -> Any:
    sums = window.fields.get("acc_grads", [])
    return "acc_weight" in window.fields, list(map(Node.outline, sums))


def _sharding(like: Any) -> Any:
    """Where an array or an outline belongs, or None if that is open."""
    if checks.is_traced(like) or not (is_outline(like) or like.committed):
        return None
    if isinstance(getattr(like.sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else like.sharding.spec
    return like.sharding


def _convert(source: Node, target: Node, like: Any, when: Any) -> Any:
    value = source.value
    if np.shape(value) != np.shape(like):
        raise _mismatch(
            f"{source.where} has shape {np.shape(value)} but {target.where} has {np.shape(like)}"
        )
    if not (isinstance(like, jax.Array) or is_outline(like)):
        return value
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) and value.dtype == like.dtype:
        return value
    dtype = getattr(value, "dtype", like.dtype)
    with jax.numpy_dtype_promotion("standard"):
        if dtype != like.dtype and jnp.promote_types(dtype, like.dtype) != like.dtype:
            raise _mismatch(f"{source.where} is {dtype}, which {like.dtype} cannot hold exactly")
    if checks.is_traced(when) or checks.is_traced(like):
        return jnp.where(when, mesh.sharded_like(jnp.asarray(value, like.dtype), like), like)
    return _place(value, like)


def _place(value: Any, like: Any) -> jax.Array:
    """A copy, so that donating it leaves `value` whole. The host sends each device its piece."""
    if (sharding := _sharding(like)) is None:
        return jnp.array(value, like.dtype)
    copy = (jnp if isinstance(value, jax.Array) else np).array(value, like.dtype)
    return jax.device_put(copy, sharding)
