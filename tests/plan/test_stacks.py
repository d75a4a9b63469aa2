"""A stack of layers behaves as a list of them."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxclip as oc
from helpers import close, f32, once, random_like

shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)


@pytest.mark.slow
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
    st.integers(0, 2**16),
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


def test_a_healthy_layer_does_not_shrink():
    grads = {"w": jnp.array([[10, 10], [0.5, 0.5]])}
    close(once(oc.clip_by_block_rms(1.0, stacked="w"), grads)[0], {"w": [[1, 1], [0.5, 0.5]]})


def test_the_whole_tree_can_be_a_stack():
    close(oc.tree_norm({"w": f32(3, 5), "b": f32(4, 12)}, per="*", stacked="/"), {"0": 5, "1": 13})
