"""A tree whose paths the tests select and group."""

import jax.numpy as jnp

import optaxclip as oc

LAYER = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}
TREE = {"enc": {"flows_2": LAYER, "flows_10": LAYER}, "head": LAYER, "list": [jnp.ones(1)] * 2}
FLOWS = ["enc/flows_2", "enc/flows_10"]
BIASES = ["enc/flows_2/bias", "enc/flows_10/bias", "head/bias"]
HEAD = ["head/bias", "head/kernel"]


def groups(tree=TREE, **options):
    return list(oc.tree_norm(tree, **options))
