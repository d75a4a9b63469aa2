"""An optimizer state as plain nested keys, with its clippers and guards lifted out.

A checkpoint that was restored without a target, or through `nnx.state`, then looks like the state
that was saved.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.windows import Window
from optaxclip._methods.adagc import AdaGCState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._methods.zclip import ZClipState
from optaxclip._report.host_log import with_logging
from optaxclip._report.readings import KINDS
from optaxclip._settings.by_name import ALGORITHMS
from optaxclip._step.accumulate import AccumulateState
from optaxclip._step.assemble import with_clipping
from optaxclip._step.guard import skip_bad_steps
from optaxclip._step.monitor import CALL_NUMBERS, monitor
from optaxclip._step.stabilize import stabilize
from optaxclip._tree.paths import children, natural_order

ACCUMULATOR = KINDS[AccumulateState]
_OTHERS: list[Any] = [monitor, skip_bad_steps, stabilize, with_clipping, with_logging]
_OUR_ARGUMENTS = [set(inspect.signature(f).parameters) for f in (*ALGORITHMS.values(), *_OTHERS)]
_LIMITS = {"max_norm", "max_value", "max_delta", "max_ratio", "threshold", "clipping", "percentile"}
_ALSO_OPTIMIZERS = {"eps", "decay", "alpha"}


@dataclasses.dataclass
class Node:
    """An array, with its position among the state's leaves, or a record of named fields.

    A field holds a list of nodes, because chains and other sequences are spliced flat.
    """

    where: str
    value: Any
    position: int = -1
    fields: dict[str, list["Node"]] = dataclasses.field(default_factory=dict)
    indices: tuple[str, ...] = ()  # Its place in the sequences that were spliced.

    def read(self, field: str) -> Any:
        return self.fields[field][0].value

    def arrays(self) -> list["Node"]:
        below = [x for nodes in self.fields.values() for node in nodes for x in node.arrays()]
        return below if self.position < 0 else [self]

    def outline(self) -> Any:
        if not self.fields:
            return np.shape(self.value)
        return tuple((key, tuple(map(Node.outline, nodes))) for key, nodes in self.fields.items())


# By place, and by outline or as `ACCUMULATOR`. A place is what stays when chains and wrappers
# change: the labels of a partition, say.
Lifted = dict[tuple[tuple[str, ...], Any], list[Node]]


def read(state: Any, name: str) -> tuple[list[Node], Lifted]:
    """What remains of `state`, and what was lifted out."""
    lifted: Lifted = {}
    return _read(state, name, itertools.count(), lifted), lifted


def _read(tree: Any, where: str, counter: Iterator[int], lifted: Lifted) -> list[Node]:
    level = children(tree)
    if level and not level[0][0]:
        return [Node(where, tree, next(counter))]
    fields, before = {}, sum(map(len, lifted.values()))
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

    node = Node(where, tree, fields=fields)
    kind = next((kind for kind in KINDS.values() if kind.marker in fields), None)
    injects = ("hyperparams",) in dict(level)
    if not kind and not (
        injects and _is_for_clipping(node, sum(map(len, lifted.values())) > before)
    ):
        return [node]
    inner = fields.pop((kind.wraps or "") if kind else "inner_state", [])
    place = tuple(key for key in where.split("/") if not key.isdigit() and not wraps(key))
    lifted.setdefault((place, kind if kind is ACCUMULATOR else node.outline()), []).append(node)
    return inner


def wraps(field: str) -> bool:
    """Optax and Flax keep one state within another in a field such as `inner_state`."""
    return "state" in field


def _is_for_clipping(node: Node, holds_ours: bool) -> bool:
    """Whether `optax.inject_hyperparams` is around a clipper or a step, and not an optimizer."""
    names = {name for record in node.fields.get("hyperparams", ()) for name in record.fields}
    if "inner_state" not in node.fields and names & _LIMITS:
        return True
    fits = any(names <= arguments for arguments in _OUR_ARGUMENTS)
    return holds_ours and fits and not (names and names <= _ALSO_OPTIMIZERS)


_OUR_HISTORIES = Window | AdaGCState | UpdateRatioState | ZClipState


def is_outline(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def first_value(record: Node, field: str) -> int:
    """What `init` puts in one field of a clipper, guard, monitor or accumulator, of whose state
    `jax.eval_shape` has given only the outline."""
    state = record.value
    if not hasattr(state, "_fields") or field.startswith("hyperparams"):
        raise _unknown(record)
    if field == "rule_state" and not isinstance(state.rule_state, _OUR_HISTORIES):
        raise _unknown(record)
    if field == "signature":
        groups = (clip_state.group_names(state) or [""]) if "groups" in state._fields else []
        return clip_state.checksum(clip_state.stored_name(state.prefix), *groups)
    if isinstance(state, optax.ApplyIfFiniteState):
        return field == "last_finite"
    return -1 if field in CALL_NUMBERS else 0


def _unknown(record: Node) -> ValueError:
    return ValueError(
        f"{record.where} starts afresh, but shapes do not tell how. Pass new_tx.init(params) "
        "itself, under jit if memory is short. In NNX, upgrade optimizer.opt_state."
    )
