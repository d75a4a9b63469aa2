"""Steps that a guard skipped, and rewinds."""

from collections.abc import Iterator

import numpy as np

from optaxclip._report.findings import spoiled
from optaxclip._report.findings.note import ENOUGH, GO_BACK, MOST, Harm, Note, counted, number
from optaxclip._report.findings.run import Guard, Run
from optaxclip._step.journal import Event
from optaxclip._step.snapshot import RewindState


def skips(run: Run) -> Iterator[Note]:
    nonfinite = max(int(m.state.spoiled_calls) for m in run.monitors) if run.sees_all else None
    for g in run.guards:
        since, skipped, counts = g.skipping_since(run.calls), int(g.state.skipped_steps), []
        if skipped:
            counts.append(f"{skipped:,} of {counted(skipped + g.steps, 'step')}")
        if g.dropped:
            counts.append(f"{g.dropped:,} of {counted(g.calls, 'micro-batch')}")
        evidence = [f"The guard `{g.name}` skipped {' and '.join(counts)}."]
        so = "so the run is not training as it should."
        if g.in_a_row >= ENOUGH:
            evidence.append(
                f"The last {g.in_a_row:,} were skipped in a row, since call {since}, {so}"
            )
            yield Note("stuck", Harm.DAMAGE, evidence, _why_stuck(run, g, nonfinite), since)
            continue
        if (2 * g.dropped > g.calls or skipped > g.steps) and g.calls >= ENOUGH:
            evidence.append(f"That is most of them, {so}")
            note = Note("stuck", Harm.LASTING, evidence, [_causes(g, nonfinite)])
        elif g.refused > (nonfinite or 0) + _explained(run, g):
            note = Note("nonfinite", Harm.PASSED, evidence, [_causes(g, nonfinite)])
        else:
            continue
        if since is not None and not (run.journal and run.sees_all):  # Nothing else dates it.
            evidence.append(f"No call since call {since} has been sound.")
            note = note._replace(harm=Harm.DAMAGE, advice=[*note.advice, GO_BACK], call=since)
        yield note


def by_optax(run: Run) -> Iterator[Note]:
    """Its guard hides those calls from any monitor inside it."""
    if count := run.arrays.refused:
        evidence = (
            f"optax.apply_if_finite skipped the last {counted(count, 'step')} for a NaN or Inf."
        )
        yield Note("stuck" if count >= ENOUGH else "nonfinite", Harm.DAMAGE, [evidence], [GO_BACK])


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
    return f"{max(g.refused - nonfinite, 0):,} had a finite gradient: check {causes}."


def _why_stuck(run: Run, g: Guard, nonfinite: int | None) -> list[str]:
    """Only what no other finding says."""
    if spoiled.any_trained(run) or any(rewind.is_stuck(np) for rewind in run.rewinds):
        return []
    if np.isfinite(g.norm) and (nonfinite or 0) < g.refused:
        if run.journal and run.journal.of(Event.LOSS, Event.UPDATE):
            return [GO_BACK]
        return [f"The latest gradient had a norm of {number(g.norm)}.", _causes(g, nonfinite)]
    advice = ["The weights may hold a NaN. To know, pass them to oc.report as well."]
    if run.arrays.seen or run.journal:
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
    harm = Harm.DAMAGE if r.is_stuck(np) else Harm.LASTING
    return Note("rewind", harm, [evidence], [] if any(spoiled.weights(run)) else [advice], left)


def _went_back(run: Run, r: RewindState, left: int, resumed: int) -> Note:
    count, stuck, pace = int(r.rewinds), r.is_stuck(np), float(r.pace)
    evidence, advice = ["The run has not gone back, since no call was good enough to keep."], []
    if count:
        went = "set out" if r.on_trial else "went back"  # Only a later call shows that it arrived.
        times = "once," if count == 1 else f"{count:,} times, last"
        evidence = [f"The run {went} {times} from call {left} to the weights of call {resumed}."]
    if run.journal and (earlier := run.journal.of(Event.REWIND)[-1 - MOST : -1]):
        trips = (f"from {x.call} to {x.call - round(x.size)}" for x in earlier)
        evidence.append(f"Before that, it went back {', '.join(trips)}.")
    if stuck:
        check = "" if spoiled.any_trained(run) else " Check the data and the weights."
        advice = [f"It is stuck, and another rewind cannot help.{check}"]
    elif pace < 1:
        evidence.append(f"Its pace is {number(pace)}, and recovers by itself.")
        if count > 1:
            advice = [f"In a new run, multiply the learning rate by {number(pace, 1)} or less."]
    harm = Harm.DAMAGE if stuck else Harm.PASSED
    return Note("rewind", harm, evidence, advice, left if count else None)
