"""QK-clip: its formula, and the logits of Flax's attention."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import optaxclip as oc
from helpers import INF, NAN, close, f32, f64, once, random_like, same_bits, slow
from meshes import on_shards


def factors(shapes, logits, **options):
    """What each weight is multiplied by. The weights are 3 and the updates -1."""
    params = optax.tree.full_like(random_like(shapes), 3)
    tx = oc.qk_clip(100.0, **options)
    updates, _ = once(tx, optax.tree.full_like(params, -1), params, max_logits=logits)
    return jax.tree.map(lambda u: (3 + f64(u)) / 2, updates)


def test_heads_at_or_under_the_threshold_keep_their_updates_bit_for_bit():
    shapes = {
        "a": {name: {"kernel": (2, 6, 3), "bias": (6, 3)} for name in ("query", "key", "value")}
    }
    updates, params = random_like(shapes, 1, 1e-9), random_like(shapes, 2)
    logits = {"a": f32(400, 100, -5, 0, NAN, INF)}
    found, _ = once(oc.qk_clip(alpha=0.25), updates, params, max_logits=logits)
    same_bits(*(jax.tree.map(lambda x: x[..., 1:, :], tree) for tree in (found, updates)))
    for name, factor in (("query", 0.25**0.25), ("key", 0.25**0.75), ("value", 1)):
        after = jax.tree.map(lambda w, u: (w + u)[..., 0, :], params, found)["a"][name]
        close(after, {key: factor * w[..., 0, :] for key, w in params["a"][name].items()})


def test_heads_that_share_a_key_take_the_largest_logit():
    found = factors({"query": (6, 1), "key": (3, 1)}, f32(1, 400, 1, 1, 1600, NAN))
    close(
        [found["query"].ravel(), found["key"].ravel()],
        [np.repeat([0.5, 1, 0.25], 2), [0.5, 1, 0.25]],
    )


@pytest.mark.parametrize("head_axis", [-1, 1, 0])
def test_heads_in_blocks(head_axis):
    def dense(width):
        return {"weight": (3, width) if head_axis else (width, 3), "bias": (width,)}

    found = factors({"query": dense(8), "key": dense(4)}, [400, 1, 1, 1], head_axis=head_axis)
    for name, half in (("query", 4), ("key", 2)):
        weight = found[name]["weight"]
        close(
            [weight[0] if head_axis else weight[:, 0], found[name]["bias"]],
            [np.repeat([0.5, 1], half)] * 2,
        )


@pytest.mark.parametrize(
    ("query", "key", "head_axis"),
    [((1, 2, 3), (1, 2, 4), -2), ((2, 3), (2, 4), -2), ((1, 6), (1, 8), -1), ((6, 1), (8, 1), 0)],
)
def test_latent_attention(query, key, head_axis):
    shapes = {"mla": {"q": {"up": query}, "kv": {"up": key}}}
    options = {"query": "q/up", "key": "kv/up", "nope_dim": 2, "head_axis": head_axis}
    found = factors(shapes, {"mla": f32(400, 1)}, **options)["mla"]
    close(found["q"]["up"].ravel(), [0.5, 0.5, 0.25, 1, 1, 1])
    close(found["kv"]["up"].ravel(), [0.5, 0.5, 1, 1, 1, 1, 1, 1])


def test_nested_stacks_on_other_axes():
    logits = np.ones((3, 5, 2), np.float32)
    logits[2, 1, 0] = 400
    shapes = {"s": {"a": dict.fromkeys(("query", "key"), (5, 3, 2, 1))}}
    found = factors(shapes, {"s/a": logits}, stacked={"s": 1, "s/*": 0})
    close(found["s"]["a"]["key"][..., 0].transpose(1, 0, 2), np.where(logits > 1, 0.5, 1))


PAIR = {"query": (1, 2, 1), "key": (1, 2, 1)}
TWO, HIGH, LOW = {"params": {"self": PAIR, "b": {"self": PAIR}}}, f32(400, 1), f32(1, 1)


@pytest.mark.parametrize(
    "logits",
    [
        {"params/self": LOW, "params/b/self": HIGH},
        {"/params/self": LOW, "b": {"self": [400, 1]}},
        {"params": {"self": {"max_logits": (LOW,)}, "b": {"self": {"max_logits": (HIGH,)}}}},
    ],
)
def test_ways_to_name_an_attention(logits):
    found = factors(TWO, logits)["params"]
    close([found["self"]["key"].ravel(), found["b"]["self"]["key"].ravel()], [[1, 1], [0.5, 1]])


@pytest.mark.parametrize(
    ("shapes", "logits", "options", "message"),
    [
        (TWO, None, {}, r"nothing for params/b/self, params/self. Call update\("),
        (TWO, {"b/self": LOW}, {}, "nothing for params/self"),
        (TWO, {"self": LOW}, {}, "has self, which is not the path of one attention"),
        (TWO, {"b/slef": LOW}, {}, "has b/slef, .* attentions are: params/b/self, params/self"),
        (TWO, {"b/self": LOW, "params/b/self": LOW}, {}, "twice"),
        (PAIR, {"other": LOW, "/": LOW}, {}, "has other"),
        (PAIR, f32(1), {}, r"shape \(1,\) for _root.* Give shape \(heads\)"),
        (PAIR, 1.0, {}, r"shape \(\)"),
        (PAIR, LOW, {"stacked": "/"}, r"Give shape \(1, heads\)"),
        ({"query": (4, 1), "key": (3, 1)}, jnp.ones(4), {}, "4 in the query and 3 in the key"),
        (PAIR, LOW, {"nope_dim": 2}, "`nope_dim` is 2, but a head of query has 1"),
    ],
)
def test_logits_that_do_not_fit(shapes, logits, options, message):
    with pytest.raises(ValueError, match=message):
        factors(shapes, logits, **options)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"q_proj": (2, 2), "key": (2, 2)}, {}, "`query` pattern 'query' matches nothing"),
        ({"qkv": (2, 2)}, {"query": "qkv", "key": "qkv"}, "both match qkv"),
        ({"a": PAIR, "pool": {"query": (2, 2)}}, {}, "pool/query, which has no key beside it"),
        (
            {name: {"kernel": (4, 4), "bias": (4,)} for name in PAIR},
            {},
            r"-1 for \(in, heads \* dim\)",
        ),
        (PAIR, {"stacked": "query"}, "cut the query and the key of _root alike"),
    ],
)
def test_attention_that_does_not_fit_raises_at_init(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        oc.qk_clip(**options).init(random_like(shapes))


def test_data_parallel_devices_agree_on_the_largest_logit():
    params, logits = {"query": jnp.ones((2, 1)), "key": jnp.ones((2, 1))}, np.ones((4, 2), "f")
    logits[3, 1] = 400

    def step(own):
        return once(oc.qk_clip(), params, params, max_logits=own[0])[0]

    close(on_shards(step, P("x"), P())(logits)["key"], [[1], [0]])


def largest_logits(query, key):
    """Of each head, from `(batch, length, heads, dim)` arrays."""
    key = jnp.repeat(key, query.shape[-2] // key.shape[-2], -2)
    return jnp.einsum("bqhd,bkhd->hbqk", query, key).max((1, 2, 3)) / query.shape[-1] ** 0.5


class LinenBlock(nn.Module):
    key_heads: int

    @nn.compact
    def __call__(self, x, _=None):
        def attend(query, key, value, module):
            module.sow("logits", "largest", largest_logits(query, key))
            return jax.nn.dot_product_attention(query, key, value)

        biased = {"bias_init": nn.initializers.normal(1.0), "name": "attention"}
        if self.key_heads == 4:
            return x, nn.MultiHeadAttention(4, attention_fn=attend, **biased)(x, sow_weights=True)
        return x, Grouped(self.key_heads, attend, **biased)(x)


class Grouped(nn.Module):
    """Linen has no grouped attention of its own."""

    key_heads: int
    attend: object
    bias_init: object

    @nn.compact
    def __call__(self, x):
        heads = {"query": 4, "key": self.key_heads, "value": self.key_heads}
        layers = (
            nn.DenseGeneral((n, 2), bias_init=self.bias_init, name=k) for k, n in heads.items()
        )
        return self.attend(*(layer(x) for layer in layers), module=self)


X = 3 * f64(random_like((2, 5, 8))).astype("f")
each_attention = pytest.mark.parametrize(
    ("key_heads", "layers"), [(4, 0), slow(2, 0), slow(4, 3), (2, 3)]
)


def assert_held(before, after, threshold, key_heads):
    """In each group of heads that share a key, the largest logit is now at most `threshold`."""
    groups = f64(before).reshape(*before.shape[:-1], key_heads, -1)
    peaks = groups.max(-1, keepdims=True)
    assert peaks.min() < threshold < peaks.max()
    close(after, (groups * np.minimum(1, threshold / peaks)).reshape(before.shape), rtol=1e-4)


def between_peaks(logits, key_heads):
    return float(f64(logits).reshape(-1, 4 // key_heads).max(-1).mean())


@pytest.mark.usefixtures("standard_promotion")
@each_attention
def test_linen(key_heads, layers):
    scan = {"variable_axes": {"params": 0, "logits": 0}, "split_rngs": {"params": True}}
    model = (nn.scan(LinenBlock, length=layers, **scan) if layers else LinenBlock)(key_heads)
    params = jax.jit(model.init)(jax.random.key(0), X, None)["params"]
    measure = jax.jit(lambda x: model.apply({"params": x}, X, None, mutable="logits")[1]["logits"])
    (before,) = measure(params)["attention"]["largest"]
    threshold = between_peaks(before, key_heads)
    tx = optax.chain(optax.sgd(0.0), oc.qk_clip(threshold, stacked="/" if layers else None))
    updates, _ = once(tx, params, params, max_logits=measure(params))
    (after,) = measure(optax.apply_updates(params, updates))["attention"]["largest"]
    assert_held(before, after, threshold, key_heads)


@pytest.mark.usefixtures("standard_promotion")
@each_attention
def test_nnx(key_heads, layers):
    grouped = {} if key_heads == 4 else {"num_kv_heads": key_heads}
    if not grouped.keys() <= inspect.signature(nnx.MultiHeadAttention.__init__).parameters.keys():
        pytest.skip("this Flax has no grouped attention")

    def make(key):
        options = {"bias_init": nn.initializers.normal(1.0), "rngs": nnx.Rngs(key), **grouped}
        return nnx.Dict(attention=nnx.MultiHeadAttention(4, 8, decode=False, **options))

    def measure(model):
        def one(block):
            return largest_logits(block["attention"].query(X), block["attention"].key(X))

        return (nnx.scan(one, in_axes=0, out_axes=0) if layers else one)(model)

    key = jax.random.key(0)
    model = nnx.vmap(make)(jax.random.split(key, layers)) if layers else make(key)
    before = measure(model)
    threshold = between_peaks(before, key_heads)
    clip = oc.qk_clip(threshold, stacked="/" if layers else None)
    optimizer = nnx.Optimizer(
        model, oc.with_clipping(optax.chain(optax.sgd(0.0), clip), 1.0), wrt=nnx.Param
    )
    step = nnx.jit(
        lambda m, o: o.update(m, nnx.state(m, nnx.Param), max_logits={"attention": before})
    )
    step(model, optimizer)
    assert_held(before, measure(model), threshold, key_heads)
