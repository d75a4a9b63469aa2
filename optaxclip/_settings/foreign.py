"""Other frameworks' keys, where a limit of 0 or null is off."""

from typing import Any, NamedTuple

from optaxclip._settings.values import is_off, number, word
from optaxclip._tree import checks
from optaxclip._tree.limits import Limit

_LIMIT_OF = {"norm": "max_norm", "leaf_norm": "max_norm", "value": "max_value", "agc": "clipping"}
_NORM_OR_VALUE = {"norm": "norm", "value": "value"}


class _Key(NamedTuple):
    owner: str
    algorithm: str = "norm"
    chooser: str = ""  # A key that may choose the algorithm,
    choices: dict[str, str] | None = None  # with these words.


_LIMITS = {
    "gradient_clip_val": _Key("Lightning", "norm", "gradient_clip_algorithm", _NORM_OR_VALUE),
    "max_grad_norm": _Key("Hugging Face"),
    "gradient_clipping": _Key("DeepSpeed"),
    "gradient_clipping_threshold": _Key("MaxText"),
    "clipping_threshold": _Key(
        "Composer", "norm", "clipping_type", _NORM_OR_VALUE | {"adaptive": "agc"}
    ),
    "max_norm": _Key("mmengine"),
    "clip_value": _Key("mmengine", "value"),
    "global_clipnorm": _Key("Keras"),
    "clipnorm": _Key("Keras", "leaf_norm"),
    "clipvalue": _Key("Keras", "value"),
}
_ACCUMULATE = ("gradient_accumulation_steps", "accumulate_grad_batches")
_MMENGINE = {"type", "norm_type", "clip_value"}  # Without one of these, `max_norm` is our own.


def translate(options: dict[str, Any]) -> dict[str, Any]:
    """`options` in this package's keys."""
    options = dict(options)
    _accumulation(options)
    if is_mmengine := not _MMENGINE.isdisjoint(options):
        _mmengine(options)
    found = {
        key: _pop_limit(options, key, spelling)
        for key, spelling in _LIMITS.items()
        if (key in options or spelling.chooser in options) and (key != "max_norm" or is_mmengine)
    }
    on = {key: found[key] for key in found if found[key][1] is not None}
    if len(on) > 1:
        raise ValueError(f"`config` gives two limits, {' and '.join(on)}. Keep one of them.")
    own = options.keys() & {"algorithm", "max_norm", "max_value", "clipping", "clipper"}
    for key, (algorithm, limit) in on.items():
        if own:
            raise ValueError(
                f"`config` mixes {_LIMITS[key].owner}'s keys with {min(own)!r}. Use one form."
            )
        return {"algorithm": algorithm, _LIMIT_OF[algorithm]: limit, **options}
    return {"algorithm": "off", **options} if found and not own else options


def limit_or_none(value: Any, argument: str) -> Any:
    """One checked limit, or None if it is off."""
    limit = None if is_off(value) else number(value, argument)
    Limit(limit, argument).require_single("give `algorithm` for anything more")
    return None if limit is None or (not checks.is_traced(limit) and limit == 0) else limit


def _pop_limit(options: dict[str, Any], key: str, spelling: _Key) -> tuple[str, Any]:
    chosen = _choice(options.pop(spelling.chooser, None), spelling.chooser, spelling.choices or {})
    if chosen and key not in options and spelling.owner != "Lightning":  # Whose default is off.
        raise ValueError(f"`{spelling.chooser}` needs the key {key!r} beside it.")
    return chosen or spelling.algorithm, limit_or_none(options.pop(key, None), key)


def _choice(given: Any, key: str, choices: dict[str, str]) -> str | None:
    if is_off(given):
        return None
    if (chosen := word(getattr(given, "value", given))) not in choices:  # It may be an enum.
        raise ValueError(f"`{key}` must be {' or '.join(map(repr, choices))}, got {given!r}.")
    return choices[chosen]


def _mmengine(options: dict[str, Any]) -> None:
    """Its `type` must agree with the limit that is given, and so adds nothing."""
    kind = _choice(options.pop("type", None), "type", _NORM_OR_VALUE)
    if kind and (needed := {"norm": "max_norm", "value": "clip_value"}[kind]) not in options:
        raise ValueError(f"`type` {kind!r} needs the key {needed!r} beside it.")
    if not is_off(order := options.pop("norm_type", None)):
        if "ord" in options:
            raise ValueError("`config` gives both 'norm_type' and 'ord'. Keep one of them.")
        options["ord"] = order


def _accumulation(options: dict[str, Any]) -> None:
    """One micro-batch for each step is no accumulation, and so needs no optimizer."""
    for key in _ACCUMULATE:
        given = options.pop(key, None)
        count = 1 if is_off(given) else number(given, key)
        if callable(count) or checks.integer(count, key, 0) > 1:
            if options.get("accumulate") is not None:
                raise ValueError(f"`config` sets the accumulation twice. Remove {key!r}.")
            options["accumulate"] = count
