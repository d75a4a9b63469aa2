"""The options that the clippers share, and the way from those and a tree to a plan."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from optaxclip._tree import checks, mesh, patterns, selection
from optaxclip._tree.leaves import Leaf, describe_leaves, parse_stacked, refuse_duplicates, unstack
from optaxclip._tree.leaves import Stacked as Stacked
from optaxclip._tree.paths import Path, flatten, is_hole, natural_order, show
from optaxclip._tree.patterns import Matcher, Pattern, some_patterns
from optaxclip._tree.plan import LEFT_OUT, WHOLE, Plan
from optaxclip._tree.selection import Selector as Selector


class Preset(enum.Enum):
    GLOBAL = enum.auto()
    LEAF = enum.auto()
    UNIT = enum.auto()

    def __repr__(self) -> str:
        return f"oc.{self.name}"


GLOBAL = Preset.GLOBAL
"""`per=oc.GLOBAL`: the whole tree is one group."""
LEAF = Preset.LEAF
"""`per=oc.LEAF`: each leaf, or each layer of a stacked leaf, is a group."""
UNIT = Preset.UNIT
"""`per=oc.UNIT`, for `adaptive_grad_clip` only: the weights that feed one output are a group."""

REST = "_rest"


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    source: Any


Patterns = Pattern | Sequence[Pattern]
Per = Preset | Labels | Patterns | Mapping[str, Patterns]
Ord = float | Literal["inf", "infinity"] | None
Nonfinite = Literal["propagate", "zero"]
# Each pattern with the name of its group, or with None if each node that it matches is a group.
_Named = list[tuple[Pattern, str | None]]


def labels(tree_or_function: Any) -> Labels:
    """Groups the leaves that have equal labels.

    Args:
        tree_or_function: A prefix tree of strings or integers, or a function from the tree to
            one, as `optax.partition` takes.

    Examples:
        >>> per = oc.labels({"a": "body", "b": "body", "c": "head"})
        >>> norms = oc.tree_norm({"a": 3.0, "b": 4.0, "c": 1.0}, per=per)
        >>> print(norms["body"], norms["head"])
        5.0 1.0
    """
    return Labels(tree_or_function)


class Options:
    """The shared options, checked once and passed on as one, in the order of the public signatures.

    Those spell each option out, because `optax.inject_hyperparams` and `from_config` read them.
    """

    def __init__(
        self,
        per: Per = GLOBAL,
        ord: Ord = None,
        stacked: Stacked = None,
        include: Selector = None,
        exclude: Selector = None,
        nonfinite: Nonfinite = "propagate",
        specs: Any = None,
        name: str = "clip",
    ):
        self.per = _parse(checks.plain(per))
        self._stacked = parse_stacked(stacked)
        self._include = selection.parse(include, "include")
        self._exclude = selection.parse(exclude, "exclude")
        if self._include == []:
            raise ValueError("`include` is an empty list. Give it at least one pattern.")
        mesh.check_specs(specs)
        self.p = checks.order(ord)
        checks.word(nonfinite, "nonfinite", Nonfinite)
        checks.metric_name(name)
        self.zero_nonfinite, self._specs, self.name = nonfinite == "zero", specs, name

    def plan(self, tree: Any) -> Plan:
        entries, has_specs = flatten(tree), self._specs is not None
        if all(is_hole(value) for _, value in entries):
            return Plan((WHOLE,), [Leaf(path, (path,)) for path, _ in entries], {}, has_specs)
        leaves = unstack(describe_leaves(entries, self._specs), self._stacked)
        chosen = {path for leaf in leaves if leaf.dtype is not None for path in leaf.layers}
        if self._include is not None:
            chosen &= selection.select(self._include, "include", tree, leaves)
        if self._exclude is not None:
            chosen -= selection.select(self._exclude, "exclude", tree, leaves)

        refuse_duplicates(tree, leaves, chosen)
        name_of = self._name_groups(tree, leaves, chosen)
        names = sorted({name_of[path] for path in chosen}, key=natural_order) or [WHOLE]
        number = {name: index for index, name in enumerate(names)}
        groups = {
            position: tuple(number[name_of[p]] if p in chosen else LEFT_OUT for p in leaf.layers)
            for position, leaf in enumerate(leaves)
            if leaf.dtype is not None and not chosen.isdisjoint(leaf.layers)
        }
        return Plan(tuple(names), leaves, groups, has_specs)

    def _name_groups(self, tree: Any, leaves: list[Leaf], chosen: set[Path]) -> dict[Path, str]:
        paths = [path for leaf in leaves for path in leaf.layers]
        if len(set(paths)) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise ValueError(f"Two leaves have the path {show(twice)}. Rename one of their keys.")
        if isinstance(self.per, Preset):
            return {path: WHOLE if self.per is GLOBAL else show(path) for path in paths}
        if isinstance(self.per, Labels):
            found = patterns.broadcast(
                patterns.evaluate(self.per.source, tree), flatten(tree), "per"
            )
            return {
                path: _label(label, leaf)
                for leaf, label in zip(leaves, found, strict=True)
                if leaf.dtype is not None
                for path in leaf.layers
            }
        return _name_matches(self.per, paths, chosen)


def _parse(per: Any) -> Preset | Labels | _Named:
    if per is UNIT:
        raise ValueError("`per=oc.UNIT` is for adaptive_grad_clip only. Use oc.LEAF here.")
    if isinstance(per, Preset | Labels):
        return per
    if not isinstance(per, Mapping) or not per:
        return [(pattern, None) for pattern in _patterns([] if per == {} else per, "")]
    for name in per:
        if not isinstance(name, str | int) or name == "":
            raise TypeError(f"`per` names a group {name!r}. Use a non-empty string.")
    return [(x, str(name)) for name in per for x in _patterns(per[name], f" for {name!r}")]


def _patterns(given: Any, whose: str) -> list[Pattern]:
    expected = "patterns, a {name: patterns} dict, oc.GLOBAL, oc.LEAF or oc.labels(...)"
    return some_patterns(given, "per", expected, whose)


def _name_matches(per: _Named, paths: list[Path], chosen: set[Path]) -> dict[Path, str]:
    matcher = Matcher([pattern for pattern, _ in per], "per", paths)
    matches = {path: matcher.matches(path) for path in paths}
    matcher.require_all_matched()
    names = {}
    for path, found in matches.items():
        if found and path in chosen:
            name, *others = sorted({per[i][1] or show(path[: found[0][0]]) for _, i in found})
            if others:
                raise ValueError(
                    f"`per` puts {show(path)} in both {name!r} and {others[0]!r}. Narrow the "
                    "patterns of one."
                )
            names[path] = name
    if len(names) < len(chosen) and REST in names.values():
        raise ValueError(
            f"`per` makes a group {REST!r}, which is also the name for the leaves that match "
            f"nothing, such as {show(min(chosen - names.keys()))}. Match those too, or give the "
            "group another name with a {name: patterns} dict."
        )
    return dict.fromkeys(chosen, REST) | names


def _label(label: Any, leaf: Leaf) -> str:
    if label is None or label == "" or checks.is_traced(label) or np.shape(label):
        raise TypeError(
            f"`per` labels {show(leaf.path)} with {label!r}. Use a non-empty string or an integer."
        )
    return str(label)
