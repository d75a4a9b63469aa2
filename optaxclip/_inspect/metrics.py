"""Metric keys. Only this file knows how they are spelt: it writes them, and reads them back."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._base.paths import natural_order
from optaxclip._inspect.kinds import read
from optaxclip._inspect.reading import FIELDS, Reading
from optaxclip._plan.plan import WHOLE


def metrics(opt_state: Any) -> dict[str, jax.Array]:
    """Finds every clipper in an optimizer state and reports on it, inside or outside `jit`.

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
    return {
        spell(reading.name, field, group): value
        for reading in read(opt_state)
        if reading.groups
        for field, column in reading.fields.items()
        for group, value in zip(reading.groups, jnp.unstack(column, axis=-1), strict=True)
    }


def spell(*parts: str) -> str:
    """A key, or any part of one. The global group has no name, and so leaves no trace."""
    return "/".join(part for part in parts if part != WHOLE)


def from_records(records: Iterable[Mapping[str, Any]]) -> list[Reading]:
    """The readings behind one `metrics` dict for each step, as NumPy arrays of steps by groups.

    A step that lacks a key shows NaN. A field is left out unless some step has it for each group.
    """
    rows: list[Any] = list(records)
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            "`records` must be a list with one oc.metrics(opt_state) dict for each step."
        )
    rows, keys = jax.device_get(rows), {key for row in rows for key in row}
    readings = []
    for role, known in FIELDS.items():
        for name, groups in _owners(keys, known[0]).items():
            columns = {field: [spell(name, field, group) for group in groups] for field in known}
            fields = {
                field: np.stack([_series(rows, key) for key in column], axis=-1)
                for field, column in columns.items()
                if keys.issuperset(column)
            }
            readings.append(Reading(role, name, groups, fields))
    return readings


def _owners(keys: set[str], field: str) -> dict[str, list[str]]:
    """The names that report `field`, each with its groups, all in natural order."""
    owners: dict[str, list[str]] = {}
    for key in sorted(keys, key=natural_order):
        if match := re.fullmatch(f"(.+?)/{field}(?:/(.+))?", key, re.DOTALL):
            owners.setdefault(match[1], []).append(match[2] or WHOLE)
    return {name: sorted(groups, key=natural_order) for name, groups in owners.items()}


def _series(rows: list[Mapping[str, Any]], key: str) -> np.ndarray:
    values = [row.get(key, np.nan) for row in rows]
    if any(np.ndim(value) for value in values):
        raise ValueError(f"In `records`, {key} is not a scalar. Pick one replica of the state.")
    return np.array(values, float)
