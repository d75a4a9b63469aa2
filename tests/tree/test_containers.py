"""Options in the containers of OmegaConf, ml_collections and NNX."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from ml_collections import ConfigDict, FrozenConfigDict
from omegaconf import OmegaConf

import optaxclip as oc
from helpers import once, random_like, same_bits
from named_tree import TREE, groups


@pytest.mark.parametrize("container", [OmegaConf.create, ConfigDict, FrozenConfigDict])
@pytest.mark.parametrize(
    "options",
    [
        {"per": ["flows_*", "head"], "exclude": ["bias"], "stacked": ["head"]},
        {"per": {"x": ["flows_2", "head"]}, "clipping": {"x": 0.1, "*": 2}},
        {
            "axis": {"head": [0, 1]},
            "stacked": {"flows_2": 0},
            "include": {"enc": True, "head": True, "list": False},
        },
    ],
)
def test_configs_give_what_dicts_and_lists_do(container, options):
    grads = random_like(jax.tree.map(jnp.shape, TREE))
    given = container(options)
    tx = oc.adaptive_grad_clip(**{key: given[key] for key in options})
    same_bits(once(tx, grads, TREE), once(oc.adaptive_grad_clip(**options), grads, TREE))


def test_a_set_of_patterns():
    assert groups(per={"enc", "head"}, exclude={"list"}) == ["enc", "head"]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "nnx_filter", [nnx.LoRAParam, nnx.PathContains("lora"), nnx.All(nnx.LoRAParam)]
)
def test_an_nnx_filter_is_refused_with_the_mask_that_works(nnx_filter):
    for option in ({"include": nnx_filter}, {"exclude": ["bias", nnx_filter]}, {"per": nnx_filter}):
        with pytest.raises(TypeError, match="NNX filter") as error:
            oc.clip_by_median(**option)
    model = nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0))
    advice = str(error.value).partition("mask: ")[2].removesuffix(".")
    mask = eval(advice, {"nnx": nnx, "model": model, "filter": nnx_filter})
    tx = optax.chain(oc.clip_by_leaf_norm(1.0, include=mask), optax.sgd(1.0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
    found = oc.metrics(optimizer.opt_state, fields="limit")
    assert list(found) == ["clip/limit/lora/lora_a", "clip/limit/lora/lora_b"]
