"""How paths are spelt and matched."""

import pytest

import optaxclip as oc
from named_tree import LAYER, groups


@pytest.mark.parametrize("pattern", ["flow", "lows_2", "/bias", "enc/bias", "e*2", "enc.flows_2"])
def test_patterns_match_whole_keys(pattern):
    with pytest.raises(ValueError, match="matches nothing"):
        groups(per=pattern)


def test_keys_that_hold_several_levels():
    tree = {"mlp/~/linear_0": LAYER, "mlp/~/linear_1": LAYER}
    assert groups(tree, per="linear_*") == list(tree)
    assert groups({("a", "w"): 1.0, ("a", "b"): 1.0}, per="*") == ["a"]
    with pytest.raises(ValueError, match="Two leaves have the path a/b"):
        groups({"a/b": 1.0, "a": {"b": 1.0}}, per=oc.LEAF)
