"""Parameter trees with the shapes of real models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

Shapes = dict[str, "Shapes | tuple[int, ...]"]


def _dense(inputs: int, outputs: int, *lead: int) -> Shapes:
    return {"kernel": (*lead, inputs, outputs), "bias": (*lead, outputs)}


def transformer(width: int = 512, depth: int = 8) -> Shapes:
    """35M parameters by default."""
    block: Shapes = {name: _dense(width, width) for name in ("query", "key", "value", "out")}
    block |= {"up": _dense(width, 4 * width), "down": _dense(4 * width, width), "norm": (width,)}
    return {"embed": (38 * width, width)} | {f"blocks_{i}": block for i in range(depth)}


def transformer_loss(params: dict, count: int) -> jax.Array:
    """Next-token loss of that transformer on `count` fixed tokens, in sequences of 128."""

    def dense(layer: dict, x: jax.Array) -> jax.Array:
        return x @ layer["kernel"] + layer["bias"]

    tokens = np.random.default_rng(0).integers(len(params["embed"]), size=(count // 128, 129))
    x = params["embed"][tokens[:, :-1]]
    for block in (params[f"blocks_{i}"] for i in range(len(params) - 1)):
        normed = jax.nn.standardize(x) * (1 + block["norm"])
        heads = (
            dense(block[name], normed).reshape(*x.shape[:2], 8, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += dense(block["out"], mixed.reshape(x.shape))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], jax.nn.standardize(x))))
    logits = jax.nn.standardize(x) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def resnet() -> Shapes:
    """The convolutions and head of ResNet-18: 11M parameters."""
    shapes: Shapes = {"stem": {"kernel": (7, 7, 3, 64), "bias": (64,)}, "head": _dense(512, 1000)}
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        shapes[f"blocks_{i}"] = {
            "conv_0": {"kernel": (3, 3, before, after), "bias": (after,)},
            "conv_1": {"kernel": (3, 3, after, after), "bias": (after,)},
        }
    return shapes


def _coupling(*lead: int) -> Shapes:
    sizes = [(32, 128), (128, 128), (128, 64)]
    return {f"Dense_{i}": _dense(*size, *lead) for i, size in enumerate(sizes)}


def listed_flows(count: int) -> Shapes:
    return {f"flows_{i}": _coupling() for i in range(count)}


def stacked_flows(count: int) -> Shapes:
    return {"flows": _coupling(count)}


def small_leaves(count: int) -> Shapes:
    return {f"leaf_{i}": (64,) if i % 2 else (16, 16) for i in range(count)}


def outline(shapes: Shapes) -> dict:
    """The float32 tree, without values."""
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def fill(shapes: Shapes, dtype: str) -> dict:
    """Random values, large enough that a limit of 1 clips every group."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jnp.asarray(0.02 * rng.standard_normal(x.shape, np.float32), dtype),
        outline(shapes),
    )
