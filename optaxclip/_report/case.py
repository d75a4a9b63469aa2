"""The runs of one state, and what is found in each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from optaxclip._report import arrays, parts
from optaxclip._report.checkpoints.formats import COUNTS
from optaxclip._report.findings.note import Harm, Note
from optaxclip._report.findings.run import Run
from optaxclip._report.findings.verdict import doubtful_calls, find
from optaxclip._report.parts import Part
from optaxclip._stored.kinds import KINDS, revive
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, flatten, instances

_OURS = tuple(kind for kind in KINDS if kind.__module__.startswith("optaxclip."))
Index = tuple[int, ...]  # On the leading axes that `vmap` or `pmap` gave the state.


class Which(NamedTuple):
    step: str  # Empty, unless the state holds several steps, as a GAN's does.
    place: Index


class Case:
    def __init__(self, tree: Any):
        fetched, xp = parts.fetch(parts.find(tree))
        if xp is not np:
            raise TypeError(
                "`opt_state` is traced, or partly on other hosts. Call report outside jit, on a "
                "state that this host holds whole, or wrap the optimizer in oc.with_logging."
            )
        found = [part for part in fetched if part.groups]
        self.has_ours = bool(fetched or instances(tree, _OURS))
        groups = {group for part in found if part.role == "monitor" for group in part.groups}
        self.arrays = arrays.inspect(tree, groups)
        self.is_plain = not self.has_ours and bool(self.arrays.seen or self.arrays.saw_moments)
        self.runs = {
            Which(step, index): Run(of_run, self.arrays)
            for step, own in _by_step(found).items()
            for index, of_run in _by_index(own).items()
        }
        # The arrays are those of all runs together, and are put down to any that are failing.
        if any(run.failing_since is not None for run in self.runs.values()):
            for run in (x for x in self.runs.values() if x.failing_since is None):
                run.arrays = self.arrays._replace(weights=[], moments={}, statistics=[], refused=0)
        self.notes = {which: find(run) for which, run in self.runs.items()}
        self.harm = min((x.harm for own in self.notes.values() for x in own), default=None)
        self.is_damaged = self.harm is Harm.DAMAGE
        self.has_optimizer = self.has_ours or self.arrays.saw_moments
        self.steps = max([*(run.calls for run in self.runs.values()), *_counts(tree)])
        spans = {x: doubtful_calls(self.runs[x], notes) for x, notes in self.notes.items()}
        self._doubtful = {which: span for which, span in spans.items() if span}
        first = min((span.start for span in self._doubtful.values()), default=None)
        self.failed_at_once = first == 0
        self.last_good_call = first - 1 if first else None

    @classmethod
    def of(cls, tree: Any) -> Case:
        return cls(revive(tree))

    def holds_all_of(self, other: Case) -> bool:
        """Whether a run could go on from this one in the other's place."""
        return self.arrays.seen >= other.arrays.seen and self.has_optimizer >= other.has_optimizer

    def vouches_for(self, earlier: Case) -> bool:
        """Whether that one is sound, and was not saved while this one's damage came on.

        One with more calls than that would show the damage itself. If it does not, it is from
        before the optimizer joined or began again.
        """
        runs = {which: run for which, run in earlier.runs.items() if run.parts}
        in_doubt = (x in runs and runs[x].calls in span for x, span in self._doubtful.items())
        undated = {x.kind for x in self._of(Harm.DAMAGE) if x.call is None}
        has_begun = any(x.kind in undated for x in earlier._of(Harm.LASTING))
        return not (earlier.is_damaged or any(in_doubt) or has_begun)

    def _of(self, harm: Harm) -> list[Note]:
        return [note for notes in self.notes.values() for note in notes if note.harm is harm]


def _counts(tree: Any) -> Iterator[int]:
    """Of a checkpoint's own steps. Under `pmap`, each device has one."""
    for path, leaf in flatten(tree):
        is_integer = isinstance(leaf, int | np.ndarray | np.integer) and not is_inexact(leaf)
        if is_integer and set(COUNTS).intersection(path[-2:]) and np.ndim(leaf) <= 1:
            yield int(np.max(leaf, initial=0))


def _by_step(found: list[Part[Any]]) -> dict[str, list[Part[Any]]]:
    """A step is named by what its path does not share. A part outside goes with the nearest."""

    def shared(paths: list[Path]) -> int:
        levels = zip(*paths, strict=False)
        return len(list(itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)))

    if len(steps := list(dict.fromkeys(x.owner for x in found if x.is_in_step))) < 2:
        return {"": found}
    start, end = shared(steps), shared([path[::-1] for path in steps])
    names = {path: "/".join(path[start : len(path) - end] or path) for path in steps}
    own: dict[str, list[Part[Any]]] = {name: [] for name in names.values()}
    for part in found:
        step = part.owner if part.is_in_step else max(steps, key=lambda x: shared([x, part.owner]))
        own[names[step]].append(part)
    return own


def _by_index(found: list[Part[Any]]) -> dict[Index, list[Part[Any]]]:
    """Replicas, as under `pmap`, are one run."""
    # Each part has a field that is one number for each run.
    leads = [min(map(np.shape, jax.tree.leaves(part)), key=len) for part in found]
    lead = np.broadcast_shapes(*leads)

    def of_run(index: Index, part: Any, own: Index) -> Any:
        return jax.tree.map(lambda x: np.broadcast_to(x, lead + x.shape[len(own) :])[index], part)

    by_run = {i: [of_run(i, *x) for x in zip(found, leads, strict=True)] for i in np.ndindex(lead)}
    different = {b"".join(x.tobytes() for x in jax.tree.leaves(own)) for own in by_run.values()}
    return {(): next(iter(by_run.values()))} if len(lead) == len(different) == 1 else by_run
