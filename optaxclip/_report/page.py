"""The words of a report: its counts, its findings, and what it says of the checkpoints."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from optaxclip._report.case import Case, Which
from optaxclip._report.checkpoints.choice import Choice
from optaxclip._report.findings.limits import decisions
from optaxclip._report.findings.note import Harm, Note, counted
from optaxclip._report.findings.run import Clipper, Run
from optaxclip._report.findings.verdict import blind_spots
from optaxclip._report.text import printable
from optaxclip._tree.paths import abridge

_MOST_FINDINGS = 6  # On the page.
_NOTHING = "This state holds no clipper, guard or monitor that keeps figures."
_PLAIN = "This holds no state of optaxclip's, so it tells only what is not finite."


def paragraphs(blocks: Iterable[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def ranked(case: Case) -> list[Note]:
    """Runs that agree share a finding, whose first line names them."""
    shared: dict[tuple[str, ...], tuple[Note, list[Which]]] = {}
    for which, notes in case.notes.items():
        for note in notes:
            shared.setdefault((*note.evidence, *note.advice), (note, []))[1].append(which)
    return [
        note._replace(evidence=[_whose(own, case) + note.evidence[0], *note.evidence[1:]])
        for note, own in sorted(shared.values(), key=lambda x: (x[0].harm, x[0].kind == "spike"))
    ]


def of_case(case: Case, notes: list[Note], suspects: Sequence[str]) -> Iterator[Sequence[str]]:
    steps: dict[str, list[Run]] = {}
    for which, run in case.runs.items():
        steps.setdefault(which.step, []).append(run)
    counts = [f"`{step}`: " * bool(step) + _counts(runs) for step, runs in steps.items()]
    yield [_PLAIN] if case.is_plain else counts
    said = set[str]()
    for note in notes[:_MOST_FINDINGS]:
        yield [*note.evidence, *(line for line in note.advice if line not in said)]
        said.update(note.advice)
    if (more := len(notes) - _MOST_FINDINGS) > 0:
        yield [f"And {counted(more, 'more finding')}."]
    if suspects:
        yield [f"Suspects: {abridge(suspects, 3)}"]
    if case.last_good_call is not None:
        yield [f"The last good call was {case.last_good_call}."]
    if not notes and (case.is_plain or counts != [_NOTHING]):
        yield ["No findings."]
    if others := case.arrays.others:
        yield [f"Also not finite, though not known to be trained: {abridge(others, 3)}"]
    yield from dict.fromkeys(x for run in case.runs.values() for x in decisions(run))
    yield next(filter(None, (list(blind_spots(run)) for run in case.runs.values())), [])


def before(choice: Choice) -> Iterator[Sequence[str]]:
    yield choice.doubts
    if not choice.is_alone:
        others = " of the rest" * bool(choice.doubts)
        yield [f"{choice.latest} is the latest checkpoint{others}."]


def after(choice: Choice) -> Iterator[Sequence[str]]:
    reasons: dict[str, list[str]] = {}
    for path, reason in choice.passed_over.items():
        reasons.setdefault(reason, []).append(str(path))
    yield [f"Passed over ({reason}): {abridge(paths)}" for reason, paths in reasons.items()]
    if choice.is_alone:
        return
    if choice.good is None:
        yield ["None of these checkpoints is known to be from before the trouble."]
        return
    harm = choice.case.harm if choice.good is choice.latest else None
    why = {
        Harm.PASSED: "The run came through that, so the",
        Harm.LASTING: "None of that proves damage, so the",
    }
    start = "The" if harm is None else why[harm]
    yield [f"{start} last good checkpoint is {choice.good}."]


def _whose(runs: list[Which], case: Case) -> str:
    """A step's name, where one of several is meant, and then the indices of its runs."""
    if len(runs) == len(case.runs):
        return "All runs: " * any(x.place for x in runs)
    steps = dict.fromkeys(f"`{x.step}`" for x in runs if x.step)
    names = list(dict.fromkeys(str(x[0] if len(x) == 1 else x) for _, x in runs if x))
    whose = f"Run{'s' * (len(names) > 1)} {abridge(names)}: " * bool(names)
    return f"{abridge(list(steps))}: " * bool(steps) + whose


def _counts(runs: list[Run]) -> str:
    """One line. With several runs, each figure is their range."""

    def span(values: list[Any], noun: str = "", style: str = ",") -> str:
        low, high = (f"{x:{style}}" for x in (min(values), max(values)))
        return f"{low} to " * (low != high) + (counted(max(values), noun) if noun else high)

    def each(kind: str) -> Iterator[tuple[Any, ...]]:
        """Each part of that kind, in all the runs."""
        return zip(*(getattr(run, kind) for run in runs), strict=True)

    def clipped(who: str, clippers: tuple[Clipper, ...]) -> str:
        share = span([x.state.clip_rate(np).mean() for x in clippers], style=".0%")
        steps = "steps" if first.guards else span([x.steps for x in clippers], "step")
        return f"{who} {share} of {steps}"

    first, said = runs[0], []
    if first.guards or first.monitors:
        said.append(span([max(x.calls, x.guarded or 0) for x in runs], "call"))
    for guards in each("guards"):
        skipped = span([x.refused for x in guards])
        text = f"{span([x.steps for x in guards], 'step')}, {skipped} skipped"
        if guards[0].calls < first.calls:
            said.append(f"since `{guards[0].name}` joined, {text}")
        elif len(first.guards) > 1:
            said.append(f"`{guards[0].name}` took {text}")
        else:
            said[-1] += f", {text}"
    said += [clipped(f"`{x[0].name}` clipped", x) for x in each("clippers")]
    for brakes in each("brakes"):
        shares = [x.slowed_steps / max(x.brake_steps, 1) for x in brakes]
        if any(x.brake_steps for x in brakes):
            said.append(f"the brake slowed {span(shares, style='.0%')} of steps")
    said += [clipped("the cap shortened", x) for x in each("caps")]
    said += [span([int(x.rewinds) for x in rewinds], "rewind") for rewinds in each("rewinds")]
    return f"{len(runs)} runs: " * (len(runs) > 1) + "; ".join(said) + "." if said else _NOTHING
