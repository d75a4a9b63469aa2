"""The model that is timed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Shapes = dict[str, "Shapes | tuple[int, ...]"]


def dense(inputs: int, outputs: int, *lead: int) -> Shapes:
    return {"kernel": (*lead, inputs, outputs), "bias": (*lead, outputs)}


def transformer(width: int = 512, depth: int = 8) -> Shapes:
    """35M parameters by default."""
    block: Shapes = {name: dense(width, width) for name in ("query", "key", "value", "out")}
    block |= {"up": dense(width, 4 * width), "down": dense(4 * width, width), "norm": (width,)}
    return {"embed": (38 * width, width), **{f"blocks_{i}": block for i in range(depth)}}


def transformer_loss(params: Any, count: int) -> jax.Array:
    """Next-token loss of that transformer on `count` fixed tokens, in sequences of 128."""

    def apply(layer: Any, x: jax.Array) -> jax.Array:
        return x @ layer["kernel"] + layer["bias"]

    tokens = np.random.default_rng(0).integers(len(params["embed"]), size=(count // 128, 129))
    x = params["embed"][tokens[:, :-1]]
    for block in (params[f"blocks_{i}"] for i in range(len(params) - 1)):
        normed = jax.nn.standardize(x) * (1 + block["norm"])
        query, key, value = (
            apply(block[name], normed).reshape(*x.shape[:2], 8, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += apply(block["out"], mixed.reshape(x.shape))
        x += apply(block["down"], jax.nn.gelu(apply(block["up"], jax.nn.standardize(x))))
    logits = jax.nn.standardize(x) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def outline(shapes: Shapes) -> Any:
    """The float32 tree, without values."""
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def fill(shapes: Shapes, dtype: str) -> Any:
    """Random values, large enough that a limit of 1 clips every group."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jnp.asarray(0.02 * rng.standard_normal(x.shape, np.float32), dtype),
        outline(shapes),
    )
