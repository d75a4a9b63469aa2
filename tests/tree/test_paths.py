"""How paths are spelt and matched."""

import pytest

import optaxclip as oc
from helpers import close, f32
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


@pytest.mark.parametrize("key", ["w[0]", "w?", "w*"])
def test_a_key_that_is_spelt_like_a_pattern_wins(key):
    tree = {"a": {key: f32(3, 4), "w0": f32(6, 8)}}
    assert groups(tree, per=oc.LEAF, exclude=key) == ["a/w0"]
    assert groups(tree, per=f"*/{key}") == [f"a/{key}", "_rest"]
    assert set(groups(tree, per=oc.LEAF, stacked=key)) == {"a/w0", f"a/{key}/0", f"a/{key}/1"}
    clipped, _ = oc.clip_grad_norm(tree, {key: 1, "*": None}, per=oc.LEAF)
    close(clipped["a"], {key: [0.6, 0.8], "w0": [6, 8]})


def test_such_a_key_elsewhere_leaves_the_pattern_alone():
    assert groups({"a": {"w[0]": 1.0}, "b": {"w0": 1.0}}, per="b/w[0]") == ["b/w0", "_rest"]
