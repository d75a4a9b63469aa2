"""The risk of a large layer, which counts weight by weight."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from helpers import close, f64, norm64, once, random_like, slow
from meshes import collectives, make_mesh, on_shards, place

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Every weight moves by 1, as at Adam's first step, though not always with its gradient.
MOVES = optax.stateless(lambda grads, _: jax.tree.map(jnp.ones_like, grads))


def embedding(seed=0, rows=4096):
    """Four of its rows hold nearly all of the gradient."""
    sizes = np.where(np.arange(rows) % 1024 == seed, 1, 1e-3)
    return np.float32(np.random.default_rng(seed).normal(size=(rows, 64)) * sizes[:, None])


def by_weight(grad):
    return abs(f64(grad)).sum()


def by_norms(grad):
    return norm64(grad) * grad.size**0.5


def risk(tx, grads, **extra):
    return jax.jit(lambda x: once(tx, x, x, value=1.0, **extra))(grads)[1].brake_state.last_risk


def test_only_a_large_layer_counts_by_weight():
    grads = {"a": random_like((5, 3)), "large": embedding(), "nearly": embedding(rows=4095)}
    assert by_weight(grads["large"]) < by_norms(grads["large"]) / 10
    expected = by_norms(grads["a"]) + by_weight(grads["large"]) + by_norms(grads["nearly"])
    close(risk(oc.brake(MOVES), grads), expected)


def test_plain_sgd_has_one_risk_whatever_the_size():
    close(risk(oc.brake(optax.sgd(0.5)), embedding()), norm64(embedding()) ** 2 / 2)


def test_a_few_rows_of_gradient_do_not_hold_a_whole_embedding_back():
    grad, tx = embedding(), oc.stabilize(optax.adam(1e-4))
    assert 1e-4 * by_norms(grad) > 0.5
    updates, _ = jax.jit(lambda x: once(tx, x, x, value=1.0))(grad)
    close(updates, -1e-4 * f64(grad) / (abs(f64(grad)) + 1e-8), rtol=1e-4)


@pytest.mark.parametrize("clipper", [0.1, slow(oc.clip(0.1)), slow(oc.adaptive_grad_clip(1e-4))])
def test_it_is_of_the_clipped_and_unscaled_gradient(clipper):
    grad = (embedding() * 1024).astype(np.float16)
    clipped, _ = once(oc.with_clipping(optax.identity(), clipper), grad, grad, loss_scale=1024.0)
    assert norm64(clipped) < norm64(grad) / 2048
    tx = oc.with_clipping(MOVES, clipper, brake=True)
    close(risk(tx, grad, loss_scale=1024.0), by_weight(clipped))


def test_the_gradient_may_have_any_size():
    sizes = np.float32([0, 1e-25, 1e25])
    found = jax.vmap(lambda x: risk(oc.brake(MOVES), x * embedding()))(sizes)
    close(found, by_weight(embedding()) * f64(sizes))


def test_a_sum_that_overflows_gives_way_to_the_norms():
    grad = embedding() * np.float32(1e37)
    close(risk(oc.with_clipping(MOVES, 1.0, brake=True), grad), grad.size**0.5)


def test_a_stack_goes_by_the_size_of_its_layers_and_an_excluded_leaf_is_not_counted():
    large, small = [embedding(0), embedding(1)], [embedding(2, 2048), embedding(3, 2048)]
    grads = {"frozen": embedding(), "large": np.stack(large, 1), "small": np.stack(small)}
    tx = oc.brake(MOVES, stacked={"large": 1, "small": 0}, exclude="frozen")
    close(risk(tx, grads), sum(map(by_weight, large)) + sum(map(by_norms, small)))


def test_a_layer_goes_by_its_whole_size_on_each_device():
    def of(grad):
        return risk(oc.brake(MOVES, specs=P("x", "y")), grad)

    close(on_shards(of, P("x", "y"), P())(embedding()), by_weight(embedding()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_layer_is_not_gathered(axis_type):
    def of(grad):
        return risk(oc.brake(MOVES), grad)

    with jax.set_mesh(mesh := make_mesh("2d", axis_type)):
        grad = place(embedding(), mesh, P("x", "y"))
        close(of(grad), by_weight(embedding()))
        assert not collectives(of, grad)[0]
