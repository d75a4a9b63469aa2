"""Opening checkpoints, so that one broken file hides no other."""

import pathlib
from typing import NamedTuple

from optaxclip._report.case import Case
from optaxclip._report.checkpoints import formats
from optaxclip._report.checkpoints.folder import Checkpoint


class Opened(NamedTuple):
    checkpoint: Checkpoint
    case: Case
    is_whole: bool  # Whether all its items are there, and opened.


class Reader:
    def __init__(self) -> None:
        self.errors: dict[pathlib.Path, str] = {}  # Of checkpoints and their trees.
        self.side_files: list[pathlib.Path] = []  # Those that open, but hold something else.

    def first_error(self) -> str:
        others = (f"{path} holds no weights and no optimizer." for path in self.side_files)
        return [*self.errors.values(), *others][0]

    def open(self, one: Checkpoint, *, arrays: bool = True) -> Opened | None:
        trees = {}
        for item, path in one.trees.items():
            try:
                trees[item] = formats.load(path, arrays=arrays)
            except (OSError, ValueError) as error:
                self.errors[path] = str(error)
        if one.missing:
            lacks = f"{one} lacks {' and '.join(one.missing)}, which the one before it has."
            self.errors.setdefault(one.path, lacks)
        is_whole = len(trees) == len(one.trees) and not one.missing
        try:
            case = Case.of(trees.get("", trees))
        except (AttributeError, TypeError, ValueError) as error:
            self.errors[one.path] = f"{one} holds a state that is not whole: {error}"
            return None
        if case.has_ours or case.is_plain:
            return Opened(one, case, is_whole)
        self.side_files += one.paths * is_whole
        return None

    def newest(self, series: list[Checkpoint]) -> Opened | None:
        """The first that is whole, or whose part shows damage. Failing that, the first part."""
        partial = None
        for opened in filter(None, map(self.open, series)):
            if opened.is_whole or opened.case.is_damaged:
                return opened
            partial = partial or opened
        return partial
