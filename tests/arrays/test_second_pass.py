"""Which elements a CPU reads twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxclip as oc
from helpers import close, norm64, once, random_like, same_bits
from optaxclip._arrays import second_pass

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU reads twice")

LEAF = 200 * 200


@pytest.fixture
def read_again(monkeypatch):
    """The number of elements that a first step reads in its second pass."""
    sizes, sum_layer = [], second_pass._sum_layer

    def counted(safe, over, slot, x, layer):
        size = x.size // int(np.prod(slot.lengths))
        one = jax.pure_callback(lambda layer: sizes.append(size) or layer, jax.typeof(layer), layer)
        return sum_layer(safe, over, slot, x, layer) + (one < 0).astype("float64")

    def count(tx, grads, params=None):
        sizes.clear()
        jax.block_until_ready(once(tx, grads, params))
        return sum(sizes)

    monkeypatch.setattr(second_pass, "_sum_layer", counted)
    jax.clear_caches()
    yield count
    jax.clear_caches()


def leaves(**values):
    return {name: jnp.full((200, 200), value, jnp.float32) for name, value in values.items()}


def test_only_the_group_of_zeros_is_read_again(read_again):
    tx = oc.clip_by_leaf_norm(1.0)
    assert read_again(tx, leaves(a=1, b=1, c=1)) == 0
    assert read_again(tx, leaves(a=1, b=0, c=1)) == LEAF
    assert read_again(tx, leaves(a=1e30, b=np.nan, c=1e-30)) == 2 * LEAF
    assert read_again(oc.clip_by_global_norm(1.0), leaves(a=0, b=0, c=1)) == 0


def test_only_the_unused_expert_is_read_again(read_again):
    grads = {"layers": {"experts": jnp.ones((3, 4, 64, 64)).at[1, 2].set(0)}}
    assert read_again(oc.monitor(stacked=["layers", "experts"]), grads) == 64 * 64
    frozen = oc.monitor(stacked=["layers", "experts"], exclude="layers/1")
    assert read_again(frozen, grads) == 0


def test_a_unit_of_zeros_is_read_again_only_under_a_tiny_limit(read_again):
    tree = leaves(a=1, b=1)
    tree["a"] = tree["a"].at[:, ::3].set(0)
    assert read_again(oc.adaptive_grad_clip(), tree, tree) == 0
    assert read_again(oc.adaptive_grad_clip(1e-20), tree, tree) == LEAF


def test_groups_whose_leaves_alternate_are_each_read_again():
    tree = leaves(a0=1, b=1e30, c0=1e30, d=1e-30, e=1e-30, f=0)
    per = {"first": "*0", "second": "b", "third": ["d", "f"], "fourth": "e"}
    expected = {"first": 2e32, "second": 2e32, "third": 2e-28, "fourth": 2e-28}
    close(oc.tree_norm(tree, per=per), expected)


@pytest.mark.slow
def test_more_groups_than_one_loop_takes():
    tree = [jnp.full(2**15, 10.0 ** (i - 35)) for i in range(70)]
    close(oc.tree_norm(tree, per="*"), {str(i): norm64(x) for i, x in enumerate(tree)})


def test_one_run_of_a_vmap_does_not_move_anothers_last_bit():
    norms, x = jax.jit(jax.vmap(oc.tree_norm)), random_like((40, 2**15))
    same_bits(norms(x.at[0].mul(1e30))[1:], norms(x)[1:])
