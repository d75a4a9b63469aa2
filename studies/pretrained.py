"""The study's fine-tuning tasks. The first use of each downloads its model from Hugging Face."""

import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from studies import data, networks, tasks
from studies.networks import Weights
from studies.tasks import Task, cross_entropy

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
PYTHIA = "EleutherAI/pythia-14m"
PYTHIA_160M = "EleutherAI/pythia-160m"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
RESNET = "timm/resnet18.a1_in1k"


def load(model: str, wanted: str) -> dict[str, np.ndarray]:
    """The floats whose names begin with a match of `wanted`."""
    stored = load_file(hf_hub_download(model, "model.safetensors"))
    return {
        name: x.astype(np.float32)
        for name, x in stored.items()
        if re.match(wanted, name) and jnp.issubdtype(x.dtype, jnp.floating)
    }


def tokenize(model: str, texts: list[str]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The tokens that occur, and each text as positions among those.

    A model needs only these rows of its embeddings, and so trains several times as fast.
    """
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    whole = {"add_special_tokens": False, "padding": None, "truncation": None}
    encoded = [tokenizer.encode(text, **whole).ids for text in texts]
    used = np.unique(np.concatenate(encoded))
    return used, [np.searchsorted(used, tokens) for tokens in encoded]


def _with_head(weights: Weights, width: int, classes: int) -> Callable:
    head = {"head.weight": np.zeros((classes, width)), "head.bias": np.zeros(classes)}
    return lambda key: jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), weights | head)


def encoder(model: str) -> Task:
    """Two layers of a text encoder learn which of 8 modules a piece of a docstring is from."""
    seen, unseen = data.docstrings()
    used, texts = tokenize(model, seen + unseen)
    weights = load(model, r"embeddings|encoder\.layer\.[01]\.")
    for name, rows in (("word", used), ("position", slice(12))):
        key = f"embeddings.{name}_embeddings.weight"
        weights[key] = weights[key][rows]

    def loss_on(params: Weights, texts: list[np.ndarray], size: int, key: jax.Array) -> jax.Array:
        labels = np.arange(size) % len(texts)
        edges = np.cumsum([0, *map(len, texts)])
        starts = jax.random.randint(key, (size,), edges[labels], edges[labels + 1] - 12)
        tokens = jnp.asarray(np.concatenate(texts))[starts[:, None] + jnp.arange(12)]
        logits = networks.linear(params, "head", networks.bert(params, tokens, heads=12))
        return cross_entropy(logits, labels).mean()

    return Task(
        _with_head(weights, 384, len(seen)),
        lambda params, key: loss_on(params, texts[: len(seen)], 16, key),
        lambda params: loss_on(params, texts[len(seen) :], 256, jax.random.key(0)),
        steps=60,
    )


def pythia() -> Task:
    """A whole language model of six layers adapts to Python's help topics."""
    used, texts = tokenize(PYTHIA, ["".join(map(chr, codes)) for codes in data.text()])
    weights = load(PYTHIA, "")
    for name in ("gpt_neox.embed_in.weight", "embed_out.weight"):
        weights[name] = weights[name][used]
    return tasks.next_token(
        lambda key: jax.tree.map(jnp.asarray, weights),
        lambda params, tokens: networks.neox(params, tokens, heads=4),
        texts,
        steps=100,
        scored=64,
    )


def _whole(model: str, wanted: str, predict: Callable) -> Task:
    """The same for 50 steps, with the model's whole vocabulary."""
    used, texts = tokenize(model, ["".join(map(chr, codes)) for codes in data.text()])
    weights = load(model, wanted)
    return tasks.next_token(
        lambda key: jax.tree.map(jnp.array, weights),
        predict,
        [used[text] for text in texts],
        steps=50,
        scored=64,
    )


def distilgpt2() -> Task:
    no_masks = r"(?!.*\.attn\.(masked_)?bias)"
    return _whole(DISTILGPT2, no_masks, functools.partial(networks.gpt2, heads=12))


def smollm2() -> Task:
    return _whole(SMOLLM2, "", functools.partial(networks.llama, head_width=64, base=100_000))


def pythia_160m() -> Task:
    no_buffers = r"(?!.*\.attention\.(bias|masked_bias|rotary_emb))"
    return _whole(PYTHIA_160M, no_buffers, functools.partial(networks.neox, heads=12))


def with_lora(task: Task) -> Task:
    """The same task with only a new head, if it has one, and rank 8 on each layer's matrices."""
    base = task.init(jax.random.key(0))
    matrices = {name: x for name, x in base.items() if ".layer" in name and x.ndim == 2}

    def init(key: jax.Array) -> Weights:
        trained = {name: x for name, x in base.items() if name.startswith("head.")}
        for index, (name, matrix) in enumerate(matrices.items()):
            outputs, inputs = matrix.shape
            first = jax.random.normal(jax.random.fold_in(key, index), (8, inputs)) / inputs**0.5
            trained[name.replace("weight", "lora_a")] = first
            trained[name.replace("weight", "lora_b")] = jnp.zeros((outputs, 8))
        return trained

    return task._replace(
        init=init,
        loss=lambda trained, key: task.loss(base | trained, key),
        held_out=lambda trained: task.held_out(base | trained),
    )


def resnet18() -> Task:
    """Two stages of an ImageNet classifier learn the digits, enlarged to 24 by 24."""
    weights = load(RESNET, "conv1|bn1|layer[12]")
    statistics = {name: weights.pop(name) for name in list(weights) if "running" in name}

    def predict(params: Weights, pixels: jax.Array) -> jax.Array:
        small = (pixels.reshape(-1, 8, 8, 1) - 5) / 6
        images = jax.image.resize(small, (len(small), 24, 24, 3), "linear")
        return networks.linear(params, "head", networks.resnet(params | statistics, images))

    return tasks.digits(_with_head(weights, 128, 10), predict, batch=16, steps=100)
