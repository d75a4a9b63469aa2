import json

import jax
import jax.numpy as jnp
import optax
import pytest
import yaml

import optaxclip as oc
from helpers import INF, NAN, close, f32, once, random_like, run, same_bits

STEPS = random_like({"Flows_0": (6, 2, 3), "Flows_1": (6, 3), "7": (6, 2)}, scale=2.0)
PARAMS = {key: x[0] for key, x in STEPS.items()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1", oc.clip_by_global_norm(1.0)),
        ("1e-3", oc.clip_by_global_norm(1e-3)),  # YAML reads this as a string.
        ("' Inf '", oc.clip_by_global_norm(INF)),
        ("ZClip", oc.zclip()),
        ("{max_norm: 2, ord: INF}", oc.clip_by_global_norm(2.0, ord="inf")),
        ("{Algorithm: NORM, Max-Norm: '2', ord: '1'}", oc.clip_by_global_norm(2.0, ord=1)),
        (
            "{algorithm: clip_by_value, max_value: 1, min_value: -1e-1}",
            oc.clip_by_value(1, min_value=-0.1),
        ),
        (
            "{algorithm: leaf, max_norm: 1, exclude: '7', name: Mine}",
            oc.clip_by_leaf_norm(1, exclude="7", name="Mine"),
        ),
        ("{algorithm: Block-RMS, threshold: .5, nonfinite: ZERO}", oc.clip_by_block_rms(0.5)),
        (
            "{algorithm: subtree_norm, per: [Flows_*], max_norm: {Flows_0: 1e-1, '*': null}}",
            oc.clip_by_subtree_norm({"Flows_0": 0.1, "*": None}, "Flows_*"),
        ),
        (
            "{algorithm: AGC, per: Global, eps: 1e-2}",
            oc.adaptive_grad_clip(eps=0.01, per=oc.GLOBAL),
        ),
        ("{algorithm: agc, axis: {Flows_0: ['0', 1]}}", oc.adaptive_grad_clip(axis=(0, 1))),
        (
            "{algorithm: autoclip, window: 1e1, include_current: 'False'}",
            oc.autoclip(window=10, include_current=False),
        ),
        (
            "{algorithm: zclip, warmup: '2', mode: Mean, max_norm: None}",
            oc.zclip(warmup=2, mode="mean", max_norm=None),
        ),
        (
            "{algorithm: adagc, warmup: 2, stacked: {Flows_0: '1'}}",
            oc.adagc(warmup=2, stacked={"Flows_0": 1}),
        ),
        ("{algorithm: rolling_std, window: 4}", oc.clip_by_rolling_std(window=4)),
        ("{gradient_clip_val: 0.5}", oc.clip_by_global_norm(0.5)),
        ("{gradient_clip_val: 0.5, gradient_clip_algorithm: null}", oc.clip_by_global_norm(0.5)),
        ("{gradient_clip_val: 5e-1, gradient_clip_algorithm: VALUE}", oc.clip(0.5)),
    ],
)
def test_yaml_and_json(text, expected):
    config = yaml.safe_load(text)
    tx = oc.from_config(config)
    assert json.dumps(config) == json.dumps(yaml.safe_load(text))
    same_bits(run(tx, STEPS, PARAMS), run(expected, STEPS, PARAMS))


@pytest.mark.parametrize(
    "config",
    [
        *[None, False, 0, "0.0", "off", "None"],
        {"algorithm": None},
        {"algorithm": "none", "max_norm": 1},
        {"gradient_clip_val": 0},
        {"gradient_clip_val": "0", "gradient_clip_algorithm": "value"},
        {"gradient_clip_val": None},
        {"gradient_clip_algorithm": "norm"},
    ],
)
def test_off(config):
    grads = f32(1e30, NAN, 3)
    same_bits(once(oc.from_config(config), grads, unknown=1)[0], grads)


def test_an_explicit_limit_of_zero_gives_zeros():
    same_bits(once(oc.from_config({"max_norm": 0}), f32(3))[0], jnp.zeros(1))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"algorithm": "zclp"}, "Unknown `algorithm` 'zclp'.*autoclip, zclip"),
        ({"algorithm": "zclip", "warm_up": 1}, "Unknown key 'warm_up'.*decay, warmup"),
        ({"algorithm": "value"}, "needs the key 'max_value'"),
        ({"algorithm": "none", "maxnorm": 1}, "Unknown key 'maxnorm'"),
        ({}, "needs the key 'max_norm'"),
        ({"max_norm": "1,5"}, "`max_norm` must be a number"),
        ({"max_norm": "nan"}, "`max_norm` must be zero or more"),
        ({"max_norm": 1, "MAX_NORM": 2}, "twice"),
        ({"algorithm": "zclip", "warmup": "2.5"}, "`warmup` must be an integer"),
        ({"gradient_clip_val": -1}, "`gradient_clip_val` must be zero or more"),
        ({"gradient_clip_val": 1, "gradient_clip_algorithm": "agc"}, "'norm' or 'value'"),
        ({"gradient_clip_val": 1, "algorithm": "zclip"}, "mixes Lightning's keys"),
        ({"gradient_clip_val": 0, "precision": 16}, "Unknown key 'precision'"),
        (True, "`config` must be a number"),
        ([1.0], "`config` must be a number"),
    ],
)
def test_mistakes(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oc.from_config(config)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("2.5", [1.5, 2]),
        (None, [3, 4]),
        (0, [3, 4]),
        ({"algorithm": "value", "max_value": 1}, [1, 1]),
    ],
)
def test_the_step_takes_a_config_for_its_clipper(config, expected):
    close(once(oc.with_clipping(optax.identity(), config), f32(3, 4))[0], expected)


@pytest.mark.usefixtures("standard_promotion")
def test_the_steps_limit_can_be_injected():
    tx = optax.inject_hyperparams(oc.with_clipping, "accumulate")(optax.identity(), 2.5)
    close(jax.jit(tx.update)(f32(3, 4), tx.init(f32(0, 0)))[0], [1.5, 2])
