"""Gradient clipping for JAX, as composable Optax transformations."""

from optaxclip import plot as plot
from optaxclip._agc import adaptive_grad_clip
from optaxclip._by_norm import (
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_by_subtree_norm,
)
from optaxclip._by_value import clip, clip_by_value
from optaxclip._config import from_config
from optaxclip._describe import describe
from optaxclip._engine import Measurement, Rule, clip_by_rule
from optaxclip._functions import clip_backward, clip_grad_norm, clip_grad_value, tree_norm
from optaxclip._grouping import GLOBAL, LEAF, UNIT, labels
from optaxclip._metrics import metrics
from optaxclip._patterns import optional
from optaxclip._per_example import clip_per_example
from optaxclip._rules.adagc import adagc
from optaxclip._rules.autoclip import autoclip
from optaxclip._rules.rolling_std import clip_by_rolling_std
from optaxclip._rules.zclip import zclip
from optaxclip._selection import where
from optaxclip._skip import skip_bad_steps
from optaxclip._step import unscale, with_clipping
from optaxclip._upgrade import upgrade_state

__all__ = [
    "GLOBAL",
    "LEAF",
    "UNIT",
    "Measurement",
    "Rule",
    "adagc",
    "adaptive_grad_clip",
    "autoclip",
    "clip",
    "clip_backward",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_rolling_std",
    "clip_by_rule",
    "clip_by_subtree_norm",
    "clip_by_value",
    "clip_grad_norm",
    "clip_grad_value",
    "clip_per_example",
    "describe",
    "from_config",
    "labels",
    "metrics",
    "optional",
    "skip_bad_steps",
    "tree_norm",
    "unscale",
    "upgrade_state",
    "where",
    "with_clipping",
    "zclip",
]
