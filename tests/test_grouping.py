"""Paths, patterns, selectors, groups and stacks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once, same_bits

LAYER = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}
TREE = {"enc": {"flows_2": LAYER, "flows_10": LAYER}, "head": LAYER, "list": [jnp.ones(1)] * 2}
FLOWS = ["enc/flows_2", "enc/flows_10"]
BIASES = ["enc/flows_2/bias", "enc/flows_10/bias", "head/bias"]
HEAD = ["head/bias", "head/kernel"]


def groups(tree=TREE, **options):
    return list(oc.tree_norm(tree, **options))


@pytest.mark.parametrize(
    ("per", "expected"),
    [
        ("*", ["enc", "head", "list"]),
        ("flows_*", [*FLOWS, "_rest"]),
        ("enc/*", [*FLOWS, "_rest"]),
        ("enc/**", [*FLOWS, "_rest"]),
        ("flows_?", ["enc/flows_2", "_rest"]),
        ("flows_[0-1]*", ["enc/flows_10", "_rest"]),
        ("flows_[!1]", ["enc/flows_2", "_rest"]),
        ("bias", [*BIASES, "_rest"]),
        ("**/bias", [*BIASES, "_rest"]),
        ("/*/bias", ["head/bias", "_rest"]),
        ("enc/**/bias", [*BIASES[:2], "_rest"]),
        ("head/**/bias", ["head/bias", "_rest"]),
        ("e**2", ["enc/flows_2", "_rest"]),
        ("/head/", ["head", "_rest"]),
        ("list/1", ["list/1", "_rest"]),
        (["flows_2", "enc", "head"], ["enc", "head", "_rest"]),
        (["head", oc.optional("tail")], ["head", "_rest"]),
        (oc.labels({"enc": "b", "head": "a", "list": ["b", 7]}), ["7", "a", "b"]),
        (oc.labels(lambda t: jax.tree.map(lambda x: f"rank{x.ndim}", t)), ["rank1", "rank2"]),
    ],
)
def test_per(per, expected):
    assert groups(per=per) == expected


@pytest.mark.parametrize("pattern", ["flow", "lows_2", "/bias", "enc/bias", "e*2", "enc.flows_2"])
def test_patterns_match_whole_keys(pattern):
    with pytest.raises(ValueError, match="matches nothing"):
        groups(per=pattern)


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


def test_keys_that_hold_several_levels():
    tree = {"mlp/~/linear_0": LAYER, "mlp/~/linear_1": LAYER}
    assert groups(tree, per="linear_*") == list(tree)
    assert groups({("a", "w"): 1.0, ("a", "b"): 1.0}, per="*") == ["a"]
    with pytest.raises(ValueError, match="Two leaves have the path a/b"):
        groups({"a/b": 1.0, "a": {"b": 1.0}}, per=oc.LEAF)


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


def test_a_healthy_layer_does_not_shrink():
    grads = {"w": jnp.array([[10, 10], [0.5, 0.5]])}
    close(once(oc.clip_by_block_rms(1.0, stacked="w"), grads)[0], {"w": [[1, 1], [0.5, 0.5]]})


def test_the_whole_tree_can_be_a_stack():
    close(oc.tree_norm({"w": f32(3, 5), "b": f32(4, 12)}, per="*", stacked="/"), {"0": 5, "1": 13})


def test_limits_by_group():
    grads = {"flows_0": f32(8), "flows_1": f32(8), "flows_2": f32(8), "prior": f32(8)}
    limits = {"flows_0": None, "flows_[01]": lambda step: 2.0, "_rest": jnp.array(3.0), "*": 4}
    updates, _ = once(oc.clip_by_subtree_norm(limits, "flows_*"), grads)
    close(updates, {"flows_0": [8], "flows_1": [2], "flows_2": [4], "prior": [3]})
    updates, _ = once(oc.clip_by_subtree_norm(f32(1, 2, 3, 4), "flows_*"), grads)
    close(updates, {"flows_0": [1], "flows_1": [2], "flows_2": [3], "prior": [4]})


def test_the_catch_all_works_after_keys_are_sorted():
    clip = jax.jit(lambda limits: oc.clip_grad_norm({"a": 8.0, "b": 8.0}, limits, per="*")[0])
    close(clip({"a": 1.0, "*": 2.0}), {"a": 1, "b": 2})


def test_describe():
    params = {"s": {"w": jnp.ones((2, 1000)), "n": jnp.arange(2)}, "b": jnp.ones(3)}
    table = oc.describe(jax.eval_shape(lambda: params), per="s/*", stacked="s", exclude="s/1")
    assert table.splitlines() == [
        "group        size  leaves",
        "s/0         1,000  s/0/w (1000,)",
        "_rest           3  b (3,)",
        "(left out)  1,002  s/1/w (1000,)",
        "                   s/n (not a float)",
    ]
    assert oc.describe(f32(1)).splitlines()[1].split() == ["(global)", "1", "_root", "(1,)"]
