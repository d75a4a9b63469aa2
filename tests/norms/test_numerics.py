"""Magnitudes, dtypes and non-finite values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, clip64, close, f32, norm64, once, random_like, run, same_bits, slow

pytestmark = pytest.mark.full_compiler


def f16(*values):
    return jnp.array(values, jnp.float16)


@pytest.mark.parametrize(
    ("grads", "limit", "expected"),
    [
        (f16(300, 400), 1.0, [0.6, 0.8]),
        (f16(*[1e-4] * 4), 1e-4, [5e-5] * 4),
        (f32(3e20, 4e20), 1.0, [0.6, 0.8]),
        (f32(3e-25, 4e-25), 1e-25, [6e-26, 8e-26]),
        (f32(3e30, 4e30), 1e-20, [6e-21, 8e-21]),  # The ratio is too small for float32.
        (f32(*[3e38] * 4), 1.0, [0.5] * 4),  # The norm is too large for it.
        (f32(*[3e38] * 4), 1e30, [5e29] * 4),
        ({"a": f32(1e5), "b": f16(100)}, 1000.0, {"a": [1000], "b": [1]}),
        (f32(0, 0), 0.0, [0, 0]),
        (f32(3, 4), 0.0, [0, 0]),
        (f16(300, 400), INF, [300, 400]),
        (f16(300, 400), None, [300, 400]),
        (f32(3, 4), 1e300, [3, 4]),
        (jnp.array([3, 4], jnp.bfloat16), jnp.float32(2.5), [1.5, 2]),
        (jnp.array([6, 8], jnp.float8_e4m3fn), 5.0, [3, 4]),
        (jnp.array([3e20j, 4e20], jnp.complex64), 1.0, [0.6j, 0.8]),
        (
            {"empty": jnp.zeros((0, 3)), "a": f32(3, 4)},
            1.0,
            {"empty": np.zeros((0, 3)), "a": [0.6, 0.8]},
        ),
    ],
)
def test_inputs_that_go_wrong_elsewhere(grads, limit, expected):
    tx = oc.clip_by_global_norm(limit)
    for update in (tx.update, jax.jit(tx.update)):
        updates, state = update(grads, tx.init(grads))
        close(updates, expected, rtol=1e-3)
        assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, grads)
        assert oc.metrics(state)["clip/nonfinite_steps"] == 0


@pytest.mark.parametrize("leaf", [jnp.ones(1, jnp.bfloat16), f32(0.1)])
@pytest.mark.slow
def test_a_thousand_leaves_lose_no_precision(leaf):
    tree = [leaf] * 1000
    close(oc.tree_norm(tree), norm64(tree), rtol=1e-6)


def test_a_long_leaf_and_a_deep_stack_lose_no_precision():
    x = jnp.full((20_000, 100), 0.1)
    close(oc.tree_norm(x), norm64(x), rtol=1e-6)
    close(oc.tree_norm({"w": x}, stacked="w"), norm64(x), rtol=1e-6)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, 100, 1e6, INF])
@pytest.mark.parametrize("split", [False, slow(True)])
def test_every_order_at_every_magnitude(p, split):
    def norm(tree):
        if not split:
            return oc.tree_norm(tree, p)
        shards = jax.tree.map(lambda x: x.reshape(2, -1), tree)
        return jax.vmap(lambda t: oc.tree_norm(t, p, specs=jax.P("x")), axis_name="x")(shards)[0]

    norm = jax.jit(norm)
    for exponent in range(-33, 33, 2):
        tree = random_like({"a": (5000,), "b": (2, 3)}, scale=10.0**exponent) | {"z": jnp.zeros(2)}
        if norm64(tree, p) < 3e38:
            close(norm(tree), norm64(tree, p))


@pytest.mark.parametrize("shape", [(2, 2), (200, 200)])
def test_groups_whose_leaves_alternate(shape):
    values = {"a0": 1, "b": 1e30, "c0": 2e30, "d": 1e-30, "e": 3e-30, "f": 0}
    tree = {name: jnp.full(shape, x, jnp.float32) for name, x in values.items()} | {"c": f32(7)}
    per = {"first": "*0", "second": "b", "third": ["d", "f"], "fourth": "e", "odd": "c"}
    each = {"first": 2e30, "second": 1e30, "third": 1e-30, "fourth": 3e-30}
    close(oc.tree_norm(tree, per=per), {k: shape[0] * x for k, x in each.items()} | {"odd": 7})


def test_each_group_gets_its_own_range():
    tree = {"huge": f32(3e30, 4e30), "tiny": f32(3e-30, 4e-30), "usual": f32(3, 4), "zero": f32(0)}
    close(oc.tree_norm(tree, per="*"), {"huge": 5e30, "tiny": 5e-30, "usual": 5, "zero": 0})


@pytest.mark.usefixtures("x64")
def test_float64_keeps_its_precision_and_range():
    for scale in (1e-200, 1.0, 1e200):
        tree = random_like({"a": (7,), "b": (3, 2)}, scale=scale, dtype=jnp.float64)
        close(oc.clip_grad_norm(tree, 0.1 * scale)[0], clip64(tree, 0.1 * scale), rtol=1e-14)


def test_bfloat16_is_rounded_to_nearest():
    x = random_like((4096,), dtype=jnp.bfloat16)
    clipped, norm = jax.jit(oc.clip_grad_norm)(x, 7.0)
    ratio = np.float32(7.0) / np.asarray(norm)
    same_bits(clipped, (np.asarray(x).astype(np.float32) * ratio).astype(jnp.bfloat16))


def test_leaves_that_are_not_floats_pass_through():
    odd = [jnp.arange(9), jnp.array(True), np.zeros(2, jax.dtypes.float0), jax.random.key(0), "x"]
    updates, _ = once(oc.clip_by_global_norm(1.0), {"odd": odd, "w": f32(3, 4)})
    close(updates["w"], [0.6, 0.8])
    assert all(a is b for a, b in zip(updates["odd"], odd, strict=True))


@pytest.mark.parametrize("p", [slow(1), 2, 3, "inf"])
@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
@pytest.mark.parametrize("bad", [NAN, INF])
def test_one_bad_element_spoils_its_group_only(p, dtype, bad):
    grads = {"a": {"w": jnp.ones(9000, dtype).at[77].set(bad), "b": f32(0, 1)}, "b0": f32(4)}
    for nonfinite, filler in (("propagate", NAN), ("zero", 0)):
        tx = oc.clip_by_subtree_norm(1.0, "*", ord=p, nonfinite=nonfinite)
        updates, state = once(tx, grads)
        close(updates, {"a": optax.tree.full_like(grads["a"], filler), "b0": [1]})
        report = oc.metrics(state)
        assert (report["clip/nonfinite_steps/a"], report["clip/nonfinite_steps/b0"]) == (1, 0)
        assert not np.isfinite(report["clip/norm_before/a"])


def test_a_traced_negative_limit_gives_zeros_and_a_nan_limit_is_counted():
    step = jax.jit(lambda limit: once(oc.clip_by_global_norm(limit), f32(3, -4)))
    close(step(-1.0)[0], [0, 0])
    updates, state = step(NAN)
    assert np.isnan(updates).all() and oc.metrics(state)["clip/nonfinite_steps"] == 1
    close(jax.jit(oc.clip_grad_value)(f32(3, -4), -1.0), [0, 0])


@pytest.mark.usefixtures("standard_promotion")
def test_an_injected_limit_keeps_bfloat16_and_can_be_changed():
    tx = optax.inject_hyperparams(oc.clip_by_global_norm)(max_norm=5.0)
    state = tx.init(f32(0, 0))
    state.hyperparams["max_norm"] = jnp.float32(2.5)
    updates, _ = jax.jit(tx.update)(jnp.array([3, 4], jnp.bfloat16), state, f32(0, 0))
    same_bits(updates, jnp.array([1.5, 2], jnp.bfloat16))


def test_the_derivative_of_a_huge_norm_is_its_direction():
    close(jax.grad(oc.tree_norm)(f32(3e30, -4e30)), [0.6, -0.8])


def test_one_run_of_a_vmap_does_not_move_anothers_last_bit():
    norms, x = jax.jit(jax.vmap(oc.tree_norm)), random_like((40, 2**15))
    same_bits(norms(x.at[0].mul(1e30))[1:], norms(x)[1:])


def test_debug_nans_stays_quiet_op_by_op():
    tree = {"zero": f32(0, 0), "huge": f32(3e30, 4e30), "usual": f32(3, 4)}
    with jax.debug_nans(), jax.disable_jit():
        for limit in (0.0, 1.0, None):
            updates, _ = once(oc.clip_by_leaf_norm(limit), tree)
            close(updates, {k: clip64(x, INF if limit is None else limit) for k, x in tree.items()})


@pytest.mark.parametrize("p", [2, slow(3), 20, slow(INF)])
def test_dividing_by_nearly_the_largest_float(p, form):
    close(jax.jit(lambda x: oc.clip_grad_norm(x, 1.0, p))(f32(1e38, 1)), ([1, 0], 1e38), atol=2e-38)
    close(jax.jit(jax.grad(lambda x: oc.tree_norm(x, p)))(f32(-2e38, 0)), [-1, 0])


def test_rules_and_weights_divide_by_it_too():
    norms = f32(*[1] * 70, 1e38, 1, 1)
    close(run(oc.clip_by_rolling_std(), norms)[0][-2:], [1, 1])
    warming = jax.jit(lambda x: once(oc.adagc(), x)[0])
    close(warming({"a": f32(1.2e38), "b": f32(1.6e38)}), {"a": [0.6], "b": [0.8]})
    tx = oc.clip_per_example(9.0, weight_by="mask")
    close(jax.jit(lambda w: once(tx, f32(2, 4), 0.0, mask=w)[0])(f32(1e38, 1e38)), 3)


def test_a_norm_that_no_float_holds_is_counted(form):
    updates, state = once(oc.clip_by_global_norm(1.0, ord=0.1), jnp.ones(10_000))
    assert np.isnan(updates).all() and oc.metrics(state)["clip/nonfinite_steps"] == 1


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("p", [3, INF])
def test_float64_is_not_cast_to_bits_off_the_cpu(p, monkeypatch):
    def casts(platform):
        traced = jax.jit(lambda x: oc.tree_norm(x, p)).trace(jnp.ones(3))
        return "bitcast_convert" in traced.lower(lowering_platforms=(platform,)).as_text()

    assert [casts(platform) for platform in ("cpu", "cuda", "tpu")] == [True, False, False]
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
    x = jnp.zeros(9001).at[7].set(-1e300)
    close([oc.tree_norm(x, p), oc.tree_norm(x.at[5000].set(NAN), p)], [1e300, NAN])
