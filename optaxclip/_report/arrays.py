"""Which of a checkpoint's weights, moments and batch statistics hold a NaN or Inf."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxclip._report.parts import is_at_hand
from optaxclip._stored.kinds import KINDS, is_injector
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import (
    Path,
    children,
    flatten,
    instances,
    is_hole,
    natural_order,
    show,
    unboxed,
)

# What Optax calls them. Anything inside a guard or an `opt_state` counts as a moment too.
ACCUMULATORS = {"acc_grads": "optax.MultiSteps", "grad_acc": "optax.apply_every"}
_MOMENTS = {"mu", "nu", "trace", "ema", "v", "v_row", "v_col", "sum_of_squares", "e_g", "e_x"}
_HOLDERS = {"opt_state", "clip_state", "inner_state", "inner_opt_state"}
_ROOTS = {"params", "model"}  # The keys below which a weight's own name begins.
_WEIGHTS = re.compile(r"(?:^|_)(?:params|model)(?:_|$)")  # Such as `ema_params`, too.
_SCORES = re.compile("loss|best")
_STATISTICS = {"mean", "var"}  # Of Flax's BatchNorm, in Linen and in NNX.


class Arrays(NamedTuple):
    """The names of the leaves that are not finite, and what was there to look at."""

    weights: list[str]
    moments: dict[str, list[str]]  # Each with those of its moments.
    statistics: list[str]
    others: list[str]  # Arrays that are none of those.
    refused: int  # The latest steps in a row that `optax.apply_if_finite` has skipped.
    seen: frozenset[Path]  # The last key of each weight.
    saw_moments: bool


class _Leaf(NamedTuple):
    above: Path
    name: Path
    moment: str | None  # None for a weight.
    value: Any


def inspect(tree: Any, groups: set[str]) -> Arrays:
    """`groups` are those of its monitors."""
    everything, keys = list(_leaves(tree, ())), collections.defaultdict[Path, set[str]](set)
    for path, _ in everything:
        for depth, key in enumerate(path):
            keys[path[:depth]].add(key)
    leaves = [_read(path, x, groups, keys) for path, x in everything if is_inexact(x)]
    is_trained = _trained(leaves, groups)
    trained = list(itertools.compress(leaves, is_trained))
    rest = (x for x, y in zip(leaves, is_trained, strict=True) if not y and np.ndim(x.value))
    others = [x for x in rest if not is_sound(x.value)]
    has_several = len({_owner(x) for x in trained if not x.moment}) > 1
    spoiled = [
        (show(_owner(x) * has_several + x.name), x.moment) for x in trained if not is_sound(x.value)
    ]
    moments: dict[str, list[str]] = {}
    for name, moment in sorted(spoiled, key=lambda x: natural_order(x[0])):
        if moment:
            moments.setdefault(name, []).append(moment)
    counts = unboxed([x.notfinite_count for x in instances(tree, optax.ApplyIfFiniteState)])
    return Arrays(
        sorted({name for name, moment in spoiled if not moment}, key=natural_order),
        moments,
        [show(x.above + x.name) for x in others if _is_statistic(x)],
        [show(x.above + x.name) for x in others if not _is_statistic(x)],
        refused=max((int(np.max(x)) for x in counts if is_at_hand(x)), default=0),
        seen=frozenset(x.name[-1:] for x in trained if not x.moment),
        saw_moments=any(x.moment for x in trained),
    )


def _owner(leaf: _Leaf) -> Path:
    """What tells one network, or one copy of its weights, from another."""
    return tuple(itertools.takewhile(lambda x: x not in _ROOTS | _HOLDERS | _MOMENTS, leaf.above))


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


def _read(path: Path, value: Any, groups: set[str], keys: dict[Path, set[str]]) -> _Leaf:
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
    return _Leaf(above, name, moments[-1] if moments else None, value)


def _trained(leaves: list[_Leaf], groups: set[str]) -> list[bool]:
    """Which are weights or moments, since a buffer or a best loss may well be infinite.

    A weight has a monitor's group, a moment or a known place. If none has, all are weights.
    """
    moments = (x.name for x in leaves if x.moment and np.ndim(x.value))
    is_named = _among(leaves, [*(group.split("/") for group in groups), *moments])

    def is_placed(leaf: _Leaf) -> bool:
        if leaf.moment:
            return leaf.moment in _MOMENTS or bool(np.ndim(leaf.value))
        return any(map(_WEIGHTS.search, leaf.above)) and not _is_statistic(leaf)

    known = [x or is_placed(leaf) for leaf, x in zip(leaves, is_named, strict=True)]
    if "_rest" not in groups and any(not x.moment for x in itertools.compress(leaves, known)):
        return known
    is_out = (x.moment or _is_statistic(x) or _SCORES.search(show(x.name[-1:])) for x in leaves)
    return [x or not y for x, y in zip(known, is_out, strict=True)]


def _among(leaves: list[_Leaf], names: Iterable[Iterable[str]]) -> list[bool]:
    """Whether each one's path holds any of these. Numbers are left out, as a stack has none."""

    def spelt(keys: Iterable[str]) -> Path:
        return tuple(key for key in keys if not key.isdigit())

    wanted, paths = set(map(spelt, names)) - {()}, (spelt(x.above + x.name) for x in leaves)
    return [any(x[i:j] in wanted for j in range(len(x) + 1) for i in range(j)) for x in paths]


def _is_statistic(leaf: _Leaf) -> bool:
    is_called_so = _STATISTICS.intersection(leaf.name[-1:]) and "params" not in leaf.above
    return bool(is_called_so and np.ndim(leaf.value))


def is_sound(leaf: Any) -> bool:
    """Whether it is finite, or a mask: zeros and minus infinities.

    An outline counts as sound. So does what other hosts hold, which may not call with us.
    """
    if isinstance(leaf, jax.ShapeDtypeStruct) or not is_at_hand(leaf):
        return True
    if isinstance(leaf, jax.Array):
        return bool(_on_device(leaf if leaf.is_fully_addressable else leaf.addressable_data(0)))
    return bool(np.isfinite(leaf).all() or _is_mask(np.asarray(leaf)))


def _is_mask(leaf: Any) -> Any:
    return ((leaf == 0) | (leaf == -np.inf)).all()


@jax.jit
def _on_device(leaf: jax.Array) -> jax.Array:
    return jnp.logical_or(jnp.isfinite(leaf).all(), _is_mask(leaf))
