"""Real Flax Linen, Flax NNX and Equinox models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optaxclip as oc
from helpers import clip64, close, norm64, once, same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = jnp.linspace(-1, 2, 12).reshape(3, 4)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.normal(1.0), (None, None))
        x = nn.Dense(4, kernel_init=boxed, name="embed")(x) * self.param("value", boxed, (1, 4))
        return nn.MultiHeadAttention(2, name="attention")(x)


def test_linen_boxes_do_not_show_but_a_parameter_called_value_does():
    params = Attention().init(jax.random.key(0), X)
    grads = jax.grad(lambda p: Attention().apply(p, X).sum())(params)
    updates, state = once(oc.clip_by_subtree_norm(0.1, ["value", "embed/kernel"]), grads)
    for path in ("params/value", "params/attention/value", "params/embed/kernel"):
        assert f"clip/limit/{path}" in oc.metrics(state)
    close(updates["params"]["value"].value, clip64(grads["params"]["value"].value, 0.1))
    assert jax.tree.structure(updates) == jax.tree.structure(grads)


class Stack(nnx.Module):
    def __init__(self, rngs):
        make = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(rngs(), 3))
        self.heads = nnx.List([nnx.Linear(4, 1, rngs=rngs)])

    def __call__(self, x):
        through = nnx.scan(
            lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.heads[0](through(x, self.layers))


def test_nnx_optimizer_with_scanned_layers():
    model = Stack(nnx.Rngs(0))
    clipper = oc.zclip(max_norm=0.01, per="layers/*", stacked="layers", exclude="heads/0/bias")
    tx = oc.with_clipping(optax.sgd(1.0), clipper, accumulate=2)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = nnx.grad(lambda model: model(X).sum())(model)
    before = model.layers.kernel[...]

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, grads)
        return oc.metrics(optimizer.opt_state)

    step(model, optimizer)
    report = step(model, optimizer)
    close(oc.metrics(optimizer.opt_state), report)
    close(oc.metrics(optimizer), report)
    for index in range(3):
        layer = {key: grads.layers[key][index] for key in ("kernel", "bias")}
        close(report[f"clip/norm_before/layers/{index}"], norm64(layer))
        close((before - model.layers.kernel[...])[index], clip64(layer, 0.01)["kernel"], atol=1e-7)
    with pytest.raises(TypeError, match=r"optimizer\.opt_state"):
        oc.metrics(nnx.state(optimizer))


@pytest.mark.parametrize(
    "tx",
    [
        oc.with_clipping(optax.sgd(1.0), oc.spam_clip(1.0, warmup=1, exclude="heads")),
        oc.stable_adamw(0.1, stacked="layers"),
    ],
)
def test_moments_in_an_nnx_optimizer(tx):
    model = Stack(nnx.Rngs(0))
    grads = nnx.grad(lambda model: model(X).sum())(model)
    plain = nnx.to_pure_dict(nnx.state(model))
    optimizer, state = nnx.Optimizer(model, tx, wrt=nnx.Param), tx.init(plain)
    step, update = nnx.jit(nnx.Optimizer.update), jax.jit(tx.update)
    for _ in range(2):
        step(optimizer, model, grads)
        updates, state = update(nnx.to_pure_dict(grads), state, plain)
        plain = optax.apply_updates(plain, updates)
    close(nnx.to_pure_dict(nnx.state(model)), plain, atol=1e-6)


class Counted(eqx.Module):
    mlp: eqx.nn.MLP
    value: jax.Array
    calls: jax.Array

    def __call__(self, x):
        return self.value * self.mlp(x)


def test_equinox_with_callable_masks_and_integer_parameters():
    model = Counted(eqx.nn.MLP(4, 2, 5, 1, key=jax.random.key(0)), jnp.ones(2), jnp.array(0))
    params = eqx.filter(model, eqx.is_array)
    grads = eqx.filter_grad(lambda model: jax.vmap(model)(X).sum())(model)
    assert grads.calls is None

    vectors = jax.tree.map(lambda x: x.ndim < 2, params)
    tx = oc.adaptive_grad_clip(0.01, layout="out_first", exclude=[vectors, "calls"])
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    same_bits(updates.value, grads.value)
    last = [tree.mlp.layers[1].weight for tree in (updates, grads, params)]
    for update, grad, weight in zip(*last, strict=True):
        close(update, clip64(grad, 0.01 * norm64(weight)))

    labels = jax.tree.map(lambda x: f"rank{x.ndim}", params)
    assert list(oc.tree_norm(grads, per=oc.labels(labels))) == ["rank1", "rank2"]
    assert list(oc.tree_norm(grads, per=["layers/*", "value"])) == [
        "mlp/layers/0",
        "mlp/layers/1",
        "value",
    ]


@pytest.mark.parametrize(
    "tx", [oc.clip_by_global_norm(1.0), oc.stabilize(optax.adam(0.1), per="kernel", accumulate=2)]
)
def test_a_raw_nnx_checkpoint_has_a_report_but_no_metrics(tx, through_orbax):
    optimizer = nnx.Optimizer(model := nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)
    state = nnx.state(optimizer)
    for raw in (state, nnx.to_pure_dict(state), through_orbax(state)):
        assert oc.report((nnx.state(model), raw)) == oc.report(optimizer)
        with pytest.raises(TypeError, match=r"without its names.*optimizer\.opt_state"):
            oc.metrics(raw)
