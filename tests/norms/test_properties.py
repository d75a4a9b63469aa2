"""Random trees, dtypes, orders and magnitudes over the whole float range, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxclip as oc
from helpers import INF, clip64, close, every_form, f64, norm64, random_like, same_bits, slow

pytestmark = pytest.mark.full_compiler

ORDERS = [0.1, 0.5, 1, 1.5, 2, 3, 7, 8, 20, 1e6, 1e12, 1e300, INF]
TINY, HUGE = 2.0**-126, float(np.finfo(np.float32).max)

shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)
orders = st.sampled_from([2, 2, 2, *ORDERS])
seeds = st.integers(0, 2**16)


def spread_over(shape, top, dtype, seed):
    """Normal numbers below `2 ** top` and zeros. Few, many or all lie near that bound."""
    rng, info = np.random.default_rng(seed), jnp.finfo(dtype)
    drop = rng.choice([1, 30, 2 * info.maxexp]) * rng.random(shape)
    sizes = np.exp2(np.maximum(top - 0.01 - drop, info.minexp))
    signs = rng.choice([-1, 1], shape) * (rng.random(shape) < rng.choice([0.01, 0.9, 1]))
    return np.asarray(sizes * signs).astype(dtype)


def tops(dtype):
    info = jnp.finfo(dtype)
    return st.integers(info.minexp, info.maxexp) | st.sampled_from([info.minexp + 1, info.maxexp])


@st.composite
def leaves(draw):
    dtype = draw(st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]))
    return jnp.asarray(spread_over(draw(shapes), draw(tops(dtype)), dtype, draw(seeds)))


groups = st.lists(leaves(), min_size=1, max_size=3)
trees = st.dictionaries(st.sampled_from("abc"), groups, min_size=1)


def assert_clipped(clipped, norm, group, limit, p):
    """Of one group. For p below 1, a norm that no float holds makes it non-finite."""
    exact = norm64(group, p)
    close(norm, exact if exact <= HUGE else INF)
    if p < 1 and exact > HUGE:
        assert all(np.isnan(f64(leaf)).all() for leaf in clipped)
        return
    for actual, wanted in zip(clipped, clip64(group, limit, p), strict=True):
        info = jnp.finfo(actual.dtype)
        least = max(float(info.smallest_subnormal), 1.2e-38)
        close(actual, wanted, rtol=max(float(info.eps), 1e-5), atol=least)


@pytest.mark.slow
@given(trees, orders, st.integers(-126, 127))
def test_each_group_is_scaled_as_a_whole_to_its_limit(tree, p, exponent):
    limit = 2.0**exponent
    clipped, norms = oc.clip_grad_norm(tree, limit, p, per="*")
    for name, group in tree.items():
        assert_clipped(clipped[name], norms[name], group, limit, p)


@pytest.mark.slow
@given(trees, st.sampled_from([2, 2, 2, *ORDERS[2:]]), st.floats(1.001, 100))
def test_untouched_below_the_limit(tree, p, margin):
    same_bits(oc.clip_grad_norm(tree, margin * norm64(tree, p), p)[0], tree)


@given(leaves(), st.integers(-3, 3))
def test_value_clipping_is_a_clamp(leaf, exponent):
    bound = 2.0**exponent
    close(oc.clip_grad_value(leaf, bound), np.clip(f64(leaf), -bound, bound), rtol=0)


# Tiny leaves of one shape are summed together, and XLA sums large ones in another way.
SIZES = {
    "a": [(5,), (5,), (70, 70), (256, 130)],
    "b": [(33_000,)],
    "stack": [(3, 128, 100), (3, 2)],
}


def sized_tree(seed, dtype):
    rng, info = np.random.default_rng(seed), jnp.finfo(dtype)
    ends = [info.minexp + 1, info.maxexp, 0]

    def leaf(shape):
        top = rng.choice([rng.integers(info.minexp, info.maxexp), *ends], p=[0.7, 0.1, 0.1, 0.1])
        return spread_over(shape, top, dtype, rng) * dtype(rng.random() > 0.15)

    tree = {name: list(map(leaf, SIZES[name])) for name in "ab"}
    return tree | {"stack": [np.stack([leaf(s[1:]) for _ in range(3)]) for s in SIZES["stack"]]}


def by_group(tree):
    layers = {f"stack/{i}": [leaf[i] for leaf in tree["stack"]] for i in range(3)}
    return {"a": tree["a"], "b": tree["b"]} | layers


@pytest.mark.parametrize("p", [p if p in (0.1, 2, 3, INF) else slow(p) for p in ORDERS])
def test_leaves_of_every_size(p, form):
    options = {"ord": p, "per": ["a", "b", "stack/*"], "stacked": "stack"}
    clip = jax.jit(functools.partial(oc.clip_grad_norm, **options))
    for seed in range(25):
        tree, limit = sized_tree(seed, np.float32), 2.0 ** (10 * seed - 120)
        clipped, norms = jax.device_get(clip(tree, np.float32(limit)))
        for name, group in by_group(tree).items():
            assert_clipped(by_group(clipped)[name], norms[name], group, limit, p)


@pytest.mark.usefixtures("form", "x64")
@pytest.mark.parametrize("p", [slow(1), slow(1.5), 2, slow(3), INF])
def test_float64_over_its_whole_range(p):
    options = {"ord": p, "per": ["a", "b", "stack/*"], "stacked": "stack"}
    norms_of = jax.jit(functools.partial(oc.tree_norm, **options))
    for seed in range(25):
        tree = sized_tree(seed, np.float64)
        with np.errstate(over="ignore"):
            close(norms_of(tree), {k: norm64(x, p) for k, x in by_group(tree).items()}, 1e-12)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_each_run_of_a_vmap_has_its_own_range(dtype):
    runs = [sized_tree(seed, dtype) for seed in range(6)]
    norms_of = functools.partial(oc.tree_norm, per=["a", "b", "stack/*"], stacked="stack")
    stacked = jax.tree.map(lambda *xs: np.stack(xs).reshape(2, 3, *xs[0].shape), *runs)
    norms = jax.jit(jax.vmap(jax.vmap(norms_of)))(stacked)
    for name, found in norms.items():
        exact = np.array([norm64(by_group(run)[name]) for run in runs])
        close(found.ravel(), np.where(exact > HUGE, INF, exact))


@every_form
@pytest.mark.parametrize(("clipping", "eps"), [(0.01, 1e-3), slow(0.5, 0.0), slow(1e-20, 1e-3)])
def test_each_unit_is_scaled_to_its_own_limit(clipping, eps, form):
    sizes = {"large": (200, 170), "narrow": (9000, 4), "stack": (2, 150, 110), "small": (3, 70)}
    tx = oc.adaptive_grad_clip(clipping, eps, stacked="stack")
    update = jax.jit(lambda grads, params: tx.update(grads, tx.init(params), params))

    def draw(rng):
        """Each unit has a magnitude of its own, at most that of its leaf. Some are zero."""
        tree = random_like(sizes, rng)
        for name, shape in sizes.items():
            units = (*shape[:-2], 1, shape[-1])
            exponents = np.minimum(rng.uniform(-30, 35, units), rng.uniform(-30, 35))
            tree[name] = f64(tree[name]) * 10**exponents * (rng.random(units) > 0.1)
        return jax.tree.map(np.float32, tree)

    for rng in map(np.random.default_rng, range(12)):
        grads, params = draw(rng), draw(rng)
        clipped, state = update(grads, params)
        for name in sizes:
            own, weights = (np.linalg.norm(f64(x[name]), axis=-2) for x in (grads, params))
            limit = clipping * np.maximum(weights, eps)
            factor = np.where(own > limit, limit / np.where(own > limit, own, 1), 1)
            close(clipped[name], f64(grads[name]) * factor[..., None, :], atol=TINY)
            if name != "stack":
                figures = oc.metrics(state)
                close(figures[f"clip/norm_before/{name}"], norm64(own))
                close(figures[f"clip/norm_after/{name}"], norm64(own * factor))
                close(figures[f"clip/clip_rate/{name}"], np.mean(own > limit))


def test_derivatives_at_every_magnitude():
    for scale in (1e-30, 1.0, 1e30, 1e35):
        x = random_like((200, 200), scale=scale)
        close(jax.jit(jax.grad(oc.tree_norm))(x), f64(x) / norm64(x), atol=1e-12)
