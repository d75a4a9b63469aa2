"""Other frameworks' keys, and what their values mean there."""

import warnings
from typing import Any, NamedTuple

from optaxclip._settings.values import is_off, number, word
from optaxclip._tree import checks
from optaxclip._tree.limits import Limit


class Framework(NamedTuple):
    title: str
    limits: dict[str, str]  # The keys that hold a limit, and what each clips by.
    accumulation: str = ""
    chooser: str = ""  # A key that may choose another algorithm.
    default: float | None = None  # The limit of a file that gives none.
    zero_is_off: bool = True  # If so, a negative limit is too.
    around: tuple[str, ...] = ()  # The sections that may hold the rest, outermost first.
    section: str = ""  # In these, the one about clipping.


STEPS = "gradient_accumulation_steps"
FRAMEWORKS = {
    "huggingface": Framework("Hugging Face", {"max_grad_norm": "norm"}, STEPS, default=1.0),
    "deepspeed": Framework("DeepSpeed", {"gradient_clipping": "norm"}, STEPS, default=1.0),
    "maxtext": Framework("MaxText", {"gradient_clipping_threshold": "norm"}, STEPS, default=1.0),
    "lightning": Framework(
        "Lightning",
        {"gradient_clip_val": "norm"},
        "accumulate_grad_batches",
        chooser="gradient_clip_algorithm",
        around=("fit", "trainer"),
    ),
    "composer": Framework(  # It splits a batch within the step, so it has nothing to accumulate.
        "Composer",
        {"clipping_threshold": "norm"},
        chooser="clipping_type",
        zero_is_off=False,
        around=("parameters", "algorithms"),
        section="gradient_clipping",
    ),
    "mmengine": Framework(
        "mmengine",
        {"max_norm": "norm", "clip_value": "value"},
        "accumulative_counts",
        zero_is_off=False,
        around=("optim_wrapper",),
        section="clip_grad",
    ),
    "keras": Framework(
        "Keras",
        {"global_clipnorm": "norm", "clipnorm": "leaf_norm", "clipvalue": "value"},
        STEPS,
        around=("compile_config", "optimizer", "config", "inner_optimizer", "config"),
    ),
}
OWNERS = {key: framework for framework in FRAMEWORKS.values() for key in framework.limits}
ACCUMULATION = sorted({framework.accumulation for framework in FRAMEWORKS.values()} - {""})
MMENGINE = {"type", "norm_type", "clip_value"}  # Without one of these, `max_norm` is our own.
KEYS = {*OWNERS, *ACCUMULATION, *MMENGINE, *(x.chooser for x in FRAMEWORKS.values())} - {""}
OUR_LIMITS = {"algorithm", "max_norm", "max_value", "clipping", "clipper"}
DEEPSPEED_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_FILLED_IN = {"gradient_clipping", STEPS, *DEEPSPEED_SIZES}
_LIMIT_OF = {"norm": "max_norm", "leaf_norm": "max_norm", "value": "max_value", "agc": "clipping"}
_NORM_OR_VALUE = {"norm": "norm", "value": "value"}


def translate(options: dict[str, Any], *, exact: bool = False) -> dict[str, Any]:
    """`options` in this package's keys. A limit of 0 is off, or if `exact`, as its owner has it."""
    options = dict(options)
    _accumulation(options)
    if is_mmengine := not MMENGINE.isdisjoint(options):
        _mmengine(options)
    found = {
        key: (_pop_algorithm(options, key), _pop_limit(options, key, exact))
        for key, owner in OWNERS.items()
        if (key in options or owner.chooser in options) and (key != "max_norm" or is_mmengine)
    }
    on = {key: found[key] for key in found if found[key][1] is not None}
    if len(on) > 1:
        raise ValueError(
            f"`config` gives two limits, {' and '.join(sorted(on))}. Keep one of them."
        )
    own = options.keys() & OUR_LIMITS
    for key, (algorithm, limit) in on.items():
        if own:
            raise ValueError(
                f"`config` mixes {OWNERS[key].title}'s keys with {min(own)!r}. Use one form."
            )
        return {"algorithm": algorithm, _LIMIT_OF[algorithm]: limit, **options}
    return {"algorithm": "off", **options} if found and not own else options


def limit_or_none(value: Any, argument: str) -> Any:
    """One checked limit, or None if it is off."""
    limit = read(value, argument)
    Limit(limit, argument).require_single("give `algorithm` for anything more")
    return None if limit is None or (not checks.is_traced(limit) and limit == 0) else limit


def read(value: Any, key: str) -> Any:
    """A number or a schedule, or None if it is off."""
    if isinstance(value, str) and word(value) == "auto" and key in _FILLED_IN:
        raise ValueError(
            f'`{key}` is "auto", which DeepSpeed fills in from the Hugging Face file. Take the '
            'value from there, or pass that file with framework="huggingface".'
        )
    return None if is_off(value) else number(value, key)


def _pop_limit(options: dict[str, Any], key: str, exact: bool) -> Any:
    owner, limit = OWNERS[key], read(options.pop(key, None), key)
    is_number = isinstance(limit, int | float)
    if is_number and limit < 0 and exact and owner.zero_is_off:
        return None
    if is_number and limit == 0 and not owner.zero_is_off:
        if exact:
            return limit
        warnings.warn(
            f"`{key}` is 0, which is off here but zeroes every gradient in {owner.title}. Write "
            f"null for no clipping, or pass framework={owner.title.lower()!r} to from_config.",
            stacklevel=2,
        )
    return limit_or_none(limit, key)


def _pop_algorithm(options: dict[str, Any], key: str) -> str:
    owner = OWNERS[key]
    is_composer = owner is FRAMEWORKS["composer"]
    choices = _NORM_OR_VALUE | ({"adaptive": "agc"} if is_composer else {})
    chosen = _choice(options.pop(owner.chooser, None), owner.chooser, choices)
    if chosen and is_composer and key not in options:
        raise ValueError(f"`{owner.chooser}` needs the key {key!r} beside it.")
    return chosen or owner.limits[key]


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
    for key in ACCUMULATION:
        count = read(options.pop(key, None), key)
        if callable(count) or (count is not None and checks.count(count, key, 0) > 1):
            if options.get("accumulate") is not None:
                raise ValueError(f"`config` sets the accumulation twice. Remove {key!r}.")
            options["accumulate"] = count
