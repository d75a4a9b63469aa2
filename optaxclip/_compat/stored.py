"""What released states and pickles rely on: flags in sign bits, and the names of modules."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T", bound=type)

# Where a release had what is now elsewhere. A config that was pickled beside a state may hold any
# export, or what one returned.
_MOVED = {
    # 0.1.0
    "_agc": "adaptive_grad_clip",
    "_by_norm": "clip_by_block_rms clip_by_global_norm clip_by_leaf_norm clip_by_subtree_norm",
    "_by_value": "clip clip_by_value",
    "_config": "from_config",
    "_describe": "describe",
    "_engine": "Measurement Rule clip_by_rule",
    "_functions": "clip_backward clip_grad_norm clip_grad_value tree_norm",
    "_grouping": "Labels Preset labels",
    "_metrics": "metrics",
    "_patterns": "OptionalPattern optional",
    "_per_example": "clip_per_example",
    "_rules.adagc": "adagc",
    "_rules.autoclip": "autoclip",
    "_rules.rolling_std": "clip_by_rolling_std",
    "_rules.zclip": "zclip",
    "_selection": "Where where",
    "_skip": "skip_bad_steps",
    "_step": "unscale with_clipping",
    "_upgrade": "upgrade_state",
    # 0.2.0
    "_base.patterns": "optional",
    "_engine.rule": "Measurement Rule",
    "_inspect.describe": "describe",
    "_inspect.host_log": "with_logging",
    "_inspect.metrics": "metrics",
    "_inspect.report": "Report report",
    "_methods.autoclip": "autoclip",
    "_methods.block_rms": "clip_by_block_rms",
    "_methods.global_norm": "clip_by_global_norm",
    "_methods.leaf_norm": "clip_by_leaf_norm",
    "_methods.median": "clip_by_median",
    "_methods.monitor": "monitor",
    "_methods.rolling_std": "clip_by_rolling_std",
    "_methods.subtree_norm": "clip_by_subtree_norm",
    "_plan.grouping": "labels",
    "_plan.selection": "where",
    "_step.loss_scale": "unscale",
}
_PICKLED: dict[str, list[str]] = {module: names.split() for module, names in _MOVED.items()}
_CLASSES: dict[str, type] = {}


def pack(size: jax.Array, flag: jax.Array) -> jax.Array:
    """A number above zero, with a flag for which its released state has no field.

    New state has named fields instead.
    """
    return jnp.where(flag, -size, size)


def unpack(stored: Any) -> tuple[Any, Any]:
    """The size and the flag, from an array of JAX's or NumPy's."""
    return abs(stored), stored < 0


def pickled_in(module: str) -> Callable[[T], T]:
    """Gives a class one name in all pickles, old and new, wherever its code goes."""

    def pin(kind: T) -> T:
        kind.__module__ = f"optaxclip.{module}"
        _CLASSES[kind.__name__] = kind
        _PICKLED.setdefault(module, []).append(kind.__name__)
        return kind

    return pin


def restore_modules(exports: Mapping[str, Any]) -> None:
    """Makes each module that a pickle may name. Call it once all the real ones are imported."""
    known = {**exports, **_CLASSES}
    for module, names in _PICKLED.items():
        vars(_module(f"optaxclip.{module}")).update({name: known[name] for name in names})


def _module(name: str) -> types.ModuleType:
    """The module of that name, which is made, with its parents, if it has no file."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]
