"""Reading a trainer's config."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import optax

from optaxclip._adopt import whole_file
from optaxclip._methods.qk import qk_clip
from optaxclip._methods.update_ratio import clip_by_update_ratio
from optaxclip._settings import by_name, foreign, values
from optaxclip._step.assemble import stabilize, with_clipping
from optaxclip._step.monitor import monitor
from optaxclip._tree import checks

_AFTER_THE_OPTIMIZER = (clip_by_update_ratio, qk_clip)
_KEYS = by_name.METHOD_KEYS | foreign.KEYS | {"algorithm", "clipper"}
_KEYS |= {key for step in (with_clipping, stabilize) for key in step.__kwdefaults__ or ()}
_NAME_IT = f"pass framework= with one of: {', '.join(foreign.FRAMEWORKS)}."


def from_config(
    config: Any,
    optimizer: optax.GradientTransformation | None = None,
    *,
    framework: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Builds a clipper from a config, or with an optimizer, the whole step.

    Letter case is ignored, except in patterns and names, and numbers may be strings. A blank value
    means None where that has a meaning, and otherwise the default. The manual's page on configs
    lists the algorithms, the other frameworks' keys and the limits on size.

    Args:
        config: One of these. A mapping may be OmegaConf's or ml_collections'.

            - None, False, `"off"` or 0: no clipping.
            - A number: that limit on the global norm.
            - A mapping with `algorithm` (`"global_norm"` by default) and that method's arguments.
              A limit may be an Optax schedule: `{"schedule": "linear", "init_value": ...}`.
            - An algorithm's name alone, if it needs no arguments.
            - A mapping with another framework's keys for clipping and accumulation, where a limit
              that is absent, 0 or None is off.
            - With `framework`, the mapping of a whole file.
        optimizer: If given, the result is `with_clipping` around it, whose options the mapping may
            hold too, or `stabilize` for `algorithm: stabilize`. An `algorithm` that is named takes
            the keys that both have, such as `exclude`. To give each its own, nest the method's
            under the key `clipper`.
        framework: Whose file `config` is: `"huggingface"`, `"deepspeed"`, `"maxtext"`,
            `"lightning"`, `"composer"`, `"mmengine"` or `"keras"`. Its keys for clipping and
            accumulation are found where it keeps them. A limit that is absent, 0 or None means what
            it means there. A file that may inherit them, or that sets them elsewhere, is an error.

    Examples:
        >>> tx = oc.from_config({"algorithm": "ZClip", "warmup": "50", "max_norm": "inf"})
        >>> file = {"model_name_or_path": "gpt2", "gradient_accumulation_steps": 4}
        >>> tx = oc.from_config(file, optax.adamw(1e-3), framework="huggingface")  # Clips at 1.
    """
    if optimizer is not None:
        checks.transformation(optimizer, "optimizer")
    if framework is not None:
        return _build(whole_file.settings(config, framework), optimizer, named=False)
    keys = set(map(values.word, config)) if values.is_mapping(config) else set()
    try:
        tx = _build(by_name.settings(config, "config"), optimizer, named="algorithm" in keys)
    except Exception as error:  # OmegaConf raises its own, for any value that it cannot resolve.
        if len(keys - _KEYS) <= ("algorithm" in keys):  # Beside that, one stranger is a slip.
            raise
        raise ValueError(f"{error} If this is a trainer's whole file, {_NAME_IT}") from None
    if foreign.STEPS in keys and keys.isdisjoint({*foreign.OWNERS, *foreign.OUR_LIMITS}):
        warnings.warn(
            "`config` gives no limit, so nothing is clipped, though Hugging Face, DeepSpeed and "
            f"MaxText would clip at 1. Give a limit, which may be null, or {_NAME_IT}",
            stacklevel=2,
        )
    return tx


def _build(
    options: dict[str, Any], optimizer: optax.GradientTransformation | None, *, named: bool
) -> optax.GradientTransformationExtraArgs:
    """If the user `named` the algorithm, it takes the keys that it shares with the step."""
    if optimizer is None:
        return by_name.build(options)
    if values.word(options.get("algorithm")) == "stabilize":
        step = _take_options(options, stabilize)
        _refuse(options.keys() - {"algorithm"}, "for the algorithm stabilize", stabilize)
        return stabilize(optimizer, **step)

    shared = inspect.signature(by_name.method(options)).parameters if named else ()
    own = {key: options.pop(key) for key in shared if key in options and key != "specs"}
    step = _take_options(options, with_clipping)
    if "clipper" in options:
        nested = options.pop("clipper")
        _refuse(options.keys() | own.keys(), "beside 'clipper'", with_clipping)
        options = by_name.settings(nested, "clipper")
    options = (options | own) or {"algorithm": "off"}
    clipper = by_name.build(options, step.get("specs"), _keywords(with_clipping))
    if by_name.method(options) in _AFTER_THE_OPTIMIZER:
        return with_clipping(optax.chain(optimizer, clipper), None, **step)
    return with_clipping(optimizer, clipper, **step)


def _keywords(function: Callable[..., Any]) -> list[str]:
    return list(function.__kwdefaults__ or ())


def _take_options(options: dict[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """Moves the options that `function` has out of `options`."""
    taken = {key: options.pop(key) for key in _keywords(function) if key in options}
    if values.is_mapping(watch := taken.get("monitor")):
        given = {"specs": taken.get("specs")} | values.keys(watch, "monitor")
        taken["monitor"] = values.call(monitor, given, "monitor")
    return values.read(function, taken)


def _refuse(keys: set[str], place: str, function: Callable[..., Any]) -> None:
    if keys:
        valid = ", ".join(_keywords(function))
        raise ValueError(f"Unknown key {min(keys)!r} {place}. Valid keys: {valid}.")
