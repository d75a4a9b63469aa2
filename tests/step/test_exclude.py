"""Leaves that are frozen, or are not gradients."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once, random_like, run, same_bits, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize(
    "tx", [oc.unscale(exclude="amax"), oc.with_clipping(optax.identity(), 1.0, exclude="amax")]
)
def test_they_come_through_as_they_came(tx):
    grads = {"amax": jnp.array([448], jnp.bfloat16), "w": 1024 * f32(0.3, 0.4)}
    updates, _ = once(tx, grads, loss_scale=1024)
    same_bits(updates["amax"], grads["amax"])
    close(updates["w"], [0.3, 0.4])


def test_they_are_neither_watched_nor_accumulated_and_the_clipper_sees_zeros():
    tx = oc.with_clipping(
        optax.identity(), oc.clip_by_leaf_norm(1.0), accumulate=2, skip_above=10, exclude="base"
    )
    steps = [{"base": jnp.full(1000, x), "lora": f32(y)} for x, y in ((NAN, 0.2), (1e30, 0.4))]
    updates, state = run(tx, steps)
    close(updates, {"base": [[0] * 1000, [1e30] * 1000], "lora": [[0], [0.3]]})
    assert optax.tree.size(state) < 100
    assert oc.metrics(state)["clip/norm_before/base"] == 0


@pytest.mark.parametrize(
    "clipper",
    [
        oc.clip_by_subtree_norm(0.5, "layers/*", stacked="layers"),
        slow(oc.adaptive_grad_clip(0.1, stacked="layers")),
        slow(oc.clip_by_global_norm(0.5, ord=3)),
    ],
)
def test_the_clipper_does_what_it_would_with_zeros(clipper):
    grads = random_like({"layers": {"base": (2, 3, 4), "lora": (2, 3, 1)}})
    zeroed = {"layers": grads["layers"] | {"base": jnp.zeros((2, 3, 4))}}
    tx = oc.with_clipping(optax.identity(), clipper, exclude="base")
    updates, state = jax.jit(tx.update)(grads, tx.init(grads), grads)
    wanted, alone = jax.jit(clipper.update)(zeroed, clipper.init(grads), grads)
    close(updates["layers"]["lora"], wanted["layers"]["lora"])
    close({key: oc.metrics(state)[key] for key in oc.metrics(alone)}, oc.metrics(alone))


def test_a_frozen_base_in_nnx():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.LoRALinear(3, 3, lora_rank=1, rngs=nnx.Rngs(0))
    tx = oc.with_clipping(optax.sgd(1.0), 0.5, accumulate=2, exclude=["kernel", "bias"])
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, grads, flush=True))
    step(model, optimizer)
    close(model.lora.lora_b[...], [[-0.5 / 6**0.5] * 3])
    close(model.bias[...], [-1] * 3)
