"""Which checkpoint is the latest, and which is the last good one. None is passed over unsaid."""

import pathlib
from collections.abc import Iterator

from optaxclip._report.checkpoints import folder
from optaxclip._report.checkpoints.folder import Checkpoint
from optaxclip._report.checkpoints.reader import Opened, Reader

_UNPLACED = "not known to be later"


class Choice:
    """Numbers order a series. Between series, the steps that their newest have taken decide."""

    def __init__(self, path: str):
        self._all, self.passed_over = folder.scan(path)  # Each path with the reason.
        self._reader = Reader()
        if not (heads := list(self._reader.heads(self._all))):
            raise ValueError(next(iter(self._reader.errors.values())))
        self._highest = max(head.checkpoint.numbers for head in heads)
        newest, *self._rivals = sorted(heads, key=self._lateness, reverse=True)
        self.latest, self.case, is_whole = newest
        self.is_alone = len(self._all) == 1 and self.latest.path == pathlib.Path(path).expanduser()
        self.doubts = list(self._doubts())
        self.good = self._last_good() if self.case.is_damaged or not is_whole else self.latest

        self.passed_over |= dict.fromkeys(self.latest.others, "no tree of arrays")
        for rival, _, _ in self._rivals:
            if rival is not self.good and not self._is_older(rival):
                self.passed_over |= dict.fromkeys(rival.paths, _UNPLACED)
        self.passed_over |= dict.fromkeys(self._reader.errors, "unreadable")

    def _lateness(self, head: Opened) -> tuple[object, ...]:
        """The count of steps may have begun anew, so the name of a damaged one is believed."""
        one, is_damaged = head.checkpoint, head.case.is_damaged
        seems_last = one.is_called_last or bool(one.numbers and one.numbers == self._highest)
        return (
            is_damaged and seems_last,
            head.case.steps,
            is_damaged,
            one.is_called_last,
            one.numbers,
        )

    def _is_older(self, other: Checkpoint) -> bool:
        own = self.latest.numbers
        return bool(other.numbers) and (other.numbers < own or not own)

    def _doubts(self) -> Iterator[str]:
        """On those that may be later than the latest, and are unreadable or damaged."""
        errors = self._reader.errors
        for one in self._all:
            if one is self.latest or not one.numbers or one.numbers >= self._highest:
                yield from (errors[path] for path in one.trees.values() if path in errors)
        for one, case, _ in self._rivals:
            if case.is_damaged and not self.case.is_damaged:
                yield f"{one.path} is damaged, but {_UNPLACED}. Pass its own path for its report."

    def _earlier(self) -> Iterator[Checkpoint]:
        """The newest first. Of those with one number, only that of the latest's own series."""
        series = self.latest.series
        own = {one.numbers for one in self._all if one.series == series}
        for one in filter(self._is_older, self._all):
            if one.series == series or one.numbers not in own:
                yield one
        yield from (one for one, _, _ in self._rivals if not one.numbers)

    def _last_good(self) -> Checkpoint | None:
        def is_good(opened: Opened | None) -> bool:
            return bool(opened and opened.is_whole and self.case.vouches_for(opened.case))

        is_start = self.case.failed_at_once
        for one in self._earlier():
            is_file = one.path.is_file()  # Orbax can give the figures alone, which rule out most.
            if not (opened := self._reader.open(one, arrays=is_file)):
                continue
            is_alike = one.series == self.latest.series
            if self.case.has_optimizer and not (opened.case.has_optimizer or is_alike):
                self.passed_over[one.path] = "without the optimizer"
            elif is_good(opened) and (is_file or is_good(self._reader.open(one))):
                if not is_start:
                    return one
                is_start = False  # The optimizer began from this one, and took no sound step.
        return None
