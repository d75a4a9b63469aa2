"""Clipping each example's gradient before the examples are combined."""

from __future__ import annotations

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxclip._clip.clip_state import Outcome
from optaxclip._clip.driver import Scope, View, clipper
from optaxclip._clip.measured import Measured
from optaxclip._clip.rule import FIXED
from optaxclip._norms.norms import measure
from optaxclip._norms.rescale import Verdict
from optaxclip._norms.sums import Norm
from optaxclip._tree import checks, mesh, patterns
from optaxclip._tree.floats import as_float, is_inexact, quotient, widen
from optaxclip._tree.grouping import GLOBAL, Nonfinite, Options, Ord, Per, Selector, Stacked
from optaxclip._tree.limits import LimitLike
from optaxclip._tree.paths import abridge, flatten, inexact_shapes, show
from optaxclip._tree.plan import Plan

Reduce = Literal["mean", "sum"]

_FIX = "Take the gradients with jax.vmap(jax.grad(loss), in_axes=(None, 0))."


def clip_per_example(
    max_norm: LimitLike,
    *,
    reduce: Reduce = "mean",
    weight_by: str | None = None,
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: Nonfinite = "propagate",
    specs: Any = None,
    name: str = "clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each example's gradient, then combines the examples.

    Axis 0 of each gradient leaf indexes examples, as `jax.vmap(jax.grad(loss))` gives them. `init`
    takes the plain parameters. Float leaves that are left out are combined without clipping. The
    metrics are means over the examples.

    This gives no differential privacy. For that, use jax-privacy.

    Args:
        max_norm: The largest norm that one example's gradient may have.
        reduce: `"mean"` or `"sum"`.
        weight_by: A keyword, such as `"mask"`, by which `update` must be given a weight for each
            example. It applies after clipping, to the result and the metrics, and the mean divides
            by the total weight. An example of weight 0 is padding, and may hold anything. One whose
            weight is negative or not finite is treated as if it held a NaN.
        specs: Describes the gradients, example axis included. If that axis is split, the result
            covers the examples of all devices.

    Examples:
        >>> tx = oc.clip_per_example(1.0)
        >>> grads = jnp.array([[8.0, 0.0], [0.0, 0.5]])
        >>> print(tx.update(grads, tx.init(jnp.zeros(2)))[0])
        [0.5  0.25]
    """
    checks.word(reduce, "reduce", Reduce)
    checks.weight_keyword(weight_by, "mask")
    options = Options(per, ord, stacked, include, exclude, nonfinite, _specs_of_one(specs), name)
    scope = Scope(functools.partial(_ExampleView, reduce, weight_by, specs))
    return clipper(FIXED, options, scope, max_norm=max_norm)


def _specs_of_one(specs: Any) -> Any:
    mesh.check_specs(specs)
    return jax.tree.map(
        lambda spec: jax.P(*tuple(spec)[1:]), specs, is_leaf=lambda x: isinstance(x, jax.P)
    )


class _ExampleView(View):
    """The plan is that of one example, and the norms are one matrix: examples by groups."""

    scales_whole = False

    def __init__(
        self,
        reduce: Reduce,
        weight_by: str | None,
        specs: Any,
        options: Options,
        grads: Measured,
        params: Any,
        extra: Any,
    ):
        updates = grads.tree
        count, self.across = _examples(updates, specs)
        first = jax.tree.map(lambda x: _one_example(x) if is_inexact(x) else x, updates)
        if params is not None:
            _require_examples(first, params)
        plan = options.plan(first)
        self.reduce, self.idle, self.weighted = reduce, not plan.groups, weight_by is not None
        self.weights, self.invalid = jnp.ones(count, float), jnp.zeros(count, bool)
        self.total = as_float(count * mesh.shards(self.across))  # The weight on all devices.
        if weight_by is not None:
            given = _weights(extra.get(weight_by), weight_by, count, self.across)
            self.invalid = ~(jnp.isfinite(given) & (given >= 0))
            self.weights = jnp.where(self.invalid, 0, given)
            updates = jax.tree.map(self._without_padding, updates)
            self.total = self._sum(self.weights)
        super().__init__(options, plan, Measured(updates), params)
        # Widened, so that a half-precision result is rounded once, after the sum.
        self.leaves = list(map(widen, self.leaves))

    def _without_padding(self, leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        x = mesh.not_reduced(leaf)
        return mesh.reduced_like(jnp.where(_along(self.weights > 0, x), x, jnp.zeros_like(x)), leaf)

    def measure(self, grads: Measured) -> list[Norm]:
        return []  # No one else has a use for these norms, so they wait until they are needed.

    def differentiable(self) -> list[Norm]:
        each = jax.vmap(lambda grads: measure(grads, self.routing, self.options.p))
        with mesh.context_of(self.leaves):
            (norm,) = each(self.leaves)
        return [norm._replace(mantissa=jnp.where(self.invalid[:, None], jnp.nan, norm.mantissa))]

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        return [by_group[None]]

    def rescale(self, leaves: list[jax.Array], factors: list[jax.Array]) -> list[jax.Array]:
        return jax.vmap(super().rescale)(leaves, factors)

    def tells_of(self, plan: Plan) -> bool:
        return False  # Its norms are means over the examples.

    def finish(self, clipped: list[jax.Array]) -> Any:
        # Divided first, or the sum could overflow.
        shares = _shares(self.weights, self.total) if self.reduce == "mean" else self.weights

        def combine(x: Any, like: Any) -> Any:
            if not is_inexact(x):
                return x
            mean = self._weigh(widen(mesh.not_reduced(x)), shares).astype(jnp.result_type(like))
            return mesh.reduced_like(mean, x)

        return jax.tree.map(combine, super().finish(clipped), self.tree)

    def summarize(self, verdicts: list[Verdict]) -> Outcome:
        (verdict,) = verdicts
        spoiled = self._sum(as_float(~verdict.finite))
        counted, total, any_finite = jnp.asarray(True), self.total, None
        if self.options.zero_nonfinite:  # A zeroed example is left out, unless all are.
            total = self._weigh(as_float(verdict.finite), self.weights)[None]
            counted, any_finite = verdict.finite | (total == 0), total[0] > 0

        def mean(x: jax.Array) -> jax.Array:
            return self._weigh(jnp.where(counted, x, 0), _shares(self.weights[:, None], total))

        before, after = mean(verdict.norm.value), mean(verdict.norm_after)
        clipped = _shares(self._weigh(as_float(verdict.clipped), self.weights), total.ravel())
        empty = (self.total == 0) & (spoiled == 0) if self.weighted else None
        return Outcome(before, after, verdict.limit[0], spoiled == 0, clipped, any_finite, empty)

    def _sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x.sum(0), self.across)

    def _weigh(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        return self._sum(x * _along(weights, x).astype(x.dtype))


def _along(by_example: jax.Array, like: Any) -> jax.Array:
    return lax.expand_dims(by_example, range(by_example.ndim, jnp.ndim(like)))


def _shares(weights: jax.Array, total: jax.Array) -> jax.Array:
    return quotient(weights, jnp.where(total > 0, total, 1))


def _weights(given: Any, keyword: str, count: int, across: mesh.Axes) -> jax.Array:
    weights = as_float(checks.given_weight(given, keyword))
    if weights.shape != (count,):
        raise ValueError(
            f"`{keyword}` has shape {weights.shape}. Give one weight for each of the {count} "
            f"examples{' on this device' * bool(across)}."
        )
    return weights


def _one_example(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)


def _require_examples(first: Any, params: Any) -> None:
    """A plain gradient would lose its first axis, and then broadcast against the parameters."""
    shapes = dict(inexact_shapes(params))
    for path, shape in inexact_shapes(first):
        if shapes.get(path, shape) != shape:
            raise ValueError(
                f"One example of {show(path)} in `updates` has shape {shape}, but in "
                f"`params` it has {shapes[path]}. {_FIX}"
            )


def _examples(grads: Any, specs: Any) -> tuple[int, mesh.Axes]:
    """The number of examples on this device, and the mesh axes that they are split over."""
    entries = flatten(grads)
    found = {}
    for (path, leaf), spec in zip(
        entries, patterns.broadcast(specs, entries, "specs"), strict=True
    ):
        if is_inexact(leaf):
            shape, across = jnp.shape(leaf), mesh.union(mesh.split_of(spec)[:1])
            found[shape[:1], across] = f"{show(path)} {shape}"
    (shape, across), *others = found or [((1,), ())]
    if others or not shape or not shape[0]:
        raise ValueError(
            "clip_per_example needs the same examples, split in the same way, on axis 0 of every "
            f"leaf of `updates`; got {abridge(list(found.values()))}. {_FIX}"
        )
    mesh.require_bound(across)
    return shape[0], across
