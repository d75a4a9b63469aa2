"""Clipping each example's gradient before the examples are combined."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxclip._arrays import mesh
from optaxclip._arrays.rescale import clip_leaves
from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, is_inexact, widen
from optaxclip._base.paths import abridge, flatten, inexact_shapes, show
from optaxclip._engine import clip_state
from optaxclip._engine.clip_state import ClipState
from optaxclip._engine.driver import Ord
from optaxclip._plan import prefix
from optaxclip._plan.grouping import GLOBAL, Grouping, Per
from optaxclip._plan.leaves import Stacked
from optaxclip._plan.limits import Limit, LimitLike
from optaxclip._plan.selection import Selector

_FIX = "Take the gradients with jax.vmap(jax.grad(loss), in_axes=(None, 0))."


def clip_per_example(
    max_norm: LimitLike,
    *,
    reduce: str = "mean",
    per: Per = GLOBAL,
    ord: Ord = None,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
    nonfinite: str = "propagate",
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
        specs: Describes the gradients, example axis included. If that axis is split, the result
            covers the examples of all devices.

    Examples:
        >>> tx = oc.clip_per_example(1.0)
        >>> grads = jnp.array([[8.0, 0.0], [0.0, 0.5]])
        >>> print(tx.update(grads, tx.init(jnp.zeros(2)))[0])
        [0.5  0.25]
    """
    limit = Limit(max_norm, "max_norm")
    checks.choice(reduce, "reduce", ("mean", "sum"))
    mesh.check_specs(specs)
    one_example = jax.tree.map(
        lambda spec: jax.P(*tuple(spec)[1:]), specs, is_leaf=lambda x: isinstance(x, jax.P)
    )
    grouping = Grouping(per, stacked, include, exclude, one_example)
    p, zero = checks.order(ord), checks.nonfinite_is_zero(nonfinite)
    checks.metric_name(name)

    def init(params: Any) -> ClipState:
        plan = grouping.plan(params)
        limit.check(plan)
        return clip_state.initial(name, grouping, plan)

    def update(
        updates: Any, state: ClipState, params: Any = None, **extra: Any
    ) -> tuple[Any, ClipState]:
        count, across = _examples(updates, specs)
        first = jax.tree.map(lambda x: _one_example(x) if is_inexact(x) else x, updates)
        plan = grouping.plan(first)
        clip_state.check(state, plan)
        if params is not None:
            _require_examples(first, params)

        def total(x: jax.Array, divisor: int = count) -> jax.Array:
            return mesh.psum((x / divisor).sum(0), across)

        if plan.groups:
            limits = limit.per_group(plan, state.calls)
            each = jax.vmap(lambda leaves: clip_leaves(leaves, limits, plan.layout, p, zero))
            clipped, norm, verdict = each([widen(x) for x in plan.take(updates)])
            state = clip_state.record(
                state,
                norm_before=total(norm.value),
                norm_after=total(verdict.norm_after),
                limit=limits,
                finite=total(as_float(~verdict.finite), 1) == 0,
                clipped=total(as_float(verdict.clipped), 1) / count,
            )
        else:
            clipped = []

        def combine(x: Any, like: Any) -> Any:
            if not is_inexact(x):
                return x
            return total(widen(x), count if reduce == "mean" else 1).astype(jnp.result_type(like))

        return jax.tree.map(combine, plan.put(updates, clipped), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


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
    """The number of examples on all devices, and the mesh axes that they are split over."""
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
    return shape[0] * mesh.shards(across), across
