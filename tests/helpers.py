import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optaxclip._selfcheck.reference.arrays import clip64 as clip64
from optaxclip._selfcheck.reference.arrays import f64
from optaxclip._selfcheck.reference.arrays import norm64 as norm64
from optaxclip._selfcheck.reference.rules import median_limit64 as median_limit64

NAN, INF = float("nan"), float("inf")
DATA = pathlib.Path(__file__).parent / "data"
ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ROOT / "studies/results"
RANKS = {f"r{len(shape)}": shape for shape in [(), (3,), (3, 4), (2, 3, 4), (2, 2, 3, 4)]}


def f32(*values):
    return jax.device_put(np.array(values, np.float32))


def random_like(shapes, seed=0, scale=1.0, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jax.device_put(np.asarray(scale * rng.standard_normal(shape), dtype)),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def once(tx, grads, params=None, **extra):
    """The updates and state after a first step, taken op by op."""
    return tx.update(grads, tx.init(grads if params is None else params), params, **extra)


@functools.partial(jax.jit, static_argnums=0)
def run(tx, sequence, params=None, state=None, **extra):
    """The stacked updates and the last state. Each of `extra` has a value for each step."""
    if isinstance(sequence, list):
        sequence = jax.tree.map(lambda *xs: jnp.stack(xs), *sequence)
    if state is None:
        state = tx.init(jax.tree.map(lambda x: x[0], sequence) if params is None else params)

    def step(state, inputs):
        return tx.update(inputs[0], state, params, **inputs[1])[::-1]

    return jax.lax.scan(step, state, (sequence, extra))[::-1]


def close(actual, expected, rtol=1e-5, atol=0.0):
    """`expected` may spell each array as a list."""
    jax.tree.map(
        lambda a, e: np.testing.assert_allclose(f64(a), f64(e), rtol, atol), actual, expected
    )


def same_bits(actual, expected):
    def check(a, e):
        a, e = np.asarray(a), np.asarray(e)
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        assert a.tobytes() == e.tobytes(), (a, e)

    jax.tree.map(check, actual, expected)


def lowered(clipper, shapes, dtype=jnp.float32):
    """The donated step of `clipper` and AdamW, on gradients of `dtype`."""
    return lowered_step(optax.chain(clipper, optax.adamw(1e-3)), shapes, dtype)


def lowered_step(tx, shapes, dtype=jnp.float32, **extra):
    def abstract(dtype):
        return jax.eval_shape(
            lambda: jax.tree.map(
                lambda s: jnp.zeros(s, dtype), shapes, is_leaf=lambda x: isinstance(x, tuple)
            )
        )

    def step(params, state, grads, extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params = abstract(jnp.float32)
    jitted = jax.jit(step, donate_argnums=(0, 1))
    return jitted.lower(params, jax.eval_shape(tx.init, params), abstract(dtype), extra)


FUSES_SUMS = jax.__version_info__ >= (0, 10, 2)  # Before, the CPU backend stores a sum's terms.
needs_fused_sums = pytest.mark.skipif(not FUSES_SUMS, reason="this XLA stores what it sums")


def slow(*values):
    """A case of `pytest.mark.parametrize` that the quick tests leave out."""
    return pytest.param(*values, marks=pytest.mark.slow)


every_form = pytest.mark.parametrize("form", ["cpu", slow("tpu"), "gpu"], indirect=True)
