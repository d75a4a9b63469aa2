"""Globs, against a matcher that tries every way."""

import functools
import random

import jax.numpy as jnp
import pytest

import optaxclip as oc
from optaxclip._tree.patterns import Matcher


@functools.cache
def matches(glob, text, at_key=True):
    ends = range(len(text) + 1)
    if at_key and glob.startswith("**/"):
        return any(matches(glob[3:], text[i:]) for i in ends if i == 0 or text[i - 1] == "/")
    if glob.startswith("**"):
        return any(matches(glob[2:], text[i:], False) for i in ends[1:])
    if glob.startswith("*"):
        return any(matches(glob[1:], text[i:], False) for i in ends if "/" not in text[:i])
    if not glob or not text:
        return glob == text
    alike = text[0] != "/" if glob[0] == "?" else glob[0] == text[0]
    return alike and matches(glob[1:], text[1:], glob[0] == "/")


def test_random_globs():
    rng, found = random.Random(0), 0

    def keys(pieces):
        return ["".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 4))]

    for _ in range(400):
        glob = "/".join(keys(["a", "b", "?", "*", "**"]))
        paths = [tuple(keys("ab")) for _ in range(20)]
        for pattern, whole in ((glob, f"**/{glob}"), (f"/{glob}", glob)):
            matcher = Matcher([pattern], "per", paths)
            for path in paths:
                expected = matches(whole, "/".join(path))
                assert ((len(path), 0) in matcher.matches(path)) == expected, (pattern, path)
                found += expected
    assert 2000 < found < 14_000


@pytest.mark.parametrize("piece", ["**/a/", "a**", "*a"])
def test_many_wildcards_do_not_multiply_the_work(piece):
    """A matcher that tried every way would never finish."""
    tree = {"a" * 60: jnp.ones(1)}
    for _ in range(60):
        tree = {"a": tree}
    with pytest.raises(ValueError, match="matches nothing"):
        oc.tree_norm(tree, include=piece * 25 + "b")
    assert oc.tree_norm(tree, include=piece * 25 + "*") == 1


def test_a_hyphen_that_opens_a_negated_set_is_no_range():
    tree = {name: jnp.ones(1) for name in ("a1", "aB", "a-", "a_")}
    assert list(oc.tree_norm(tree, per="a[!-_]")) == ["a1", "aB", "_rest"]
