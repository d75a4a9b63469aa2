"""Which of a checkpoint's weights, moments and batch statistics hold a NaN or Inf."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._report.parts import is_at_hand
from optaxclip._stored.kinds import KINDS, is_injector
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, children, flatten, is_hole, natural_order, show

# What Optax calls them. Anything inside a guard or an `opt_state` counts as a moment too.
_MOMENTS = {"mu", "nu", "trace", "ema", "v", "v_row", "v_col", "sum_of_squares", "e_g", "e_x"}
_HOLDERS = {"opt_state", "clip_state", "inner_state", "inner_opt_state"}
_ROOTS = _MOMENTS | {"params", "model"}  # The keys below which a leaf's own name begins.
_STATISTICS = {"mean", "var"}  # Of Flax's BatchNorm, in Linen and in NNX.


class Arrays(NamedTuple):
    """The names of the leaves that are not finite."""

    weights: list[str]
    moments: dict[str, list[str]]  # Each with those of its moments.
    statistics: list[str]
    saw_weights: bool


def inspect(tree: Any, groups: set[str]) -> Arrays:
    """`groups` are those of its monitors."""
    weights, moments, saw_weights = set(), dict[str, list[str]](), False
    trained = dict(_trained(leaves := list(_floats(tree, ())), groups))
    others = ((_bare(path), x) for path, x in leaves if path not in trained and np.ndim(x))
    statistics = [show(at) for at, x in others if _STATISTICS & {*at[-1:]} and not is_finite(x)]
    for path, leaf in trained.items():
        moment, name = _split(path, groups)
        saw_weights |= moment is None
        if is_finite(leaf):
            continue
        if moment is None:
            weights.add(name)
        else:
            moments.setdefault(name, []).append(moment)
    ordered = {name: moments[name] for name in sorted(moments, key=natural_order)}
    return Arrays(sorted(weights, key=natural_order), ordered, statistics, saw_weights)


def _floats(tree: Any, above: Path) -> Iterator[tuple[Path, Any]]:
    """Those that are not the figures of our own states, or hyperparameters."""
    for path, node in flatten(tree, lambda x: is_hole(x) or type(x) in KINDS or is_injector(x)):
        if (kind := KINDS.get(type(node))) and kind.wraps:
            yield from _floats(getattr(node, kind.wraps, None), (*above, *path, kind.wraps))
        elif is_injector(node):
            inner = dict(children(node)).get(("inner_state",))
            yield from _floats(inner, (*above, *path, "inner_state"))
        elif is_inexact(node):
            yield (*above, *path), node


def _trained(leaves: list[tuple[Path, Any]], groups: set[str]) -> list[tuple[Path, Any]]:
    """A mask or a best loss may be infinite. Where the groups do not tell, only scalars are out."""

    def spelt(keys: Iterable[str]) -> str:
        return f"/{'/'.join(key for key in keys if not key.isdigit())}/"  # A stack has no numbers.

    names = {spelt(group.split("/")) for group in groups}
    named = [(path, x) for path, x in leaves if any(map(spelt(path).__contains__, names))]
    if named and "_rest" not in groups:
        return named
    return [(path, x) for path, x in leaves if np.ndim(x) or _ROOTS.intersection(path)]


def _bare(path: Path) -> Path:
    """Out of NNX's box, if it is one."""
    return path[:-1] if path[-1:] == ("value",) else path


def _split(path: Path, groups: set[str]) -> tuple[str | None, str]:
    """The moment's name, or None for a weight, and the leaf's."""
    bare = _bare(path)
    cuts = [(x[:i], x[i:]) for x in (path, bare) for i in range(len(x)) if show(x[i:]) in groups]
    cuts += [(bare[: i + 1], bare[i + 1 :]) for i, key in enumerate(bare) if key in _ROOTS]
    above, name = cuts[0] if cuts else (bare[:-1], bare)
    if known := [key for key in above if key in _MOMENTS]:
        return known[-1], show(name)
    is_held = _HOLDERS.intersection(above)
    return next(x for x in reversed(above) if not x.isdigit()) if is_held else None, show(name)


def is_finite(leaf: Any) -> bool:
    """An outline counts as finite. So does what other hosts hold, which may not call with us."""
    if isinstance(leaf, jax.ShapeDtypeStruct) or not is_at_hand(leaf):
        return True
    if isinstance(leaf, jax.Array):
        return bool(_all_finite(leaf if leaf.is_fully_addressable else leaf.addressable_data(0)))
    return bool(np.isfinite(leaf).all())


@jax.jit
def _all_finite(leaf: jax.Array) -> jax.Array:
    return jnp.isfinite(leaf).all()
