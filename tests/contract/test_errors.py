"""A mistake raises as early as it can be known, and names the argument."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, f32

TREE = {"flows_0": {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}, "head": jnp.ones(2)}
SGD, CLIP = optax.sgd(1.0), oc.clip_by_global_norm(1.0)


def accumulating(**options):
    return oc.with_clipping(SGD, CLIP, accumulate=2, **options)


def raises(message):
    return pytest.raises((ValueError, TypeError), match=message)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: oc.clip_by_global_norm(-1), "`max_norm` must be zero or more"),
        (lambda: oc.clip_by_global_norm(NAN), "`max_norm` must be zero or more"),
        (lambda: oc.clip_by_global_norm(jnp.array(-1.0)), "`max_norm` must be zero or more"),
        (lambda: oc.clip_by_global_norm("1"), "`max_norm` must be a number"),
        (lambda: oc.clip_by_global_norm(True), "`max_norm` must be a number"),
        (lambda: oc.clip_by_leaf_norm({"a": -1}), "`max_norm` must be zero or more"),
        (lambda: oc.clip_by_block_rms(-1), "`threshold`"),
        (lambda: oc.clip(-1), "`max_delta`"),
        (lambda: oc.clip_by_value(1, min_value=2), "`min_value` 2.0 is above `max_value` 1.0"),
        *[
            (lambda p=p: oc.clip_by_global_norm(1, ord=p), "`ord` must be None")
            for p in (0, -1, NAN, -jnp.inf, "fro", True, [2])
        ],
        (lambda: oc.clip_by_global_norm(1, nonfinite="skip"), "`nonfinite` must be one of"),
        (lambda: oc.clip_by_global_norm(1, name=""), "`name`"),
        (lambda: oc.clip_by_global_norm(1, exclude=3), "`exclude` must be a pattern"),
        (lambda: oc.clip_by_global_norm(1, exclude=""), "`exclude` holds an empty pattern"),
        (lambda: oc.clip_by_global_norm(1, exclude="[z-a]"), "`exclude` pattern .* is malformed"),
        (lambda: oc.clip_by_global_norm(1, include=[]), "`include` is an empty list"),
        (lambda: oc.clip_by_global_norm(1, stacked=True), "`stacked` must be a pattern"),
        (lambda: oc.clip_by_subtree_norm(1, oc.UNIT), "adaptive_grad_clip only"),
        (lambda: oc.clip_by_subtree_norm(1, {"a": {"b": "x"}}), "`per` must be .*oc.labels"),
        (lambda: oc.clip_by_subtree_norm(1, {}), "`per` is an empty list"),
        (lambda: oc.clip_by_subtree_norm(1, {"a": []}), "`per` is an empty list for 'a'"),
        (lambda: oc.clip_by_subtree_norm(1, {"": "x"}), "`per` names a group ''"),
        (lambda: oc.adaptive_grad_clip(-1), "`clipping`"),
        (lambda: oc.adaptive_grad_clip(eps=-1), "`eps`"),
        (lambda: oc.adaptive_grad_clip(layout="torch"), "`layout` must be one of"),
        (lambda: oc.adaptive_grad_clip(axis=0.5), "`axis` must be an integer"),
        (lambda: oc.adaptive_grad_clip(axis=0, per=oc.LEAF), "`axis` describes units"),
        (lambda: oc.autoclip(101), "`percentile`"),
        (lambda: oc.autoclip(window=0), "`window`"),
        (lambda: oc.zclip(0), "`z_threshold`"),
        (lambda: oc.zclip(decay=1.5), "`decay`"),
        (lambda: oc.zclip(warmup=0), "`warmup`"),
        (lambda: oc.zclip(mode="percentile"), "`mode` must be one of"),
        (lambda: oc.adagc(max_norm={"*": 1}), "`max_norm` must be one number"),
        (lambda: oc.clip_by_rolling_std(window=1), "`window`"),
        (lambda: oc.clip_by_rule(1.0), "`rule` must be a function"),
        (lambda: oc.clip_per_example(1, reduce="max"), "`reduce`"),
        (lambda: oc.clip_per_example(1, weight_by="params"), "`weight_by` must name"),
        (lambda: oc.spam_clip(-1), "`threshold`"),
        (lambda: oc.spam_clip(decay=2), "`decay`"),
        (lambda: oc.spam_clip(warmup=500), "`warmup` must be below `reset_every`"),
        (lambda: oc.soft_spectral_clip(1, steps=0), "`steps`"),
        (lambda: oc.soft_spectral_clip(f32(1, 2)), "`max_norm` must be one number"),
        (lambda: oc.stable_adamw("1e-3"), "`learning_rate` must be one finite number"),
        (lambda: oc.stable_adamw(0.1, b2=1), "`b2` must be below 1"),
        (lambda: oc.qk_clip(0), "`threshold` must be above 0"),
        (lambda: oc.qk_clip(alpha=2), "`alpha`"),
        (lambda: oc.qk_clip(query=[]), "`query` is an empty list"),
        (lambda: oc.qk_clip(head_axis=None), "`head_axis` must be an integer"),
        (lambda: oc.tree_norm(TREE, 2, "flows_*"), "`squared`"),
        (lambda: oc.skip_bad_steps(optax.adam), "`inner` must be an Optax transformation"),
        (lambda: oc.with_clipping(1.0, SGD), "`optimizer` must be an Optax transformation"),
        (lambda: oc.with_clipping(SGD, -1.0), "`clipper` must be zero or more"),
        (lambda: oc.with_clipping(SGD, True), "`clipper` must be a number"),
        (lambda: oc.with_clipping(SGD, oc.zclip), r"`clipper` is not yet .* zclip\(...\)"),
        (lambda: oc.with_clipping(SGD, optax.clip), "`clipper` is not yet a clipper"),
        (lambda: oc.with_clipping(SGD, CLIP, skip_ratio=0.5), "`skip_ratio` .* at least 1"),
        (lambda: oc.skip_bad_steps(SGD, ratio=10, window=4), "`window` .* at least 5"),
        *[
            (lambda x=x: oc.with_clipping(SGD, CLIP, weight_by=x), "`weight_by` must name")
            for x in ("", "value", "params", 3)
        ],
        (lambda: oc.with_clipping(SGD, CLIP, accumulate=0), "`accumulate`"),
        (lambda: oc.with_clipping(SGD, CLIP, skip_above=-1), "`skip_above`"),
        (lambda: oc.with_clipping(SGD, CLIP, skip_sigma=-1), "`skip_sigma`"),
        (lambda: oc.clip_grad_norm(TREE, lambda step: 1.0), "`max_norm` is a schedule"),
        (lambda: oc.clip_backward(TREE, -1.0), "`max_norm`"),
    ],
)
def test_when_built(build, message):
    with raises(message):
        build()


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (oc.clip_by_subtree_norm(1, "flow_*"), "`per` pattern 'flow_.' .* Nearest: flows_0"),
        (oc.adaptive_grad_clip(exclude="haed"), "`exclude` pattern 'haed' .* Nearest: head"),
        (oc.clip(1, include=re.compile("bias")), "`include` .* Nearest: flows_0/bias"),
        (oc.clip(1, exclude={"haed": True, "flows_0": False}), "entry for haed.* Nearest: head"),
        (oc.clip(1, exclude={"head": True}), "`exclude` has no entry for flows_0/bias"),
        (oc.clip({"haed": 1, "*": 2}), "`max_delta` pattern 'haed'"),
        (oc.clip_by_value({"*": 1}, min_value={"head": 2, "*": 0}), "`min_value` 2.0 is above"),
        (oc.clip_by_leaf_norm({"head": 1}), "`max_norm` gives no limit to flows_0/bias"),
        (oc.zclip(max_norm={"haed": 1, "*": 1}, per="*"), "`max_norm` pattern 'haed'"),
        (oc.clip_by_leaf_norm(f32(1, 2)), r"`max_norm` has shape \(2,\)"),
        (oc.clip_by_leaf_norm(1, stacked="flows_0"), "flows_0/bias has 3 but flows_0/kernel has 2"),
        (oc.clip_by_leaf_norm(1, stacked={"head": 1}), "`stacked` puts layers on axis 1 of head"),
        (oc.clip(1, stacked=["head", "head/*"]), r"axis 0 of head/0, which has shape \(\)"),
        (oc.clip(1, stacked=["kernel", "kernel/0"]), "layers of flows_0/kernel differently"),
        (oc.clip(1, stacked=["kernel", "haed"]), "`stacked` pattern 'haed' .* Nearest: head"),
        (oc.clip_by_subtree_norm(1, {"a": "haed"}), "`per` pattern 'haed'"),
        (
            oc.clip_by_subtree_norm(1, {"a": "flows_0", "b": "bias"}),
            "`per` puts flows_0/bias in both 'a' and 'b'",
        ),
        (oc.adaptive_grad_clip(axis=(0, 2)), "`axis` .* flows_0/kernel"),
        (oc.adaptive_grad_clip(axis={"kernal": 0}), "`axis` pattern 'kernal'"),
        (oc.clip_by_rule(oc.Rule(lambda n: 0.0, max)), "groups on axis 0"),
        (oc.with_clipping(SGD, CLIP, exclude="haed"), "`exclude` pattern 'haed'"),
        (oc.unscale(exclude="haed"), "`exclude` pattern 'haed'"),
        (oc.with_clipping(CLIP, SGD), r"The order is with_clipping\(optimizer, clipper\)"),
        (oc.with_clipping(oc.spam_clip(), SGD), "`optimizer` is a clipper"),
        (
            oc.with_clipping(SGD, oc.qk_clip(query="bias", key="head", head_axis=0)),
            "`clipper` holds qk_clip.* after the optimizer",
        ),
        (oc.with_clipping(oc.clip(1), SGD, accumulate=2), "`optimizer` is a clipper"),
    ],
)
def test_at_init(tx, message):
    with raises(message):
        tx.init(TREE)


@pytest.mark.parametrize("per", [oc.UNIT, oc.GLOBAL])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        (None, r"Call update\(grads, state, params\)"),
        ({"head": jnp.ones(2)}, "In `params`, flows_0/bias is missing"),
        (TREE | {"head": jnp.ones(1)}, r"In `params`, head is of shape \(1,\)"),
        (TREE | {"tail": jnp.ones(1)}, "`params` has tail"),
    ],
)
def test_missing_or_mismatched_params(per, params, message):
    tx = oc.adaptive_grad_clip(per=per)
    with raises(message):
        tx.update(TREE, tx.init(TREE), params)


@pytest.mark.parametrize(
    ("tx", "other"),
    [
        (oc.clip_by_subtree_norm(1, "*"), CLIP),
        (CLIP, oc.clip_by_subtree_norm(1, "*")),
        (oc.clip_by_subtree_norm(1, "head"), oc.clip_by_subtree_norm(1, "flows_0")),
        (oc.zclip(), CLIP),
        (oc.autoclip(window=5), oc.autoclip(window=6)),
        (oc.adaptive_grad_clip(), oc.clip_by_leaf_norm(1)),
        (oc.skip_bad_steps(SGD, sigma=3), oc.skip_bad_steps(SGD)),
        (oc.with_clipping(SGD, CLIP, skip_ratio=9), oc.with_clipping(SGD, CLIP)),
        (accumulating(), oc.with_clipping(SGD, CLIP)),
        (oc.with_clipping(SGD, CLIP), accumulating()),
        (accumulating(), accumulating(weight_by="tokens")),
        (accumulating(), accumulating(exclude="head")),
        (accumulating(exclude="head"), accumulating()),
    ],
)
def test_a_state_of_another_grouping_or_method(tx, other):
    with raises("`state` belongs to another clipper or grouping.*upgrade_state"):
        tx.update(TREE, other.init(TREE), TREE)


@pytest.mark.parametrize(
    ("tx", "extra", "message"),
    [
        (oc.clip_by_rule(lambda m: jnp.ones(5)), {}, r"limits of shape \(5,\)"),
        (oc.clip_by_rule(lambda m: None), {}, "must return limits"),
        (oc.clip_by_rule(oc.Rule(jnp.zeros, lambda m, s: m.norm)), {}, r"\(limits, state\)"),
        (oc.clip_by_rule(oc.Rule(jnp.zeros, lambda m, s: (1, s[0]))), {}, "structure and shapes"),
        (oc.clip_by_rule(oc.Rule(jnp.arange, lambda m, s: (1, m.norm))), {}, "truncate"),
        (oc.clip_per_example(1), {}, "same examples"),
        (oc.stable_adamw(0.1), {}, r"Call update\(grads, state, params\)"),
        (oc.clip(f32(1, 2, 3)), {}, "does not broadcast"),
        (oc.skip_bad_steps(SGD), {"value": f32(1, 2)}, "`value` must be the scalar loss"),
        (oc.unscale(), {"loss_scale": 0}, "`loss_scale`"),
        (accumulating(), {"loss_scale": -1}, "`loss_scale`"),
        (accumulating(), {"flush": "false"}, "`flush` must be a Python or traced boolean"),
        (accumulating(), {"flush": f32(0.5)}, "`flush` must be a Python or traced boolean"),
        (oc.skip_bad_steps(SGD), {"skip": jnp.ones(2, bool)}, "`skip` must be one boolean"),
        (accumulating(weight_by="tokens"), {}, r"update\(grads, state, params, tokens=...\)"),
        (accumulating(weight_by="tokens"), {"tokens": f32(1, 2)}, "`tokens` must be one total"),
    ],
)
def test_at_update(tx, extra, message):
    with raises(message):
        tx.update(TREE, tx.init(TREE), **extra)


@pytest.mark.parametrize(
    ("params", "grads", "message"),
    [
        (jnp.ones(2), jnp.ones((3, 2)), r"is \(3, 2\) in `updates` and \(2,\) in the state"),
        (jnp.ones(2), jnp.ones(()), r"is \(\) in `updates`"),
        (optax.LookaheadParams.init_synced(TREE), TREE, "fast/flows_0/bias is missing"),
    ],
)
def test_gradients_that_do_not_fit_the_accumulator(params, grads, message):
    tx = oc.with_clipping(SGD, optax.identity(), accumulate=2)
    with raises(f"`accumulate` needs .* {message}"):
        tx.update(grads, tx.init(params))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("factory", "options", "argument"),
    [
        (oc.clip_by_global_norm, {"max_norm": 1.0, "ord": 1}, "ord"),
        (oc.autoclip, {}, "window"),
        (oc.adaptive_grad_clip, {"axis": 0}, "axis"),
        (
            oc.clip,
            {"max_delta": 1, "exclude": lambda t: jax.tree.map(lambda x: x.ndim > 1, t)},
            "exclude",
        ),
    ],
)
def test_a_static_value_that_arrives_traced(factory, options, argument):
    def step(**static):
        tx = optax.inject_hyperparams(factory, **static)(**options)
        return jax.jit(tx.update)(TREE, tx.init(TREE), TREE)

    with raises(rf"static_args=\('{argument}',\)"):
        step()
    step(static_args=argument)


@pytest.mark.parametrize(
    ("mask", "message"), [(None, r"params, mask=...\)"), (f32(1), "each of the 2 examples")]
)
def test_a_mask_that_does_not_fit(mask, message):
    tx = oc.clip_per_example(1, weight_by="mask")
    with raises(message):
        tx.update(f32(3, 4), tx.init(0.0), mask=mask)
