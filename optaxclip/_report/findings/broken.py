"""NaNs and what comes of them: spoiled arrays, skipped steps and rewinds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from optaxclip._report.findings.blame import likeliest_first
from optaxclip._report.findings.loss import ran_away
from optaxclip._report.findings.norms import rose_before
from optaxclip._report.findings.note import ENOUGH, GO_BACK, Harm, Note, counted, number, within
from optaxclip._report.findings.run import Clipper, Guard, Monitor, Occurrence, Run
from optaxclip._step.journal import Event
from optaxclip._step.snapshot import RewindState
from optaxclip._tree.paths import abridge

_MOST_APART = 4  # Later events that get findings of their own. More share one line.
_LOOK = "Look for a log, root, division or exp, or replay that call under jax_debug_nans."
_SCHEDULE = "Check the learning rate's schedule, and whether the optimizer's eps is zero."


def weights(run: Run) -> Iterator[Note]:
    groups, call = run.arrays.weights, _stuck_from(run)
    for m in run.monitors:
        if m.journal and (events := m.journal.of(Event.WEIGHTS)) and m.journal.goes_on(events[-1]):
            groups, call = m.where(events[-1].hit), events[-1].call
    if not groups:
        return
    since = "" if call is None else f", since call {call}"
    evidence = [f"The weights hold a NaN or Inf{within(groups)}{since}."]
    advice = "No update can mend that. Resume from a checkpoint whose weights are finite."
    yield Note("weights", Harm.LOST, evidence, [advice], call, _unless_all(run, groups))


def statistics(run: Run) -> Iterator[Note]:
    """Those of a run with spoiled weights are only an effect."""
    if (found := run.arrays.statistics) and not any(weights(run)):
        evidence = f"The batch statistics hold a NaN or Inf in {abridge(found, 2)}."
        advice = [
            "Training does not use them, but every evaluation will be NaN.",
            "Reset them, and from now on keep the old ones when `skip/skipped` is 1.",
        ]
        yield Note("weights", Harm.LOST, [evidence], advice, None)


def _has_spoiled_arrays(run: Run) -> bool:
    return bool(run.arrays.moments) or any(weights(run))


def moments(run: Run) -> Iterator[Note]:
    """Those of a run with spoiled weights are only an effect."""
    if not (found := run.arrays.moments) or any(weights(run)):
        return
    names = " and ".join(f"`{x}`" for x in sorted({x for own in found.values() for x in own}))
    evidence = [
        f"The optimizer's state holds a NaN or Inf in {names} of {abridge(list(found), 3)}."
    ]
    if (call := _stuck_from(run)) is None:
        evidence.append("Those weights may have stopped moving, at a call that is not known.")
    advice = [
        "Resume from a checkpoint whose moments are finite. If there is none, keep the weights "
        "and go on from tx.init(params), which also restarts the schedule. Give an optimizer that "
        "adds noise a new seed."
    ]
    yield Note("moments", Harm.LOST, evidence, advice, call, _unless_all(run, list(found)))


def _unless_all(run: Run, groups: list[str]) -> list[str]:
    """A fault in every group makes none of them a suspect."""
    return [] if any(len(groups) >= len(m.groups) > 1 for m in run.monitors) else groups


def gradients(run: Run) -> Iterator[Note]:
    for m in run.monitors:
        events = m.journal.of(Event.LOSS, Event.GRADIENT) if m.journal else []
        notes, first = [], m.state.first_nonfinite
        if (first >= 0).any() and not _is_an_effect(run, m, call := int(first[first >= 0].min())):
            in_loss = any(x.call == call and x.kind is Event.LOSS for x in events)
            notes.append(_first_nan(run, m, call, in_loss))
            events = [x for x in events if x.call != call]
        if notes and len(events) > _MOST_APART:
            line = f"The latest came at {', '.join(str(x.call) for x in events[-_MOST_APART:])}."
            notes = [notes[0]._replace(evidence=[*notes[0].evidence, line])]
            events = [x for x in events[-1:] if _is_final(run, m, x)]
        notes += [_later_nan(run, m, event) for event in events[-_MOST_APART:]]
        yield from sorted(notes, key=lambda note: note.call or 0)


def _is_an_effect(run: Run, m: Monitor, call: int) -> bool:
    """Of spoiled weights, say, so that the layers which it reached tell nothing."""
    if not m.journal:  # A guard lets no gradient spoil the weights.
        return bool(run.guards and run.arrays.weights and m.state.spoiled_calls >= m.calls - call)
    during = [x for x in m.journal.events if x.call <= call < x.call + x.length]
    return any(x.call < call or x.kind in (Event.WEIGHTS, Event.REWIND) for x in during)


def _is_final(run: Run, m: Monitor, event: Occurrence) -> bool:
    goes_on = m.journal is not None and m.journal.goes_on(event)
    return goes_on and event.length >= (ENOUGH if run.guards else 2)


def _blame(m: Monitor, spoiled: Any, in_loss: bool) -> tuple[list[str], list[str]]:
    """The suspects, and a line on how far it spread."""
    sound = m.where(~spoiled & (m.state.last_nonzero >= 0))
    hit = likeliest_first(m.where(spoiled), sound)
    if in_loss:
        return [], ["The loss was not finite either, so it began in the batch or the forward pass."]
    if len(hit) > 1 and not sound:
        return [], [f"It was in all {len(hit)} live groups, so it may belong to no one layer."]
    spread = "A NaN spreads to earlier layers, so start with the last of them in the forward pass."
    return hit, [f"It was also in {abridge(hit[1:], 2)}.", spread] if len(hit) > 1 else []


def _first_nan(run: Run, m: Monitor, call: int, in_loss: bool) -> Note:
    first, calls = m.state.first_nonfinite, m.calls
    hit, spread = _blame(m, first == call, in_loss)
    evidence = [f"At call {call}, the gradient had its first NaN or Inf{within(hit[:1])}.", *spread]
    still = not np.isfinite(m.state.latest_norm).all()
    share = f"{m.state.spoiled_calls:,} of {counted(calls, 'call')}"
    evidence.append(f"In all, a NaN or Inf came in {share}{', the latest among them' * still}.")
    has_lasted = still and bool(m.state.spoiled_calls >= calls - call)
    final = has_lasted and (calls - call >= ENOUGH or not run.guards)
    advice = [_LOOK]
    by_norms, by_loss = rose_before(m, call), in_loss and m.journal and ran_away(m.journal)
    if final and (by_norms or by_loss):
        what = "norms" if by_norms else "loss"
        evidence.append(f"The {what} rose before it, so the run diverged.")
        advice = [f"Lower the learning rate. {GO_BACK}"]
    return Note("nonfinite", Harm.LOST if final else Harm.PASSED, evidence, advice, call, hit)


def _later_nan(run: Run, m: Monitor, event: Occurrence) -> Note:
    if event.hit.any():
        hit, spread = _blame(m, event.hit, event.kind is Event.LOSS)
        evidence = [f"{_when(event)}, the gradient had a NaN or Inf{within(hit[:1])}.", *spread]
    else:
        hit, evidence = [], [f"{_when(event)}, the loss was not finite, though the gradient was."]
    harm = Harm.LOST if _is_final(run, m, event) else Harm.PASSED
    return Note("nonfinite", harm, evidence, [_LOOK], event.call, hit)


def _when(event: Occurrence) -> str:
    last = event.call + event.length - 1
    return f"From call {event.call} to {last}" if event.length > 1 else f"At call {event.call}"


def updates(run: Run) -> Iterator[Note]:
    """Spoiled arrays have findings of their own."""
    if _has_spoiled_arrays(run):
        return
    events = run.journal.of(Event.UPDATE) if run.journal else []
    for event in events[-_MOST_APART:]:
        evidence = f"{_when(event)}, the optimizer made a NaN or Inf of a finite gradient."
        yield Note("nonfinite", Harm.PASSED, [evidence], [_SCHEDULE], event.call)
    for cap in () if events else run.caps:
        yield from _met(cap, "the cap met a NaN or Inf in the optimizer's update", _SCHEDULE)


def clipped(run: Run) -> Iterator[Note]:
    """What a monitor would tell better."""
    advice = (
        "Unless nonfinite='zero' stopped it, it reached the weights. Wrap the optimizer in "
        "oc.stabilize, and resume from an earlier checkpoint with oc.upgrade_state."
    )
    for c in () if any(m.state.spoiled_calls for m in run.monitors) else run.clippers:
        yield from _met(c, f"`{c.name}` met a NaN or Inf in the gradient", advice)


def _met(c: Clipper, what: str, advice: str) -> Iterator[Note]:
    if most := int((counts := c.state.nonfinite_steps).max()):
        hit = likeliest_first(c.where(counts == most), c.where(counts < most))
        hit += c.where((counts > 0) & (counts < most))
        evidence = f"On {most:,} of {counted(c.steps, 'step')}, {what}{within(hit)}."
        yield Note("nonfinite", Harm.PASSED, [evidence], [advice], None, hit)


def _stuck_since(run: Run, g: Guard) -> int | None:
    """With accumulation, a skipped step stands for its whole window."""
    if g.in_a_row < ENOUGH:
        return None
    skipped = int(g.state.consecutive_skips)
    in_windows = round(skipped * g.calls / max(int(g.state.steps_seen), 1))
    calls = g.in_a_row - skipped + (skipped and g.accumulated + in_windows)
    return max(run.calls - calls, 0)


def _stuck_from(run: Run) -> int | None:
    calls = (_stuck_since(run, guard) for guard in run.guards)
    return min((call for call in calls if call is not None), default=None)


def skips(run: Run) -> Iterator[Note]:
    nonfinite = max(int(m.state.spoiled_calls) for m in run.monitors) if run.sees_all else None
    for g in run.guards:
        since, skipped, counts = _stuck_since(run, g), int(g.state.skipped_steps), []
        if skipped:
            counts.append(f"{skipped:,} of {counted(skipped + g.steps, 'step')}")
        if g.dropped:
            counts.append(f"{g.dropped:,} of {counted(g.calls, 'micro-batch')}")
        evidence = [f"The guard `{g.name}` skipped {' and '.join(counts)}."]
        most = (2 * g.dropped > g.calls or skipped > g.steps) and g.calls >= ENOUGH
        if since is not None or most:
            row = f"The last {g.in_a_row:,} were skipped in a row, since call {since}"
            row = "That is most of them" if since is None else row
            evidence.append(f"{row}, so the run is not training as it should.")
            harm = Harm.LASTING if since is None else Harm.LOST
            yield Note("stuck", harm, evidence, _why_stuck(run, g, nonfinite), since)
        elif g.refused > (nonfinite or 0) + _explained(run, g):
            yield Note("nonfinite", Harm.PASSED, evidence, [_causes(g, nonfinite)])


def _explained(run: Run, g: Guard) -> float:
    """Skips of finite gradients that other findings tell of, or that were asked for."""
    went_back = any(rewind.rewinds or rewind.missed for rewind in run.rewinds)
    if went_back or (run.sees_all and (run.journal or g.state.history is not None)):
        return np.inf
    return sum(int(cap.state.nonfinite_steps.max()) for cap in run.caps)


def _causes(g: Guard, nonfinite: int | None) -> str:
    causes = "the loss, the loss scale, skip= and its limits (skip_above)"
    if nonfinite is None:
        return f"Look for a NaN gradient, and check {causes}."
    return f"{g.refused - nonfinite:,} had a finite gradient: check {causes}."


def _why_stuck(run: Run, g: Guard, nonfinite: int | None) -> list[str]:
    """Only what no other finding says."""
    if _has_spoiled_arrays(run) or any(rewind.is_stuck(np) for rewind in run.rewinds):
        return []
    if np.isfinite(g.norm) and (nonfinite or 0) < g.refused:
        if run.journal and run.journal.of(Event.LOSS, Event.UPDATE):
            return [GO_BACK]
        return [f"The latest gradient had a norm of {number(g.norm)}.", _causes(g, nonfinite)]
    advice = ["The weights may hold a NaN. To know, pass them to oc.report as well."]
    if run.arrays.saw_weights or run.journal:
        advice = ["If you scale the loss for float16, lower that scale."]
    if g.steps:
        advice.append(
            "If every batch gives a NaN at these weights, resume from an earlier checkpoint: at a "
            "lower learning rate, or with rewind=True through oc.upgrade_state."
        )
    return advice


def rewinds(run: Run) -> Iterator[Note]:
    for r in run.rewinds:
        late = max(run.calls - int(r.watched_calls), 0)  # If it joined a running job.
        left, resumed = int(r.left_call) + late, int(r.resumed_call) + late
        if r.missed:
            yield _missed(run, r, left, resumed)
        elif r.rewinds or r.is_stuck(np):
            yield _went_back(run, r, left, resumed)


def _missed(run: Run, r: RewindState, left: int, resumed: int) -> Note:
    evidence = f"At call {left}, a rewind to the weights of call {resumed} did not arrive."
    advice = (
        "Its update must reach the weights as it is. The step must come last in any chain, with "
        "the learning rate inside it, and no other optimizer may move those weights."
    )
    harm = Harm.LOST if r.is_stuck(np) else Harm.LASTING
    return Note("rewind", harm, [evidence], [] if any(weights(run)) else [advice], left)


def _went_back(run: Run, r: RewindState, left: int, resumed: int) -> Note:
    count, stuck, pace = int(r.rewinds), r.is_stuck(np), float(r.pace)
    evidence, advice = ["The run has not gone back, since no call was good enough to keep."], []
    if count:
        went = "set out" if r.on_trial else "went back"  # Only a later call shows that it arrived.
        times = "once," if count == 1 else f"{count:,} times, last"
        evidence = [f"The run {went} {times} from call {left} to the weights of call {resumed}."]
    if run.journal and (earlier := run.journal.of(Event.REWIND)[-1 - _MOST_APART : -1]):
        trips = (f"from {x.call} to {x.call - round(x.size)}" for x in earlier)
        evidence.append(f"Before that, it went back {', '.join(trips)}.")
    if stuck:
        advice = ["It is stuck, and going back cannot help. Check the data and the weights."]
    elif pace < 1:
        evidence.append(f"Its pace is {number(pace)}, and recovers by itself.")
        if count > 1:
            advice = [f"In a new run, multiply the learning rate by {number(pace, 1)} or less."]
    harm = Harm.LOST if stuck else Harm.PASSED
    return Note("rewind", harm, evidence, advice, left if count else None)
