"""The promises of docs/architecture.md, for every transformation in the catalog."""

import pickle
import typing

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from catalog import CATALOG, each, make_params
from helpers import NAN, close, f32, norm64, run, same_bits, slow


def test_the_catalog_has_every_transformation():
    makers = {
        name
        for name in oc.__all__
        if name.islower()
        and typing.get_type_hints(getattr(oc, name))["return"]
        is optax.GradientTransformationExtraArgs
    }
    assert makers == {entry.export for entry in CATALOG.values()}


@each(costly=True)
def test_mixed_leaves_keep_their_shape_and_dtype(entry):
    def mix(tree, odd):
        tree["flows_0"] = optax.tree.cast(tree["flows_0"], jnp.bfloat16)
        tree["flows_1"] = optax.tree.cast(tree["flows_1"], jnp.float16)
        return tree | {"odd": odd, "hole": None}

    params = mix(make_params(), [jnp.arange(2), jnp.arange(3)])
    grads = mix(entry.grads(), [jnp.arange(2), np.zeros(3, jax.dtypes.float0)])
    tx = entry.tx
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state = tx.init(params)
    for _ in range(2):
        updates, state = jax.jit(tx.update)(grads, state, params)
    same_bits(updates["odd"][0], grads["odd"][0])
    assert updates["odd"][1].dtype == jax.dtypes.float0
    chex.assert_trees_all_equal_shapes(updates, params)
    del updates["odd"], params["odd"]
    expected = optax.tree.cast(params, jnp.float32) if entry.widens else params
    chex.assert_trees_all_equal_dtypes(updates, expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(mix(make_params(), [1, 1])))


@each(costly=True)
def test_a_resumed_run_equals_an_unbroken_one(entry, through_orbax):
    serialization = pytest.importorskip("flax.serialization")
    tx, params, steps = entry.tx, make_params(), entry.steps()
    update = jax.jit(tx.update)

    def advance(state, steps):
        outputs = []
        for grads in steps:
            updates, state = update(grads, state, params)
            outputs.append(updates)
        return outputs, state

    _, middle = advance(tx.init(params), steps[:3])
    unbroken = advance(middle, steps[3:])
    restored = serialization.from_bytes(tx.init(params), serialization.to_bytes(middle))
    same_bits(advance(restored, steps[3:]), unbroken)
    same_bits(advance(pickle.loads(pickle.dumps(middle)), steps[3:]), unbroken)
    target = {"opt": tx.init(params), "params": params}
    restored = through_orbax({"opt": middle, "params": params}, target)["opt"]
    same_bits(advance(restored, steps[3:]), unbroken)


@each(accumulates=False, has_moments=False)
def test_state_does_not_grow_with_the_parameters(entry):
    def size(factor):
        wide = jax.tree.map(lambda x: jnp.repeat(x, factor, -1) if x.ndim else x, make_params())
        return optax.tree.size(entry.tx.init(wide))

    assert size(1) == size(5)


@each(costly=True)
def test_eager_jit_scan_and_vmap_agree_and_trace_once(entry):
    tx, params, steps = entry.tx, make_params(), entry.steps()
    scanned, last = run(tx, steps, params)
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(tx.update, n=1), donate_argnums=1)
    mapped = jax.jit(jax.vmap(tx.update, in_axes=(0, 0, None)))

    def pair(tree):
        return jax.tree.map(lambda x: jnp.stack([x, x]), tree)

    eager_state, jit_state, map_state = tx.init(params), tx.init(params), pair(tx.init(params))
    for index, grads in enumerate(steps):
        expected = jax.tree.map(lambda x, index=index: x[index], scanned)
        with jax.debug_nans():
            updates, eager_state = tx.update(grads, eager_state, params)
        close(updates, expected, atol=entry.atol(1e-7))
        updates, jit_state = jitted(grads, jit_state, params, unknown=jnp.ones(3))
        close(updates, expected, atol=entry.atol(1e-7))
        updates, map_state = mapped(pair(grads), map_state, params)
        close(updates, pair(expected), atol=entry.atol(1e-7))
    close(oc.metrics(jit_state), oc.metrics(last))
    if entry.limits:
        assert norm64(jax.tree.map(lambda x: x[5], scanned)) < 0.5 * norm64(steps[5])


def assert_compiles_once(tx, steps, params, caplog):
    """Called op by op. A first round goes through every branch that the second does."""
    for _ in range(2):
        caplog.clear()
        state = tx.init(params)
        with jax.log_compiles():
            for grads in steps:
                _, state = tx.update(grads, state, params)
            jax.block_until_ready(oc.metrics(state))
    assert [record.message for record in caplog.records if "Compiling" in record.message] == []


@each(costly=True)
def test_eager_calls_compile_once(entry, caplog):
    assert_compiles_once(entry.tx, entry.steps()[:4], make_params(), caplog)


@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
@pytest.mark.parametrize(
    "tx",
    [
        oc.clip_by_value({"a": 1, "*": 2}),
        oc.soft_spectral_clip({"a": 1, "*": 2}),
        oc.with_clipping(optax.sgd(1.0), 1.0, accumulate=2),
    ],
)
def test_eager_calls_with_more_options_compile_once(tx, dtype, caplog):
    grads = {name: jnp.ones((2, 2), dtype) for name in "abc"}
    assert_compiles_once(tx, [grads] * 2, grads, caplog)


@pytest.mark.slow
@each()
def test_derivatives_are_finite_at_zero(entry):
    tx = entry.tx

    def loss(steps, params):
        return optax.tree.sum(run(tx, steps, params)[0])

    slopes = jax.jit(jax.grad(loss, argnums=(0, 1)))
    zeros = optax.tree.zeros_like((entry.steps(), make_params()))
    chex.assert_tree_all_finite(slopes(*zeros))
    usual = slopes(entry.steps(), make_params())
    chex.assert_tree_all_finite(usual)
    assert norm64(usual) > 0


@each(calls_host=False, costly=True)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(entry, platform):
    tx, params = entry.tx, make_params()
    grads = entry.grads(dtype=jnp.bfloat16)
    export = jax.export.export(jax.jit(tx.update), platforms=[platform])
    text = export(grads, tx.init(params), params).mlir_module()
    assert "stablehlo." in text
    products = () if entry.multiplies else ("dot_general",)
    for banned in ("callback", "f64", *products, "convolution", "infeed", "outfeed"):
        assert banned not in "\n".join(x for x in text.splitlines() if not x.startswith("#loc"))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.slow
@each()
def test_works_inside_optax_wrappers(entry):
    tx, params, grads = entry.tx, make_params(), entry.grads()
    more = [tree | {"frozen": f32(100, 100)} for tree in (grads, params)]
    mask = {key: key != "frozen" for key in more[1]}
    labels = {key: "rest" if keep else "frozen" for key, keep in mask.items()}
    parts = {"rest": tx, "frozen": optax.identity(), "unused": tx}

    injected = optax.inject_hyperparams(entry.factory, static_args=entry.static)
    whole = [tx, optax.chain(optax.identity(), tx), injected(**entry.arguments)]
    if not entry.per_example:  # These two need updates with the gradients' shapes.
        whole += [optax.apply_if_finite(tx, 3), optax.MultiSteps(tx, 1).gradient_transformation()]
    partial = [optax.masked(tx, mask), optax.partition(parts, labels)]

    @jax.jit  # One program, in which the wrappers share their kernels.
    def step_all(inputs):
        pairs = zip(whole + partial, inputs, strict=True)
        results = [wrapped.update(*args, unknown=1.0) for wrapped, args in pairs]
        return [(updates, oc.metrics(state)) for updates, state in results]

    inputs = [(grads, wrapped.init(params), params) for wrapped in whole]
    inputs += [(more[0], wrapped.init(more[1]), more[1]) for wrapped in partial]
    expected, *results = step_all(inputs)
    for result in results[: -len(partial)]:
        close(result, expected)
    for updates, report in results[-len(partial) :]:
        close(updates.pop("frozen"), [100, 100])
        close((updates, {key: report[key] for key in expected[1]}), expected)


@each()
def test_tree_map_params_reaches_only_the_optimizer(entry):
    tx, params = optax.chain(entry.tx, optax.trace(0.9)), make_params()
    state = tx.init(params)
    mapped = optax.tree_map_params(tx, lambda x, p: x + p, state, params)
    same_bits(mapped[1].trace, params)
    same_bits(oc.metrics(mapped), oc.metrics(state))
    specs = optax.tree_map_params(
        tx, lambda x: jax.P(), state, transform_non_params=lambda _: jax.P()
    )
    assert set(jax.tree.leaves(jax.tree.broadcast(specs, state))) == {jax.P()}


@each(optimizes=False)
def test_state_does_not_confuse_tree_get(entry):
    params = make_params()
    state = optax.chain(entry.tx, optax.scale_by_adam()).init(params)
    assert optax.tree.get(state, "count") == 0
    same_bits(optax.tree.get(state, "mu"), optax.tree.zeros_like(params))
    for key in ("value", "scale", "name", *entry.arguments):
        assert optax.tree.get(state, key) is None


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
@each()
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_x64(entry, dtype):
    updates, _ = run(entry.tx, entry.steps(dtype), make_params(dtype))
    assert {x.dtype for x in jax.tree.leaves(updates)} == {np.dtype(dtype)}
    jax.config.update("jax_enable_x64", False)
    expected, _ = run(entry.tx, entry.steps(), make_params())
    close(updates, expected, rtol=1e-4, atol=entry.atol(1e-6))


@each(measures=True, limits=True, counts_nan=True, costly=True)
def test_a_nan_step_is_counted_and_leaves_no_trace(entry):
    tx, params, steps = entry.tx, make_params(), entry.steps()
    bad = [optax.tree.full_like(steps[0], value) for value in (NAN, -jnp.inf)]
    clean, _ = run(tx, steps, params)
    noisy, state = run(tx, [bad[0], *steps[:4], bad[1], *steps[4:]], params)
    close(jax.tree.map(lambda x: np.delete(x, [0, 5], 0), noisy), clean, rtol=1e-6)
    counts = {
        k: v for k, v in oc.metrics(state).items() if "nonfinite_steps" in k or "skipped_steps" in k
    }
    assert max(counts.values()) >= 2


@each(stateful=True)
def test_refuses_the_state_of_another_transformation(entry):
    tx, params = entry.tx, make_params()
    with pytest.raises(ValueError, match="`state` belongs to another"):
        tx.update(entry.grads(), optax.trace(0.9).init(params), params)


@each(remembers=False, costly=True)
def test_without_a_history_it_needs_no_state(entry):
    tx, params, grads = entry.tx, make_params(), entry.grads()
    expected, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    for state in (None, optax.EmptyState()):
        updates, returned = jax.jit(tx.update)(grads, state, params)
        close(updates, expected)
        assert type(returned) is type(state)


@each(remembers=True)
@pytest.mark.parametrize("state", [None, optax.EmptyState()])
def test_with_a_history_it_asks_for_its_state(entry, state):
    with pytest.raises(ValueError, match=r"`state` is empty, .* init\(params\)"):
        entry.tx.update(entry.grads(), state, make_params())
