"""Which of a tree's floats are weights, and which are moments. Only their paths tell."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import optax

from optaxclip._stored.kinds import KINDS, is_injector
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, children, flatten, is_hole, show

# What Optax calls them. Anything inside a guard or an `opt_state` counts as a moment too.
ACCUMULATORS = {"acc_grads": "optax.MultiSteps", "grad_acc": "optax.apply_every"}
_MOMENTS = {"mu", "nu", "trace", "ema", "v", "v_row", "v_col", "sum_of_squares", "e_g", "e_x"}
_HOLDERS = {"opt_state", "clip_state", "inner_state", "inner_opt_state"}
_ROOTS = {"params", "model"}  # The keys below which a weight's own name begins.
_WEIGHTS = re.compile(r"(?:^|_)(?:params|model)(?:_|$)")  # Such as `ema_params`, too.
_SCORES = re.compile("loss|best")  # Scalars that a loop saves beside its weights.
_STATISTICS = {"mean", "var"}  # Of Flax's BatchNorm, in Linen and in NNX.


class Leaf(NamedTuple):
    above: Path
    name: Path  # Within its network.
    moment: str | None  # None for a weight.
    value: Any

    @property
    def owner(self) -> Path:
        """What tells one network, or one copy of its weights, from another."""
        ends = _ROOTS | _HOLDERS | _MOMENTS
        return tuple(itertools.takewhile(lambda key: key not in ends, self.above))

    @property
    def is_statistic(self) -> bool:
        is_called_so = _STATISTICS.intersection(self.name[-1:]) and "params" not in self.above
        return bool(is_called_so and np.ndim(self.value))


def sort_out(tree: Any, groups: set[str]) -> tuple[list[Leaf], list[Leaf]]:
    """The weights and moments, and the other arrays. `groups` are those of the tree's monitors."""
    everything, keys = list(_leaves(tree, ())), collections.defaultdict[Path, set[str]](set)
    for path, _ in everything:
        for depth, key in enumerate(path):
            keys[path[:depth]].add(key)
    leaves = [_read(path, x, groups, keys) for path, x in everything if is_inexact(x)]
    is_trained = _trained(leaves, groups)
    others = [x for x, y in zip(leaves, is_trained, strict=True) if not y and np.ndim(x.value)]
    return list(itertools.compress(leaves, is_trained)), others


def _leaves(tree: Any, above: Path) -> Iterator[tuple[Path, Any]]:
    """Those that are not the figures of our own states, or hyperparameters."""
    for path, node in flatten(tree, lambda x: is_hole(x) or type(x) in KINDS or is_injector(x)):
        if kind := KINDS.get(type(node)):
            beside = "acc_grads" if isinstance(node, optax.MultiStepsState) else None
            for field in filter(None, (kind.wraps, beside)):
                yield from _leaves(getattr(node, field, None), (*above, *path, field))
        elif is_injector(node):
            inner = dict(children(node)).get(("inner_state",))
            yield from _leaves(inner, (*above, *path, "inner_state"))
        else:
            yield (*above, *path), node


def _read(path: Path, value: Any, groups: set[str], keys: dict[Path, set[str]]) -> Leaf:
    """Its name is a monitor's group, or else what follows its moment, or else its root.

    `keys` has those of each node. By its neighbours, a layer called `v` is no moment.
    """

    def is_moment(depth: int) -> bool:
        key, beside, above = path[depth], keys[path[:depth]], set(path[:depth])
        is_state = (
            "count" in beside or _HOLDERS & above or (beside <= _MOMENTS and not _ROOTS & above)
        )
        return key in ACCUMULATORS or (key in _MOMENTS and bool(is_state))

    is_boxed = len(path) > 1 and keys[path[:-1]] == {"value"}  # As NNX keeps an array.
    bare = path[:-1] if is_boxed else path
    cuts = [(x[:i], x[i:]) for x in (path, bare) for i in range(len(x)) if show(x[i:]) in groups]
    ends = [i + 1 for i in range(len(bare)) if is_moment(i)]
    ends += [i + 1 for i, key in enumerate(bare) if key in _HOLDERS][-1:]
    ends += [i + 1 for i, key in enumerate(bare) if _WEIGHTS.search(key)]
    above, name = [*cuts, *((bare[:i], bare[i:] or path[i:]) for i in ends), ((), bare)][0]
    moments = [key for depth, key in enumerate(above) if is_moment(depth)]
    if not moments and _HOLDERS.intersection(above):
        moments = [key for key in above if not key.isdigit()]
    return Leaf(above, name, moments[-1] if moments else None, value)


def _trained(leaves: list[Leaf], groups: set[str]) -> list[bool]:
    """Which are weights or moments, since a buffer or a best loss may well be infinite.

    A weight has a monitor's group, a moment or a known place. If none has, all are weights.
    """
    moments = (x.name for x in leaves if x.moment and np.ndim(x.value))
    is_named = _among(leaves, [*(group.split("/") for group in groups), *moments])

    def is_placed(leaf: Leaf) -> bool:
        if leaf.moment:
            return leaf.moment in _MOMENTS or bool(np.ndim(leaf.value))
        return any(map(_WEIGHTS.search, leaf.above)) and not leaf.is_statistic

    known = [x or is_placed(leaf) for leaf, x in zip(leaves, is_named, strict=True)]
    if "_rest" not in groups and any(not x.moment for x in itertools.compress(leaves, known)):
        return known
    is_out = (x.moment or x.is_statistic or _SCORES.search(show(x.name[-1:])) for x in leaves)
    return [x or not y for x, y in zip(known, is_out, strict=True)]


def _among(leaves: list[Leaf], names: Iterable[Iterable[str]]) -> list[bool]:
    """Whether each one's path holds any of these. Numbers are left out, as a stack has none."""

    def spelt(keys: Iterable[str]) -> Path:
        return tuple(key for key in keys if not key.isdigit())

    wanted, paths = set(map(spelt, names)) - {()}, (spelt(x.above + x.name) for x in leaves)
    return [any(x[i:j] in wanted for j in range(len(x) + 1) for i in range(j)) for x in paths]
