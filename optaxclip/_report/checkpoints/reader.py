"""Opening checkpoints, so that one broken file hides no other."""

import pathlib
from collections.abc import Iterator
from typing import NamedTuple

from optaxclip._report.case import Case
from optaxclip._report.checkpoints import formats
from optaxclip._report.checkpoints.folder import Checkpoint


class Opened(NamedTuple):
    checkpoint: Checkpoint
    case: Case
    is_whole: bool  # Whether all its trees opened.


class Reader:
    def __init__(self) -> None:
        self.errors: dict[pathlib.Path, str] = {}  # Of each tree that did not open.

    def open(self, checkpoint: Checkpoint, *, arrays: bool = True) -> Opened | None:
        trees = {}
        for item, path in checkpoint.trees.items():
            try:
                trees[item] = formats.load(path, arrays=arrays)
            except (OSError, ValueError) as error:
                self.errors[path] = str(error)
        if not trees:
            return None
        try:
            case = Case.of(trees.get("", trees))
        except (AttributeError, TypeError, ValueError) as error:
            self.errors[path] = f"{checkpoint.path} holds a state that is not whole: {error}"
            return None
        if not (case.has_ours or case.is_plain):
            self.errors.setdefault(path, f"{checkpoint.path} holds no weights and no optimizer.")
            return None
        return Opened(checkpoint, case, len(trees) == len(checkpoint.trees))

    def heads(self, checkpoints: list[Checkpoint]) -> Iterator[Opened]:
        """The first of each series that opens. If only a part does, that must show damage."""
        done, partial = set[tuple[str, ...]](), dict[tuple[str, ...], Opened]()
        for checkpoint in checkpoints:
            if checkpoint.series not in done and (opened := self.open(checkpoint)):
                if opened.is_whole or opened.case.is_damaged:
                    done.add(checkpoint.series)
                    yield opened
                else:
                    partial.setdefault(checkpoint.series, opened)
        yield from (opened for series, opened in partial.items() if series not in done)
