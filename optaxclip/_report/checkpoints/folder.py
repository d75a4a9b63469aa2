"""Which checkpoints a path holds, and what their names say. No array is read here."""

import pathlib
import re
from typing import NamedTuple

from optaxclip._report.checkpoints import formats
from optaxclip._tree.paths import abridge

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_LAST = re.compile(r"(?<![a-z])(?:last|latest|final)(?![a-z])", re.IGNORECASE)
_TIME = re.compile(rf"{_NUMBER.pattern}|{_LAST.pattern}|(?<![a-z])best(?![a-z])", re.IGNORECASE)
# Files whose names differ only in these words are the items of one checkpoint.
_ITEM = re.compile(
    r"(?<![a-z])(?:params|weights|model|ema|opt|optimizer|state|batch_stats)(?![a-z])"
)
_UNFINISHED = re.compile(r"(?:^|[._-])tmp(?![a-z])|^\.")


class Checkpoint(NamedTuple):
    paths: tuple[pathlib.Path, ...]  # Several if its items lie side by side, the optimizer's first.
    trees: dict[str, pathlib.Path]  # By item.
    others: tuple[pathlib.Path, ...] = ()  # Items that are no trees.

    @property
    def path(self) -> pathlib.Path:
        return self.paths[0]

    @property
    def numbers(self) -> tuple[float, ...]:
        """Those in its name, by which it is ordered. Fractions come last, as they may be a loss."""
        return tuple(map(float, sorted(_NUMBER.findall(self.path.name), key=lambda x: "." in x)))

    @property
    def series(self) -> tuple[str, ...]:
        """What it shares with those that the same line of a program saved."""
        return tuple(_NUMBER.sub("#", path.name) for path in self.paths)

    @property
    def is_called_last(self) -> bool:
        return bool(_LAST.search(self.path.name))


def scan(given: str) -> tuple[list[Checkpoint], dict[pathlib.Path, str]]:
    """The checkpoints, with the highest numbers first; and all else, with what it is."""
    if re.match(r"\w\w+:/", given):  # `pathlib` drops the second slash.
        raise ValueError(f"{given} is not a local path. Copy or mount it first.")
    if not (path := pathlib.Path(given).expanduser()).exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file() or formats.is_tree(path) or formats.is_marked(path):
        return [_one(path) or _lone(path)], {}

    entries = {x: None if _UNFINISHED.search(x.name) else _one(x) for x in sorted(path.iterdir())}
    shapes = {_TIME.sub("#", x.name) for x, one in entries.items() if one}
    stamped, rest = dict[str, list[Checkpoint]](), {}
    for entry, one in entries.items():
        # One that is named as the others are may be empty, and reading it will tell.
        shape = _TIME.sub("#", entry.name)
        if one or shape in shapes or (shape[0] == "#" and any(x.endswith(shape) for x in shapes)):
            stamp = re.sub(r"[\W_]+", " ", _ITEM.sub("", entry.name)).strip()
            stamped.setdefault(stamp, []).append(one or _lone(entry))
        else:
            rest[entry] = "unfinished" if "tmp" in entry.name else "not a checkpoint"
    if not stamped:
        raise ValueError(_nothing_in(path))
    is_one = len(stamped) == 1 and not any(map(_TIME.search, stamped))
    found = [_joined(items, path if is_one else None) for items in stamped.values()]
    return sorted(found, key=lambda x: x.numbers, reverse=True), rest


def _lone(path: pathlib.Path) -> Checkpoint:
    return Checkpoint((path,), {"": path})


def _one(path: pathlib.Path) -> Checkpoint | None:
    """A folder of trees is one checkpoint, unless their names tell of different times."""
    try:
        if formats.is_tree(path):
            return _lone(path)
        inside = sorted(path.iterdir()) if path.is_dir() else []
        trees = {x.name: x for x in inside if formats.is_tree(x) and not _UNFINISHED.search(x.name)}
        if not formats.is_marked(path) and (not trees or any(map(_TIME.search, trees))):
            return None
    except OSError:
        return None
    others = tuple(x for x in inside if x.is_dir() and x.name not in trees)
    trees = {name.removesuffix(".msgpack"): tree for name, tree in trees.items()}
    return Checkpoint((path,), trees, others) if trees else _lone(path)


def _joined(items: list[Checkpoint], folder: pathlib.Path | None) -> Checkpoint:
    """`folder` is the whole checkpoint, if it holds nothing else."""
    if len(items) == 1:
        return items[0]
    trees = dict[str, pathlib.Path]()
    for item in items:
        key = "_".join(_ITEM.findall(item.path.name))
        key = key if key and key not in trees else item.path.name
        trees |= {f"{key}/{inner}".rstrip("/"): tree for inner, tree in item.trees.items()}
    paths = sorted((x.path for x in items), key=lambda x: not re.search("opt|state", x.name))
    others = tuple(x for item in items for x in item.others)
    return Checkpoint((folder,) if folder else tuple(paths), trees, others)


def _nothing_in(path: pathlib.Path) -> str:
    below = (x for depth in (2, 3) for x in path.glob("/".join("*" * depth)))
    if runs := sorted({str(x.parent) for x in below if _TIME.search(x.name) and _one(x)}):
        return f"{path} holds no checkpoint itself. Pass a folder that does: {abridge(runs)}"
    held = abridge(sorted(x.name for x in path.iterdir())) or "nothing"
    return (
        f"{path} holds no finished checkpoint of Orbax's, nor a file of Flax's bytes. It holds "
        f"{held}. Is it in another format, such as Equinox's own? {formats.SELF}"
    )
