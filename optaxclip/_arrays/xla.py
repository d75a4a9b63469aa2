"""Every trick that steers XLA. Each stands for a plain expression, named first in its docstring.

tests/arrays/test_xla.py swaps each for that expression, and shows what the compiled program loses.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._arrays import mesh

T = TypeVar("T")


def narrow(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """`array.astype(dtype)`, in a form that fuses into the optimizer.

    The CPU backend rates the conversion to bfloat16 too costly to repeat in each of Adam's kernels,
    and stores a copy of the gradients. It does repeat the same rounding spelled with bits.
    """
    return _to_bfloat16(array) if dtype == jnp.bfloat16 else array.astype(dtype)


@jax.custom_jvp
def _to_bfloat16(array: jax.Array) -> jax.Array:
    def with_bits(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(lax.reduce_precision(x, 8, 7), jnp.uint32)
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)

    return lax.platform_dependent(array, cpu=with_bits, default=lambda x: x.astype(jnp.bfloat16))


_to_bfloat16.defjvps(lambda tangent, _, __: tangent.astype(jnp.bfloat16))


def apart(leaves: T) -> T:
    """`leaves`, as inputs that have nothing in common with any other kernel's.

    The CPU backend stores whatever two kernels both compute: the squares that Adam takes too, or a
    widened copy of a half-precision leaf. Two equal sums over one leaf, such as a monitor's and a
    clipper's, are still merged. Each leaf has its own barrier, since a shared one would vary over
    all their mesh axes.
    """
    return jax.tree.map(lax.optimization_barrier, leaves)


def sums_at_scales(
    x: jax.Array, scales: np.ndarray, term: Callable[..., jax.Array], axes: tuple[int, ...]
) -> jax.Array:
    """`jnp.stack([term(x, s).sum(axes, keepdims=True) for s in scales], -1)`.

    As it stands, that costs a GPU up to three times the kernels of one sum. And for an `x` of one
    element, JAX 0.10 regroups `(x * s) * (x * s)` as `x * x * (s * s)`, where `s * s` may overflow.
    """
    devices = mesh.automatic_sizes(x)

    def terms() -> list[jax.Array]:
        own, hidden = lax.optimization_barrier((x, list(scales)))
        return [term(own, scale) for scale in hidden]

    def stack(totals: Iterable[jax.Array], axes: tuple[int, ...] = axes) -> jax.Array:
        return side_by_side([lax.expand_dims(total, axes) for total in totals])

    def separately(axes: tuple[int, ...] = axes) -> jax.Array:
        return stack((lax.reduce_sum(each, axes) for each in terms()), axes)

    def along_rows() -> jax.Array:
        """One reduction has three results, but on a mesh XLA would gather its pieces. There, sums
        of short rows share a kernel, and a second adds them up. Over two mesh axes, that could
        take a further round between devices."""
        if not mesh.is_on_mesh(x):
            zeros = list(np.zeros_like(scales))
            return stack(lax.reduce(terms(), zeros, lambda a, b: list(map(lax.add, a, b)), axes))
        first = axes
        if math.prod(x.shape[axis] for axis in axes) > 8192 and len(devices) <= 1:
            while math.prod(x.shape[axis] for axis in first[1:]) >= 128:
                first = first[1:]
        return separately(first).sum(axes, keepdims=True)

    def down_columns() -> jax.Array:
        """Three such sums do not fit one kernel, but three times the columns do. They are cut into
        blocks of rows, or XLA would store their terms. The barrier keeps their layout."""
        axis = axes[-1]
        each, rest = divmod(x.shape[axis], math.prod(devices))
        if rest or not x.size or (block := math.gcd(each, 512)) < 64:
            return separately()
        own, hidden = lax.optimization_barrier((x, scales))
        cut = own.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])
        wide = term(lax.expand_dims(cut, [-1]), lax.broadcast_to_rank(hidden, cut.ndim + 1))
        blocks = lax.optimization_barrier(lax.reduce_sum(lax.collapse(wide, x.ndim), [axis + 1]))
        totals = lax.reduce_sum(blocks, axes)
        return lax.expand_dims(totals.reshape(*totals.shape[:-1], -1, len(scales)), axes)

    on_gpu = separately if not axes else along_rows if x.ndim - 1 in axes else down_columns
    return lax.platform_dependent(cuda=on_gpu, default=separately)


@jax.jit
def side_by_side(arrays: list[jax.Array]) -> jax.Array:
    """`jnp.stack(arrays, -1)`, which on a GPU would be a kernel of its own."""
    shape = (1,) * arrays[0].ndim + (len(arrays),)
    column, stacked = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1), arrays[0][..., None]
    for position, array in enumerate(arrays[1:], 1):
        stacked = jnp.where(column == position, array[..., None], stacked)
    return stacked


def stored_once(leaf: jax.Array) -> jax.Array:
    """`leaf`, as the one array that all its readers share. Subnormal numbers may become zero.

    To measure an update, the CPU backend stores it. To apply it, it repeats the cheap product with
    the learning rate, and so stores Adam's direction as well. It never repeats a division.
    """

    def over_one(x: jax.Array) -> jax.Array:
        return x / jnp.where(jnp.isnan(x), x, jnp.ones_like(x))

    return lax.platform_dependent(leaf, cpu=over_one, default=lambda x: x)


def only_when(needed: jax.Array, compute: Callable[[], T]) -> T:
    """`compute()`, whose small result is replaced by ones on a CPU if it is not `needed`."""
    traced = jax.jit(compute)

    def skip() -> T:
        return jax.tree.map(lambda x: mesh.varying_like(jnp.ones_like(x), x), traced.eval_shape())

    return branch_on_cpu(lambda: lax.cond(in_any_run(needed), traced, skip), traced)


def concatenate_to_sum(vectors: list[jax.Array]) -> jax.Array:
    """`jnp.concatenate(vectors)`, kept as one array.

    XLA rewrites a sum over a concatenation as one addition after another, whose rounding errors
    grow with the number of leaves.
    """
    return lax.optimization_barrier(jnp.concatenate(vectors))


def pick_each(pick: Callable[[Any], T], indices: list[np.uint32]) -> list[T]:
    """`[pick(index) for index in indices]`, with the indices hidden from the CPU backend.

    It compiles one kernel for each distinct fusion, and a constant index would make every group's
    kernels distinct. It cannot see through a conditional.
    """

    def each(indices: list[Any]) -> list[T]:
        return [pick(index) for index in indices]

    def unseen() -> list[T]:
        always, hidden = lax.optimization_barrier((jnp.array(True), indices))
        return lax.cond(always, each, lambda hidden: each(hidden[:1]) * len(hidden), hidden)

    if not indices:
        return []
    return lax.platform_dependent(cpu=unseen, default=lambda: each(indices))


def unstack_last(array: jax.Array) -> list[jax.Array]:
    """`jnp.unstack(array, axis=-1)`, from a few dozen distinct kernels and not one for each piece.

    The array is first cut into rows that the CPU backend cannot tell apart.
    """
    count, width = array.shape[-1], 16
    if count <= 2 * width:
        return list(jnp.unstack(array, axis=-1))
    padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -count % width)])
    starts = list(np.arange(0, count, width, dtype=np.uint32))
    rows = pick_each(lambda start: lax.dynamic_slice_in_dim(padded, start, width, -1), starts)
    return [piece for row in rows for piece in jnp.unstack(row, axis=-1)][:count]


@jax.custom_batching.custom_vmap
def in_any_run(flags: jax.Array) -> jax.Array:
    """`flags`, which under `vmap` are set for all runs if they are for one.

    A branch on a batch of flags would become a select, which runs every side.
    """
    return flags


in_any_run.def_vmap(lambda size, batched, flags: (in_any_run(flags.any(0)), False))


def when_any(flag: jax.Array, act: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`lax.cond(flag, act, lambda *_: True, *args)`, for constant `args`. `act` calls the host.

    Under `vmap` that would call the host at every step, for each run. This acts only if any run's
    flag is set, and once: each of `args` then has the runs on its leading axes.
    """

    @jax.custom_batching.custom_vmap
    def once(flag: jax.Array, args: Any) -> jax.Array:
        return lax.cond(flag.any(), lambda: act(*args), lambda: True)

    @once.def_vmap
    def for_all_runs(size: int, batched: list[Any], *given: Any) -> tuple[jax.Array, bool]:
        def widen(x: jax.Array, has_runs: bool) -> jax.Array:
            return x if has_runs else lax.broadcast(x, (size,))

        return once(*jax.tree.map(widen, given, tuple(batched))), False

    return once(flag, args)


def after(done: jax.Array, array: jax.Array) -> jax.Array:
    """`array`, which cannot be had without `done`, a flag that is always true.

    JAX and XLA drop a pure callback whose result nothing needs.
    """
    return jnp.where(done, array, jnp.zeros_like(array))


def branch_on_cpu(with_branch: Callable[[], T], without_branch: Callable[[], T]) -> T:
    """Either function, since they agree: whichever suits the platform.

    A CPU pays for every pass over memory and little for a branch. An accelerator can fuse several
    sums into one read, and may stall on a branch.
    """
    return lax.platform_dependent(cpu=with_branch, default=without_branch)


def largest_magnitude(x: jax.Array, maximum: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`maximum(abs(x))`, taken over the bits, where NaN ranks above infinity.

    A maximum of floats can drop a NaN, within a long array on a CPU or between devices. The TPU
    compiler has no maximum of 64-bit integers, so off the CPU those look for a NaN separately.
    """

    def by_bits(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(jnp.abs(x), jnp.dtype(f"int{8 * x.dtype.itemsize}"))
        return lax.bitcast_convert_type(maximum(bits), x.dtype)

    def by_flag(x: jax.Array) -> jax.Array:
        return jnp.where(maximum(jnp.isnan(x).astype(jnp.int32)) > 0, jnp.nan, maximum(jnp.abs(x)))

    if x.dtype.itemsize < 8:
        return by_bits(x)
    return lax.platform_dependent(x, cpu=by_bits, default=by_flag)


def pad_with_zeros(block: jax.Array, starts: list[Any], shape: tuple[int, ...]) -> jax.Array:
    """Zeros of that `shape` with `block` from `starts` on, whole on every device.

    If `block` is sharded, adding it into the zeros takes an all-reduce, which joins that of the
    other norms. Copying it would take an all-gather of its own.
    """
    sharding = jax.typeof(block).sharding
    whole = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    index = (x + lax.broadcasted_iota(jnp.int32, block.shape, i) for i, x in enumerate(starts))
    places = jnp.zeros(shape, block.dtype).at[tuple(index)]
    return places.add(block, unique_indices=True, out_sharding=whole)
