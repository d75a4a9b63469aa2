"""A page that says what was stopped, when, and in which layer."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optaxclip._report import arrays, checkpoints, parts
from optaxclip._report.findings.limits import decisions
from optaxclip._report.findings.note import Harm, Kind, Note, counted
from optaxclip._report.findings.run import Clipper, Run
from optaxclip._report.findings.verdict import blind_spots, find, last_good_call
from optaxclip._stored.kinds import KINDS, revive
from optaxclip._tree.paths import abridge, instances

_MOST_FINDINGS = 6  # On the page.
_NOTHING = "This state holds no clipper, guard or monitor that keeps figures."

Index = tuple[int, ...]  # Of a run, on the leading axes that `vmap` or `pmap` gave the state.


class Finding(str):
    """Its evidence and what to try, as text. `Report` describes the attributes."""

    kind: Kind
    call: int | None
    groups: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report` found. It prints as a page of plain text, whose wording may change.

    Attributes:
        findings: What is wrong, the gravest first. A healthy run has none. Each is a `str` with the
            evidence and what to try. It also has a `kind`, such as `"spike"` or `"loss"`, the
            `call` at which it began or None, and the `groups` at fault.
        suspects: The groups at fault, the likeliest first.
        last_good_call: The latest call before the gravest trouble began. None if there is no
            trouble, if it was there from the start, or if the state cannot tell.
    """

    findings: tuple[Finding, ...]
    suspects: tuple[str, ...]
    _page: str
    _events: frozenset[Any]
    last_good_call: int | None = None

    def __repr__(self) -> str:
        return self._page


def report(opt_state: Any) -> Report:
    """Says what went wrong in a run, from its optimizer state alone. Call it outside `jit`.

    To name the layer and the call it needs a `monitor`, and to tell that the loss rose it needs
    that monitor's `journal`. `stabilize` has both. Calls count from 0. In a shell,
    `python -m optaxclip PATH` prints the same.

    Args:
        opt_state: Any tree that holds the state, live or restored, and perhaps the weights. Or the
            path of an Orbax checkpoint, of a file of Flax's bytes, or of a folder of these, whose
            latest is read. Under `vmap`, each finding names its run.

    Raises:
        ValueError: If there is no state of this package in it, or the checkpoint cannot be read.

    Examples:
        >>> params = {"a": jnp.ones(2), "b": jnp.ones(2)}
        >>> tx = oc.stabilize(optax.adam(1e-3))
        >>> state = tx.init(params)
        >>> for bad in (1.0, 1.0, jnp.nan, 1.0):
        ...     updates, state = tx.update(params | {"b": jnp.full(2, bad)}, state, params)
        >>> print(oc.report(state).findings[0].splitlines()[0])
        At call 2, the gradient had its first NaN or Inf in b.
    """
    if isinstance(opt_state, str | os.PathLike):
        return Case.at(checkpoints.find(pathlib.Path(opt_state))[0]).report()
    return Case.of(opt_state, "`opt_state`").report()


class Case:
    """The runs of one state, and what is found in each."""

    def __init__(self, tree: Any):
        self.runs = _runs(tree)
        self.notes = {index: find(run) for index, run in self.runs.items()}
        self.calls = max(run.calls for run in self.runs.values())
        self.harm = min((x.harm for own in self.notes.values() for x in own), default=None)
        gravest = (i for i, own in self.notes.items() if own and own[0].harm is self.harm)
        calls = (last_good_call(self.runs[index], self.notes[index]) for index in gravest)
        self.last_good_call = min((call for call in calls if call is not None), default=None)

    @classmethod
    def of(cls, tree: Any, name: str) -> Case:
        ours = tuple(kind for kind in KINDS if kind.__module__.startswith("optaxclip."))
        if not instances(tree := revive(tree), ours):
            raise ValueError(
                f"{name} holds no state of optaxclip's. It needs that of an optimizer that has "
                "oc.stabilize, oc.with_clipping, oc.monitor() or one of the clippers."
            )
        return cls(tree)

    @classmethod
    def at(cls, path: pathlib.Path, *, arrays: bool = True) -> Case:
        return cls.of(checkpoints.load(path, arrays=arrays), str(path))

    def report(self) -> Report:
        # Runs that agree share a finding.
        shared: dict[tuple[str, ...], tuple[Note, list[Index]]] = {}
        for index, notes in self.notes.items():
            for note in notes:
                shared.setdefault((*note.evidence, *note.advice), (note, []))[1].append(index)
        ranked = sorted(shared.values(), key=lambda x: (x[0].harm, x[0].kind == "spike"))
        worded = [(_whose(own, len(self.runs)), note) for note, own in ranked]
        suspects = tuple(dict.fromkeys(x for note, _ in ranked for x in note.groups if x))

        blocks, said = [_counts(list(self.runs.values()))], set[str]()
        for whose, note in worded[:_MOST_FINDINGS]:
            advice = [line for line in note.advice if line not in said]
            blocks.append(whose + "\n".join([*note.evidence, *advice]))
            said.update(advice)
        if (more := len(worded) - _MOST_FINDINGS) > 0:
            blocks.append(f"And {counted(more, 'more finding')}.")
        if suspects:
            blocks.append(f"Suspects: {abridge(suspects, 3)}")
        if self.harm is Harm.LOST and self.last_good_call is not None:
            blocks.append(f"The last good call was {self.last_good_call}.")
        if not worded and blocks != [_NOTHING]:
            blocks.append("No findings.")
        blocks += dict.fromkeys(x for run in self.runs.values() for x in decisions(run))
        blocks += next(filter(None, map(blind_spots, self.runs.values())), [])
        events = frozenset((i, *_identity(x)) for i, own in self.notes.items() for x in own)
        findings = tuple(_finding(*each) for each in worded)
        return Report(findings, suspects, "\n\n".join(blocks), events, self.last_good_call)


def _identity(note: Note) -> tuple[Any, ...]:
    """What stays the same while a finding's counts go up, and its estimated call moves."""
    is_event = note.harm is Harm.PASSED
    return note.kind, note.harm, note.call if is_event else None


def _finding(whose: str, note: Note) -> Finding:
    finding = Finding(whose + "\n".join([*note.evidence, *note.advice]))
    finding.kind, finding.call = note.kind, note.call
    finding.groups = tuple(filter(None, note.groups))
    return finding


def _runs(tree: Any) -> dict[Index, Run]:
    """Replicas, as under `pmap`, are one run."""
    fetched, xp = parts.fetch(parts.find(tree))
    if xp is not np:
        raise TypeError(
            "`opt_state` is traced, or partly on other hosts. Call report outside jit, on a state "
            "that this host holds whole, or wrap the optimizer in oc.with_logging."
        )
    found = [part for part in fetched if part.groups]
    nonfinite = arrays.inspect(tree, {y for x in found if x.role == "monitor" for y in x.groups})
    # Each part has a field that is one number for each run.
    leads = [min(map(np.shape, jax.tree.leaves(part)), key=len) for part in found]
    lead = np.broadcast_shapes(*leads)

    def of_run(index: Index, part: Any, own: Index) -> Any:
        return jax.tree.map(lambda x: np.broadcast_to(x, lead + x.shape[len(own) :])[index], part)

    by_run = {i: [of_run(i, *x) for x in zip(found, leads, strict=True)] for i in np.ndindex(lead)}
    different = {b"".join(x.tobytes() for x in jax.tree.leaves(own)) for own in by_run.values()}
    if len(lead) == len(different) == 1:
        by_run = {(): next(iter(by_run.values()))}
    return {index: Run(own, nonfinite) for index, own in by_run.items()}


def _whose(runs: list[Index], total: int) -> str:
    if runs == [()]:
        return ""
    if len(runs) == total:
        return "All runs: "
    names = [str(run[0] if len(run) == 1 else run) for run in runs]
    return f"Run{'s' * (len(runs) > 1)} {abridge(names)}: "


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
