"""Carrying a run over to an optimizer whose clipping has changed.

Both states are read as plain nested keys, so that a checkpoint restored without a target, or
through `nnx.state`, looks like the state that was saved. Clippers and guards are lifted out of
each, and what remains must agree.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._base.paths import abridge, children, natural_order
from optaxclip._inspect.kinds import KINDS
from optaxclip._step.accumulate import AccumulateState

_ACCUMULATOR = KINDS[AccumulateState]
# Hyperparameters that show optax.inject_hyperparams to be around a clipper.
_CLIPPER_ARGUMENTS = {
    *("max_norm", "max_value", "max_delta", "max_ratio"),
    *("threshold", "clipping", "percentile"),
}


@dataclasses.dataclass
class _Node:
    """An array, with its position among the state's leaves, or a record of named fields.

    A field holds a list of nodes, because chains and other sequences are spliced flat.
    """

    where: str
    value: Any
    position: int | None = None
    fields: dict[str, list["_Node"]] = dataclasses.field(default_factory=dict)
    indices: tuple[str, ...] = ()  # Its place in the sequences that were spliced.

    def read(self, field: str) -> Any:
        return self.fields[field][0].value


def upgrade_state(old_state: Any, new_state: Any) -> Any:
    """Resumes a run with a clipper added, changed or removed. Neither argument is modified.

    A clipper or guard keeps its old state if its name, groups, shapes and partition label are
    unchanged. Otherwise it starts afresh, and so does a schedule of its limit. Everything else,
    such as Adam's moments and counts, is carried over exactly.

    Args:
        old_state: The optimizer state of the run, or what Orbax or Flax restores of it without a
            target.
        new_state: `new_tx.init(params)`. The result has its structure, dtypes and shardings.

    Raises:
        ValueError: If the two differ in more than clipping, skipping and accumulation, or if a
            partly accumulated gradient would be lost.

    Examples:
        >>> params = jnp.ones(2)
        >>> old_tx = optax.adam(1e-3)
        >>> updates, old_state = old_tx.update(params, old_tx.init(params))
        >>> new_tx = optax.chain(oc.zclip(), optax.adam(1e-3))
        >>> print(optax.tree.get(oc.upgrade_state(old_state, new_tx.init(params)), "count"))
        1
    """
    old_lifted: dict[Any, list[_Node]] = {}
    new_lifted: dict[Any, list[_Node]] = {}
    old = _read(old_state, "old_state", itertools.count(), old_lifted)
    new = _read(new_state, "new_state", itertools.count(), new_lifted)
    pairs = list(_pair(old, new, "new_state"))
    for (place, identity), olds in old_lifted.items():
        news = new_lifted.get((place, identity), [])
        if identity is _ACCUMULATOR:
            pairs += _pair_windows(olds, news)
        elif len(olds) == len(news):
            pairs += _pair(olds, news, "new_state")

    leaves, structure = jax.tree.flatten(new_state)
    for source, target in pairs:
        assert target.position is not None
        leaves[target.position] = _convert(source, target)
    return jax.tree.unflatten(structure, leaves)


def _read(tree: Any, where: str, counter: Iterator[int], lifted: dict[Any, Any]) -> list[_Node]:
    level = children(tree)
    if level and not level[0][0]:
        return [_Node(where, tree, next(counter))]
    fields = {}
    for path, child in level:
        key = "/".join(path)
        if nodes := _read(child, f"{where}/{key}", counter, lifted):
            fields[key] = nodes
    fields = {key: fields[key] for key in sorted(fields, key=natural_order)}
    if all(key.isdigit() for key in fields) or list(fields) == ["value"]:  # A sequence or a box.
        return [
            dataclasses.replace(node, indices=(key,) * key.isdigit() + node.indices)
            for key, nodes in fields.items()
            for node in nodes
        ]

    node = _Node(where, tree, fields=fields)
    kind = next((kind for kind in KINDS.values() if kind.marker in fields), None)
    if not kind and not _is_injected_clipper(node):
        return [node]
    inner = fields.pop(kind.wraps, []) if kind and kind.wraps else []
    # Its place is what stays when chains and wrappers change: the labels of a partition, say.
    place = tuple(key for key in where.split("/") if not key.isdigit() and not _wraps(key))
    names = int(np.ravel(node.read("signature"))[0]) if "signature" in fields else None
    identity = kind if kind is _ACCUMULATOR else (names, _outline(node))
    lifted.setdefault((place, identity), []).append(node)
    return inner


def _wraps(field: str) -> bool:
    """Optax and Flax keep one state within another in a field such as `inner_state`."""
    return "state" in field


def _is_injected_clipper(node: _Node) -> bool:
    names = {name for record in node.fields.get("hyperparams", ()) for name in record.fields}
    return "inner_state" not in node.fields and bool(names & _CLIPPER_ARGUMENTS)


def _outline(node: _Node) -> Any:
    if not node.fields:
        return np.shape(node.value)
    return tuple((key, tuple(map(_outline, nodes))) for key, nodes in node.fields.items())


def _mismatch(problem: str) -> ValueError:
    return ValueError(
        f"Cannot tell what belongs where: {problem}. Apart from clipping, `old_state` and "
        "`new_state` must come from the same optimizer and the same parameters."
    )


def _pair(
    old: list[_Node], new: list[_Node], where: str, in_params: bool = False
) -> Iterator[tuple[_Node, _Node]]:
    """Pairs up arrays. A link may move within a chain, but not a parameter within a list."""
    if len(old) != len(new) or (in_params and [n.indices for n in old] != [n.indices for n in new]):
        olds, news = (abridge([n.where for n in nodes]) or "nothing" for nodes in (old, new))
        raise _mismatch(f"at {where}, there is [{olds}] to fill [{news}]")
    for source, target in zip(old, new, strict=True):
        types = {type(n.value).__name__ for n in (source, target) if hasattr(n.value, "_fields")}
        fields = source.fields.keys() | target.fields.keys()
        if _ACCUMULATOR.marker in fields:  # Ours and Optax's each have a field the other lacks.
            fields = source.fields.keys() & target.fields.keys()
        elif len(types) > 1 or bool(source.fields) != bool(target.fields):
            names = [type(node.value).__name__ for node in (source, target)]
            raise _mismatch(f"{source.where} is a {names[0]} but {target.where} is a {names[1]}")
        if not fields:
            yield source, target
        in_optimizer = bool(in_params or types or source.indices or target.indices)
        for key in sorted(fields):
            below = source.fields.get(key, []), target.fields.get(key, [])
            yield from _pair(*below, f"{target.where}/{key}", in_optimizer and not _wraps(key))


def _pair_windows(olds: list[_Node], news: list[_Node]) -> Iterator[tuple[_Node, _Node]]:
    """An open window moves whole or not at all. Of a closed one, only the count matters."""
    placed = len(olds) == len(news)
    for old, new in zip(olds, news if placed else [None] * len(olds), strict=True):
        is_open = np.any(old.read("mini_step"))
        # optax.MultiSteps, which has no `acc_loss`, wants zeros in a closed window.
        if new and _contents(old) == _contents(new) and (is_open or "acc_loss" in new.fields):
            yield from _pair([old], [new], "new_state")
        elif is_open:
            raise ValueError(
                "`old_state` holds a partly accumulated gradient, and `new_state` has no place "
                "for it, or has another `weight_by` or `exclude`. Upgrade a state that was saved "
                "right after an optimizer step or a `flush`."
            )
        elif new:
            yield from _pair(old.fields["gradient_step"], new.fields["gradient_step"], "new_state")


def _contents(window: _Node) -> Any:
    return "acc_weight" in window.fields, list(map(_outline, window.fields.get("acc_grads", [])))


def _convert(source: _Node, target: _Node) -> Any:
    value, like = source.value, target.value
    if np.shape(value) != np.shape(like):
        raise _mismatch(
            f"{source.where} has shape {np.shape(value)} but {target.where} has {np.shape(like)}"
        )
    if not isinstance(like, jax.Array):
        return value
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) and value.dtype == like.dtype:
        return value
    dtype = getattr(value, "dtype", like.dtype)
    with jax.numpy_dtype_promotion("standard"):
        if dtype != like.dtype and jnp.promote_types(dtype, like.dtype) != like.dtype:
            raise _mismatch(f"{source.where} is {dtype}, which {like.dtype} cannot hold exactly")
    # A copy, so that donating the result leaves `old_state` whole.
    copy = jnp.array(value, like.dtype)
    return jax.device_put(copy, like.sharding) if like.committed else copy
