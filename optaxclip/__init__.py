"""Gradient clipping for JAX, as composable Optax transformations.

Start with `stabilize(optimizer)`, which needs no limit, and `report(opt_state)`.
Elsewhere, a limit (`max_norm`, `threshold`, `clipping`, `max_ratio`, `max_value`) is a number, an
Optax schedule, a `{pattern: limit}` dict, an array, or None for no limit.

Shared options:
    max_norm: The largest norm. A number, a schedule, a `{pattern: limit}` dict, or None to measure.
    per: Which leaves are measured together. A pattern such as `"flows_*"` or a list of them, a
        `{name: patterns}` dict, `oc.GLOBAL`, `oc.LEAF` or `oc.labels(...)`.
    ord: The p of the norm: None (2), a positive number or `"inf"`.
    stacked: The nodes whose leaves hold scanned layers. Patterns, or a `{pattern: axis}` dict.
    include: Only these leaves count. A pattern, a compiled regex, a boolean mask, `oc.where(...)`,
        or a list of these.
    exclude: Leaves to leave alone, in the same forms. It beats `include`.
    nonfinite: What a group becomes if it holds a NaN or Inf, or its limit is NaN. `"propagate"`
        makes it all NaN, for a later guard to see, and `"zero"` zeroes it.
    specs: Inside `shard_map` or `pmap`, the `PartitionSpec`s that say how the leaves are split.
    name: The prefix of its keys in `oc.metrics`.
"""

from optaxclip import plot as plot
from optaxclip._adopt.config import from_config
from optaxclip._adopt.upgrade import upgrade_state
from optaxclip._clip.rule import Measurement, Rule
from optaxclip._methods.adagc import adagc
from optaxclip._methods.agc import adaptive_grad_clip
from optaxclip._methods.by_rule import clip_by_rule
from optaxclip._methods.fixed import (
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_by_subtree_norm,
)
from optaxclip._methods.functions import clip_backward, clip_grad_norm, clip_grad_value, tree_norm
from optaxclip._methods.median import clip_by_median
from optaxclip._methods.per_example import clip_per_example
from optaxclip._methods.qk import qk_clip
from optaxclip._methods.spam import spam_clip
from optaxclip._methods.spectral import soft_spectral_clip
from optaxclip._methods.stable_adamw import stable_adamw
from optaxclip._methods.update_ratio import clip_by_update_ratio
from optaxclip._methods.value import clip, clip_by_value
from optaxclip._methods.windowed import autoclip, clip_by_rolling_std
from optaxclip._methods.zclip import zclip
from optaxclip._report.describe import describe
from optaxclip._report.host_log import with_logging
from optaxclip._report.metrics import metrics
from optaxclip._report.report import Report, report
from optaxclip._settings import docstrings as _docstrings
from optaxclip._step.assemble import stabilize, with_clipping
from optaxclip._step.loss_scale import unscale
from optaxclip._step.monitor import monitor
from optaxclip._step.skipped import unless_skipped
from optaxclip._step.wrappers import brake, skip_bad_steps
from optaxclip._stored import pickles as _pickles
from optaxclip._tree.grouping import GLOBAL, LEAF, UNIT, labels
from optaxclip._tree.patterns import optional
from optaxclip._tree.selection import where

__version__ = "0.4.0"

__all__ = [
    "GLOBAL",
    "LEAF",
    "UNIT",
    "Measurement",
    "Report",
    "Rule",
    "adagc",
    "adaptive_grad_clip",
    "autoclip",
    "brake",
    "clip",
    "clip_backward",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_median",
    "clip_by_rolling_std",
    "clip_by_rule",
    "clip_by_subtree_norm",
    "clip_by_update_ratio",
    "clip_by_value",
    "clip_grad_norm",
    "clip_grad_value",
    "clip_per_example",
    "describe",
    "from_config",
    "labels",
    "metrics",
    "monitor",
    "optional",
    "qk_clip",
    "report",
    "skip_bad_steps",
    "soft_spectral_clip",
    "spam_clip",
    "stabilize",
    "stable_adamw",
    "tree_norm",
    "unless_skipped",
    "unscale",
    "upgrade_state",
    "where",
    "with_clipping",
    "with_logging",
    "zclip",
]

_pickles.register()

_docstrings.share(
    {name: globals()[name] for name in __all__ if name.islower()},
    __doc__,
    like={"stabilize": with_clipping, "clip": clip_by_value, "clip_grad_value": clip_by_value},
)
