"""Refusing a framework's file whose limit or accumulation is set where we do not read."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from optaxclip._settings import foreign, values

# Values are fetched only when needed: OmegaConf raises for one that it cannot resolve.
Section = dict[str, Callable[[], Any]]
Test = Callable[[Any, dict[str, Any]], object]  # Of a value, and the options that were read.


def children(value: Any) -> Section:
    """The keys of a mapping, or the indices of a list. Anything else has none."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    keys = value if values.is_mapping(value) else range(len(value) if is_list else 0)
    # The tables spell "no such key" as an empty one, which a `device_map` can hold.
    return {values.word(x): functools.partial(value.__getitem__, x) for x in keys if x != ""}


def _holds(pattern: str) -> Test:
    """Looks at a name, a class or an object, but not into a section, which can be endless."""
    return lambda x, _: not children(x) and re.search(pattern, str(x), re.IGNORECASE)


def _given(value: Any, _: Any = None) -> bool:
    return bool(value) and not values.is_off(value)


def _another_limit(value: Any, read: dict[str, Any]) -> bool:
    is_auto = values.word(values.bounded(value)) == "auto"
    limit = None if is_auto else foreign.read(value, "gradient_clipping")
    return limit is not None and limit != read.get("max_norm", 0)


def _deepspeeds_default(value: Any, read: dict[str, Any]) -> bool:
    may_lack_it = _given(value) and "gradient_clipping" not in children(value)
    return may_lack_it and _another_limit(foreign.FRAMEWORKS["deepspeed"].default, read)


_IS_A_FILE = _holds(r"\.(ya?ml|json)$")
_IS_POSITIVE = _holds(r"^[0.]*[1-9]")
_RESOLVE = "Pass the resolved config, in which the files are merged"
_NOT_OPENED = f"is a file, which is not opened. {_RESOLVE}, less this name."
_TO_DEEPSPEED = (
    'puts DeepSpeed in charge of the step. Pass the section `strategy` with framework="deepspeed".'
)
_ACCELERATE = (
    "is Accelerate's, and can override the limit and the accumulation. Pass the trainer's own "
    'arguments without it, or DeepSpeed\'s settings alone with framework="deepspeed".'
)
_OVERRIDES = "can override the limit. Write the one that holds as `{limit}`, and remove this key."
_MOVE = "is not read. Move its value to `{accumulation}`."
_MOVE_UP = "overrides the key at the top of the file. Move it there."
_SEVERAL = "belongs to one of several optimizers. Pass the section of each as its own config."

# For each framework: the places to look, when a value there is refused, and what the error says.
_PLACES: dict[str, list[tuple[str, Test, str]]] = {
    "huggingface": [
        ("deepspeed.gradient_clipping", _another_limit, _OVERRIDES),
        (
            "deepspeed",
            _deepspeeds_default,
            "leaves clipping to DeepSpeed, which uses 1 if its config has no `gradient_clipping`, "
            'whatever `{limit}` is. If that is "auto", remove `deepspeed`. Otherwise set `{limit}` '
            "to DeepSpeed's limit, and then remove it.",
        ),
        ("deepspeed_config megatron_lm_config", _given, _ACCELERATE),
        ("accelerator_config.*.num_steps", _holds("^(?!1$)"), _MOVE),
        (
            "accelerator_config",
            lambda x, read: isinstance(x, str) and _given(x) and "accumulate" not in read,
            "can set the accumulation. Move any `num_steps` to `{accumulation}`, and remove it.",
        ),
    ],
    "deepspeed": [
        ("deepspeed_config", _given, _ACCELERATE),
        ("optimizer.params.max_grad_norm", _given, "is not read. Move its value to `{limit}`."),
    ],
    "maxtext": [
        (
            "model_name",
            lambda x, read: _holds("^gpt3-")(x, read) and _another_limit(1, read),
            "loads a file that overrides `{limit}` with 1. Set that to 1, or remove `model_name`.",
        ),
        ("student_overrides.gradient_clipping_threshold", _another_limit, _MOVE_UP),
        ("student_overrides.gradient_acc* student_overrides.skip_step_*", _holds("."), _MOVE_UP),
    ],
    "lightning": [
        (
            "callbacks* callbacks*.* callbacks*.*.*",
            _holds("GradientAccumulationScheduler"),
            "is a GradientAccumulationScheduler, which goes by epochs. Remove it, and set "
            "`{accumulation}`, or give with_clipping a schedule as `accumulate`.",
        ),
        ("config strategy callbacks* callbacks*.[0-9]*", _IS_A_FILE, _NOT_OPENED),
        ("strategy.config strategy.*.config", _IS_A_FILE, _OVERRIDES),
        (
            "strategy.config.gradient_clipping strategy.*.config.gradient_clipping",
            _another_limit,
            _OVERRIDES,
        ),
    ],
    "composer": [
        (
            "fsdp_config parallelism_config.fsdp",
            lambda x, read: not values.is_off(x) and read.get("algorithm") == "value",
            "turns on FSDP, where the `clipping_type` 'value' limits the max norm. For that, pass "
            "{{max_norm: LIMIT, ord: inf}} with no `framework`. To clip by value, remove this key.",
        ),
        (
            "grad_clip_norm deepspeed_config.gradient_clipping algorithms.*.clipping_threshold",
            lambda x, read: not read and _IS_POSITIVE(x, read),
            "is not read. Move its value to `algorithms.gradient_clipping.{limit}`.",
        ),
        ("deepspeed_config", lambda x, read: not read and _IS_A_FILE(x, read), _OVERRIDES),
    ],
    "mmengine": [
        ("strategy.gradient_* strategy.config", _given, _TO_DEEPSPEED),
        ("strategy.type optim_wrapper.type", _holds("DeepSpeed"), _TO_DEEPSPEED),
        ("strategy.plugin.max_norm", _given, "is not read. Move it to `optim_wrapper.clip_grad`."),
        ("optim_wrapper.*.clip_grad optim_wrapper.*.accumulative_counts", _given, _SEVERAL),
        (
            "optimizer_config.grad_clip optimizer_config.cumulative_iters",
            lambda x, read: not read and _given(x),
            "is mmcv's. Move it to `optim_wrapper`, as `clip_grad` or `{accumulation}`.",
        ),
    ],
    "keras": [("optimizer_map", _given, _SEVERAL)],
}
_PARENTS = {"maxtext": "base_config", "mmengine": "_base_", "deepspeed": "config"}
_OUR_DEFAULTS = _holds(r"^(.*maxtext/configs/|[./]*)base\.yml$")  # They are those of this file.


def refuse_unread(name: str, sections: Iterable[Section], read: dict[str, Any]) -> None:
    """Raises if one of the `sections` has a key that may make the options in `read` wrong."""
    framework = foreign.FRAMEWORKS[name]
    names = {"limit": next(iter(framework.limits)), "accumulation": framework.accumulation}
    for section in sections:
        for paths, is_refused, text in _PLACES[name]:
            for place, value in _find(section, *paths.split()):
                if is_refused(value, read):
                    raise ValueError(f"`{place}` {text.format(**names)}")


def refuse_inherited(name: str, whole: Section, unset: set[str]) -> None:
    """Raises if another file may give the keys that this one leaves `unset`."""
    parents = [
        key
        for key, value in _find(whole, _PARENTS.get(name, ""))
        if _given(value) and not _OUR_DEFAULTS(value, {})
    ]
    is_past_self = False
    for _, entry in _find(whole, "defaults.[0-9]*"):  # Hydra's list, in which the last wins.
        groups = [x for x, choice in _find(children(entry), "*") if choice]
        if entry == "_self_":
            is_past_self = True
        elif isinstance(entry, str) or any("hydra/" not in x for x in groups):
            if is_past_self:
                raise ValueError(f"`defaults` lets other files override this one. {_RESOLVE}.")
            parents.append("defaults")
    if parents and unset:
        raise ValueError(
            f"This config inherits through `{parents[0]}`, which is not followed. {_RESOLVE}, "
            f"less that key. Or set {', '.join(map(repr, sorted(unset)))} in this one."
        )


def _find(section: Section, *paths: str) -> Iterator[tuple[str, Any]]:
    """The places that match, with their values. A key may span several levels, as `a.b` does."""
    for parts in (path.split(".") for path in paths):
        for key, fetch in section.items():
            names = key.split(".")
            if len(names) > len(parts) or not all(map(fnmatchcase, names, parts)):
                continue
            with contextlib.suppress(Exception):  # It cannot be resolved.
                if rest := ".".join(parts[len(names) :]):
                    yield from ((f"{key}.{x}", y) for x, y in _find(children(fetch()), rest))
                else:
                    yield key, fetch()
