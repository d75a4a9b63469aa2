"""Finding a method by its name, and building it from a config."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import optax

from optaxclip._methods.adagc import adagc
from optaxclip._methods.agc import adaptive_grad_clip
from optaxclip._methods.fixed import (
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_by_subtree_norm,
)
from optaxclip._methods.median import clip_by_median
from optaxclip._methods.per_example import clip_per_example
from optaxclip._methods.qk import qk_clip
from optaxclip._methods.spam import spam_clip
from optaxclip._methods.spectral import soft_spectral_clip
from optaxclip._methods.update_ratio import clip_by_update_ratio
from optaxclip._methods.value import clip, clip_by_value
from optaxclip._methods.windowed import autoclip, clip_by_rolling_std
from optaxclip._methods.zclip import zclip
from optaxclip._settings import foreign, values


def _off() -> optax.GradientTransformationExtraArgs:
    return optax.with_extra_args_support(optax.identity())


ALGORITHMS: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
    "none": _off,
    "global_norm": clip_by_global_norm,
    "subtree_norm": clip_by_subtree_norm,
    "leaf_norm": clip_by_leaf_norm,
    "block_rms": clip_by_block_rms,
    "value": clip_by_value,
    "clip": clip,
    "agc": adaptive_grad_clip,
    "autoclip": autoclip,
    "zclip": zclip,
    "adagc": adagc,
    "rolling_std": clip_by_rolling_std,
    "median": clip_by_median,
    "update_ratio": clip_by_update_ratio,
    "per_example": clip_per_example,
    "spam": spam_clip,
    "soft_spectral": soft_spectral_clip,
    "qk": qk_clip,
}
_ALIASES = {function.__name__: name for name, function in ALGORITHMS.items() if name != "none"}
_ALIASES |= {name.removesuffix("_norm"): name for name in ALGORITHMS} | {"norm": "global_norm"}
METHOD_KEYS = {key for f in ALGORITHMS.values() for key in inspect.signature(f).parameters}
_STEP_KEYS = {"brake", "typical_loss", "rewind", "accumulate", "weight_by", "monitor", "clipper"}
_STEP_KEYS |= {"skip_above", "skip_ratio", "skip_sigma"}
_WHOLE_STEP = "Build the whole step with oc.from_config(config, optimizer)."


def settings(config: Any, argument: str) -> dict[str, Any]:
    """Any config as a mapping with this package's keys."""
    for ours in ALGORITHMS.values():  # Or it would pass for a schedule.
        if config is ours or config is getattr(optax, ours.__name__, ours):
            raise TypeError(f"`{argument}` is not yet a clipper. Call it: {ours.__name__}(...).")
    values.bounded(config, argument)
    if values.is_mapping(config) and not values.is_schedule(config):
        return foreign.translate(values.keys(config, argument))
    if isinstance(config, str) and not values.is_number(config) and not values.is_off(config):
        return {"algorithm": config}
    limit = foreign.limit_or_none(config, argument)
    return {"algorithm": "off"} if limit is None else {"max_norm": limit}


def method(options: dict[str, Any]) -> Callable[..., optax.GradientTransformationExtraArgs]:
    algorithm = options.get("algorithm", "global_norm")
    word = "none" if values.is_off(algorithm) else values.word(algorithm)
    if word == "stabilize":
        raise ValueError(f"The algorithm stabilize wraps an optimizer. {_WHOLE_STEP}")
    if (function := ALGORITHMS.get(_ALIASES.get(word, word))) is None:
        raise ValueError(
            f"Unknown `algorithm` {algorithm!r}. Use one of: {', '.join(ALGORITHMS)}, stabilize."
        )
    return function


def build(
    options: dict[str, Any], specs: Any = None, also: Sequence[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """The clipper that `settings` describe. It gets `specs`, unless they have their own."""
    function, blank = method(options), options.get("algorithm", "") is None
    parameters = inspect.signature(function).parameters
    options = {"specs": specs} | {key: options[key] for key in options if key != "algorithm"}
    if function is _off:  # `algorithm=none` on a command line leaves a file's other keys behind.
        unused = [x for x in options if x in METHOD_KEYS - {"specs"} and options[x] is not None]
        if blank and unused:
            warnings.warn(
                f"`algorithm` is blank, so nothing is clipped and {unused[0]!r} is unused. Name "
                'an algorithm, or write "off" if that is meant.',
                stacklevel=3,
            )
        options = {key: value for key, value in options.items() if key not in METHOD_KEYS}
    for key in options:
        if key in _STEP_KEYS and key not in parameters:
            spelt = "Accumulation" if key == "accumulate" else f"The key {key!r}"
            raise ValueError(f"{spelt} belongs to the step, and not to a clipper. {_WHOLE_STEP}")
    title = f"algorithm {next(name for name, f in ALGORITHMS.items() if f is function)}"
    return values.call(function, options, title, ["algorithm", *also])
