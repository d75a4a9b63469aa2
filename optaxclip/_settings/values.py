"""From the keys and values of a config to the arguments of a function."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optaxclip._tree import checks
from optaxclip._tree.grouping import Preset

_MOST_VALUES, _MOST_LEVELS = 100_000, 32
_NULL = ("none", "null")
_VERBATIM = ("name", "specs", "weight_by")
_WORDS = ("mode", "layout", "nonfinite", "reduce", "interpolate_type")
_FLAGS = ("include_current", "allow_growth", "relative", "quiet", "staircase", "monitor", "journal")
_ZERO_IS_OFF = ("skip_above", "skip_ratio", "skip_sigma", "spike_ratio", "max_change")
_SWITCH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_PATTERNS = ("per", "stacked", "include", "exclude", "query", "key")
_SCHEDULES = {
    name.removesuffix("_schedule"): function
    for name, function in inspect.getmembers(optax.schedules, inspect.isfunction)
    if not name.startswith("inject")
}


def word(value: Any) -> str:
    return str(value).strip().lower().replace("-", "_")


def is_off(value: Any) -> bool:
    return isinstance(value, str | bool | None) and word(value) in (*_NULL, "off", "false")


def switch(value: Any, key: str) -> bool:
    if (on := (_SWITCH | {"1": True, "0": False}).get(word(value))) is None and not is_off(value):
        raise ValueError(f"`{key}` must be true or false, got {value!r}.")
    return bool(on)


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def is_schedule(value: Any) -> bool:
    """A dict of limits may have a pattern "schedule" too, but not with a name for its value."""
    named = (x for key, x in value.items() if word(key) == "schedule") if is_mapping(value) else ()
    return any(isinstance(x, str) and not is_number(x) and word(x) not in _NULL for x in named)


def is_mapping(value: Any) -> bool:
    return hasattr(value, "items")


def bounded(config: Any, argument: str = "config") -> Any:
    """Refuses what would hang or overflow the stack, as a few YAML aliases can."""
    pending, seen = [(config, argument, 0)], 0
    while pending:
        value, key, level = pending.pop()
        seen += 1
        if seen > _MOST_VALUES or level > _MOST_LEVELS:
            raise ValueError(
                f"`{key}` is too large or holds itself. With its aliases expanded, a config may "
                f"have {_MOST_VALUES:,} values and {_MOST_LEVELS} levels."
            )
        if is_mapping(value):
            pending += [(x, key if level else name, level + 1) for name, x in value.items()]
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
            pending += [(x, key, level + 1) for x in value]
    return config


def keys(config: Any, argument: str) -> dict[str, Any]:
    """A copy of a mapping, with its keys in one spelling."""
    options: dict[str, Any] = {}
    for key, value in config.items():
        if word(key) in options:
            raise ValueError(f"`{argument}` gives {word(key)!r} twice. Remove one spelling.")
        options[word(key)] = checks.plain(value)
    return options


def call(
    function: Callable[..., Any], options: Mapping[str, Any], title: str, also: Sequence[str] = ()
) -> Any:
    """`function(**options)`, each read for its key. An error lists the keys in `also` too."""
    parameters = inspect.signature(function).parameters
    valid = ", ".join(dict.fromkeys([*parameters, *also]))
    for key in options:
        if key not in parameters:
            raise ValueError(f"Unknown key {key!r} for the {title}. Valid keys: {valid}.")
    arguments = read(function, options)
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ValueError(f"The {title} needs the key {key!r}. Valid keys: {valid}.")
    return function(**arguments)


def read(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A blank value stands for the default, unless None has a meaning there."""
    hints = typing.get_type_hints(function)
    nullable = {key for key in options if type(None) in typing.get_args(hints.get(key))}
    arguments = {key: _argument(key, value, key in nullable) for key, value in options.items()}
    return {key: value for key, value in arguments.items() if value is not None or key in nullable}


def _argument(key: str, value: Any, nullable: bool) -> Any:
    text = word(value) if isinstance(value, str) else ""
    if key in _VERBATIM and not (key == "weight_by" and text in _NULL):
        return value
    if text in _NULL:
        return None
    if key in _WORDS or (text == "auto" and key in ("max_change", "brake", "recurring")):
        return text or value
    if key in _FLAGS:
        return _SWITCH.get(text, value)
    if key in ("brake", "rewind") and text in _SWITCH:
        return _SWITCH[text]
    if key == "per" and text.upper() in Preset.__members__:
        return Preset[text.upper()]
    if key in _PATTERNS and not (key == "stacked" and is_mapping(value)):
        return value
    if key == "boundaries_and_scales" and is_mapping(value):
        return {number(step, key): number(scale, key) for step, scale in value.items()}
    if nullable and is_off(value):
        return None
    value = number(value, key)
    return None if key in _ZERO_IS_OFF and type(value) in (int, float) and value == 0 else value


def number(value: Any, key: str) -> Any:
    """`value` with each string in it read as a number, and each named schedule built."""
    if is_schedule(value):
        return _schedule(keys(value, key), key)
    if is_mapping(value):
        return {str(k) if isinstance(k, int) else k: number(v, key) for k, v in value.items()}
    if isinstance(value, int) and abs(value) > checks.LARGEST_COUNT:
        value = str(value)  # JAX takes it only as a float.
    if not isinstance(value, str):
        return [number(v, key) for v in value] if isinstance(value, Sequence) else value
    if word(value) in _NULL:
        return None
    if not is_number(value):
        raise ValueError(f"`{key}` must be a number such as 0.5, 1e-3 or inf; got {value!r}.")
    return float(value)


def _schedule(options: dict[str, Any], key: str) -> Any:
    given = options.pop("schedule")
    if (name := word(given).removesuffix("_schedule")) not in _SCHEDULES:
        raise ValueError(
            f"`{key}` names the unknown schedule {given!r}. Use one of: {', '.join(_SCHEDULES)}."
        )
    title = f"schedule {name} of `{key}`"
    schedule = call(_SCHEDULES[name], options, title)
    with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
        ends = [schedule(step) for step in (0, checks.LARGEST_COUNT // 2)]
    if any(not checks.is_traced(x) and np.isnan(x).any() for x in ends):
        raise ValueError(f"The {title} starts or ends at NaN. Check its arguments: {options}.")
    return schedule
