"""The risk of a table, such as an embedding, which counts row by row."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from helpers import close, f64, lowered_step, needs_fused_sums, norm64, once, random_like, slow
from meshes import collectives, make_mesh, on_shards, place

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS = 4104
SIGNS = optax.stateless(lambda grads, _: jax.tree.map(jnp.sign, grads))  # As Adam's first step.


def table(seed=0, rows=ROWS, width=4):
    """Ten of its rows hold nearly all of the gradient."""
    sizes = np.where(np.arange(rows) % (rows // 10 + 1) == seed, 1, 1e-3)
    return np.float32(np.random.default_rng(seed).normal(size=(rows, width)) * sizes[:, None])


def by_row(grad):
    return np.linalg.norm(f64(grad), axis=1).sum() * grad.shape[1] ** 0.5


def as_a_whole(grad):
    return norm64(grad) * grad.size**0.5


def risk(tx, grads, **extra):
    state = once(tx, grads, grads, value=1.0, **extra)[1]
    return oc.metrics(state)["brake/risk"]


@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_a_table_counts_by_row_whichever_axis_is_first(turn):
    grads = {"a": random_like((5, 3)), "table": turn(table()), "z": random_like((7,))}
    assert by_row(table()) < as_a_whole(table()) / 10
    expected = by_row(table()) + as_a_whole(grads["a"]) + as_a_whole(grads["z"])
    close(risk(oc.brake(SIGNS), grads), expected)


@pytest.mark.parametrize("shape", [(4096, 4), (4100, 1025), (ROWS, 2, 2), (4 * ROWS,)], ids=str)
def test_other_leaves_count_as_a_whole(shape):
    grad = table(0, shape[0], int(np.prod(shape[1:]))).reshape(shape)
    close(risk(oc.brake(SIGNS), grad), as_a_whole(grad))


@pytest.mark.parametrize("clipper", [0.1, slow(oc.clip(0.1)), slow(oc.adaptive_grad_clip(1e-4))])
def test_the_rows_are_those_of_the_clipped_and_unscaled_gradient(clipper):
    grad = (table() * 1024).astype(np.float16)
    clipped, _ = once(oc.with_clipping(optax.identity(), clipper), grad, grad, loss_scale=1024.0)
    assert norm64(clipped) < norm64(grad) / 2048
    tx = oc.with_clipping(SIGNS, clipper, brake=True)
    close(risk(tx, grad, loss_scale=1024.0), by_row(clipped))


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_a_table_whose_squares_leave_the_range_counts_as_a_whole(size):
    close(risk(oc.brake(SIGNS), table() * np.float32(size)), as_a_whole(table()) * size)


def test_each_layer_of_a_stack_is_a_table_and_an_excluded_one_is_not_counted():
    grads = {"stack": np.stack([table(0), table(1)], 1), "frozen": table(2)}
    tx = oc.brake(SIGNS, stacked={"stack": 1}, exclude="frozen")
    close(risk(tx, grads), by_row(table(0)) + by_row(table(1)))


SPECS = [P("x", "y"), slow(P(None, "x")), slow(P(("x", "y")))]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_table_may_be_split_either_way(spec):
    def of(grad):
        return risk(oc.brake(SIGNS, specs=spec), grad)

    close(on_shards(of, spec, P())(table()), by_row(table()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_sharded_table_is_not_gathered(spec, axis_type):
    def of(grad):
        return risk(oc.brake(SIGNS), grad)

    with jax.set_mesh(mesh := make_mesh("2d", axis_type)):
        grad = place(table(), mesh, spec)
        close(jax.jit(of)(grad), by_row(table()))
        assert not collectives(of, grad)[0]


@needs_fused_sums
@pytest.mark.full_compiler
@pytest.mark.parametrize("shape", [(8192, 128), slow((128, 8192))], ids=str)
def test_its_gradient_is_not_copied(shape):
    step = lowered_step(oc.stabilize(optax.adamw(1e-3)), {"table": shape}, value=1.0).compile()
    assert step.memory_analysis().temp_size_in_bytes < 1.1 * 4 * 8192 * 128
