"""A state's figures by name, field and group: what metrics are made of, and are read back as."""

from typing import Any, Literal, NamedTuple

import numpy as np

from optaxclip._report import parts
from optaxclip._report.parts import Cap, Clipper, Guard, Monitor, Part
from optaxclip._step.brake import BrakeState
from optaxclip._step.rewind_state import RewindState

Role = Literal["clipper", "guard", "monitor", "brake", "rewind"]

PEAK = "peak"  # A field that only a log has.
# Among metric keys, a role is known by the first of its fields.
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
    "brake": ("factor", "risk"),
    "rewind": ("pace", "count", "stuck"),
}
_ROLES: dict[type, Role] = {Clipper: "clipper", Cap: "clipper", Guard: "guard", Monitor: "monitor"}
_ROLES |= {BrakeState: "brake", RewindState: "rewind"}


class Reading(NamedTuple):
    """Arrays have the groups on the last axis, after any of runs or steps."""

    role: Role
    name: str
    groups: list[str]  # In natural order. Only a clipper or a monitor has others than `WHOLE`.
    fields: dict[str, Any]


def read(found: list[Part]) -> list[Reading]:
    fetched, xp = parts.fetch(found)
    readings = []
    for name, part in parts.by_name(fetched).items():
        with np.errstate(all="ignore"):
            fields = part.metrics(xp)
        if isinstance(part, Guard | BrakeState | RewindState):
            fields = {field: x[..., None] for field, x in fields.items()}
        readings.append(Reading(_ROLES[type(part)], name, parts.group_names(part), fields))
    return readings
