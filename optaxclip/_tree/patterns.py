"""Matching paths: against glob patterns, and against prefix trees of masks, labels or specs."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Iterable, Sequence
from glob import escape
from typing import Any

import jax

from optaxclip._tree.checks import plain, refuse_nnx_filter
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, flatten, is_hole, nodes, show


@dataclasses.dataclass(frozen=True)
class OptionalPattern:
    pattern: str | re.Pattern[str]


Pattern = str | OptionalPattern


def optional(pattern: str | re.Pattern[str]) -> OptionalPattern:
    """Marks a pattern that may match nothing, which is otherwise an error.

    Args:
        pattern: A pattern or a compiled regex.

    Examples:
        >>> tx = oc.clip_by_global_norm(1.0, exclude=oc.optional("head"))
        >>> state = tx.init({"body": jnp.ones(3)})
    """
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"`pattern` must be a string or a compiled regex, got {pattern!r}.")
    return OptionalPattern(pattern)


def unwrap(pattern: Any) -> Any:
    return pattern.pattern if isinstance(pattern, OptionalPattern) else pattern


def as_patterns(value: Any, argument: str, expected: str) -> list[Pattern]:
    """A checked list from one pattern or several."""
    value = plain(value)
    patterns = list(value) if isinstance(value, list | tuple) else [value]
    for pattern in patterns:
        refuse_nnx_filter(pattern, argument)
        if not isinstance(unwrap(pattern), str):
            raise TypeError(f"`{argument}` must be {expected}; got {pattern!r}.")
        _compile(unwrap(pattern), argument)
    return patterns


def some_patterns(value: Any, argument: str, expected: str, whose: str = "") -> list[Pattern]:
    if not (patterns := as_patterns(value, argument, expected)):
        raise ValueError(f"`{argument}` is an empty list{whose}. Give it at least one pattern.")
    return patterns


_TOKEN = re.compile(r"(?<![^/])\*\*/|\*\*|\[!?+\]?+[^\]/]*\]|.", re.DOTALL)
_GAPS = {"**/": "(?:.*?/)??", "**": ".+?"}


def _translate(token: str) -> str:
    if token == "?":
        return "[^/]"
    if len(token) == 1:
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"(?!/)[^{members}]" if token[1] == "!" else f"[{members}]"


def _regex(tokens: list[str]) -> str:
    """What follows a wildcard takes its earliest match and keeps it, in an atomic group.

    The next wildcard can cover whatever a later match would have, so nothing is lost, and the time
    does not multiply with each wildcard.
    """
    regex, in_star = "(?>", False
    for token in tokens:
        if token in _GAPS:
            regex, in_star = f"{regex}{')' * in_star})(?>{_GAPS[token]}", False
        elif token == "*":
            regex, in_star = f"{regex}{')' * in_star}(?>[^/]*?", True
        else:
            regex += _translate(token)
    return rf"{regex}\Z{')' * in_star})"


def _compile(glob: str, argument: str) -> re.Pattern[str] | None:
    """The regex for the nodes that `glob` matches, or None if it has no wildcard."""
    if not glob:
        raise ValueError(f'`{argument}` holds an empty pattern. Name a key, or use "*".')
    if not any(char in glob for char in "*?["):
        return None
    anywhere = [] if glob.startswith("/") else ["**/"]
    try:
        return re.compile(_regex(anywhere + _TOKEN.findall(glob.strip("/"))), re.DOTALL)
    except re.error as error:
        raise ValueError(
            f"`{argument}` pattern {glob!r} is malformed: {error.msg}. For a key that is spelt "
            f"so, write {escape(glob)!r}."
        ) from None


def _compile_for(paths: Sequence[Path], glob: str, argument: str) -> re.Pattern[str] | None:
    """A part of `glob` that is spelt exactly as a key is, such as `w[0]`, means just that key."""
    odd = {part for part in glob.split("/") if part.strip("*") and escape(part) != part}
    if odd and (odd := odd.intersection(key for path in paths for key in path)):
        parts = (escape(part) if part in odd else part for part in glob.split("/"))
        exact = _compile("/".join(parts), argument)
        if exact and any(exact.fullmatch("/".join(x)) for path in paths for x in nodes(path)):
            return exact
    return _compile(glob, argument)


class Matcher:
    """Matches paths against a list of patterns, and remembers which patterns found anything.

    Patterns without wildcards are looked up, so a list that names every group stays linear.
    """

    def __init__(self, patterns: Sequence[Pattern], argument: str, paths: Sequence[Path]):
        self._patterns = patterns
        self._argument = argument
        self._regexes: list[tuple[int, re.Pattern[str]]] = []
        self._literals: dict[str, list[int]] = {}
        self._cache: dict[Path, list[int]] = {}
        for index, glob in enumerate(map(unwrap, patterns)):
            if regex := _compile_for(paths, glob, argument):
                self._regexes.append((index, regex))
            else:
                self._literals.setdefault(glob.rstrip("/"), []).append(index)

    def _at(self, node: Path) -> list[int]:
        if node not in self._cache:
            text = "/".join(node)
            spellings = ["/".join(node[start:]) for start in range(len(node))]
            spellings.append(f"/{text}".rstrip("/"))
            found = [index for key in spellings for index in self._literals.get(key, ())]
            found += [index for index, regex in self._regexes if node and regex.fullmatch(text)]
            self._cache[node] = found
        return self._cache[node]

    def matches(self, path: Path) -> list[tuple[int, int]]:
        """(depth, pattern index) of each match on the way down to `path`, outermost first."""
        return [(len(node), index) for node in nodes(path) for index in sorted(self._at(node))]

    def first(self, path: Path) -> int | None:
        """The earliest pattern that covers `path`. "*" is last, even after keys are sorted."""
        found = [index for _, index in self.matches(path)]
        return min(found, key=lambda index: (self._patterns[index] == "*", index), default=None)

    def require_all_matched(self) -> None:
        """Raises for a pattern that matched none of the paths asked about."""
        used = {index for found in self._cache.values() for index in found}
        for index, pattern in enumerate(self._patterns):
            if index not in used and isinstance(pattern, str):
                raise no_match(self._argument, pattern, self._cache)


def nearest(text: str, paths: Iterable[Path]) -> str:
    """The few nodes whose last keys look most like `text`."""
    wanted = text.strip("/")
    depth = wanted.count("/") + 1

    def distance(node: Path) -> tuple[float, int, Path]:
        likeness = difflib.SequenceMatcher(None, wanted, "/".join(node[-depth:])).ratio()
        return -likeness, len(node), node

    known = {node for path in paths for node in nodes(path)[1:]} or {()}
    return ", ".join(map(show, sorted(known, key=distance)[:4]))


def no_match(argument: str, pattern: str, paths: Iterable[Path]) -> ValueError:
    return ValueError(
        f"`{argument}` pattern {pattern!r} matches nothing. Nearest: {nearest(pattern, paths)}. "
        "Correct it, or wrap it in oc.optional(...) if it may miss."
    )


def evaluate(tree_or_function: Any, tree: Any) -> Any:
    """Calls a function on `tree`. An Equinox mask is callable too, but has the tree's own type."""
    is_function = callable(tree_or_function) and type(tree_or_function) is not type(tree)
    return tree_or_function(tree) if is_function else tree_or_function


def broadcast(prefix: Any, entries: Sequence[tuple[Path, Any]], argument: str) -> list[Any]:
    """The value that `prefix` gives to each of a flattened tree's entries."""
    given = dict(flatten(prefix, lambda x: is_hole(x) or isinstance(x, jax.P)))
    known = {node for path, _ in entries for node in nodes(path)}
    holes = {path for path, leaf in entries if is_hole(leaf)}
    for path, value in given.items():
        if path not in known and not is_hole(value) and holes.isdisjoint(nodes(path)):
            raise ValueError(
                f"`{argument}` has an entry for {show(path)}, which is not in the tree. "
                f"Nearest: {nearest(show(path), known)}."
            )
    values = []
    for path, leaf in entries:
        node = next((node for node in nodes(path) if node in given), None)
        if node is None and is_inexact(leaf):
            raise ValueError(
                f"`{argument}` has no entry for {show(path)}. Add one for it or for a node above."
            )
        values.append(None if node is None else given[node])
    return values
