"""The `specs` option: what is split over which mesh axes inside `shard_map` or `pmap`."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._compat import versions
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, show

Axes = tuple[str, ...]
Split = tuple[Axes, ...]  # For each leading dimension, the mesh axes that split it.


def check_specs(specs: Any) -> None:
    for spec in jax.tree.leaves(specs, lambda x: isinstance(x, jax.P)):
        if not isinstance(spec, jax.P):
            raise TypeError(
                f"`specs` must be a PartitionSpec or a prefix tree of them, as given to "
                f"shard_map; found {spec!r}."
            )


def split_of(spec: Any) -> Split:
    entries = () if spec is None else spec
    return tuple(() if e is None else tuple(e) if isinstance(e, tuple) else (e,) for e in entries)


def union(many: Iterable[Iterable[str]]) -> Axes:
    return tuple(sorted({axis for axes in many for axis in axes}))


def _size(axis: str) -> int | None:
    try:
        return lax.axis_size(axis)
    except NameError:
        return None


def shards(axes: Axes) -> int:
    """The number of pieces. `init` may run outside `shard_map`, where arrays are whole."""
    return math.prod(_size(axis) or 1 for axis in axes)


def offset(length: int, axes: Axes) -> jax.Array | int:
    """Where this device's piece of that `length` starts, along a dimension that `axes` split."""
    return length * lax.axis_index(axes) if axes else 0


def own_piece(whole: jax.Array, split: Split) -> jax.Array:
    for dimension, axes in enumerate(split):
        if axes:
            length = whole.shape[dimension] // shards(axes)
            whole = lax.dynamic_slice_in_dim(whole, offset(length, axes), length, dimension)
    return whole


def _mesh_of(x: jax.Array) -> Any:
    own = jax.typeof(x).sharding.mesh
    return jax.sharding.get_abstract_mesh() if own.empty else own


def is_on_mesh(x: jax.Array) -> bool:
    """Whether `x` may be spread over devices, or has a type that says how it is."""
    mesh = _mesh_of(x)
    return bool(automatic_devices(x) > 1 or mesh.explicit_axes or mesh.manual_axes)


def automatic_devices(x: jax.Array) -> int:
    """How many the compiler may have sharded `x` over.

    No type shows the mesh of `in_shardings`, so several accelerators are taken to form one.
    """
    mesh = _mesh_of(x)
    if mesh.empty and jax.default_backend() != "cpu":
        return jax.device_count()
    return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def replicated(x: jax.Array) -> jax.Array:
    """`x`, whole on every device if its type says that it is sharded."""
    return _resharded(x, jax.P())


def sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`jnp.where` shards an array that it broadcasts, but not one that has its shape already."""
    return _resharded(x, jax.typeof(like).sharding.spec, like) if x.shape == like.shape else x


def _resharded(x: jax.Array, spec: Any, like: jax.Array | None = None) -> jax.Array:
    sharding = jax.typeof(x if like is None else like).sharding
    return jax.sharding.reshard(x, sharding.update(spec=spec)) if any(sharding.spec) else x


def not_reduced(x: Any) -> Any:
    """`x` without the `reduced` axes of its sharding, which few operations take. No data moves."""
    return reduced_like(x, None)


def map_floats(function: Callable[[Any], Any], tree: Any) -> Any:
    """For a state that mirrors the float leaves of `tree`, and has None for the others."""
    return jax.tree.map(lambda x: function(not_reduced(x)) if is_inexact(x) else None, tree)


def reduced_like(x: Any, like: Any) -> Any:
    def axes(y: Any) -> frozenset[str]:
        return jax.typeof(y).sharding.spec.reduced if isinstance(y, jax.Array) else frozenset()

    if not isinstance(x, jax.Array) or axes(x) == axes(like):
        return x
    spec = jax.typeof(x).sharding.spec.update(reduced=axes(like))
    return jax.sharding.reshard(x, jax.typeof(x if axes(x) else like).sharding.update(spec=spec))


def context_of(leaves: Iterable[jax.Array]) -> contextlib.AbstractContextManager[Any]:
    """The mesh that the leaves' types name. Outside it, JAX may leave a new array with no mesh."""
    for sharding in (jax.typeof(x).sharding for x in leaves):
        if any(sharding.spec):
            return jax.sharding.use_abstract_mesh(sharding.mesh)
    return contextlib.nullcontext()


def on_whole(
    function: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    dimensions: Iterable[int],
    split: Split,
) -> jax.Array:
    """Applies `function` with those dimensions gathered, and shards its result as `x` is."""
    gathered, spec = set(dimensions), jax.typeof(x).sharding.spec
    split = tuple(axes if i in gathered else () for i, axes in enumerate(split))
    whole = _resharded(x, jax.P(*(None if i in gathered else e for i, e in enumerate(spec))))
    for dimension, axes in enumerate(split):
        if axes:
            whole = lax.all_gather(whole, axes, axis=dimension, tiled=True)
    return _resharded(own_piece(function(whole), split), spec, like=x)


def to_agree(value: jax.Array, leaves: Iterable[Any], split_over: Axes) -> Axes:
    """The mesh axes over which devices share `leaves`, and so must settle on one `value`."""
    return union([split_over, varying(value).difference(*map(varying, leaves))])


def unmarked_axes() -> Axes:
    """Those of `pmap` and `check_vma=False`, where no type says what differs between devices."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if not varying(lax.axis_index(axis)))


def is_same_over(axis: str, norm: jax.Array) -> jax.Array:
    """Whether all those devices have this norm, as replicas do and separate runs do not."""
    norms = lax.all_gather(jnp.where(jnp.isnan(norm), -1, norm), axis)
    return (norms == norms[0]).all()


def require_bound(axes: Axes) -> None:
    for axis in axes:
        if _size(axis) is None:
            raise ValueError(
                f"`specs` names the mesh axis {axis!r}, but this call is not inside a shard_map "
                "or pmap over it. Correct the name; under plain jit, leave `specs` out."
            )


def varying(leaf: Any) -> frozenset[str]:
    return versions.varying_axes(leaf) if isinstance(leaf, jax.Array) else frozenset()


def require_invariant(path: Path, leaf: Any) -> None:
    """Without `specs`, a leaf that differs between devices has no one norm."""
    if axes := varying(leaf):
        raise ValueError(
            f"{show(path)} varies over the mesh axes {sorted(axes)}, so its norm is ambiguous. "
            "Pass `specs`, the PartitionSpecs that say how the gradients are split, or specs=P() "
            "to use what is on each device."
        )


def pmax(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.pmax(x, axes) if axes else x


def pmean(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.pmean(x, axes) if axes else x
