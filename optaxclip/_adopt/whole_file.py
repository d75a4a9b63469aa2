"""Finding the keys about the step in another framework's whole file."""

import contextlib
import difflib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from optaxclip._adopt import elsewhere
from optaxclip._adopt.elsewhere import Section
from optaxclip._settings import foreign, values
from optaxclip._settings.foreign import FRAMEWORKS, Framework

_MOST_SEARCHED = 2000  # Keys, for a misplaced limit. YAML aliases can make a file endless.
_NEAR_MISS = 0.92  # Two swapped letters in `max_grad_norm`, and no less alike.
_SKIPS = "skip_step_on_spikes"
_SKIPPING = {_SKIPS: False, "skip_step_interval": 128, "skip_step_scaling_factor": 6}


def settings(config: Any, name: str) -> dict[str, Any]:
    """What the framework of that name would do with `config`, in this package's keys."""
    if (framework := FRAMEWORKS.get(name := re.sub("[ _]", "", values.word(name)))) is None:
        raise ValueError(f"Unknown `framework` {name!r}. Use one of: {', '.join(FRAMEWORKS)}.")
    outer = whole = _section(config, "config")
    sections = [whole]
    for key in framework.around:
        given = outer[key]() if key in outer else None
        is_a_name = isinstance(given, str) and given.isidentifier()  # As in `optimizer: adam`.
        outer = outer if is_a_name else _enter(outer, key)
        sections.append(outer)
    elsewhere.refuse_inherited(name, whole, _unset(outer, framework))
    options = _clipping(outer, framework) | _take(outer, framework.accumulation)
    if name == "deepspeed" and options.get(framework.accumulation) is None:
        _require_one_batch(outer)
    if name == "maxtext":
        options |= _skipping(outer)
    options = foreign.translate(options, exact=True)
    elsewhere.refuse_unread(name, sections, options)
    _warn_of_ignored(whole, outer, framework)
    return options if options.keys() & foreign.OUR_LIMITS else {"algorithm": "off", **options}


def _section(value: Any, key: str) -> Section:
    if not values.is_mapping(value):
        raise TypeError(
            f"`{key}` must be a mapping, as yaml.safe_load or json.load gives for the file; "
            f"got a {type(value).__name__}."
        )
    return elsewhere.children(value)


def _enter(outer: Section, key: str) -> Section:
    """The section `key`, with any keys that are spelt `key.name`. If there is none, `outer`."""
    dotted = {x.removeprefix(f"{key}."): outer[x] for x in outer if x.startswith(f"{key}.")}
    if key not in outer:
        return dotted or outer
    return dotted if values.is_off(inner := outer[key]()) else _section(inner, key) | dotted


def _take(section: Section, *keys: str) -> dict[str, Any]:
    return values.keys(values.bounded({x: section[x]() for x in keys if x in section}), "config")


def _unset(outer: Section, framework: Framework) -> set[str]:
    """The keys that a parent could give. Sections are merged with the parent's, key by key."""
    inner = _enter(outer, framework.section)
    needed = {framework.section} if framework.section else {*framework.limits}
    if inner:  # A section that is null is off, whatever the parent's holds.
        needed.add(framework.chooser)
    if framework is FRAMEWORKS["maxtext"]:
        needed.update(_SKIPPING if _is_on(outer, _SKIPS) else [_SKIPS])
    if framework is FRAMEWORKS["mmengine"]:
        if _is_on(outer, "_delete_"):  # It replaces the parent's section.
            return set()
        if inner and inner is not outer and not _is_on(inner, "_delete_"):
            needed.update([] if "clip_value" in inner else ["max_norm", "norm_type"])
    return {*needed, framework.accumulation} - {"", *outer, *inner}


def _is_on(section: Section, key: str) -> bool:
    return values.switch(_take(section, key).get(key), key)


def _clipping(outer: Section, framework: Framework) -> dict[str, Any]:
    inner, (first, *_) = _enter(outer, framework.section), framework.limits
    if not inner.keys().isdisjoint(framework.limits):
        also = foreign.MMENGINE if framework is FRAMEWORKS["mmengine"] else [framework.chooser]
        return _take(inner, *framework.limits, *also)
    if inner and inner is not outer:
        raise ValueError(f"`{framework.section}` needs the key {first!r}.")
    return {first: framework.default} if framework.default else {}


def _warn_of_ignored(whole: Section, outer: Section, framework: Framework) -> None:
    """A default is about to be used, though the file seems to say otherwise."""
    if ours := whole.keys() & {"brake", "typical_loss", "rewind", "weight_by"}:
        warnings.warn(
            f"With `framework`, {min(ours)!r} is ignored. Give it to with_clipping or stabilize.",
            stacklevel=4,
        )
    missing = {framework.accumulation} - {"", *outer}
    if outer.keys().isdisjoint({*framework.limits, framework.section}):
        missing.update([framework.section] if framework.section else framework.limits)
    for place, key in _places(whole) if missing else ():
        if meant := difflib.get_close_matches(key, missing, 1, _NEAR_MISS):
            warnings.warn(
                f"{framework.title} does not read {place!r}, so it is ignored. If it is meant as "
                f"{meant[0]!r}, mend the key, or pass the section that holds it as the config.",
                stacklevel=4,
            )
            return


def _places(whole: Section) -> Iterator[tuple[str, str]]:
    """Each key with its whole path, the outermost first."""
    pending = [(key, key, fetch) for key, fetch in whole.items()]
    for place, key, fetch in pending:
        yield place, key
        if len(pending) < _MOST_SEARCHED:
            with contextlib.suppress(Exception):  # It is no section, or cannot be resolved.
                pending += [(f"{place}.{x}", x, y) for x, y in _section(fetch(), place).items()]


def _require_one_batch(outer: Section) -> None:
    """DeepSpeed derives the accumulation from two batch sizes and the number of its GPUs."""
    sizes = _take(outer, *foreign.DEEPSPEED_SIZES)
    given = [foreign.read(size, key) for key, size in sizes.items()]
    if len(given) == 2 and None not in given and given[0] != given[1]:
        raise ValueError(
            f"DeepSpeed would derive the accumulation from {' and '.join(sizes)}, with its number "
            f"of GPUs. Set `{foreign.STEPS}` to {given[0]} / {given[1]} / GPUs."
        )


def _skipping(outer: Section) -> dict[str, Any]:
    """MaxText's rule for spikes is `skip_sigma`."""
    given = _SKIPPING | _take(outer, *_SKIPPING)
    if not _is_on(outer, _SKIPS):
        return {}
    if values.number(given["skip_step_interval"], "skip_step_interval") != 128:
        raise ValueError(
            "`skip_step_interval` must be 128 here. For another, turn `skip_step_on_spikes` off "
            "and wrap the step in oc.skip_bad_steps(step, sigma=..., window=...)."
        )
    return {"skip_sigma": given["skip_step_scaling_factor"]}
