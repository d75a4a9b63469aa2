"""Random trees, dtypes and magnitudes, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import optaxclip as oc
from helpers import INF, clip64, close, f64, norm64, once, random_like, same_bits

shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)
orders = st.sampled_from([1, 2, 2, 2, 3, 20, INF])
seeds = st.integers(0, 2**16)


@st.composite
def leaves(draw):
    dtype = draw(st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]))
    exponent = draw(st.integers(-2, 3) if dtype == jnp.float16 else st.integers(-28, 28))
    return random_like(draw(shapes), draw(seeds), 10.0**exponent, dtype)


groups = st.lists(leaves(), min_size=1, max_size=3)
trees = st.dictionaries(st.sampled_from("abc"), groups, min_size=1)


@given(trees, orders, st.integers(-25, 25))
def test_each_group_is_scaled_as_a_whole_to_its_limit(tree, p, exponent):
    limit = 10.0**exponent
    clipped, norms = oc.clip_grad_norm(tree, limit, p, per="*")
    for name, group in tree.items():
        close(norms[name], norm64(group, p))
        slack = []
        for actual, exact in zip(clipped[name], clip64(group, limit, p), strict=True):
            info = jnp.finfo(actual.dtype)
            least = max(float(info.smallest_subnormal), 1.2e-38)
            close(actual, exact, rtol=max(float(info.eps), 1e-5), atol=least)
            slack.append(np.full(actual.shape, least))
        assert norm64(clipped[name], p) <= limit * 1.004 + norm64(slack, p)


@given(trees, orders, st.floats(1.001, 100))
def test_untouched_below_the_limit(tree, p, margin):
    same_bits(oc.clip_grad_norm(tree, margin * norm64(tree, p), p)[0], tree)


@given(leaves(), st.integers(-3, 3))
def test_value_clipping_is_a_clamp(leaf, exponent):
    bound = 2.0**exponent
    close(oc.clip_grad_value(leaf, bound), np.clip(f64(leaf), -bound, bound), rtol=0)


@given(
    st.lists(shapes, min_size=1, max_size=2),
    st.integers(2, 4),
    st.sampled_from([0, -1]),
    st.sampled_from([None, "flows/0"]),
    st.sampled_from(
        [
            lambda **k: oc.clip_by_subtree_norm(1.0, "flows/*", **k),
            lambda **k: oc.clip_by_subtree_norm({"flows/1": 0.1, "*": 2.0}, oc.LEAF, ord=1, **k),
            lambda **k: oc.clip_by_global_norm(1.0, ord="inf", **k),
            lambda **k: oc.clip_by_block_rms(0.5, **k),
            lambda **k: oc.adaptive_grad_clip({"flows/1": 0.1, "*": 1.0}, **k),
            lambda **k: oc.clip_by_value({"flows/1": 0.1, "*": 1.0}, **k),
        ]
    ),
    seeds,
)
def test_stacked_equals_listed(layer, count, axis, exclude, make, seed):
    def stack(tree):
        return tree | {"flows": jax.tree.map(lambda *xs: jnp.stack(xs, axis), *tree["flows"])}

    listed = {"flows": [layer] * count, "prior": (2,)}
    grads, params = random_like(listed, seed), random_like(listed, seed + 1)
    expected, expected_state = once(make(exclude=exclude), grads, params)
    updates, state = once(
        make(exclude=exclude, stacked={"flows": axis}), stack(grads), stack(params)
    )
    close(updates, stack(expected))
    close(oc.metrics(state), oc.metrics(expected_state))
