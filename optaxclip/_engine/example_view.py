"""A norm for each example of each group. Axis 0 of every gradient indexes the examples."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import mesh
from optaxclip._arrays.norms import Norm, measure
from optaxclip._arrays.rescale import Verdict, rescale
from optaxclip._arrays.roots import quotient
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, is_inexact, widen
from optaxclip._base.paths import abridge, flatten, inexact_shapes, show
from optaxclip._engine.clip_state import Outcome
from optaxclip._engine.options import Options
from optaxclip._engine.source import Source
from optaxclip._engine.view import Scope, View
from optaxclip._plan import prefix
from optaxclip._plan.plan import Plan

Reduce = Literal["mean", "sum"]

_FIX = "Take the gradients with jax.vmap(jax.grad(loss), in_axes=(None, 0))."


def each_example(reduce: Reduce, weight_by: str | None, specs: Any) -> Scope:
    """`specs` includes the example axis. The options' `specs` must be `specs_of_one(specs)`."""
    return Scope(functools.partial(ExampleView, reduce, weight_by, specs), averages=True)


def specs_of_one(specs: Any) -> Any:
    mesh.check_specs(specs)
    return jax.tree.map(
        lambda spec: jax.P(*tuple(spec)[1:]), specs, is_leaf=lambda x: isinstance(x, jax.P)
    )


class ExampleView(View):
    """The plan is that of one example, and the norms are one matrix: examples by groups."""

    def __init__(
        self,
        reduce: Reduce,
        weight_by: str | None,
        specs: Any,
        options: Options,
        updates: Any,
        params: Any,
        extra: Any,
    ):
        count, self.across = _examples(updates, specs)
        super().__init__(options, updates, params)
        self.reduce, self.idle, self.weighted = reduce, not self.plan.groups, weight_by is not None
        self.weights, self.invalid = jnp.ones(count, float), jnp.zeros(count, bool)
        self.total = as_float(count * mesh.shards(self.across))  # The weight on all devices.
        if weight_by is not None:
            given = _weights(extra.get(weight_by), weight_by, count, self.across)
            self.invalid = ~(jnp.isfinite(given) & (given >= 0))
            self.weights = jnp.where(self.invalid, 0, given)
            self.updates = jax.tree.map(self._without_padding, updates)
            self.total = self._sum(self.weights)

    def _without_padding(self, leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        return jnp.where(_along(self.weights > 0, leaf), leaf, jnp.zeros_like(leaf))

    def make_plan(self) -> Plan:
        first = jax.tree.map(lambda x: _one_example(x) if is_inexact(x) else x, self.updates)
        if self.params is not None:
            _require_examples(first, self.params)
        return self.options.grouping.plan(first)

    @functools.cached_property
    def grads(self) -> list[jax.Array]:
        """Widened, so that a half-precision result is rounded once, after the sum."""
        return [widen(x) for x in self.plan.take(self.updates)]

    def measure(self, source: Source, **limits: jax.Array) -> list[Norm]:
        each = jax.vmap(lambda grads: measure(grads, self.routing, self.options.p))
        with mesh.context_of(self.grads):
            (norm,) = each(self.grads)
        return [norm._replace(mantissa=jnp.where(self.invalid[:, None], jnp.nan, norm.mantissa))]

    def expand(self, by_group: jax.Array) -> list[jax.Array]:
        return [by_group[None]]

    def rescale(self, factors: list[jax.Array]) -> list[jax.Array]:
        one = jax.vmap(lambda *args: rescale(*args, self.routing, self.options.zero_nonfinite))
        return one(self.grads, factors)

    def finish(self, clipped: list[jax.Array]) -> Any:
        # Divided first, or the sum could overflow.
        shares = _shares(self.weights, self.total) if self.reduce == "mean" else self.weights

        def combine(x: Any, like: Any) -> Any:
            if not is_inexact(x):
                return x
            return self._weigh(widen(x), shares).astype(jnp.result_type(like))

        return jax.tree.map(combine, super().finish(clipped), self.updates)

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
        return mesh.psum(x.sum(0), self.across)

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
    for (path, leaf), spec in zip(entries, prefix.broadcast(specs, entries, "specs"), strict=True):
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
