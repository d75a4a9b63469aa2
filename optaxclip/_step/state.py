"""The one state of `with_clipping` and `stabilize`. Its fields are a stored format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import optax
from jax import lax

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.batch import StepInfo
from optaxclip._step.brake import BrakeState
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.journal import JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.snapshot import RewindState
from optaxclip._tree.floats import cast_like
from optaxclip._tree.paths import instances


class StepState(NamedTuple):
    """A field for each stage, which is None if that stage is off. No stage holds another."""

    accumulator_state: AccumulatorState | None
    guard_state: GuardState
    clip_state: optax.OptState
    opt_state: optax.OptState  # The wrapped optimizer's own. Only this field is public.
    brake_state: BrakeState | None
    cap_state: ClipState | None  # The cap is a clipper of the updates.
    rewind_state: RewindState | None
    monitor_state: MonitorState | None
    journal_state: JournalState | None
    last: StepInfo  # What happened at the latest call.
    stored_names: Any  # Of the stages and their groups, as bytes, since NNX saves only arrays.

    def with_info(self, **fields: Any) -> StepState:
        """With these fields of `last` set, as constants of the dtypes that it has."""
        olds = {field: getattr(self.last, field) for field in fields}
        return self._replace(last=self.last._replace(**cast_like(lax.stop_gradient(fields), olds)))


def encode_names(state: StepState) -> np.ndarray:
    text = json.dumps(list(_names(state)), separators=(",", ":"))
    return np.frombuffer(text.encode(), np.uint8)


def decode_names(stored: Any) -> dict[int, list[str]]:
    """By the `signature` of a state: its name, and then those of its groups."""
    text = np.reshape(stored, (-1, np.shape(stored)[-1]))[0].astype(np.uint8).tobytes()
    return {clip_state.checksum(*names): names for names in json.loads(text)}


def _names(tree: Any) -> Iterator[list[str]]:
    for node in instances(tree, ClipState | MonitorState | GuardState | SkipState):
        yield clip_state.signed_names(node)
        yield from _names(getattr(node, "inner_state", None))
