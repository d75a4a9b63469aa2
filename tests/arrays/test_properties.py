"""Random trees, dtypes and magnitudes, against float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxclip as oc
from helpers import INF, clip64, close, f64, norm64, random_like, same_bits

pytestmark = pytest.mark.full_compiler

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
