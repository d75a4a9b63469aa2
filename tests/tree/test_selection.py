"""`include` and `exclude`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once, same_bits
from named_tree import BIASES, HEAD, groups


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("head", HEAD),
        (["head", "list/0"], [*HEAD, "list/0"]),
        (re.compile(r".*/bias"), BIASES),
        (oc.optional(re.compile("bias")), []),
        ({"enc": False, "head": True, "list": [np.True_, False]}, [*HEAD, "list/0"]),
        (lambda t: jax.tree.map(lambda x: x.shape == (2,), t), BIASES),
        (oc.where(lambda path, leaf: leaf.ndim == 2 and path.startswith("head/")), HEAD[1:]),
        (["list/1", {"enc": False, "head": True, "list": False}], [*HEAD, "list/1"]),
    ],
)
def test_include_and_exclude(selector, expected):
    assert groups(per=oc.LEAF, include=selector) == expected
    everything = groups(per=oc.LEAF)
    assert groups(per=oc.LEAF, exclude=selector) == [x for x in everything if x not in expected]


def test_exclude_beats_include_and_a_list_can_be_a_mask():
    assert groups(per=oc.LEAF, include="bias", exclude="enc") == ["head/bias"]
    assert groups([f32(1), f32(1)], per=oc.LEAF, exclude=[True, False]) == ["1"]
    assert groups(per="*", exclude=[]) == ["enc", "head", "list"]


def test_an_excluded_leaf_is_neither_measured_nor_changed():
    for frozen in (100, NAN):
        grads = {"frozen": f32(frozen), "t": f32(3, 4)}
        updates, _ = once(oc.clip_by_global_norm(1.0, exclude="frozen"), grads)
        close(updates, {"frozen": [frozen], "t": [0.6, 0.8]})


@pytest.mark.parametrize(
    "make", [oc.clip_by_global_norm, oc.clip_by_leaf_norm, oc.clip, oc.adaptive_grad_clip]
)
def test_an_excluded_layer_is_neither_measured_nor_changed(make):
    grads = {"s": jnp.array([[NAN, 9.0], [0.0, 4.0]])}
    tx = make(1.0, stacked="s", exclude="s/0", nonfinite="zero")
    close(once(tx, grads, {"s": jnp.eye(2)})[0], {"s": [[NAN, 9], [0, 1]]})


@pytest.mark.parametrize("tree", [{}, {"n": jnp.arange(2)}, {"a": None, "b": optax.MaskedNode()}])
@pytest.mark.parametrize(
    "make", [oc.clip_by_global_norm, oc.clip_by_leaf_norm, oc.clip, oc.adaptive_grad_clip]
)
def test_a_tree_with_nothing_to_clip(tree, make):
    updates, state = jax.jit(lambda tree: once(make(1.0), tree, tree))(tree)
    same_bits(updates, tree)
    assert all(leaf.size for leaf in jax.tree.leaves(state))  # Orbax cannot save empty arrays.


def test_a_pattern_may_name_what_optax_masked_out():
    tx = optax.masked(oc.clip_by_global_norm(1.0, exclude="a"), {"a": False, "b": True})
    close(once(tx, {"a": f32(4), "b": f32(4)})[0], {"a": [4], "b": [1]})
