"""The guard and the accumulator inside `shard_map`."""

import jax.numpy as jnp
import optax
import pytest
from jax import P

import optaxclip as oc
from helpers import NAN, close, f32, once, run
from meshes import on_shards


def test_one_replica_with_a_nan_loss_stops_all():
    tx = oc.skip_bad_steps(optax.sgd(1.0))
    step = on_shards(lambda g, loss: once(tx, g, value=loss[0])[0], (P(), P("x")), P())
    close(step(f32(1), f32(1, 2, 3, 4)), [-1])
    close(step(f32(1), f32(1, NAN, 3, 4)), [0])


@pytest.mark.usefixtures("standard_promotion")
def test_a_guarded_adam_runs_inside_shard_map():
    tx = oc.with_clipping(
        optax.adam(0.1), oc.clip_by_global_norm(1.0, specs=P("x")), accumulate=2, specs=P("x")
    )
    plain = oc.with_clipping(optax.adam(0.1), oc.clip_by_global_norm(1.0), accumulate=2)
    steps = jnp.arange(16.0).reshape(4, 4).at[1, 2].set(NAN)
    close(
        on_shards(lambda g: run(tx, g)[0], P(None, "x"), P(None, "x"))(steps), run(plain, steps)[0]
    )
