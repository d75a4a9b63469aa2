"""The module paths of release 0.1, which pickles name. Importing this file restores them."""

import sys
import types
from typing import Any

from optaxclip._adopt import config, upgrade
from optaxclip._base import patterns
from optaxclip._engine import clip_state, counting, rule, windows
from optaxclip._inspect import describe, metrics
from optaxclip._methods import (
    adagc,
    agc,
    autoclip,
    block_rms,
    by_rule,
    functions,
    global_norm,
    leaf_norm,
    per_example,
    rolling_std,
    subtree_norm,
    value,
    zclip,
)
from optaxclip._plan import grouping, selection
from optaxclip._step import accumulate, assemble, guard, judge, loss_scale

_STATES: dict[str, type] = {
    "_state": clip_state.ClipState,
    "_by_value": counting.ClipByValueState,
    "_skip": judge.SkipState,
    "_accumulate": accumulate.AccumulateState,
    "_window": windows.Window,
    "_rules.adagc": adagc.AdaGCState,
    "_rules.zclip": zclip.ZClipState,
}
# A config that was pickled beside a state may hold any export, or what one returned.
_EXPORTS: dict[str, list[Any]] = {
    "_agc": [agc.adaptive_grad_clip],
    "_by_norm": [
        block_rms.clip_by_block_rms,
        global_norm.clip_by_global_norm,
        leaf_norm.clip_by_leaf_norm,
        subtree_norm.clip_by_subtree_norm,
    ],
    "_by_value": [value.clip, value.clip_by_value],
    "_config": [config.from_config],
    "_describe": [describe.describe],
    "_engine": [rule.Measurement, rule.Rule, by_rule.clip_by_rule],
    "_functions": [
        functions.clip_backward,
        functions.clip_grad_norm,
        functions.clip_grad_value,
        functions.tree_norm,
    ],
    "_grouping": [grouping.Labels, grouping.Preset, grouping.labels],
    "_metrics": [metrics.metrics],
    "_patterns": [patterns.OptionalPattern, patterns.optional],
    "_per_example": [per_example.clip_per_example],
    "_rules.adagc": [adagc.adagc],
    "_rules.autoclip": [autoclip.autoclip],
    "_rules.rolling_std": [rolling_std.clip_by_rolling_std],
    "_rules.zclip": [zclip.zclip],
    "_selection": [selection.Where, selection.where],
    "_skip": [guard.skip_bad_steps],
    "_step": [loss_scale.unscale, assemble.with_clipping],
    "_upgrade": [upgrade.upgrade_state],
}


def _module(name: str) -> types.ModuleType:
    """The module of that name, which is made, with its parents, if it has no file."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]


for path, members in _EXPORTS.items():
    vars(_module(f"optaxclip.{path}")).update({member.__name__: member for member in members})
for path, state in _STATES.items():
    # New pickles take the old path too, so that a state has one stored name wherever its code goes.
    state.__module__ = f"optaxclip.{path}"
    setattr(_module(state.__module__), state.__name__, state)
