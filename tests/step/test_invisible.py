"""A skipped step leaves no trace in any optimizer, however the step is transformed."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optaxclip as oc
from helpers import NAN, close, f32, random_like, run, same_bits, slow
from meshes import on_shards

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = random_like((4, 2))
GOOD = random_like((4, 4, 2), seed=1)
BAD = [0, 3]
NOISY = jnp.insert(GOOD, np.array([0, 2]), 1e4, axis=0)  # Finite, for jax_debug_nans.
KEY, SGD = jax.random.key(0), optax.sgd(0.1)


def square(w):
    return jnp.sum(w * w)


def taking(tx, *keywords):
    """For an optimizer that refuses other keywords."""

    def update(grads, state, params, **extra):
        return tx.update(grads, state, params, **{key: extra[key] for key in keywords})

    return optax.GradientTransformationExtraArgs(tx.init, update)


# What a factory needs beside a learning rate.
ARGUMENTS = {
    "noisy_sgd": {"key": KEY},
}
WRAPPERS = {
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.1), 3),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.01, 5)),
    "half_moments": optax.adam(0.1, mu_dtype=jnp.bfloat16),
    "polyak_sgd": optax.polyak_sgd(),
    "mechanize": optax.contrib.mechanize(optax.adam(1.0)),
    "schedule_free": optax.contrib.schedule_free(SGD, 0.1),
    "sam": taking(optax.contrib.sam(SGD, optax.chain(optax.contrib.normalize(), SGD))),
    "lbfgs": taking(optax.lbfgs(), "value", "grad", "value_fn"),
    "plateau": optax.chain(SGD, optax.contrib.reduce_on_plateau(patience=1)),
}
# Every factory that starts from a learning rate. dpsgd needs examples; the other is deprecated.
OPTIMIZERS = {
    name: factory(0.1, **ARGUMENTS.get(name, {}))
    for module in (optax, optax.contrib)
    for name, factory in vars(module).items()
    if inspect.isfunction(factory)
    and next(iter(inspect.signature(factory).parameters), None) == "learning_rate"
    and factory.__name__ not in ("dpsgd", "optimistic_adam")
} | WRAPPERS


def train(tx, steps, loop=jax.lax.scan):
    """The last parameters and state."""

    def step(carry, grads):
        params, state = carry
        extra = {"value": square(params), "grad": 2 * params, "value_fn": square, "obj_fn": square}
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return loop(step, (PARAMS, tx.init(PARAMS)), steps)[0]


def python_loop(step, carry, steps):
    for grads in steps:
        carry, _ = step(carry, grads)
    return carry, None


def guarded(optimizer, accumulate=1):
    return oc.with_clipping(optimizer, 1.0, skip_above=100.0, accumulate=accumulate)


def numbers(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def assert_same_run(actual, expected):
    close(numbers((actual[0], actual[1].opt_state)), numbers(expected), 1e-3, 1e-5)


def unguarded(optimizer, steps=GOOD):
    clipped = jax.vmap(lambda g: g / jnp.maximum(optax.tree.norm(g), 1))(steps)
    return train(optimizer, clipped)


def test_no_optimizer_is_overlooked():
    assert {"adamw", "lbfgs", "muon", "sophia", "prodigy", "schedule_free_adamw"} <= set(OPTIMIZERS)


@pytest.mark.parametrize("name", [x if x in ("adafactor", "muon") else slow(x) for x in OPTIMIZERS])
def test_every_optimizer(name):
    optimizer, steps = OPTIMIZERS[name], NOISY.at[0].set(NAN)
    actual, expected = jax.jit(lambda: (train(guarded(optimizer), steps), unguarded(optimizer)))()
    assert_same_run(actual, expected)
    assert oc.metrics(actual[1])["skip/skipped_steps"] == 2


def eagerly(tx, steps):
    return train(tx, steps, python_loop)


def mapped(tx, steps):
    """Beside a run that skips other steps."""
    both = jax.jit(jax.vmap(lambda steps: train(tx, steps)))(jnp.stack([steps, steps[::-1]]))
    return jax.tree.map(lambda x: x[0], both)


def sharded(tx, steps):
    return on_shards(lambda steps: train(tx, steps), P(), P())(steps)


def mapped_while_debugging(tx, steps):
    with jax.debug_nans():
        return jax.tree.map(lambda x: x[0], jax.vmap(lambda x: eagerly(tx, x))(steps[None]))


@pytest.mark.parametrize("accumulate", [slow(1), 2])
@pytest.mark.parametrize("name", ["adamw", slow("adafactor"), slow("muon")])
@pytest.mark.parametrize("way", [eagerly, mapped, sharded, slow(mapped_while_debugging)])
def test_every_way_to_run(way, name, accumulate):
    optimizer, count = OPTIMIZERS[name], 2 if way is mapped_while_debugging else 6
    actual = way(guarded(optimizer, accumulate), jnp.repeat(NOISY[:count], accumulate, axis=0))
    assert_same_run(actual, unguarded(optimizer, GOOD[: 1 if count == 2 else 4]))


@pytest.mark.parametrize(
    ("make", "accumulate", "wrap"),
    [
        (optax.adam, 1, jax.grad),
        (optax.adam, 2, lambda f, argnums: jax.grad(vmapped(f), argnums)),
        slow(optax.adam, 2, jax.jacfwd),
        slow(optax.contrib.muon, 2, jax.grad),
    ],
)
def test_derivatives_do_not_see_a_skipped_step(make, accumulate, wrap):
    def ours(rate, limit, steps):
        tx = oc.with_clipping(make(rate), oc.clip_by_global_norm(limit), accumulate=accumulate)
        return square(train(tx, jnp.repeat(steps, accumulate, axis=0))[0])

    def plain(rate, limit, steps):
        return square(train(optax.chain(optax.clip_by_global_norm(limit), make(rate)), steps)[0])

    expected = jax.jit(jax.grad(plain, (0, 1, 2)))(0.1, 2.7, GOOD)
    noisy = NOISY.at[0].set(NAN).at[3].set(jnp.inf)
    rate, limit, steps = jax.jit(wrap(ours, (0, 1, 2)))(0.1, 2.7, noisy)
    close((rate, limit, np.delete(steps, BAD, 0)), expected, 1e-3, 1e-5)
    assert not steps[np.array(BAD)].any() and limit != 0


def vmapped(function):
    """The mean over two runs that share the rate and the limit."""
    return lambda *args: jax.vmap(function, (None, None, 0))(
        *args[:2], jnp.stack([args[2]] * 2)
    ).mean()


@pytest.mark.slow
def test_a_rule_with_a_branch_under_grad_and_vmap():
    def total(limit, grads):
        rule = oc.clip_by_rule(lambda m: jax.lax.cond(m.norm[0] > 4, lambda: limit, lambda: 9.0))
        return run(oc.with_clipping(optax.identity(), rule), grads[None])[0].sum()

    runs = jnp.array([[3, 4], [NAN, 1], [0, 1]])
    close(jax.grad(lambda limit: jax.vmap(total, (None, 0))(limit, runs).sum())(2.0), 1.4)


def test_state_leaves_that_are_shared_or_merely_passed_on():
    def update(grads, state, params):
        doubled = 2 * grads
        return doubled + state[0], (doubled, doubled, grads, state[3], jnp.ones(2), 7.0)

    first = (f32(1, 1), f32(2, 2), f32(3, 3), f32(4, 4), f32(5, 5), jnp.float32(6))
    tx = oc.skip_bad_steps(optax.GradientTransformation(lambda _: first, update))
    updates, state = run(tx, [f32(NAN, 1)])
    same_bits((updates, state.inner_state), (jnp.zeros((1, 2)), first))
    updates, state = run(tx, [f32(5, 6)])
    close(
        (updates[0], state.inner_state), ([11, 13], ([10, 12], [10, 12], [5, 6], [4, 4], [1, 1], 7))
    )


def test_a_rule_may_branch_in_python_outside_jit():
    clipper = oc.clip_by_rule(lambda m: 1.0 if m.norm[0] > 2 else 9.0)
    tx = oc.with_clipping(optax.identity(), clipper)
    close(tx.update(f32(3, 4), tx.init(f32(0, 0)))[0], [0.6, 0.8])


@pytest.mark.slow
def test_no_tracer_leaks():
    with jax.checking_leaks():
        updates, _ = run(guarded(optax.identity(), 2), f32(4, 6))
    close(updates, [0, 1])
