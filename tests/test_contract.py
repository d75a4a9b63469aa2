"""The seven promises of docs/architecture.md, for every transformation in the catalog."""

import functools

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from catalog import CATALOG, each, make_params
from helpers import NAN, close, f64, norm64, once, run, same_bits


def test_the_catalog_has_every_transformation():
    makers = {
        name
        for name in oc.__all__
        if getattr(getattr(oc, name), "__annotations__", {}).get("return")
        == "optax.GradientTransformationExtraArgs"
    }
    wrapped = {"skip_bad_steps", "unscale", "with_clipping", "from_config"}
    assert makers == wrapped | {
        entry.factory.__name__
        for entry in CATALOG.values()
        if getattr(entry.factory, "__module__", "").startswith("optaxclip")
    }


@each()
def test_mixed_leaves_keep_their_shape_and_dtype(entry):
    def mix(tree, odd):
        tree["flows_0"] = optax.tree.cast(tree["flows_0"], jnp.bfloat16)
        tree["flows_1"] = optax.tree.cast(tree["flows_1"], jnp.float16)
        return tree | {"odd": odd, "hole": None}

    params = mix(make_params(), [jnp.arange(2), jnp.arange(3)])
    grads = mix(entry.grads(), [jnp.arange(2), np.zeros(3, jax.dtypes.float0)])
    tx = entry.build()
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


@each(but=["per_example", "accumulating"])
def test_under_the_limit_comes_back_bit_for_bit(entry):
    grads = entry.grads(scale=1e-3)
    grads["flows_0"]["bias"] = jnp.asarray(np.resize(np.float32([1e-40, -0.0, 1e-3, -1e-45]), 16))
    if not entry.widens:
        grads["flows_1"]["bias"] = jnp.asarray(
            np.resize([1e-39, -0.0, 1e-3], 8).astype(jnp.bfloat16)
        )
    same_bits(jax.jit(functools.partial(once, entry.build()))(grads, make_params())[0], grads)


@each(but=["unscale", "value", "clip", "skip", "accumulating"])
def test_norms_are_right_at_any_magnitude(entry):
    tx, params = entry.build(), make_params()
    step = jax.jit(lambda grads: oc.metrics(once(tx, grads, params)[1]))
    usual = step(entry.grads())
    for scale in (1e-29, 1e28):
        report = step(entry.grads(scale=scale))
        norms = [key for key in report if "norm_before" in key]
        close([report[key] for key in norms], [scale * f64(usual[key]) for key in norms])
        assert norms and all(report[key.replace("before", "after")] > 0 for key in norms)


@each()
def test_a_resumed_run_equals_an_unbroken_one(entry, through_orbax):
    tx, params, steps = entry.build(), make_params(), entry.steps()
    update = jax.jit(tx.update)

    def advance(state, steps):
        outputs = []
        for grads in steps:
            updates, state = update(grads, state, params)
            outputs.append(updates)
        return outputs, state

    _, middle = advance(tx.init(params), steps[:3])
    unbroken = advance(middle, steps[3:])
    restored = flax.serialization.from_bytes(tx.init(params), flax.serialization.to_bytes(middle))
    same_bits(advance(restored, steps[3:]), unbroken)
    target = {"opt": tx.init(params), "params": params}
    restored = through_orbax({"opt": middle, "params": params}, target)["opt"]
    same_bits(advance(restored, steps[3:]), unbroken)


@each(but=["accumulating"])
def test_state_does_not_grow_with_the_parameters(entry):
    def size(factor):
        wide = jax.tree.map(lambda x: jnp.repeat(x, factor, -1) if x.ndim else x, make_params())
        return optax.tree.size(entry.build().init(wide))

    assert size(1) == size(5)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_clipping(self):
        for name in ("global", "subtree", "value", "agc", "zclip", "with_clipping"):
            entry, params = CATALOG[name], make_params()
            tx = entry.build()
            updates, _ = self.variant(tx.update)(entry.grads(), tx.init(params), params)
            close(updates, jax.tree.map(lambda x: x[0], run(tx, [entry.grads()], params)[0]))


@each()
def test_eager_jit_scan_and_vmap_agree_and_trace_once(entry):
    tx, params, steps = entry.build(), make_params(), entry.steps()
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
        close(updates, expected, atol=1e-7)
        updates, jit_state = jitted(grads, jit_state, params, unknown=jnp.ones(3))
        close(updates, expected, atol=1e-7)
        updates, map_state = mapped(pair(grads), map_state, params)
        close(updates, pair(expected), atol=1e-7)
    close(oc.metrics(jit_state), oc.metrics(last))
    if entry.limits:
        assert norm64(jax.tree.map(lambda x: x[5], scanned)) < 0.5 * norm64(steps[5])


@each()
def test_derivatives_are_finite_at_zero(entry):
    tx = entry.build()

    def loss(steps, params):
        return optax.tree.sum(run(tx, steps, params)[0])

    slopes = jax.jit(jax.grad(loss, argnums=(0, 1)))
    zeros = optax.tree.zeros_like((entry.steps(), make_params()))
    chex.assert_tree_all_finite(slopes(*zeros))
    usual = slopes(entry.steps(), make_params())
    chex.assert_tree_all_finite(usual)
    assert norm64(usual) > 0


@each()
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators(entry, platform):
    tx, params = entry.build(), make_params()
    grads = entry.grads(dtype=jnp.bfloat16)
    export = jax.export.export(jax.jit(tx.update), platforms=[platform])
    text = export(grads, tx.init(params), params).mlir_module()
    assert "stablehlo." in text
    for banned in ("callback", "f64", "dot_general", "convolution", "infeed", "outfeed"):
        assert banned not in "\n".join(x for x in text.splitlines() if not x.startswith("#loc"))


@pytest.mark.usefixtures("standard_promotion")
@each()
def test_works_inside_optax_wrappers(entry):
    tx, params, grads = entry.build(), make_params(), entry.grads()

    def step(wrapped, grads=grads, params=params):
        updates, state = jax.jit(wrapped.update)(grads, wrapped.init(params), params, unknown=1.0)
        return updates, oc.metrics(state)

    expected = step(tx)
    close(step(optax.chain(optax.identity(), tx)), expected)
    if hasattr(entry.factory, "__name__"):
        injected = optax.inject_hyperparams(entry.factory, static_args=entry.static)
        close(step(injected(**entry.arguments)), expected)
    if not entry.per_example:  # These two need updates with the gradients' shapes.
        close(step(optax.apply_if_finite(tx, 3)), expected)
        close(step(optax.MultiSteps(tx, 1).gradient_transformation()), expected)

    more = [tree | {"frozen": jnp.full(2, 100.0)} for tree in (grads, params)]
    mask = {key: key != "frozen" for key in more[1]}
    labels = {key: "rest" if keep else "frozen" for key, keep in mask.items()}
    parts = {"rest": tx, "frozen": optax.identity(), "unused": tx}
    for wrapped in (optax.masked(tx, mask), optax.partition(parts, labels)):
        updates, report = step(wrapped, *more)
        close(updates.pop("frozen"), [100, 100])
        close((updates, {key: report[key] for key in expected[1]}), expected)


@each()
def test_tree_map_params_reaches_only_the_optimizer(entry):
    tx, params = optax.chain(entry.build(), optax.trace(0.9)), make_params()
    state = tx.init(params)
    mapped = optax.tree_map_params(tx, lambda x, p: x + p, state, params)
    same_bits(mapped[1].trace, params)
    same_bits(oc.metrics(mapped), oc.metrics(state))
    specs = optax.tree_map_params(
        tx, lambda x: jax.P(), state, transform_non_params=lambda _: jax.P()
    )
    assert set(jax.tree.leaves(jax.tree.broadcast(specs, state))) == {jax.P()}


@each()
def test_state_does_not_confuse_tree_get(entry):
    params = make_params()
    state = optax.chain(entry.build(), optax.scale_by_adam()).init(params)
    assert optax.tree.get(state, "count") == 0
    same_bits(optax.tree.get(state, "mu"), optax.tree.zeros_like(params))
    for key in ("value", "scale", "name", *entry.arguments):
        assert optax.tree.get(state, key) is None


@pytest.mark.usefixtures("x64")
@each()
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_x64(entry, dtype):
    updates, _ = run(entry.build(), entry.steps(dtype), make_params(dtype))
    assert {x.dtype for x in jax.tree.leaves(updates)} == {np.dtype(dtype)}
    with jax.enable_x64(False):
        expected, _ = run(entry.build(), entry.steps(), make_params())
    close(updates, expected, rtol=1e-4, atol=1e-6)


@each(but=["unscale", "value", "clip"])
def test_a_nan_step_is_counted_and_leaves_no_trace(entry):
    tx, params, steps = entry.build(), make_params(), entry.steps()
    bad = [optax.tree.full_like(steps[0], value) for value in (NAN, -jnp.inf)]
    clean, _ = run(tx, steps, params)
    noisy, state = run(tx, [bad[0], *steps[:4], bad[1], *steps[4:]], params)
    close(jax.tree.map(lambda x: np.delete(x, [0, 5], 0), noisy), clean, rtol=1e-6)
    counts = {
        k: v for k, v in oc.metrics(state).items() if "nonfinite_steps" in k or "skipped_steps" in k
    }
    assert max(counts.values()) >= 2


@each(but=["unscale"])
def test_refuses_the_state_of_another_transformation(entry):
    tx, params = entry.build(), make_params()
    with pytest.raises(ValueError, match="state"):
        tx.update(entry.grads(), optax.EmptyState(), params)
