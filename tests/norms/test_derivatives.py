"""Derivatives of norms and clips."""

import jax
import jax.numpy as jnp
import pytest
from jax.test_util import check_grads

import optaxclip as oc
from helpers import close, random_like, slow


@pytest.mark.usefixtures("x64", "standard_promotion")
@pytest.mark.parametrize("p", [slow(0.5), slow(1), 2, slow(3), slow("inf")])
def test_derivatives_match_finite_differences(p):
    tree = random_like({"a": (3,), "s": {"w": (2, 3, 2)}}, dtype=jnp.float64)
    tree["c"] = jnp.array([1 + 2j, -0.5j])

    def clipped(tree, limit):
        return oc.clip_grad_norm(tree, limit, p, per="s/*", stacked="s")

    check_grads(jax.jit(clipped), (tree, 0.3), order=2 if p == 2 else 1, eps=1e-6)
    slope = jax.grad(lambda x: oc.tree_norm(x, p))(jnp.zeros(3))
    close(slope, [0, 0, 0])
