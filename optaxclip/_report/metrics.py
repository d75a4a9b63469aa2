"""Metric keys. Only this file knows how they are spelt: it writes them, and reads them back."""

from __future__ import annotations

import collections
import dataclasses
import os
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optaxclip._compat import xla
from optaxclip._methods.update_ratio import UpdateRatioState
from optaxclip._report.parts import Part, Role, fetch, find
from optaxclip._tree import checks
from optaxclip._tree.paths import natural_order
from optaxclip._tree.plan import WHOLE

PEAK = "peak"  # A field that only a log has.
# Among metric keys, a role is known by the first of its fields. A cap passes for a clipper.
FIELDS: dict[Role, tuple[str, ...]] = {
    "clipper": (
        *("norm_before", "norm_after", "limit", "clip_rate"),
        *("nonfinite_steps", "scale", "ratio", PEAK),
    ),
    "guard": (
        *("skipped_steps", "skipped", "consecutive", "norm"),
        *("nonfinite", "stepped", "steps", "micro_step"),
    ),
    "monitor": ("norm", "ratio"),
    "brake": ("factor", "risk", "active"),
    "rewind": ("pace", "count", "stuck", "missed"),
}
_ALL_FIELDS = list(dict.fromkeys(field for fields in FIELDS.values() for field in fields))
_IN_STATES = [field for field in _ALL_FIELDS if field != PEAK]


class Reading(NamedTuple):
    """One stage's figures. Arrays have the groups on the last axis, after any of runs or steps."""

    role: Role
    name: str
    groups: list[str]  # In natural order.
    fields: dict[str, Any]


def metrics(
    opt_state: Any, *, fields: str | Iterable[str] | None = None, groups: bool = True
) -> dict[str, jax.Array]:
    """Finds every clipper, guard, brake, rewind and monitor in a state, and gives their figures.

    Outside `jit` it fetches them in one go, and returns arrays on the CPU. Inside, each key that
    is returned adds to the compile time, so with hundreds of groups ask only for what you need.

    Args:
        opt_state: Any tree that holds the state.
        fields: Keep only these, such as `["norm_before", "skipped"]`.
        groups: False drops the keys of single groups.

    Returns:
        Scalars under `<name>/<field>` for the global group and `<name>/<field>/<group>` for other
        groups. Clippers that share a name get `_1`, `_2` after the first. A state with leading
        axes from `vmap` or `pmap` gives arrays with those axes.

    Examples:
        >>> tx = optax.chain(oc.clip_by_global_norm(1.0), optax.adam(1e-3))
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> print(oc.metrics(state)["clip/norm_before"])
        5.0
    """
    if isinstance(opt_state, optax.GradientTransformation | str | os.PathLike):
        given = type(opt_state).__name__
        warnings.warn(f"`opt_state` is a {given}, not a state, so has no metrics.", stacklevel=2)
    wanted = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else None
    if wanted is None:
        wanted = _IN_STATES if fields is None else [str(fields)]
    for field in wanted:
        checks.choice(field, "fields", _IN_STATES)
    checks.choice(groups, "groups", (True, False))
    return figures(read(list(map(_without_history, find(opt_state)))), wanted, groups, _cpu_arrays)


def _without_history(part: Part[Any]) -> Part[Any]:
    state = part.state._replace(rule_state=None) if part.role == "clipper" else part.state
    return dataclasses.replace(part, state=state, journal_state=None, signal_state=None)


def read(parts: list[Part[Any]]) -> list[Reading]:
    def of(part: Part[Any]) -> Reading:
        state = part.state
        beside = (part.last, part.accumulator_state) if part.role == "guard" else ()
        fields = state.metrics(xp, *beside)
        if part.role in ("guard", "brake", "rewind"):
            fields = {field: x[..., None] for field, x in fields.items()}
        elif part.role == "cap" and isinstance(weights := state.rule_state, UpdateRatioState):
            norm = state.norm_before
            fields["ratio"] = norm / xp.where(norm == 0, 1, weights.floored_norm)
        return Reading(part.role, part.name, list(part.groups), fields)

    parts, xp = fetch(parts)
    with np.errstate(all="ignore"):
        return list(map(of, parts))


def figures(
    readings: list[Reading],
    wanted: Container[str] = _ALL_FIELDS,
    groups: bool = True,
    split: Callable[[np.ndarray], list[Any]] = list,
) -> dict[str, Any]:
    """The metrics. `split` cuts a fetched field along its first axis, which holds the groups."""

    def by_group(column: Any) -> list[Any]:
        is_here = isinstance(column, np.ndarray)
        return split(np.moveaxis(column, -1, 0)) if is_here else xla.unstack_last(column)

    return {
        spell(reading.name, field, group): value
        for reading in readings
        if reading.groups == [WHOLE] or (reading.groups and groups)
        for field, column in reading.fields.items()
        if field in wanted
        for group, value in zip(reading.groups, by_group(column), strict=True)
    }


def _cpu_arrays(rows: np.ndarray) -> list[jax.Array]:
    """On an accelerator, each would take a transfer to read. JAX_PLATFORMS may rule out the CPU."""
    platforms = jax.config.jax_platforms or "cpu"  # type: ignore[attr-defined]
    with jax.default_device("cpu" if "cpu" in platforms else None):
        return list(jax.device_put(rows))


def spell(*parts: str) -> str:
    """A key, or any part of one. The global group has no name, and so leaves no trace."""
    return "/".join(part for part in parts if part != WHOLE)


def parse(keys: Iterable[Any]) -> list[Reading]:
    """The readings behind some metric keys, with a key for each group in place of each array.

    A field is left out unless every group has it. Keys that only resemble metrics are ignored.
    """
    readings = []
    for name, owned in _owners([key for key in keys if isinstance(key, str)]).items():
        for role, known in FIELDS.items():
            groups = sorted(owned.get(known[0], ()), key=natural_order)
            fields = {
                field: [owned[field][group] for group in groups]
                for field in known
                if groups and owned.get(field, {}).keys() >= set(groups)
            }
            # A lone "train/skipped_steps" or "grad/norm" is the caller's own.
            ours = {
                "clipper": bool(groups),
                "guard": groups == [WHOLE] and "skipped" in fields,
                "monitor": bool(groups) and (groups != [WHOLE] or name.startswith("monitor")),
                "brake": groups == [WHOLE] and name.startswith("brake"),
                "rewind": groups == [WHOLE] and name.startswith("rewind"),
            }
            if ours[role]:
                readings.append(Reading(role, name, groups, fields))
                break
    return readings


def _owners(keys: list[str]) -> dict[str, dict[str, Mapping[str, str]]]:
    """Keys by name, field and group, with the names in natural order.

    A name or a group may itself hold a field's word. The reading that gives its name the most
    fields wins, and the earliest of those.
    """
    ways = {key: _splits(key) for key in keys}
    pairs = {(name, field) for splits in ways.values() for name, field, _ in splits}
    counts = collections.Counter(name for name, _ in pairs)
    owners: dict[str, Any] = {}
    for key, splits in ways.items():
        if splits:
            name, field, group = max(splits, key=lambda split: counts[split[0]])
            owners.setdefault(name, {}).setdefault(field, {})[group] = key
    return {name: owners[name] for name in sorted(owners, key=natural_order)}


def _splits(key: str) -> list[tuple[str, str, str]]:
    parts = key.split("/")
    return [
        ("/".join(parts[:index]), part, "/".join(parts[index + 1 :]))
        for index, part in enumerate(parts)
        if index and part in _ALL_FIELDS
    ]
