"""The names under which states are pickled, which never change, wherever the code goes."""

import sys
import types

from optaxclip._methods.adagc import AdaGCState
from optaxclip._methods.zclip import ZClipState
from optaxclip._step.snapshot import Snapshot
from optaxclip._stored.format_1 import AccumulateState
from optaxclip._stored.kinds import MARKED

# The module that a pickle names for each class. For all others, it is `_state`.
_MODULES = {
    "AccumulateState": "_accumulate",
    "AdaGCState": "_rules.adagc",
    "BrakeState": "_step.brake",
    "ClipByValueState": "_by_value",
    "JournalState": "_step.journal",
    "LoggingState": "_inspect.kinds",
    "MonitorState": "_methods.monitor",
    "QKClipState": "_methods.qk",
    "RewindState": "_step.rewind",
    "SkipState": "_skip",
    "SpamState": "_methods.spam",
    "UpdateRatioState": "_methods.update_ratio",
    "Window": "_window",
    "ZClipState": "_rules.zclip",
}


def register() -> None:
    """Call it once all the real modules are imported."""
    for state in (*MARKED, AdaGCState, Snapshot, ZClipState):
        if state.__module__.startswith("optaxclip."):
            state.__module__ = f"optaxclip.{_MODULES.get(state.__name__, '_state')}"
            setattr(_module(state.__module__), state.__name__, state)
    vars(_module("optaxclip._step.point"))["Point"] = Snapshot
    vars(_module("optaxclip._step.accumulate"))["WeightedState"] = AccumulateState


def _module(name: str) -> types.ModuleType:
    """The module of that name, which is made, with its parents, if it has no file."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]
