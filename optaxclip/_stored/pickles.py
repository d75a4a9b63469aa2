"""The names under which states are pickled.

A pickle names each class with its module. These names never change, wherever the code goes.
"""

import sys
import types

from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._clip.windows import Window
from optaxclip._methods.adagc import AdaGCState
from optaxclip._methods.qk import QKClipState
from optaxclip._methods.spam import SpamState
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._methods.zclip import ZClipState
from optaxclip._step.accumulator import AccumulatorState
from optaxclip._step.brake import BrakeState
from optaxclip._step.guard import GuardState, SkipState
from optaxclip._step.info import StepInfo
from optaxclip._step.journal import JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._step.rewind_state import RewindState, Snapshot
from optaxclip._step.state import StepState
from optaxclip._step.wrappers import BrakedState
from optaxclip._stored.format_1 import AccumulateState, WeightedState
from optaxclip._stored.kinds import LoggingState

_MODULES: dict[str, list[type]] = {
    # A new class goes into this first one.
    "_state": [ClipState, StepState, StepInfo, GuardState, AccumulatorState, Snapshot, BrakedState],
    "_accumulate": [AccumulateState],
    "_by_value": [ClipByValueState],
    "_inspect.kinds": [LoggingState],
    "_methods.monitor": [MonitorState],
    "_methods.qk": [QKClipState],
    "_methods.spam": [SpamState],
    "_methods.update_ratio": [UpdateRatioState],
    "_rules.adagc": [AdaGCState],
    "_rules.zclip": [ZClipState],
    "_skip": [SkipState],
    "_step.accumulate": [WeightedState],
    "_step.brake": [BrakeState],
    "_step.journal": [JournalState],
    "_step.rewind": [RewindState],
    "_window": [Window],
}


def register() -> None:
    """Call it once all the real modules are imported."""
    for module, classes in _MODULES.items():
        for state in classes:
            state.__module__ = f"optaxclip.{module}"
            setattr(_module(state.__module__), state.__name__, state)
    vars(_module("optaxclip._step.point"))["Point"] = Snapshot  # Its name in format 1.


def _module(name: str) -> types.ModuleType:
    """The module of that name, which is made, with its parents, if it has no file."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]
