"""`include` and `exclude`: every way of selecting becomes a set of paths."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optaxclip._tree import checks, patterns
from optaxclip._tree.leaves import Leaf
from optaxclip._tree.paths import Path, flatten, show
from optaxclip._tree.patterns import Matcher, OptionalPattern, as_patterns, no_match, unwrap

# A pattern, a compiled regex, a mask, `where(...)`, or a list of these. Masks are arbitrary trees.
Selector = Any

_EXPECTED = "a pattern, a compiled regex, a boolean mask, oc.where(...) or a list of these"


@dataclasses.dataclass(frozen=True)
class Where:
    predicate: Callable[[str, jax.ShapeDtypeStruct], bool]


def where(predicate: Callable[[str, jax.ShapeDtypeStruct], bool]) -> Where:
    """Selects the leaves for which `predicate(path, leaf)` is true.

    Selection happens while tracing, so `leaf` has a shape and a dtype but no values. In a stack,
    the predicate sees one layer at a time.

    Args:
        predicate: A function of the path, such as `"head/bias"`, and the leaf.

    Examples:
        >>> vectors = oc.where(lambda path, leaf: leaf.ndim < 2)
        >>> print(oc.tree_norm({"w": jnp.ones((2, 2)), "b": jnp.ones(9)}, exclude=vectors))
        2.0
    """
    if not callable(predicate):
        raise TypeError(f"`predicate` must be a function of (path, leaf), got {predicate!r}.")
    return Where(predicate)


def _is_selector(value: Any) -> bool:
    """Tells a member of a list of selectors from a member of a mask that is itself a list."""
    if isinstance(value, str | re.Pattern | OptionalPattern | Where):
        return True
    return callable(value) and jax.tree_util.all_leaves([value])


def parse(selector: Selector, argument: str) -> list[Any] | None:
    """A checked list of selectors, or None if the option was not given."""
    if selector is None:
        return None
    if isinstance(selector, bool | np.bool_ | jax.Array):
        raise TypeError(
            f"`{argument}` must be {_EXPECTED}; got {selector!r}. optax.inject_hyperparams calls "
            f"a mask function as a schedule: if you use it, add static_args=({argument!r},)."
        )
    selector = checks.plain(selector)
    is_list = type(selector) in (list, tuple) and (not selector or any(map(_is_selector, selector)))
    selectors = list(selector) if is_list else [selector]
    for one in selectors:
        checks.refuse_nnx_filter(one, argument)
        if isinstance(unwrap(one), str):
            as_patterns(one, argument, _EXPECTED)
        elif not _is_selector(one) and not callable(one):
            for value in jax.tree.leaves(one):
                _flag(value, argument)
    return selectors


def _flag(value: Any, argument: str) -> bool:
    if checks.is_traced(value) or np.shape(value) or np.asarray(value).dtype != bool:
        raise TypeError(f"`{argument}` must be {_EXPECTED}; found {value!r}.")
    return bool(value)


def select(selectors: list[Any], argument: str, tree: Any, leaves: Sequence[Leaf]) -> set[Path]:
    """The paths, layer by layer, that any of `selectors` picks."""
    paths = [path for leaf in leaves for path in leaf.layers]
    matcher = Matcher([one for one in selectors if isinstance(unwrap(one), str)], argument, paths)
    picked = {path for path in paths if matcher.matches(path)}
    matcher.require_all_matched()
    for one in selectors:
        if isinstance(regex := unwrap(one), re.Pattern):
            found = {path for path in paths if regex.fullmatch("/".join(path))}
            if not found and one is regex:
                raise no_match(argument, regex.pattern, paths)
            picked |= found
        elif isinstance(one, Where):
            for leaf in leaves:
                if leaf.dtype is not None:
                    layer = jax.ShapeDtypeStruct(leaf.layer_shape, leaf.dtype)
                    picked.update(path for path in leaf.layers if one.predicate(show(path), layer))
        elif not isinstance(unwrap(one), str):
            flags = patterns.broadcast(patterns.evaluate(one, tree), flatten(tree), argument)
            for leaf, flag in zip(leaves, flags, strict=True):
                if leaf.dtype is not None and _flag(flag, argument):
                    picked.update(leaf.layers)
    return picked
