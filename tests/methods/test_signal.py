"""`clip_by_median(recurring="auto")`: what it lets in, and what it keeps out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optaxclip as oc
from helpers import close, f32, lowered, random_like, run, same_bits, slow
from meshes import on_shards
from optaxclip._clip.measured import Measured
from optaxclip._tree.grouping import Options

pytestmark = pytest.mark.usefixtures("standard_promotion")

AUTO, CALLS = oc.clip_by_median(), 600
HIGH = np.random.default_rng(0).random(CALLS) < 0.02
LATE = HIGH & (np.arange(CALLS) > 400)
BOTH_WAYS = np.resize([1, -1], CALLS)


def mixed(ordinary, high, when=HIGH):
    return np.float32(np.where(when, high, ordinary))


def test_a_lone_spike_raises_nothing():
    close(run(AUTO, f32(*[0.01] * 9, 50, 0.01, 50))[0][-1], 0.02)


@pytest.mark.parametrize(("high", "left"), [(0.3, 0.3), (50, 1)])
def test_what_recurs_is_cut_no_harder_than_by_a_limit_of_1(high, left):
    close(run(AUTO, mixed(0.01 * BOTH_WAYS, high))[0][LATE], [left] * LATE.sum())


@pytest.mark.parametrize(
    ("ordinary", "left"),
    [(-0.01, 50), (0.01, 1), (-0.4, 1)],
    ids=["withered and opposed", "on its side", "still descending"],
)
def test_a_starved_signal_is_let_in_whole(ordinary, left):
    updates, state = run(AUTO, mixed(ordinary, 50))
    close(updates[LATE], [left] * LATE.sum())
    assert ("norms of about 50 for a rare signal" in str(oc.report(state))) == (left == 50)


@pytest.mark.parametrize(("high", "kinds"), [(24, ["recurring"]), (9, [])])
def test_the_report_flags_a_signal_that_noise_hides(high, kinds):
    state = run(AUTO, np.tile(mixed(BOTH_WAYS, high), 3))[1]
    assert [x.kind for x in oc.report(state).findings] == kinds


def test_it_stays_in_as_the_ordinary_gradients_recover_and_goes_once_they_settle():
    _, state = run(AUTO, mixed(-0.01, 50))
    for ordinary, left in ((-3, 50), (3 * BOTH_WAYS, 6)):
        close(run(AUTO, mixed(ordinary, 50), state=state)[0][LATE], [left] * LATE.sum())


@pytest.mark.parametrize(("loss", "left"), [(300, 50), (1e5, 1)])
def test_a_batch_whose_loss_is_out_of_reach_is_no_signal(loss, left):
    tx = oc.stabilize(optax.identity(), max_change=None)
    updates, _ = run(tx, mixed(-0.01, 50), value=mixed(0.1, loss))
    close(updates[LATE], [left] * LATE.sum())


@pytest.mark.parametrize(
    ("period", "high", "left"),
    [(16, 40, 40), (100, 400, 400), (101, 400, 2), (16, 400, 2), (17, 40 * BOTH_WAYS, 2)],
    ids=["a penalty", "a rare one", "once an epoch", "too heavy", "no one way"],
)
def test_a_periodic_term_is_let_in(period, high, left):
    due = np.arange(2 * CALLS) % period == period - 1
    updates, _ = run(AUTO, mixed(np.tile(BOTH_WAYS, 2), np.resize(high, 2 * CALLS), due))
    close(abs(updates[due][-2:]), [left] * 2)


def test_a_spike_between_periodic_terms_is_cut():
    norms = mixed(BOTH_WAYS, 40, np.arange(CALLS) % 16 == 15)
    norms[500] = 40
    close(run(AUTO, norms)[0][500], 2)


SHAPES = {"bias": (8,), "kernel": (8, 6), "stack": (4, 6), "large": (80, 80)}
SPECS = {"bias": P(("x", "y")), "kernel": P("x", "y"), "stack": P("x", "y"), "large": P("x")}


def trees(sizes, dtype=jnp.float32):
    """One direction, whose norm is about 1, times each of `sizes`."""
    way = random_like(SHAPES, scale=1 / 80)
    return jax.tree.map(lambda x: np.multiply.outer(sizes, x).astype(dtype), way)


@pytest.mark.parametrize(
    "dtype", [jnp.float32, jnp.bfloat16, slow(jnp.float16), slow(jnp.complex64)]
)
def test_each_group_decides_for_itself(dtype):
    grads = trees(mixed(-0.05, 500), dtype)
    grads["stack"][:, 1] = trees(mixed(0.05 * BOTH_WAYS, 500), dtype)["stack"][:, 1]
    updates, _ = run(oc.clip_by_median(per=["stack/*", "bias"], stacked="stack"), grads)
    norms = np.linalg.norm(np.complex64(updates["stack"][LATE]), axis=-1)
    close(norms[:, 1], [1] * LATE.sum(), rtol=0.01)
    for kept in (lambda x: x["bias"][LATE], lambda x: x["stack"][LATE][:, [0, 2, 3]]):
        same_bits(kept(updates), kept(grads))


def test_each_run_of_a_vmap_decides_for_itself():
    grads = np.stack([mixed(-0.01, 50), mixed(0.01, 50)])
    close(jax.vmap(functools.partial(run, AUTO))(grads)[0][:, LATE][:, -1], [50, 1])


def test_frozen_leaves_and_accumulation_hide_no_signal():
    tx = oc.stabilize(optax.identity(), max_change=None, exclude="base", accumulate=2)
    sizes = np.repeat(mixed(-0.01, 50), 2)
    grads = {
        "base": np.ones((2 * CALLS, 4096), "f4"),
        "w": np.outer(sizes, np.full(4096, 1 / 64, "f4")),
    }
    close(run(tx, grads)[0]["w"][1::2][LATE, 0], [50 / 64] * LATE.sum(), rtol=1e-4)


def directions(tree, **options):
    return Measured(tree).directions(Options(**options).plan(tree))


def test_the_directions_keep_angles():
    first, other = (random_like({"a": (30,), "b": (30,), "c": (20, 20)}, seed) for seed in (0, 1))
    angles = np.linspace(0, np.pi, 7)
    turned = [
        jax.tree.map(lambda x, y, a=a: np.cos(a) * x + np.sin(a) * y, first, other) for a in angles
    ]
    ways = np.concatenate([jax.jit(directions)(tree) for tree in turned])
    close(ways @ ways[0], np.cos(angles), atol=0.3)
    close(np.linalg.norm(ways, axis=1), [1] * 7)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_directions_have_no_scale(scale):
    close(directions(f32(3, -4) * scale), directions(f32(3, -4)), atol=1e-6)


def test_the_directions_are_the_same_however_the_leaves_are_split():
    tree, options = random_like(SHAPES), {"per": ["stack/*", "kernel"], "stacked": "stack"}
    split = on_shards(functools.partial(directions, specs=SPECS, **options), (SPECS,), P())
    close(split(tree), jax.jit(functools.partial(directions, **options))(tree), atol=1e-6)


def test_it_adds_no_pass_over_the_large_leaves():
    def uses(recurring):
        text = lowered(oc.clip_by_median(recurring=recurring), SHAPES).as_text()
        return text.count("80x80x")

    assert uses("auto") == uses(4) > 0
