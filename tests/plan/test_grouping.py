"""`per`."""

import jax
import pytest

import optaxclip as oc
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
