"""Adaptive gradient clipping: a limit in proportion to the weights, for each unit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip.driver import EACH_GROUP, clipper
from optaxclip._clip.rule import Measurement, stateless, times
from optaxclip._methods.agc import units
from optaxclip._norms.routing import Reduction
from optaxclip._tree import checks
from optaxclip._tree.checks import plain
from optaxclip._tree.floats import as_float
from optaxclip._tree.grouping import LEAF, UNIT, Nonfinite, Options, Ord, Per
from optaxclip._tree.leaves import Leaf, Stacked
from optaxclip._tree.limits import LimitLike
from optaxclip._tree.paths import show
from optaxclip._tree.patterns import Matcher, as_patterns
from optaxclip._tree.plan import Plan
from optaxclip._tree.selection import Selector

OneAxis = int | Sequence[int] | None
Axis = OneAxis | Mapping[Any, OneAxis]
Layout = Literal["out_last", "out_first"]


def adaptive_grad_clip(
    clipping: LimitLike = 0.01,
    eps: ArrayLike = 1e-3,
    axis: Axis = None,
    *,
    per: Per = UNIT,
    layout: Layout = "out_last",
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each unit's gradient to `clipping * max(norm of its weights, eps)`.

    From Brock et al. 2021, arXiv 2102.06171, who use 0.01 at batch size 4096, larger values at
    smaller batches, and leave the classifier unclipped. `update` needs `params`.

    For the shared options, see `help(optaxclip)`.

    Args:
        clipping: The largest ratio of gradient norm to weight norm.
        eps: The least weight norm, so that weights that start at zero can move.
        axis: The axes that one unit spans, or a `{pattern: axes}` dict for the leaves where
            `layout` is wrong. Scalars and vectors are always one unit.
        per: `oc.UNIT`, or any grouping: `oc.GLOBAL` compares the gradient with the whole model.
        layout: `"out_last"` (Flax) spans axis 0 at ranks 2 and 3, and all but the last axis above
            that; a leaf with at most one axis longer than 1 is one unit. That fits
            `(in, heads, head_dim)`, but a 1-D convolution `(k, in, out)` and an attention output
            `(heads, head_dim, out)` need `axis={pattern: (0, 1)}`. `"out_first"` (Equinox,
            PyTorch) spans all but axis 0; a convolution's bias `(out, 1, ...)` is one unit.

    Examples:
        >>> params = {"body": jnp.array([[2.0, 8.0], [0.0, 0.0]]), "head": jnp.ones(1)}
        >>> grads = {"body": jnp.array([[4.0, 4.0], [0.0, 0.0]]), "head": jnp.array([9.0])}
        >>> tx = oc.adaptive_grad_clip(0.5, exclude="head")
        >>> clipped, state = tx.update(grads, tx.init(params), params)
        >>> print(clipped["body"][0], clipped["head"])
        [1. 4.] [9.]
    """
    checks.in_range(eps, "eps", 0)
    axes = _UnitAxes(axis, layout)
    groups = LEAF if per is UNIT else per  # Units are reported by leaf.
    options = Options(groups, ord, stacked, include, exclude, nonfinite, specs, name)
    if per is not UNIT and axis is not None:
        raise ValueError(f"`axis` describes units, but `per` is {per!r}. Leave one of them out.")

    def rule(m: Measurement, clipping: jax.Array) -> jax.Array:
        return _limit(clipping, m.param_norm, eps)

    scope = units.each_unit(axes.reductions) if per is UNIT else EACH_GROUP
    return clipper(stateless(rule), options, scope, clipping=clipping)


@jax.jit
def _limit(clipping: jax.Array, param_norm: jax.Array, eps: ArrayLike) -> jax.Array:
    return times(clipping, jnp.maximum(param_norm, as_float(eps)))


class _UnitAxes:
    """The checked `axis` and `layout` options."""

    def __init__(self, axis: Axis, layout: Layout):
        checks.word(layout, "layout", Layout)
        self._out_last, axis = layout == "out_last", plain(axis)
        by_pattern = axis if isinstance(axis, Mapping) else {}
        self._patterns = as_patterns(list(by_pattern), "axis", "a dict with patterns for keys")
        self._choices = [_parse(value) for value in by_pattern.values()]
        self._fallback = None if isinstance(axis, Mapping) else _parse(axis)

    def reductions(self, plan: Plan) -> tuple[Reduction, ...]:
        paths = [path for leaf in plan.leaves for path in leaf.layers]
        matcher = Matcher(self._patterns, "axis", paths)
        found = {path: matcher.first(path) for path in paths}
        if plan.groups:
            matcher.require_all_matched()
        reductions = []
        for leaf in plan.chosen:
            indices = {found[path] for path in leaf.layers}
            given = [self._fallback if i is None else self._choices[i] for i in indices]
            axes, *others = {self._axes(leaf, one) for one in given}
            if others:
                raise ValueError(
                    f"`axis` gives the layers of {show(leaf.path)} different axes, but they are "
                    'one array. Use a pattern that covers them all, such as "layers/*/kernel".'
                )
            reductions.append(Reduction.of(leaf, axes))
        return tuple(reductions)

    def _axes(self, leaf: Leaf, given: tuple[int, ...] | None) -> tuple[int, ...]:
        own, shape = leaf.own_axes, leaf.layer_shape
        if len(own) <= 1:
            return own
        if given is not None:
            axes = {own[axis] for axis in given if -len(own) <= axis < len(own)}
            if len(axes) != len(given):
                raise ValueError(
                    f"`axis` {given} does not name distinct axes of {show(leaf.path)}, which has "
                    f"shape {shape}. Give axes by leaf with a {{pattern: axes}} dict."
                )
            return tuple(sorted(axes))
        if not self._out_last:
            return own if _is_padded_bias(leaf) else own[1:]
        if sum(length > 1 for length in shape) <= 1:
            return own
        return own[:1] if len(own) <= 3 else own[:-1]


def _is_padded_bias(leaf: Leaf) -> bool:
    """Equinox gives a convolution's bias the shape (out, 1, ...), which a weight can have too."""
    name, rest = leaf.path[-1:], leaf.layer_shape[1:]
    return set(rest) == {1} and (name == ("bias",) or (len(rest) > 1 and name != ("weight",)))


def _parse(axis: OneAxis) -> tuple[int, ...] | None:
    if axis is None:
        return None
    return tuple(
        checks.integer(a, "axis") for a in (axis if isinstance(axis, Sequence) else [axis])
    )
