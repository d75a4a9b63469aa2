"""Every trick that steers XLA. Each stands for a plain expression, named first in its docstring.

A trick must buy a fifth of the optimizer's time, a copy of the model, or a right result. Each says
which, and where. Two stay only because compiling would take several times as long without them.
tests/compat/test_xla.py swaps each for its plain expression, and shows what is lost.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxclip._compat import versions

T = TypeVar("T")
TINY = 2**12  # Elements. A leaf below this costs more to compile than to run.


def narrow(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """`array.astype(dtype)`. Buys a copy of bfloat16 gradients, on a CPU from JAX 0.10.2.

    That backend rates the conversion too costly to repeat in each of Adam's kernels, and stores its
    result. It does repeat the same rounding spelled with bits.
    """
    return _to_bfloat16(array) if dtype == jnp.bfloat16 else array.astype(dtype)


@jax.custom_jvp
def _to_bfloat16(array: jax.Array) -> jax.Array:
    def with_bits(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(lax.reduce_precision(x, 8, 7), jnp.uint32)
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)

    return lax.platform_dependent(array, cpu=with_bits, default=lambda x: x.astype(jnp.bfloat16))


_to_bfloat16.defjvps(lambda tangent, _, __: tangent.astype(jnp.bfloat16))


def apart(leaf: jax.Array) -> jax.Array:
    """`leaf`. Buys a copy of half-precision gradients, on a CPU from JAX 0.10.2.

    That backend stores whatever two kernels both compute, such as the widened leaf that is summed
    and then rescaled. Behind a barrier, they have nothing in common.
    """
    return lax.optimization_barrier(leaf)


def sums_at_scales(
    x: jax.Array,
    scales: np.ndarray,
    term: Callable[..., jax.Array],
    axes: tuple[int, ...],
    devices: int,
) -> jax.Array:
    """`jnp.stack([term(x, s).sum(axes, keepdims=True) for s in scales], -1)`.

    Buys a right result on JAX 0.10, which for an `x` of one element regroups `(x * s) * (x * s)` as
    `x * x * (s * s)`, where `s * s` may overflow. And it buys a GPU the copies of the terms that it
    would store for sums down columns. `devices` is how many `x` may be sharded over.
    """

    def separately() -> jax.Array:
        own, hidden = lax.optimization_barrier((x, list(scales)))
        totals = [lax.reduce_sum(term(own, scale), axes) for scale in hidden]
        return lax.expand_dims(jnp.stack(totals, -1), axes)

    def down_columns() -> jax.Array:
        """Three such sums do not fit one kernel, but three times the columns do. They are cut into
        blocks of rows, or XLA would store their terms. The barrier keeps their layout."""
        axis = axes[-1]
        each, rest = divmod(x.shape[axis], devices)
        if rest or not x.size or (block := math.gcd(each, 512)) < 64:
            return separately()
        own, hidden = lax.optimization_barrier((x, scales))
        cut = own.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])
        wide = term(lax.expand_dims(cut, [-1]), lax.broadcast_to_rank(hidden, cut.ndim + 1))
        blocks = lax.optimization_barrier(lax.reduce_sum(lax.collapse(wide, x.ndim), [axis + 1]))
        totals = lax.reduce_sum(blocks, axes)
        return lax.expand_dims(totals.reshape(*totals.shape[:-1], -1, len(scales)), axes)

    if not axes or x.ndim - 1 in axes:
        return separately()
    return lax.platform_dependent(cuda=down_columns, default=separately)


def stored_once(leaves: list[jax.Array], on_mesh: bool) -> list[jax.Array]:
    """`leaves`, each as the one array that all its readers share. Buys a CPU a copy of the updates.

    To measure an update, that backend stores it. To apply it, it repeats the cheap product with the
    learning rate, and so stores Adam's direction as well. From JAX 0.11.2 a barrier stops that.
    Before, writing one element back does, though on a mesh it would move data.
    """

    def store(x: jax.Array) -> jax.Array:
        if versions.BARRIERS_STORE:
            return lax.optimization_barrier(x)
        if x.size < TINY or on_mesh:
            return x
        start = [lax.optimization_barrier(np.uint32(0))] * x.ndim
        return lax.dynamic_update_slice(x, lax.slice(x, [0] * x.ndim, [1] * x.ndim), start)

    return lax.platform_dependent(leaves, cpu=lambda xs: list(map(store, xs)), default=list)


@jax.custom_jvp
@jax.jit
def overwrite(when: jax.Array, new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
    """`lax.cond(when, lambda: new, lambda: old)`. Buys a GPU three copies of the model.

    On JAX 0.10.2 it copies what either branch returns, and on a mesh it also gathers that. A loop
    of one round or none writes in place.
    """
    return lax.while_loop(lambda x: x[0], lambda x: (~x[0], new), (when, old))[1]


@overwrite.defjvp
def _overwrite_jvp(primals: Any, tangents: Any) -> Any:
    slopes = [jnp.where(primals[0], *pair) for pair in zip(*tangents[1:], strict=True)]
    return overwrite(*primals), slopes


def kept_in_branch(result: jax.Array) -> jax.Array:
    """`result`. Buys a GPU four passes over the model at every step, on JAX 0.10.2.

    That backend rates a branch that only takes sums as cheap, and so always runs it.
    """
    return lax.optimization_barrier(result)


def concatenate_to_sum(vectors: Sequence[jax.Array]) -> jax.Array:
    """`jnp.concatenate(vectors)`, kept as one array. Buys a right result, on every JAX.

    XLA rewrites a sum over a concatenation as one addition after another, whose rounding errors
    grow with the number of leaves.
    """
    return lax.optimization_barrier(jnp.concatenate(vectors))


@jax.jit
def settled(scalars: T) -> T:
    """`scalars`, hidden from the CPU backend, which cannot see through a conditional.

    It would copy the logic behind them, or their constant values, into each leaf's kernels, and
    then compile each of those anew. This buys only compile time: on JAX 0.10.2, a third of that
    of `stabilize`, and over half of that of 32 flows.
    """

    def unseen() -> T:
        always = lax.optimization_barrier(jnp.array(True))
        return lax.cond(always, lambda: scalars, lambda: jax.tree.map(jnp.zeros_like, scalars))

    return lax.platform_dependent(cpu=unseen, default=lambda: scalars)


def pick_each(pick: Callable[[Any], T], indices: list[np.uint32]) -> list[T]:
    """`[pick(index) for index in indices]`, from one kernel, as `settled` has it."""
    return settled(list(map(pick, settled(indices))))


def unstack_last(array: jax.Array) -> list[jax.Array]:
    """`jnp.unstack(array, axis=-1)`, from a few dozen distinct kernels and not one for each piece.

    The array is first cut into rows that the CPU backend cannot tell apart. It too buys only
    compile time: without it, the metrics of 1000 groups take five times as long on JAX 0.10.2.
    """
    count, width = array.shape[-1], 16
    if count <= 2 * width:
        return list(jnp.unstack(array, axis=-1))
    padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -count % width)])
    starts = list(np.arange(0, count, width, dtype=np.uint32))
    rows = pick_each(lambda start: lax.dynamic_slice_in_dim(padded, start, width, -1), starts)
    return [piece for row in rows for piece in jnp.unstack(row, axis=-1)][:count]


def when_any(flag: jax.Array, act: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`lax.cond(flag, act, lambda *_: True, *args)`, for constant `args`. `act` calls the host.

    Buys a right result on every JAX. Under `vmap`, that would call the host at every step, for each
    run. This acts only if any run's flag is set, and once: each of `args` then has the runs on its
    leading axes.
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

    Buys a right result: every JAX drops a pure callback whose result nothing needs. On JAX 0.10.2
    it also buys a copy of the weights, which XLA makes if their update need not wait for a reader.
    """
    return jnp.where(done, array, jnp.zeros_like(array))


def on_cpu(special: Callable[[], T], general: Callable[[], T]) -> T:
    """`general()`, with which `special()` agrees. It gives a CPU its sums in float64.

    On JAX 0.10.2 that buys three tenths of the optimizer's time, and above `ord=2` a copy as well.
    A CPU reads a leaf again for each sum. An accelerator takes several in one read, and may be slow
    at float64 or lack it.
    """
    return lax.platform_dependent(cpu=special, default=general)


def largest_magnitude(x: jax.Array, maximum: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`maximum(abs(x))`, taken over the bits, where NaN ranks above infinity.

    Buys a right result. A maximum of floats can drop a NaN: between devices on every JAX, and on
    0.10.2 within a long array on a CPU. The TPU compiler has no maximum of 64-bit integers, so off
    the CPU those look for a NaN separately.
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

    Buys a round between devices for each stack, on every JAX. If `block` is sharded, adding it into
    the zeros takes an all-reduce, which joins that of the other norms. A copy takes an all-gather.
    """
    sharding = jax.typeof(block).sharding
    whole = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    index = (x + lax.broadcasted_iota(jnp.int32, block.shape, i) for i, x in enumerate(starts))
    places = jnp.zeros(shape, block.dtype).at[tuple(index)]
    return places.add(block, unique_indices=True, out_sharding=whole)
