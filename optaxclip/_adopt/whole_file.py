"""Finding the keys about the step in another framework's whole file."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from optaxclip._settings import foreign, values
from optaxclip._settings.foreign import FRAMEWORKS, Framework

# Values are fetched only when needed: OmegaConf raises for one that it cannot resolve.
Section = dict[str, Callable[[], Any]]
_MOST_SEARCHED = 2000  # Keys, for a misplaced limit. YAML aliases can make a file endless.


def settings(config: Any, name: str) -> dict[str, Any]:
    """What the framework of that name would do with `config`, in this package's keys."""
    if (framework := FRAMEWORKS.get(name := values.word(name).replace("_", ""))) is None:
        raise ValueError(f"Unknown `framework` {name!r}. Use one of: {', '.join(FRAMEWORKS)}.")
    outer = functools.reduce(_enter, framework.around, _section(config, "config"))
    options = _clipping(outer, framework) | _take(outer, framework.accumulation)
    if name == "deepspeed" and options.get(framework.accumulation) is None:
        _require_one_batch(outer)
    if name == "maxtext":
        options |= _skipping(outer)
    options = foreign.translate(options, exact=True)
    return options if options.keys() & foreign.OUR_LIMITS else {"algorithm": "off", **options}


def _section(value: Any, key: str) -> Section:
    if not values.is_mapping(value):
        raise TypeError(
            f"`{key}` must be a mapping, as yaml.safe_load or json.load gives for the file; "
            f"got a {type(value).__name__}."
        )
    # The table spells "no such key" as an empty one, which a `device_map` can hold.
    return {values.word(x): functools.partial(value.__getitem__, x) for x in value if x != ""}


def _enter(outer: Section, key: str) -> Section:
    """The section `key`, with any keys that are spelt `key.name`. If there is none, `outer`."""
    dotted = {x.removeprefix(f"{key}."): outer[x] for x in outer if x.startswith(f"{key}.")}
    if key not in outer:
        return dotted or outer
    return dotted if values.is_off(inner := outer[key]()) else _section(inner, key) | dotted


def _take(section: Section, *keys: str) -> dict[str, Any]:
    return values.keys(values.bounded({x: section[x]() for x in keys if x in section}), "config")


def _clipping(outer: Section, framework: Framework) -> dict[str, Any]:
    inner, (first, *_) = _enter(outer, framework.section), framework.limits
    if not inner.keys().isdisjoint(framework.limits):
        also = foreign.MMENGINE if framework is FRAMEWORKS["mmengine"] else [framework.chooser]
        return _take(inner, *framework.limits, *also)
    if inner is outer:
        _warn_of_nested_limit(outer, framework)
    elif inner:
        raise ValueError(f"`{framework.section}` needs the key {first!r}.")
    return {first: framework.default} if framework.default else {}


def _warn_of_nested_limit(outer: Section, framework: Framework) -> None:
    """People wrap a framework's keys in a section of their own, and mmengine has one per model."""
    pending = list(outer.items())
    for place, fetch in pending:
        inner: Section = {}
        with contextlib.suppress(Exception):  # It is no section, or cannot be resolved.
            inner = _section(fetch(), place)
        if found := inner.keys() & {*framework.limits, framework.section}:
            warnings.warn(
                f"{framework.title} does not look for {min(found)!r} in {place!r}, so it is "
                "ignored. If it is meant, pass that section as the config.",
                stacklevel=5,
            )
            return
        if len(pending) < _MOST_SEARCHED:
            pending += [(f"{place}.{key}", value) for key, value in inner.items()]


def _require_one_batch(outer: Section) -> None:
    """DeepSpeed derives the accumulation from two batch sizes and the number of its GPUs."""
    sizes = _take(outer, "train_batch_size", "train_micro_batch_size_per_gpu")
    given = [foreign.read(size, key) for key, size in sizes.items()]
    if len(given) == 2 and None not in given and given[0] != given[1]:
        raise ValueError(
            f"DeepSpeed would derive the accumulation from {' and '.join(sizes)}, with its number "
            f"of GPUs. Set `{foreign.STEPS}` to {given[0]} / {given[1]} / GPUs."
        )


def _skipping(outer: Section) -> dict[str, Any]:
    """MaxText's rule for spikes is `skip_sigma`."""
    given = {"skip_step_on_spikes": False, "skip_step_interval": 128, "skip_step_scaling_factor": 6}
    given |= _take(outer, *given)
    if values.is_off(given["skip_step_on_spikes"]):
        return {}
    if values.number(given["skip_step_interval"], "skip_step_interval") != 128:
        raise ValueError(
            "`skip_step_interval` must be 128 here. For another, turn `skip_step_on_spikes` off "
            "and wrap the step in oc.skip_bad_steps(step, sigma=..., window=...)."
        )
    return {"skip_sigma": given["skip_step_scaling_factor"]}
