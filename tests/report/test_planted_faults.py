"""Faults planted in a real model. The report must put the right layer and call first."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN

pytestmark = pytest.mark.usefixtures("standard_promotion")

DEPTH, CALL = 5, 37


@jax.custom_vjp
def backward_times(x, factor):
    return x


backward_times.defvjp(lambda x, factor: (x, factor), lambda factor, dx: (factor * dx, None))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, fault):
        factor, shift = fault
        hidden = nn.relu(backward_times(nn.Dense(16)(x), factor) + shift)
        return x + 0.3 * nn.Dense(8)(hidden), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens, factors, shifts, gain_factor):
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True})
        x, _ = layers(name="layers")(nn.Embed(500, 8, name="embed")(tokens), (factors, shifts))
        gain = backward_times(self.param("gain", nn.initializers.zeros, (2,)), gain_factor)
        return nn.Dense(2, name="head")(x) + 1e-5 * gain


@jax.jit
def train(rate, skip_above, layer, factor, shift, gain_factor):
    """`factor` and `gain_factor` strike at one call, and `shift` at all."""
    tx = oc.stabilize(optax.adam(rate), stacked="layers", skip_above=skip_above)
    here = jnp.arange(DEPTH) == layer

    def step(carry, call):
        params, state = carry
        tokens, now = jax.random.randint(jax.random.key(call), (32,), 0, 500), call == CALL
        fault = jnp.where(here & now, factor, 1), here * shift, jnp.where(now, gain_factor, 1)

        def loss(params):
            logits = Model().apply({"params": params}, tokens, *fault)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens % 2).mean()

        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    ones = jnp.ones(DEPTH)
    params = Model().init(jax.random.key(0), jnp.zeros(1, int), ones, ones, 1.0)["params"]
    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(60))[0][1]


@functools.cache
def planted(rate=1e-3, skip_above=1e9, layer=0, factor=1.0, shift=0.0, gain_factor=1.0):
    return oc.report(train(rate, skip_above, layer, factor, shift, gain_factor))


def test_a_healthy_run():
    assert (planted().findings, planted().suspects) == ((), ())


@pytest.mark.parametrize("layer", range(DEPTH))
@pytest.mark.parametrize(("factor", "word"), [(NAN, "NaN"), (1e4, "spiked")])
def test_a_fault_in_one_layers_backward_pass(layer, factor, word):
    report = planted(layer=layer, factor=factor)
    (finding,) = report.findings
    headline = finding.splitlines()[0]
    assert report.suspects[0].startswith(f"layers/{layer}/Dense_0/")
    assert all(part in headline for part in (f"call {CALL},", word, report.suspects[0]))
    assert "embed/embedding" in report.suspects and "head/kernel" not in report.suspects


def test_a_spike_in_a_small_leaf_that_the_global_norm_misses():
    state = train(1e-3, 1e9, 0, 1.0, 0.0, 1e3)
    assert (
        oc.metrics(state)["clip/clip_rate"]
        == oc.metrics(train(1e-3, 1e9, 0, 1.0, 0.0, 1.0))["clip/clip_rate"]
    )
    report = oc.report(state)
    assert report.suspects == ("gain",)
    assert report.findings[0].startswith(f"At call {CALL}, the gradient spiked in gain")


def test_a_dead_layer():
    report = planted(layer=3, shift=-100.0)
    assert {name.split("/Dense")[0] for name in report.suspects} == {"layers/3"}
    assert report.findings[0].startswith("The gradient has been zero at all 60 calls in layers/3")


def test_too_high_a_learning_rate():
    finding = planted(rate=1.0).findings[0]
    assert finding.startswith("From the start, the cap set the pace")
    assert "learning rate is too high" in finding


def test_every_step_skipped():
    report = planted(skip_above=1e-6)
    (finding,) = report.findings
    assert str(report).startswith("60 calls, 0 steps, 60 skipped")
    assert "skipped 60 of 60 steps" in finding and "60 had a finite gradient" in finding
