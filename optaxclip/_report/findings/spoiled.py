"""Weights, moments and batch statistics that are not finite. None of them hides another."""

from collections.abc import Iterator

from optaxclip._report.findings.note import Harm, Note, within
from optaxclip._report.findings.run import Run
from optaxclip._report.leaves import ACCUMULATORS
from optaxclip._step.journal import Event
from optaxclip._tree.paths import abridge


def weights(run: Run) -> Iterator[Note]:
    groups, call = run.arrays.weights, _since(run)
    for m in run.monitors:
        if m.journal and (events := m.journal.of(Event.WEIGHTS)) and m.journal.goes_on(events[-1]):
            groups, call = list(dict.fromkeys(m.where(events[-1].hit) + groups)), events[-1].call
    if groups:
        since = "" if call is None else f", since call {call}"
        evidence = [f"The weights hold a NaN or Inf{within(groups)}{since}."]
        advice = "No update can mend that. Resume from a checkpoint whose weights are finite."
        yield Note("weights", Harm.DAMAGE, evidence, [advice], call, _unless_all(run, groups))


def moments(run: Run) -> Iterator[Note]:
    if not (found := run.arrays.moments):
        return
    kinds = sorted({kind for own in found.values() for kind in own})
    names = " and ".join(f"`{kind}`" for kind in kinds)
    evidence = [
        f"The optimizer's state holds a NaN or Inf in {names} of {abridge(list(found), 3)}."
    ]
    advice = ["Resume from a checkpoint whose moments are finite."]
    for owner in (ACCUMULATORS[kind] for kind in kinds if kind in ACCUMULATORS):
        evidence.append(f"That is the accumulator of {owner}, which keeps a NaN for good.")
        advice.append(
            "Use accumulate= of oc.stabilize in its place, which drops a bad micro-batch."
        )
    if not any(weights(run)):
        if run.failing_since is None:
            evidence.append("Those weights may have stopped moving, at a call that is not known.")
        advice.append(
            "If there is no such checkpoint, keep the weights and go on from tx.init(params), "
            "which also restarts the schedule. Give an optimizer that adds noise a new seed."
        )
    is_effect = run.failing_since is not None and not run.guards
    groups = [] if is_effect else _unless_all(run, list(found))
    yield Note("moments", Harm.DAMAGE, evidence, advice, _since(run), groups)


def statistics(run: Run) -> Iterator[Note]:
    if found := run.arrays.statistics:
        evidence = f"The batch statistics hold a NaN or Inf in {abridge(found, 2)}."
        advice = [
            "Training does not use them, but every evaluation will be NaN.",
            "Reset them, and from now on keep the old ones at a bad batch with oc.unless_skipped.",
        ]
        yield Note("weights", Harm.DAMAGE, [evidence], advice, None)


def any_trained(run: Run) -> bool:
    """Whether weights or moments are spoiled. That explains all that is skipped."""
    return bool(run.arrays.moments) or any(weights(run))


def _since(run: Run) -> int | None:
    """Behind a guard, they are why the run fails. With none, a NaN gradient is what spoils them."""
    return run.failing_since if run.guards else None


def _unless_all(run: Run, groups: list[str]) -> list[str]:
    """A fault in every group makes none of them a suspect."""
    return [] if any(len(groups) >= len(m.groups) > 1 for m in run.monitors) else groups
