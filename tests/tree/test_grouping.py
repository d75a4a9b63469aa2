"""`per`."""

import jax
import numpy as np
import pytest
from jax.experimental import sparse

import optaxclip as oc
from helpers import close, f32, once
from named_tree import BIASES, FLOWS, groups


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


def test_a_named_group_spans_layers():
    layer = {"query": f32(1), "key": f32(1), "Dense_0": f32(3), "norm": f32(0.5)}
    grads = {"a": layer, "b": layer | {"Dense_0": f32(4)}}
    per = {"attention": ["query", "key"], "mlp": "Dense_*", "spare": oc.optional("conv")}
    close(oc.tree_norm(grads, per=per), {"attention": 2, "mlp": 5, "_rest": 0.5**0.5})
    updates, _ = once(oc.clip_by_subtree_norm({"mlp": 2.5, "*": 1}, per), grads)
    close(updates["b"], {"query": [0.5], "key": [0.5], "Dense_0": [2], "norm": [0.5]})


def test_a_leaf_may_match_twice_under_one_name_or_if_it_is_left_out():
    assert groups(per={"a": ["head", "bias"]}) == ["a", "_rest"]
    assert groups(per={"a": "head", "b": "bias"}, exclude="head/bias") == ["a", "b", "_rest"]


@pytest.mark.parametrize("per", ["_rest", "_*", {"_rest": "_rest"}])
def test_a_group_called_rest_is_never_merged_with_the_rest(per):
    tree = {"_rest": f32(3), "other": f32(4)}
    with pytest.raises(ValueError, match=r"a group '_rest'.* such as other"):
        oc.tree_norm(tree, per=per)
    close(oc.tree_norm(tree, per=per, exclude="other"), {"_rest": 3})
    close(oc.tree_norm(tree, per={"mine": "_rest"}), {"mine": 3, "_rest": 4})


@pytest.mark.usefixtures("standard_promotion")
def test_sparse_leaves_need_unique_indices():
    twice = sparse.BCOO((f32(3, 3, 8), np.int32([[0], [0], [1]])), shape=(2,))
    rows = sparse.BCSR((twice.data, np.int32([0, 0, 1]), np.int32([0, 3])), shape=(1, 2))
    for leaf, function in ((twice, oc.tree_norm), (rows, oc.clip(1.0).init)):
        with pytest.raises(ValueError, match=r"rows is a sparse array .* sum_duplicates"):
            function({"rows": leaf, "w": f32(1)})
        close(oc.tree_norm({"rows": leaf, "w": f32(1)}, exclude="rows"), 1)
    close(oc.tree_norm(twice.sum_duplicates(nse=3)), 10)
