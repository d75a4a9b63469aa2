"""An optimizer state as plain nested keys, with its clippers and guards lifted out.

A checkpoint that was restored without a target, or through `nnx.state`, then looks like the state
that was saved.
"""

import dataclasses
import inspect
import itertools
from typing import Any

import jax
import numpy as np
import optax

from optaxclip._clip import clip_state
from optaxclip._clip.windows import Window
from optaxclip._methods.adagc import AdaGCState
from optaxclip._methods.signal import SignalState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._methods.zclip import ZClipState
from optaxclip._report.host_log import with_logging
from optaxclip._settings.by_name import ALGORITHMS
from optaxclip._step.assemble import stabilize, with_clipping
from optaxclip._step.cap import TighteningState
from optaxclip._step.monitor import CALL_NUMBERS, monitor
from optaxclip._step.state import StepState, encode_names
from optaxclip._step.wrappers import brake, skip_bad_steps
from optaxclip._stored.kinds import ACCUMULATOR, KINDS, is_injector
from optaxclip._tree.paths import children, natural_order

_STAGES = StepState._fields  # In the order in which a chain would hold them.
_OTHERS: list[Any] = [brake, monitor, skip_bad_steps, stabilize, with_clipping, with_logging]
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
    return _read(state, name, 0, lifted), lifted


def _read(tree: Any, where: str, start: int, lifted: Lifted) -> list[Node]:
    """`start` is the position of the tree's first leaf."""
    level = {"/".join(path): child for path, child in children(tree)}
    if "" in level:
        return [Node(where, tree, start)]
    sizes = (len(jax.tree.leaves(child)) for child in level.values())
    starts = dict(zip(level, itertools.accumulate(sizes, initial=start), strict=False))
    is_step = level.keys() <= set(_STAGES) and bool(level.keys() & {"guard_state", "brake_state"})
    fields, before = {}, sum(map(len, lifted.values()))
    for key in sorted(level, key=_STAGES.index if is_step else natural_order):
        if nodes := _read(level[key], f"{where}/{key}", starts[key], lifted):
            fields[key] = nodes

    def lift(node: Node, identity: Any) -> None:
        place = tuple(key for key in where.split("/") if not key.isdigit() and not wraps(key))
        lifted.setdefault((place, identity), []).append(node)

    if is_step:  # It is spliced as a chain is. Its names match nothing, and so never move.
        lift(Node(where, tree, fields={"stored_names": fields.pop("stored_names", [])}), object())
        fields = {str(_STAGES.index(key)): nodes for key, nodes in fields.items()}
    if all(key.isdigit() for key in fields) or list(fields) == ["value"]:  # A sequence or a box.
        return [
            dataclasses.replace(node, indices=(key,) * key.isdigit() + node.indices)
            for key, nodes in fields.items()
            for node in nodes
        ]

    node = Node(where, tree, fields=fields)
    kind = next((kind for kind in KINDS.values() if kind.marker in fields), None)
    holds_ours = sum(map(len, lifted.values())) > before
    if not kind and not (is_injector(level) and _is_for_clipping(node, holds_ours)):
        return [node]
    inner = fields.pop((kind.wraps or "") if kind else "inner_state", [])
    for record in fields.get("hyperparams", ()):  # The others stay if this one becomes "auto".
        if cap := record.fields.pop("max_change", None):
            lift(Node(where, tree, fields={"hyperparams": cap}), "max_change")
    lift(node, kind if kind is ACCUMULATOR else node.outline())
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


_OUR_HISTORIES = Window | AdaGCState | SignalState | TighteningState | UpdateRatioState | ZClipState


def is_outline(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def first_value(record: Node, field: str) -> Any:
    """What `init` puts in one field of a clipper, guard, monitor or accumulator, of whose state
    `jax.eval_shape` has given only the outline."""
    state = record.value
    if not hasattr(state, "_fields") or field.startswith("hyperparams"):
        raise _unknown(record)
    if field == "rule_state" and not isinstance(state.rule_state, _OUR_HISTORIES):
        raise _unknown(record)
    if field == "signature":
        return clip_state.checksum(*clip_state.signed_names(state))
    if field == "stored_names":
        return encode_names(state)
    if isinstance(state, optax.ApplyIfFiniteState):
        return field == "last_finite"
    return -1 if field in CALL_NUMBERS else 0


def _unknown(record: Node) -> ValueError:
    return ValueError(
        f"{record.where} starts afresh, but shapes do not tell how. Pass new_tx.init(params) "
        "itself, under jit if memory is short. In NNX, upgrade optimizer.opt_state."
    )
