"""All that is found in one run, in order; when its damage began; and what cannot be known."""

from collections.abc import Iterator

import numpy as np

from optaxclip._report.findings import limits, loss, nonfinite, norms, skips, spoiled
from optaxclip._report.findings.note import ENOUGH, Harm, Note, counted
from optaxclip._report.findings.run import Run
from optaxclip._report.parts import UNNAMED
from optaxclip._step.journal import Event

# Of findings that do equal harm and begin together, causes come before their effects.
_CHECKS = [
    *(spoiled.weights, spoiled.moments, skips.rewinds, nonfinite.stretches, nonfinite.in_clippers),
    *(skips.skips, skips.by_optax, loss.risen, norms.diverged, spoiled.statistics, norms.shifts),
    *(limits.rate, norms.dead, limits.limit, limits.recurring, norms.spikes),
]
_LEAD = 2 * ENOUGH  # Calls. A spike or a rise this soon before damage is taken as its beginning.


def find(run: Run) -> list[Note]:
    """The gravest first, and damage in the order in which it came."""
    with np.errstate(all="ignore"):  # The figures of a lost run overflow.
        notes = [note for check in _CHECKS for note in check(run)]

    def rank(note: Note) -> tuple[Harm, int]:
        call = run.calls if note.call is None else note.call
        return note.harm, call if note.harm is Harm.DAMAGE else 0

    return sorted((x for x in notes if not any(_explains(run, y, x) for y in notes)), key=rank)


def _explains(run: Run, cause: Note, note: Note) -> bool:
    """Once the loss is off, the norms do all sorts of things, and the brake answers to them."""
    if note.harm is Harm.DAMAGE:
        return False
    if cause.kind == note.kind == "shift":
        return cause.harm is Harm.DAMAGE
    if cause.kind == "recurring":
        return note.kind == "spike"
    if cause.kind == "rewind" and note.kind in ("spike", "recurring"):
        trips = run.journal.of(Event.REWIND) if run.journal else []
        return note.call is None or any(0 <= x.call - note.call <= x.size for x in trips)
    if cause.call is None or not (cause.harm is Harm.DAMAGE or cause.kind == "loss"):
        return False
    if note.kind in ("rate", "dead"):  # One that began with it may be its cause.
        return (note.call or 0) > cause.call + _lead(run)
    is_later = note.call is None or note.call >= cause.call
    return is_later and note.kind in ("spike", "shift", "recurring")


def _lead(run: Run) -> int:
    """What is read from a journal's course is known only to a bin."""
    return _LEAD + (run.journal.width if run.journal else 0)


def doubtful_calls(run: Run, notes: list[Note]) -> range:
    """From the start of any damage, or of what led up to it, until a state would show it."""
    if not (dated := [x for x in notes if x.harm is Harm.DAMAGE and x.call is not None]):
        return range(0)
    first = min(x.call or 0 for x in dated)
    # Each with its first call and its last. A loss begins to rise before that stands out.
    signs = [
        (x.call - ENOUGH * (x.kind == "loss"), x.call)
        for x in notes
        if x.call is not None and x.kind in ("loss", "spike")
    ]
    if run.journal:
        signs += [(x.call, x.call + x.length) for x in run.journal.of(Event.SPIKE)]
    near = (begin for begin, end in signs if end >= first - _lead(run))
    start = min([first, *near, *norms.wrecks(run)])
    shown = (x.call or 0 for x in dated if x.kind in ("nonfinite", "weights", "moments"))
    return range(max(start, 0), max(shown, default=run.calls) + 1)


def blind_spots(run: Run) -> Iterator[str]:
    """What this state cannot tell, and how to find out."""
    if run.watched is None:
        yield (
            "Without a monitor, this state cannot tell where or when a fault began, or whether "
            "the loss rose. oc.stabilize has one, and oc.monitor() can go first in any chain."
        )
    elif not run.sees_all:
        yield (
            f"The monitor saw only {run.watched:,} of {counted(run.guarded or 0, 'call')}, and "
            "numbers only those. It joined late, or it is behind the guard and belongs in front."
        )
    elif not any(m.journal_state for m in run.monitors):
        yield "This state cannot tell whether the loss rose. That takes oc.monitor(journal=True)."
    elif run.journal and not (len(run.journal.losses) or run.journal.of(Event.LOSS)):
        idle = ", and the brake is idle" * any(not x.brake_steps for x in run.brakes)
        yield f"This state cannot tell whether the loss rose{idle}. Pass update value=loss."
    if any(x.startswith(UNNAMED) for part in run.parts for x in part.groups):
        yield (
            "This checkpoint lacks the groups' names, so they are numbered in their natural order. "
            "For the names, restore it into a new optimizer, and report on that."
        )
