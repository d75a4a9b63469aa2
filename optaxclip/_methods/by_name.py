"""Building a clipper from what people write in YAML, JSON or flags."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import optax

from optaxclip._base import checks
from optaxclip._methods.adagc import adagc
from optaxclip._methods.agc import adaptive_grad_clip
from optaxclip._methods.autoclip import autoclip
from optaxclip._methods.block_rms import clip_by_block_rms
from optaxclip._methods.global_norm import clip_by_global_norm
from optaxclip._methods.leaf_norm import clip_by_leaf_norm
from optaxclip._methods.median import clip_by_median
from optaxclip._methods.per_example import clip_per_example
from optaxclip._methods.rolling_std import clip_by_rolling_std
from optaxclip._methods.subtree_norm import clip_by_subtree_norm
from optaxclip._methods.update_ratio import clip_by_update_ratio
from optaxclip._methods.value import clip, clip_by_value
from optaxclip._methods.zclip import zclip
from optaxclip._plan.grouping import Preset
from optaxclip._plan.limits import Limit


def _off() -> optax.GradientTransformationExtraArgs:
    return optax.with_extra_args_support(optax.identity())


_ALGORITHMS: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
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
}
_ALIASES = {function.__name__: name for name, function in _ALGORITHMS.items() if name != "none"}
_ALIASES |= {name.removesuffix("_norm"): name for name in _ALGORITHMS} | {"norm": "global_norm"}
_NOTHING = ("none", "null", "off", "false")
_WORDS = ("mode", "layout", "nonfinite", "reduce")
_PATTERNS = ("per", "stacked", "include", "exclude")


def build(config: Any, argument: str, specs: Any = None) -> optax.GradientTransformationExtraArgs:
    """The clipper that `from_config` describes. It gets `specs`, unless `config` has its own."""
    shared = {} if specs is None else {"specs": specs}
    for ours in _ALGORITHMS.values():  # Or it would pass for a schedule.
        if config is ours or config is getattr(optax, ours.__name__, ours):
            raise TypeError(f"`{argument}` is not yet a clipper. Call it: {ours.__name__}(...).")
    if not hasattr(config, "items"):
        if (
            config is None
            or config is False
            or (isinstance(config, str) and not _is_number(config))
        ):
            return _build(config, shared)
        return _from_lightning({"gradient_clip_val": config} | shared, argument)
    options: dict[str, Any] = {}
    for key, value in config.items():
        if _word(key) in options:
            raise ValueError(f"`{argument}` gives {_word(key)!r} twice. Remove one spelling.")
        options[_word(key)] = value
    options = shared | options
    if options.keys() & {"gradient_clip_val", "gradient_clip_algorithm"}:
        return _from_lightning(options, "gradient_clip_val")
    return _build(options.pop("algorithm", "global_norm"), options)


def _from_lightning(
    options: dict[str, Any], argument: str
) -> optax.GradientTransformationExtraArgs:
    limit = _number(options.pop("gradient_clip_val", None), argument)
    given = options.pop("gradient_clip_algorithm", None)
    algorithm = "norm" if _word(given) in _NOTHING else _word(getattr(given, "value", given))
    if algorithm not in ("norm", "value"):
        raise ValueError(f"`gradient_clip_algorithm` must be 'norm' or 'value', got {given!r}.")
    if clash := options.keys() & {"algorithm", "max_norm", "max_value"}:
        raise ValueError(f"`config` mixes Lightning's keys with {min(clash)!r}. Use one form.")
    Limit(limit, argument).require_single("give `algorithm` for anything more")
    clipper = _build(algorithm, {f"max_{algorithm}": limit, **options})
    return _off() if limit is None or (not checks.is_traced(limit) and limit == 0) else clipper


def _build(algorithm: Any, options: dict[str, Any]) -> optax.GradientTransformationExtraArgs:
    word = "none" if _word(algorithm) in _NOTHING else _word(algorithm)
    function = _ALGORITHMS.get(_ALIASES.get(word, word))
    if function is None:
        raise ValueError(
            f"Unknown `algorithm` {algorithm!r}. Use one of: {', '.join(_ALGORITHMS)}."
        )
    parameters = inspect.signature(function).parameters
    if function is _off:  # `algorithm=none` on a command line leaves a file's other keys behind.
        known = {key for f in _ALGORITHMS.values() for key in inspect.signature(f).parameters}
        options = {key: value for key, value in options.items() if key not in known}
    valid = ", ".join(["algorithm", *parameters])
    for key in options:
        if key not in parameters:
            raise ValueError(f"Unknown key {key!r} for the algorithm {word}. Valid keys: {valid}.")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in options:
            raise ValueError(f"The algorithm {word} needs the key {key!r}. Valid keys: {valid}.")
    return function(**{key: _argument(key, value) for key, value in options.items()})


def _argument(key: str, value: Any) -> Any:
    word = _word(value) if isinstance(value, str) else ""
    if key in ("name", "specs"):
        return value
    if key in _WORDS:
        return word or value
    if key in ("include_current", "allow_growth"):
        return {"true": True, "false": False}.get(word, value)
    if key == "per" and word.upper() in Preset.__members__:
        return Preset[word.upper()]
    if key in _PATTERNS and not (key == "stacked" and hasattr(value, "items")):
        if word in ("none", "null"):
            return None
        return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
    return _number(value, key)


def _word(value: Any) -> str:
    return str(value).strip().lower().replace("-", "_")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _number(value: Any, key: str) -> Any:
    """`value` with each string in it read as a number."""
    if hasattr(value, "items"):
        return {str(k) if isinstance(k, int) else k: _number(v, key) for k, v in value.items()}
    if not isinstance(value, str):
        return [_number(v, key) for v in value] if isinstance(value, Sequence) else value
    if _word(value) in ("none", "null"):
        return None
    if not _is_number(value):
        raise ValueError(f"`{key}` must be a number such as 0.5, 1e-3 or inf; got {value!r}.")
    return float(value)
