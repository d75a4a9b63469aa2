"""What `init` would have put in a state of which `jax.eval_shape` has given only the outline."""

from typing import Any

import jax
import optax

from optaxclip._adopt.nodes import Node
from optaxclip._engine import clip_state
from optaxclip._engine.windows import Window
from optaxclip._methods import monitor
from optaxclip._methods.adagc import AdaGCState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._methods.zclip import ZClipState

_OUR_HISTORIES = Window | AdaGCState | UpdateRatioState | ZClipState


def is_outline(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def first_value(record: Node, field: str) -> int:
    """Of all the arrays in one field of a clipper, guard, monitor or accumulator."""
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
    return -1 if field in monitor.CALL_NUMBERS else 0


def _unknown(record: Node) -> ValueError:
    return ValueError(
        f"{record.where} starts afresh, but an outline does not tell how. Pass new_tx.init(params) "
        "itself, under jit if memory is short. In NNX, upgrade optimizer.opt_state."
    )
