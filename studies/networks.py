"""Five published architectures, on flat dicts of weights with the names of their checkpoints."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

Weights = dict[str, jax.Array]


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    y = x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)
    if f"{name}.lora_a" in weights:
        y += x @ weights[f"{name}.lora_a"].T @ weights[f"{name}.lora_b"].T
    return y


def _normed(weights: Weights, name: str, x: jax.Array, eps: float) -> jax.Array:
    standard = jax.nn.standardize(x, epsilon=eps)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _numbered(weights: Weights, pattern: str) -> Iterator[str]:
    """The prefixes `pattern.format(0)`, `pattern.format(1)` and on, as far as `weights` goes."""
    prefixes = map(pattern.format, itertools.count())
    return itertools.takewhile(lambda x: any(key.startswith(x) for key in weights), prefixes)


def bert(weights: Weights, tokens: jax.Array, heads: int) -> jax.Array:
    """The mean of each row's last states."""
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = _normed(weights, "embeddings.LayerNorm", x, 1e-12)
    for layer in _numbered(weights, "encoder.layer.{}."):
        query, key, value = (
            linear(weights, f"{layer}attention.self.{name}", x).reshape(*tokens.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x += linear(weights, f"{layer}attention.output.dense", mixed)
        x = _normed(weights, f"{layer}attention.output.LayerNorm", x, 1e-12)
        hidden = jax.nn.gelu(linear(weights, f"{layer}intermediate.dense", x), approximate=False)
        x += linear(weights, f"{layer}output.dense", hidden)
        x = _normed(weights, f"{layer}output.LayerNorm", x, 1e-12)
    return x.mean(1)


def _rotated(x: jax.Array, parts: int = 4, base: float = 10_000) -> jax.Array:
    """Rotary positions, on the first of so many `parts` of each head."""
    half = x.shape[-1] // (2 * parts)
    angles = jnp.arange(x.shape[1])[:, None, None] / base ** (jnp.arange(half) / half)
    first, second, rest = jnp.split(x, [half, 2 * half], -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def neox(weights: Weights, tokens: jax.Array, heads: int) -> jax.Array:
    """The logits of GPT-NeoX, which is Pythia's architecture."""
    x = weights["gpt_neox.embed_in.weight"][tokens]
    for layer in _numbered(weights, "gpt_neox.layers.{}."):
        inputs = _normed(weights, f"{layer}input_layernorm", x, 1e-5)
        joined = linear(weights, f"{layer}attention.query_key_value", inputs)
        query, key, value = jnp.split(joined.reshape(*tokens.shape, heads, -1), 3, -1)
        mixed = jax.nn.dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True)
        inputs = _normed(weights, f"{layer}post_attention_layernorm", x, 1e-5)
        hidden = jax.nn.gelu(linear(weights, f"{layer}mlp.dense_h_to_4h", inputs), False)
        x += linear(weights, f"{layer}attention.dense", mixed.reshape(x.shape))
        x += linear(weights, f"{layer}mlp.dense_4h_to_h", hidden)
    return linear(weights, "embed_out", _normed(weights, "gpt_neox.final_layer_norm", x, 1e-5))


def fresh_neox(key: jax.Array, vocabulary: int, width: int, depth: int) -> Weights:
    shapes = {"gpt_neox.embed_in": (vocabulary, width), "embed_out": (vocabulary, width)}
    norms = ["gpt_neox.final_layer_norm"]
    for layer in (f"gpt_neox.layers.{index}." for index in range(depth)):
        shapes[f"{layer}attention.query_key_value"] = (3 * width, width)
        shapes[f"{layer}attention.dense"] = (width, width)
        shapes[f"{layer}mlp.dense_h_to_4h"] = (4 * width, width)
        shapes[f"{layer}mlp.dense_4h_to_h"] = (width, 4 * width)
        norms += [f"{layer}input_layernorm", f"{layer}post_attention_layernorm"]
    weights = {f"{name}.weight": jnp.ones(width) for name in norms}
    weights |= {f"{name}.bias": jnp.zeros(width) for name in norms}
    for own, (name, shape) in zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True):
        weights[f"{name}.weight"] = jax.random.normal(own, shape) * (0.4 / width) ** 0.5
    return weights


def gpt2(weights: Weights, tokens: jax.Array, heads: int) -> jax.Array:
    """The logits. Its matrices are stored as (in, out)."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    table = weights["transformer.wte.weight"]
    x = table[tokens] + weights["transformer.wpe.weight"][: tokens.shape[1]]
    for layer in _numbered(weights, "transformer.h.{}."):
        joined = dense(f"{layer}attn.c_attn", _normed(weights, f"{layer}ln_1", x, 1e-5))
        query, key, value = jnp.split(joined.reshape(*tokens.shape, 3 * heads, -1), 3, -2)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(f"{layer}attn.c_proj", mixed.reshape(x.shape))
        hidden = dense(f"{layer}mlp.c_fc", _normed(weights, f"{layer}ln_2", x, 1e-5))
        x += dense(f"{layer}mlp.c_proj", jax.nn.gelu(hidden))
    return _normed(weights, "transformer.ln_f", x, 1e-5) @ table.T


def llama(weights: Weights, tokens: jax.Array, head_width: int, base: float) -> jax.Array:
    """The logits, with the embedding as the last layer."""

    def normed(name: str, x: jax.Array) -> jax.Array:
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in _numbered(weights, "model.layers.{}."):
        inputs = normed(f"{layer}input_layernorm", x)
        joined = (linear(weights, f"{layer}self_attn.{name}_proj", inputs) for name in "qkv")
        query, key, value = (y.reshape(*tokens.shape, -1, head_width) for y in joined)
        query, key = (_rotated(y, 1, base) for y in (query, key))
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += linear(weights, f"{layer}self_attn.o_proj", mixed.reshape(x.shape))
        inputs = normed(f"{layer}post_attention_layernorm", x)
        gate, up = (linear(weights, f"{layer}mlp.{name}_proj", inputs) for name in ("gate", "up"))
        x += linear(weights, f"{layer}mlp.down_proj", jax.nn.silu(gate) * up)
    return linear(weights, "model.embed_tokens", normed("model.norm", x))


def convolve(images: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """With a kernel of (side, side, in, out), as one matrix product.

    Inside a loop, a CPU trains that several times as fast as `lax.conv`.
    """
    side, size = len(kernel), images.shape[1]
    padded = jnp.pad(images, [(0, 0), *[(side // 2, side // 2)] * 2, (0, 0)])
    shifted = [
        lax.slice(padded, (0, i, j, 0), (len(images), i + size, j + size, images.shape[3]), steps)
        for i, j in itertools.product(range(side), repeat=2)
        for steps in [(1, stride, stride, 1)]
    ]
    return jnp.concatenate(shifted, -1) @ kernel.reshape(-1, kernel.shape[-1])


def resnet(weights: Weights, images: jax.Array) -> jax.Array:
    """The pooled features of a ResNet of basic blocks. Batch norms use their stored statistics."""

    def unit(conv: str, norm: str, x: jax.Array, stride: int = 1) -> jax.Array:
        x = convolve(x, weights[f"{conv}.weight"].transpose(2, 3, 1, 0), stride)
        x = (x - weights[f"{norm}.running_mean"]) * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = jax.nn.relu(unit("conv1", "bn1", images, 2))
    padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage in range(1, 5):
        for block in _numbered(weights, f"layer{stage}.{{}}."):
            shrinks = f"{block}downsample.0.weight" in weights
            y = jax.nn.relu(unit(f"{block}conv1", f"{block}bn1", x, 1 + shrinks))
            if shrinks:
                x = unit(f"{block}downsample.0", f"{block}downsample.1", x, 2)
            x = jax.nn.relu(x + unit(f"{block}conv2", f"{block}bn2", y))
    return x.mean((1, 2))
