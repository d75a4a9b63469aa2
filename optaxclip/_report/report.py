"""A page that says what was stopped, when, and in which layer."""

import dataclasses
import os
import pathlib
from typing import Any

from optaxclip._report import page
from optaxclip._report.case import Case
from optaxclip._report.checkpoints.choice import Choice
from optaxclip._report.findings.note import Harm, Kind, Note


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
        last_good_call: The latest call before the run was damaged. None if nothing shows damage,
            if it was there from the start, or if the state cannot date it.
        last_good_checkpoint: The path to go on from: the latest, unless the run was damaged. None
            if no checkpoint is known to be good, or if `report` was given a state.
    """

    findings: tuple[Finding, ...]
    suspects: tuple[str, ...]
    _page: str
    last_good_call: int | None = None
    # Reports are equal if they say the same of a run, wherever that was read from.
    last_good_checkpoint: pathlib.Path | None = dataclasses.field(default=None, compare=False)
    _around: tuple[str, str] = dataclasses.field(default=("", ""), compare=False)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, (self._around[0], self._page, self._around[1])))


def report(opt_state: Any) -> Report:
    """Says what went wrong in a run, from its optimizer state alone. Call it outside `jit`.

    To name the layer and the call it needs a `monitor`, and to tell that the loss rose it needs
    that monitor's `journal`. `stabilize` has both. Calls count from 0. In a shell,
    `python -m optaxclip PATH` prints the same.

    Args:
        opt_state: Any tree that holds the state, live or restored, and perhaps the weights. Or the
            path of an Orbax checkpoint, of a file of Flax's bytes, or of a folder of these, whose
            latest is read. A checkpoint of any other optimizer is searched for NaNs.
            Under `vmap`, each finding names its run.

    Raises:
        ValueError: If a tree holds no state of this package, or no checkpoint can be read.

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
        return of_choice(Choice(os.fspath(opt_state)))
    if not (case := Case.of(opt_state)).has_ours:
        raise ValueError(
            "`opt_state` holds no state of optaxclip's. It needs that of an optimizer that has "
            "oc.stabilize, oc.with_clipping, oc.monitor() or one of the clippers."
        )
    return of_case(case)


def of_case(case: Case) -> Report:
    notes = page.ranked(case)
    suspects = tuple(dict.fromkeys(group for note in notes for group in note.groups if group))
    text = page.paragraphs(page.of_case(case, notes, suspects))
    return Report(tuple(map(_finding, notes)), suspects, text, case.last_good_call)


def of_choice(choice: Choice) -> Report:
    found = of_case(choice.case)
    doubts = (Note("checkpoint", Harm.LASTING, [doubt], []) for doubt in choice.doubts)
    return dataclasses.replace(
        found,
        findings=(*found.findings, *map(_finding, doubts)),
        last_good_checkpoint=choice.good and choice.good.path,
        _around=(page.paragraphs(page.before(choice)), page.paragraphs(page.after(choice))),
    )


def _finding(note: Note) -> Finding:
    finding = Finding(page.paragraphs([[*note.evidence, *note.advice]]))
    finding.kind, finding.call = note.kind, note.call
    finding.groups = tuple(filter(None, note.groups))
    return finding
