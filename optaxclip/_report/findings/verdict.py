"""All that is found in one run, in order; when its trouble began; and what cannot be known."""

import numpy as np

from optaxclip._report.findings import broken, limits, loss, norms
from optaxclip._report.findings.note import ENOUGH, Harm, Note, counted
from optaxclip._report.findings.run import Run
from optaxclip._report.parts import UNNAMED
from optaxclip._step.journal import Event

# Of findings that do equal harm and begin together, causes come before their effects.
_CHECKS = [
    *(broken.weights, broken.moments, broken.rewinds, broken.gradients, broken.clipped),
    *(broken.skips, broken.updates, loss.risen, broken.statistics, norms.shifts, limits.rate),
    *(norms.dead, limits.limit, limits.recurring, norms.spikes),
]
_LEAD = 2 * ENOUGH  # Calls. What came this soon before the trouble is taken as its beginning.
_UNSEEN = 16  # Calls. A loss begins to rise before that stands out from its noise.


def find(run: Run) -> list[Note]:
    """The gravest first. Without a guard, a NaN in the gradient is what spoils the rest."""
    with np.errstate(all="ignore"):  # The figures of a lost run overflow.
        notes = [note for check in _CHECKS for note in check(run)]

    def rank(note: Note) -> tuple[Harm, bool]:
        is_cause = note.kind == "nonfinite" and note.harm is Harm.LOST and not run.guards
        return note.harm, not is_cause

    return sorted((x for x in notes if not any(_explains(run, y, x) for y in notes)), key=rank)


def _explains(run: Run, cause: Note, note: Note) -> bool:
    """The norms of a run that is lost do all sorts of things, and the brake answers to them."""
    if cause.kind == "recurring":
        return note.kind == "spike"
    if cause.kind == "rewind" and note.kind in ("spike", "recurring"):
        trips = run.journal.of(Event.REWIND) if run.journal else []
        return note.call is None or any(0 <= x.call - note.call <= x.size for x in trips)
    if cause.harm is not Harm.LOST or cause.call is None:
        return False
    if note.kind == "rate":  # Both calls are known only to a bin of the course.
        return bool(run.journal and (note.call or 0) > cause.call + 2 * run.journal.width)
    if note.kind == "dead":
        return (note.call or 0) > cause.call + _LEAD
    is_later = note.call is None or note.call >= cause.call
    return is_later and note.kind in ("spike", "shift", "recurring")


def last_good_call(run: Run, notes: list[Note]) -> int | None:
    """Before the gravest trouble, and before whatever led up to that."""
    dated = [(x.call - _UNSEEN * (x.kind == "loss"), x.harm) for x in notes if x.call is not None]
    first = min((call for call, harm in dated if harm is notes[0].harm), default=0)
    events = run.journal.events if run.journal else []
    for call in sorted([*(call for call, _ in dated), *(x.call for x in events)], reverse=True):
        first = call if first - _LEAD <= call < first else first
    return first - 1 if first > 0 else None


def blind_spots(run: Run) -> list[str]:
    """What this state cannot tell, and how to find out."""
    spots = []
    if run.watched is None:
        spots.append(
            "Without a monitor, this state cannot tell in which layer or at which call a fault "
            "began, or whether the loss rose.\nUse oc.stabilize, pass monitor=True to "
            "with_clipping, or put oc.monitor() first in the chain."
        )
    elif not run.sees_all:
        spots.append(
            f"The monitor saw only {run.watched:,} of {counted(run.guarded or 0, 'call')}, and "
            "numbers only those.\n"
            "It joined late, or it sits behind the guard and should go in front."
        )
    elif not any(m.journal_state for m in run.monitors):
        spots.append(
            "Without a journal, this state cannot tell whether the loss rose, and forgets events.\n"
            "The monitor of a step keeps one, and so does oc.monitor(journal=True)."
        )
    elif run.journal and not len(run.journal.losses):
        idle = ", and the brake is idle" * any(not x.brake_steps for x in run.brakes)
        spots.append(
            f"The journal holds no loss, so cannot tell if it rose{idle}. Pass update value=loss."
        )
    if any(x.startswith(UNNAMED) for part in run.parts for x in part.groups):
        spots.append(
            "This checkpoint lacks the groups' names, so they are numbered in their natural order."
            "\nFor the names, restore it into a new optimizer, and report on that."
        )
    return spots
