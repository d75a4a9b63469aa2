"""Which checkpoint is the latest, and which is the last good one. None is passed over unsaid."""

import pathlib
from collections.abc import Iterator
from typing import NamedTuple

from optaxclip._report.case import Case
from optaxclip._report.checkpoints import folder, formats
from optaxclip._report.checkpoints.folder import Checkpoint

_UNPLACED = "not known to be later"


class Choice(NamedTuple):
    latest: Checkpoint
    case: Case  # That of the latest.
    good: Checkpoint | None
    is_alone: bool  # Whether the path was that of one checkpoint.
    doubts: list[str]  # Of those that may be later, and are unreadable or damaged.
    passed_over: dict[pathlib.Path, str]  # Each with the reason.


class _Read(NamedTuple):
    checkpoint: Checkpoint
    case: Case
    is_whole: bool


def choose(given: str) -> Choice:
    checkpoints, rest = folder.scan(given)
    reader = _Reader()
    if not (heads := list(reader.heads(checkpoints))):
        raise ValueError(next(iter(reader.errors.values())))
    latest, *rivals = sorted(heads, key=_lateness, reverse=True)
    one, case = latest.checkpoint, latest.case

    def is_older(other: Checkpoint) -> bool:
        return bool(other.numbers) and (other.numbers < one.numbers or not one.numbers)

    # Beside one that has no number, the newest that has one may be later.
    top = next((x.checkpoint.numbers for x in (latest, *rivals) if x.checkpoint.numbers), ())
    unread = (x for x in checkpoints if x is one or not x.numbers or x.numbers >= top)
    doubts = [reader.errors[x] for y in unread for x in y.trees.values() if x in reader.errors]
    doubts += [
        f"{x.checkpoint.path} is damaged, but {_UNPLACED}. Pass its own path for its report."
        for x in rivals
        if x.case.is_damaged and x.case.steps != case.steps * case.is_damaged
    ]
    if case.is_damaged or not latest.is_whole:
        own = {x.numbers for x in checkpoints if x.series == one.series}
        older = [
            x
            for x in checkpoints
            if is_older(x) and (x.series == one.series or x.numbers not in own)
        ]
        good = reader.last_good(
            latest, older + [x.checkpoint for x in rivals if not x.checkpoint.numbers]
        )
    else:
        good = one
    rest |= dict.fromkeys(one.others, "no tree of arrays")
    unplaced = (x.checkpoint for x in rivals if not is_older(x.checkpoint))
    rest |= {path: _UNPLACED for x in unplaced if x is not good for path in x.paths}
    rest |= dict.fromkeys(reader.errors, "unreadable") | reader.refused
    is_alone = len(checkpoints) == 1 and one.path == pathlib.Path(given).expanduser()
    return Choice(one, case, good, is_alone, doubts, rest)


def _lateness(read: _Read) -> tuple[object, ...]:
    """The count of steps may have begun anew, so a damaged one that is called last comes first."""
    one, case = read.checkpoint, read.case
    is_last, is_damaged = one.is_called_last, case.is_damaged
    return is_last and is_damaged, case.steps, is_damaged, is_last, one.numbers


class _Reader:
    """It keeps what could not be read or used, so that one broken file hides no other."""

    def __init__(self) -> None:
        self.errors: dict[pathlib.Path, str] = {}
        self.refused: dict[pathlib.Path, str] = {}

    def read(self, checkpoint: Checkpoint, *, arrays: bool = True) -> _Read | None:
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
        except (TypeError, ValueError) as error:
            self.errors[path] = f"{checkpoint.path} holds a state that is not whole: {error}"
            return None
        if not (case.has_ours or case.is_plain):
            self.errors.setdefault(path, f"{checkpoint.path} holds no weights and no optimizer.")
            return None
        return _Read(checkpoint, case, len(trees) == len(checkpoint.trees))

    def heads(self, checkpoints: list[Checkpoint]) -> Iterator[_Read]:
        """The newest of each series. One that opens only in part counts if that shows damage."""
        done, partial = set[tuple[str, ...]](), dict[tuple[str, ...], _Read]()
        for checkpoint in checkpoints:
            if checkpoint.series not in done and (read := self.read(checkpoint)):
                if read.is_whole or read.case.is_damaged:
                    done.add(checkpoint.series)
                    yield read
                else:
                    partial.setdefault(checkpoint.series, read)
        yield from (read for series, read in partial.items() if series not in done)

    def last_good(self, latest: _Read, earlier: list[Checkpoint]) -> Checkpoint | None:
        """The first that is sound itself, and from which the run took sound steps."""
        is_start = latest.case.failed_at_once

        def is_good(read: _Read | None) -> bool:
            return bool(read and read.is_whole and latest.case.vouches_for(read.case))

        for checkpoint in earlier:
            # Orbax can give the figures alone, which rule out most.
            is_file = checkpoint.path.is_file()
            if not (read := self.read(checkpoint, arrays=is_file)):
                continue
            is_alike = checkpoint.series == latest.checkpoint.series
            if latest.case.has_optimizer and not (read.case.has_optimizer or is_alike):
                self.refused[checkpoint.path] = "without the optimizer"
            elif is_good(read) and (is_file or is_good(self.read(checkpoint))):
                if not is_start:
                    return checkpoint
                is_start = False  # The optimizer began from this one, and took no sound step.
        return None
