"""Which checkpoints a path holds. No array is read here."""

import itertools
import pathlib
import re
from typing import NamedTuple

from optaxclip._report.checkpoints import formats, names
from optaxclip._tree.paths import abridge


class Checkpoint(NamedTuple):
    paths: tuple[pathlib.Path, ...]  # Several if its items lie side by side, the optimizer's first.
    trees: dict[str, pathlib.Path]  # By item. A lone one has no name.
    others: tuple[pathlib.Path, ...] = ()  # Items that are no trees.
    missing: tuple[str, ...] = ()  # Items that the one before it has.

    def __str__(self) -> str:
        return " with ".join(map(str, self.paths))

    @property
    def path(self) -> pathlib.Path:
        return self.paths[0]

    @property
    def numbers(self) -> tuple[float, ...]:
        return names.numbers(self.path.name)

    @property
    def series(self) -> tuple[str, ...]:
        """What it shares with those that the same line of a program saved."""
        return tuple(names.series(path.name) for path in self.paths)

    @property
    def items(self) -> set[str]:
        return {key or names.item(self.path.name) for key in self.trees}


def scan(given: str) -> tuple[list[Checkpoint], dict[pathlib.Path, str]]:
    """The checkpoints, with the highest numbers first; and all else, with what it is."""
    if re.match(r"\w\w+:/", given):  # `pathlib` drops the second slash.
        raise ValueError(f"{given} is not a local path. Copy or mount it first.")
    if not (path := pathlib.Path(given).expanduser()).exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file() or formats.is_tree(path) or formats.is_marked(path):
        return [_one(path) or _lone(path)], {}

    listed = sorted(path.iterdir())
    rest = {x: reason for x in listed if (reason := _why_not(x))}
    entries = {x: _one(x) for x in listed if x not in rest}
    shapes = {names.stamp(names.series(x.name)) for x, one in entries.items() if one}
    stamped: dict[str, list[Checkpoint]] = {}
    for entry, one in entries.items():
        if one or names.resembles(entry.name, shapes):  # It may be empty, which reading will tell.
            stamped.setdefault(names.stamp(entry.name), []).append(one or _lone(entry))
        else:
            rest[entry] = "not a checkpoint of Orbax's or Flax's"
    if not stamped:
        raise ValueError(_nothing_in(path))
    is_one = len(stamped) == 1 and not any(map(names.tells_a_time, stamped))
    found = [_joined(items, path if is_one else None) for items in stamped.values()]
    found.sort(key=lambda x: x.numbers, reverse=True)
    return [*itertools.starmap(_compared, itertools.pairwise(found)), found[-1]], rest


def _why_not(entry: pathlib.Path) -> str | None:
    if names.UNFINISHED.search(entry.name):
        return "unfinished"
    if entry.is_symlink() and entry.exists() and entry.resolve().parent == entry.parent.resolve():
        return "a link to one of these"
    return "hidden" if entry.name.startswith(".") else None


def _lone(path: pathlib.Path) -> Checkpoint:
    return Checkpoint((path,), {"": path})


def _one(path: pathlib.Path) -> Checkpoint | None:
    """A folder of trees is one checkpoint, unless their names tell of different times."""
    try:
        if formats.is_tree(path):
            return _lone(path)
        inside = [x for x in sorted(path.iterdir()) if not _why_not(x)] if path.is_dir() else []
        found = [x for x in inside if x.suffix == ".msgpack" or formats.is_tree(x)]
    except OSError:
        return None
    if not formats.is_marked(path) and (
        not found or any(names.tells_a_time(x.name) for x in found)
    ):
        return None
    trees = {x.name.removesuffix(".msgpack"): x for x in found}
    others = tuple(x for x in inside if x not in found and x.name not in formats.MARKS)
    return Checkpoint((path,), trees, others) if trees else _lone(path)


def _joined(items: list[Checkpoint], folder: pathlib.Path | None) -> Checkpoint:
    """`folder` is the whole checkpoint, if it holds nothing else."""
    if len(items) == 1:
        return items[0]
    trees = dict[str, pathlib.Path]()
    for item in items:
        key = names.item(item.path.name)
        key = key if key and key not in trees else item.path.name
        trees |= {f"{key}/{inner}".rstrip("/"): tree for inner, tree in item.trees.items()}
    paths = sorted((x.path for x in items), key=lambda x: not re.search("opt|state", x.name))
    others = tuple(x for item in items for x in item.others)
    return Checkpoint((folder,) if folder else tuple(paths), trees, others)


def _compared(one: Checkpoint, before: Checkpoint) -> Checkpoint:
    """A job that is killed while it saves leaves only some items."""
    is_cut_short = one.items < before.items and set(one.series) <= set(before.series)
    return one._replace(missing=tuple(sorted(before.items - one.items))) if is_cut_short else one


def _nothing_in(path: pathlib.Path) -> str:
    below = (x for depth in (2, 3) for x in path.glob("/".join("*" * depth)))
    if runs := sorted({str(x.parent) for x in below if names.tells_a_time(x.name) and _one(x)}):
        return f"{path} holds no checkpoint itself. Pass a folder that does: {abridge(runs)}"
    held = abridge(sorted(x.name for x in path.iterdir())) or "nothing"
    return (
        f"{path} holds no finished checkpoint of Orbax's, nor a file of Flax's bytes. It holds "
        f"{held}. Is it in another format, such as Equinox's own? {formats.SELF}"
    )
