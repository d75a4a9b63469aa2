"""Calls at which the loss, the gradient or the update held a NaN or Inf."""

from collections.abc import Iterator

import numpy as np

from optaxclip._report.findings.blame import likeliest_first
from optaxclip._report.findings.loss import rose_fast
from optaxclip._report.findings.norms import rose_before
from optaxclip._report.findings.note import GO_BACK, MOST, Harm, Note, counted, within
from optaxclip._report.findings.run import Clipper, Monitor, Occurrence, Run
from optaxclip._step.journal import Event
from optaxclip._tree.paths import abridge

_LOOK = "Look for a log, root, division or exp, or replay that call under jax_debug_nans."
_SCHEDULE = "Check the learning rate's schedule, and whether the optimizer's eps is zero."


def stretches(run: Run) -> Iterator[Note]:
    """One finding for each, or for the first and any that has not ended."""
    for m in run.monitors:
        found = _recorded(run, m)
        if run.arrays.weights or run.arrays.moments:  # The optimizer did not make those NaNs.
            found = [x for x in found if x.kind is not Event.UPDATE]
        notes = [_stretch(run, m, x) for x in found]
        if len(found) > 1 and not m.journal and run.failing_since is None:
            notes[-1] = notes[-1]._replace(call=None)  # It may have begun at any call since.
        if len(found) > 1 + MOST:
            calls = ", ".join(str(x.call) for x in found[-MOST:])
            first = notes[0]._replace(evidence=[*notes[0].evidence, f"The latest came at {calls}."])
            notes = [first, *(x for x in notes[-1:] if x.harm is Harm.DAMAGE)]
        yield from notes


def _recorded(run: Run, m: Monitor) -> list[Occurrence]:
    """A journal has the latest. The monitor itself knows of the first, and of the present call."""
    found, calls, first = m.journal.stretches if m.journal else [], m.calls, m.state.first_nonfinite
    if (first < 0).all():
        return found
    call = int(first[first >= 0].min())
    if m.journal and any(x.call <= call for x in m.journal.events):
        return found
    is_unbroken = m.state.spoiled_calls >= calls - call
    if is_unbroken and run.guards and run.arrays.weights:  # No gradient got past the guard.
        return []
    earliest = Occurrence(
        Event.GRADIENT, call, calls - call if is_unbroken else 1, 0, first == call
    )
    if not (m.journal or is_unbroken) and (hit := ~np.isfinite(m.state.latest_norm)).any():
        since = calls - 1 if run.failing_since is None else run.failing_since
        found = [Occurrence(Event.GRADIENT, since, calls - since, 0, hit)]
    return [earliest, *found]


def _stretch(run: Run, m: Monitor, event: Occurrence) -> Note:
    call, last = event.call, event.call + event.length - 1
    when = f"From call {call} to {last}" if event.length > 1 else f"At call {call}"
    hit, advice = list[str](), [_LOOK]
    if event.kind is Event.UPDATE:
        evidence = [f"{when}, the optimizer made a NaN or Inf of a finite gradient."]
        advice = [_SCHEDULE]
    elif not event.hit.any():
        evidence = [f"{when}, the loss was not finite, though the gradient was."]
    else:
        hit, spread = _blame(m, event)
        evidence = [f"{when}, the gradient had a NaN or Inf{within(hit[:1])}.", *spread]
        if call == (first := m.state.first_nonfinite)[first >= 0].min():
            evidence[0] = f"At call {call}, the gradient had its first NaN or Inf{within(hit[:1])}."
            share = f"{m.state.spoiled_calls:,} of {counted(m.calls, 'call')}"
            evidence.append(f"In all, a NaN or Inf came in {share}.")
    if last < m.calls - 1:
        return Note("nonfinite", Harm.PASSED, evidence, advice, call, hit)
    if m.journal and m.journal.moves_during(event):
        evidence.append("The weights move and stay finite, so the optimizer drops it.")
        return Note("nonfinite", Harm.LASTING, evidence, advice, call, hit)
    evidence.append("No call since then has been sound.")
    by_loss = event.kind is Event.LOSS and m.journal and rose_fast(m.journal)
    if (by_norms := rose_before(run, m, call)) or by_loss:
        evidence.append(f"The {'norms' if by_norms else 'loss'} rose before it, so it diverged.")
        advice = ["Lower the learning rate."]
    return Note("nonfinite", Harm.DAMAGE, evidence, advice + [GO_BACK] * (call > 0), call, hit)


def _blame(m: Monitor, event: Occurrence) -> tuple[list[str], list[str]]:
    """The suspects, and a line on how far it spread."""
    if event.kind is Event.LOSS:
        return [], ["The loss was not finite either, so it began in the batch or the forward pass."]
    sound = m.where(~event.hit & (m.state.last_nonzero >= 0))
    hit = likeliest_first(m.where(event.hit), sound)
    if len(hit) > 1 and not sound:
        return [], [f"It was in all {len(hit)} live groups, so it may belong to no one layer."]
    spread = "A NaN spreads to earlier layers, so start with the last of them in the forward pass."
    return hit, [f"It was also in {abridge(hit[1:], 2)}.", spread] if len(hit) > 1 else []


def in_clippers(run: Run) -> Iterator[Note]:
    """What a monitor or its journal would tell better."""
    advice = (
        "Unless nonfinite='zero' stopped it, it reached the weights. Wrap the optimizer in "
        "oc.stabilize, and take its state along with oc.upgrade_state."
    )
    for c in () if any(m.state.spoiled_calls for m in run.monitors) else run.clippers:
        yield from _met(c, f"`{c.name}` met a NaN or Inf in the gradient", advice)
    is_told = run.journal and run.journal.of(Event.UPDATE)
    for cap in () if is_told or run.arrays.weights or run.arrays.moments else run.caps:
        yield from _met(cap, "the cap met a NaN or Inf in the optimizer's update", _SCHEDULE)


def _met(c: Clipper, what: str, advice: str) -> Iterator[Note]:
    if most := int((counts := c.state.nonfinite_steps).max()):
        hit = likeliest_first(c.where(counts == most), c.where(counts < most))
        hit += c.where((counts > 0) & (counts < most))
        evidence = [f"On {most:,} of {counted(c.steps, 'step')}, {what}{within(hit)}."]
        if np.isfinite(c.state.norm_before).all():
            yield Note("nonfinite", Harm.PASSED, evidence, [advice], None, hit)
        else:
            evidence.append("The latest step was one of them.")
            yield Note("nonfinite", Harm.DAMAGE, evidence, [advice, GO_BACK], None, hit)
