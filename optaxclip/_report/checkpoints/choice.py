"""Which checkpoint is the latest, and which is the last good one. None is passed over unsaid."""

import itertools
import pathlib
from collections.abc import Iterator

from optaxclip._report.checkpoints import folder, names
from optaxclip._report.checkpoints.folder import Checkpoint
from optaxclip._report.checkpoints.reader import Opened, Reader
from optaxclip._tree.paths import natural_order

_UNPLACED = "not known to be later"


class Choice:
    """Numbers order a series. Between series, the steps that their newest have taken decide."""

    def __init__(self, path: str):
        found, self.passed_over = folder.scan(path)  # Each path with the reason.
        self._series: dict[tuple[str, ...], list[Checkpoint]] = {}
        for one in found:
            self._series.setdefault(one.series, []).append(one)
        self._reader = Reader()
        if not (heads := list(filter(None, map(self._reader.newest, self._series.values())))):
            raise ValueError(self._reader.first_error())
        self._highest = max(head.checkpoint.numbers for head in heads)
        newest, *self._rivals = sorted(heads, key=self._lateness, reverse=True)
        self.latest, self.case, is_whole = newest
        self.is_alone = len(found) == 1 and self.latest.path == pathlib.Path(path).expanduser()
        self.doubts = list(self._doubts(found))
        self.good = self._last_good() if self.case.is_damaged or not is_whole else self.latest

        self.passed_over |= dict.fromkeys(self.latest.others, "no tree of arrays")
        for rival, _, _ in self._rivals:
            self.passed_over |= dict.fromkeys(() if rival is self.good else rival.paths, _UNPLACED)
        self.passed_over |= dict.fromkeys(self._reader.errors, "not whole")
        self.passed_over |= dict.fromkeys(self._reader.side_files, "not a checkpoint")

    def _lateness(self, head: Opened) -> tuple[object, ...]:
        one, case, _ = head
        is_called_last = bool(names.LAST.search(one.path.name))
        seems_last = is_called_last or bool(one.numbers and one.numbers == self._highest)
        return (
            case.is_damaged and seems_last,  # Even if its count of steps has begun anew.
            case.steps,
            case.is_damaged,  # Weights alone have no count.
            is_called_last,
            one.numbers,
            natural_order(one.path.name),
        )

    def _doubts(self, found: list[Checkpoint]) -> Iterator[str]:
        """On those that may be later than the latest, and are not whole or are damaged."""
        errors = self._reader.errors
        for one in found:
            if one is self.latest or not one.numbers or one.numbers >= self._highest:
                paths = dict.fromkeys([one.path, *one.trees.values()])
                yield from (errors[path] for path in paths if path in errors)
        for one, case, _ in self._rivals:
            if case.is_damaged and not self.case.is_damaged:
                yield f"{one} is damaged, but {_UNPLACED}. Pass its own path for its report."

    def _earlier(self) -> Iterator[Checkpoint]:
        """The latest's own series, and then the others that can be of the same run."""
        yield from (x for x in self._series[self.latest.series] if x.numbers < self.latest.numbers)
        for one, case, _ in self._rivals:
            own = self._series[one.series]
            in_step = len(own) > 1 or case.steps == self.case.steps > 0
            is_twin = one.numbers == self.latest.numbers and in_step  # Another seed or network.
            if case.holds_all_of(self.case) and not is_twin:
                yield from own

    def _is_good(self, one: Checkpoint) -> bool:
        """Orbax can give the figures alone, which rule out most."""
        for arrays in (True,) if one.path.is_file() else (False, True):
            opened = self._reader.open(one, arrays=arrays)
            if not (opened and opened.is_whole and self.case.vouches_for(opened.case)):
                return False
        return True

    def _last_good(self) -> Checkpoint | None:
        """If the optimizer took no sound step, the one that it began from is not good."""
        good = filter(self._is_good, self._earlier())
        return next(itertools.islice(good, self.case.failed_at_once, None), None)
