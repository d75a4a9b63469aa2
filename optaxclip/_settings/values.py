"""From the keys and values of a config to the arguments of a function."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from optaxclip._tree.checks import plain
from optaxclip._tree.grouping import Preset

_NULL = ("none", "null")
_VERBATIM = ("name", "specs", "weight_by")
_WORDS = ("mode", "layout", "nonfinite", "reduce", "interpolate_type")
_FLAGS = ("include_current", "allow_growth", "relative", "quiet", "staircase", "monitor")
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


def keys(config: Any, argument: str) -> dict[str, Any]:
    """A copy of a mapping, with its keys in one spelling."""
    options: dict[str, Any] = {}
    for key, value in config.items():
        if word(key) in options:
            raise ValueError(f"`{argument}` gives {word(key)!r} twice. Remove one spelling.")
        options[word(key)] = plain(value)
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
    arguments = {key: _argument(key, value) for key, value in options.items()}
    return {
        key: value
        for key, value in arguments.items()
        if value is not None or type(None) in typing.get_args(hints.get(key))
    }


def _argument(key: str, value: Any) -> Any:
    text = word(value) if isinstance(value, str) else ""
    if key in _VERBATIM and not (key == "weight_by" and text in _NULL):
        return value
    if text in _NULL:
        return None
    if key in _WORDS:
        return text or value
    if key in _FLAGS:
        return {"true": True, "false": False}.get(text, value)
    if key in ("brake", "rewind") and text in _SWITCH:
        return _SWITCH[text]
    if key == "per" and text.upper() in Preset.__members__:
        return Preset[text.upper()]
    if key in _PATTERNS and not (key == "stacked" and is_mapping(value)):
        return value
    if key == "boundaries_and_scales" and is_mapping(value):
        return {number(step, key): number(scale, key) for step, scale in value.items()}
    return number(value, key)


def number(value: Any, key: str) -> Any:
    """`value` with each string in it read as a number, and each named schedule built."""
    if is_schedule(value):
        return _schedule(keys(value, key), key)
    if is_mapping(value):
        return {str(k) if isinstance(k, int) else k: number(v, key) for k, v in value.items()}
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
    return call(_SCHEDULES[name], options, f"schedule {name} of `{key}`")
