"""The table of a grouping."""

import jax
import jax.numpy as jnp

import optaxclip as oc
from helpers import f32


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


def test_nested_stacks_and_named_groups():
    params = {"s": {"experts": jnp.ones((2, 2, 5)), "router": jnp.ones((2, 3))}}
    table = oc.describe(
        params, per={"first": "experts/0"}, stacked=["s", "experts"], exclude="s/1/*/1"
    )
    assert table.splitlines() == [
        "group       size  leaves",
        "first         10  s/0/experts/0 (5,)",
        "                  s/1/experts/0 (5,)",
        "_rest         11  s/0/experts/1 (5,)",
        "                  s/0/router (3,)",
        "                  s/1/router (3,)",
        "(left out)     5  s/1/experts/1 (5,)",
    ]
