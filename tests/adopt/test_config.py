import functools
import json

import jax
import jax.numpy as jnp
import optax
import pytest
import yaml
from ml_collections import ConfigDict, FrozenConfigDict
from omegaconf import OmegaConf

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


LINEAR = "{schedule: linear, init_value: 1e1, end_value: 1, transition_steps: 4}"
FALLING = optax.linear_schedule(10.0, 1.0, 4)
SGD = optax.sgd(1.0, momentum=0.5)
READERS = {
    "PyYAML": yaml.safe_load,
    "OmegaConf": OmegaConf.create,
    "ConfigDict": lambda text: ConfigDict(yaml.safe_load(text)),
    "FrozenConfigDict": lambda text: FrozenConfigDict(yaml.safe_load(text)),
}


def program(tx):
    """Equal programs with equal states give equal runs, and need no compiling."""

    def step(grads, extra):
        return tx.update(grads, tx.init(grads), grads, **extra)

    traced = jax.jit(step).trace(PARAMS, {"tokens": 2.0, "max_logits": jnp.ones(1)})
    return traced.lower().as_text(), jax.tree.structure(tx.init(PARAMS))


def assert_same(text, expected, optimizer=None):
    """Each reader's config builds the same step. OmegaConf's is the one that is traced."""
    built = {name: oc.from_config(read(text), optimizer) for name, read in READERS.items()}
    assert program(built["OmegaConf"]) == program(expected)
    for tx in built.values():
        same_bits(tx.init(PARAMS), expected.init(PARAMS))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_grad_norm: 0.5", oc.clip_by_global_norm(0.5)),
        ("{gradient_clipping: 5e-1, gradient_accumulation_steps: 1}", oc.clip_by_global_norm(0.5)),
        ("gradient_clipping_threshold: 2", oc.clip_by_global_norm(2.0)),
        ("{clipping_type: norm, clipping_threshold: 2}", oc.clip_by_global_norm(2.0)),
        ("{clipping_type: value, clipping_threshold: 2}", oc.clip(2.0)),
        ("{clipping_type: Adaptive, clipping_threshold: 0.1}", oc.adaptive_grad_clip(0.1)),
        ("{max_norm: 35, norm_type: inf}", oc.clip_by_global_norm(35.0, ord="inf")),
        ("{type: norm, max_norm: 2}", oc.clip_by_global_norm(2.0)),
        ("{type: value, clip_value: 2}", oc.clip(2.0)),
        ("{clipnorm: null, global_clipnorm: 2, clipvalue: null}", oc.clip_by_global_norm(2.0)),
        ("{clipnorm: 2, global_clipnorm: null, clipvalue: 0}", oc.clip_by_leaf_norm(2.0)),
        ("{clipvalue: 2, gradient_accumulation_steps: null}", oc.clip(2.0)),
        ("{max_grad_norm: 0, algorithm: median}", oc.clip_by_median()),
        (f"max_norm: {LINEAR}", oc.clip_by_global_norm(FALLING)),
        (f"max_grad_norm: {LINEAR}", oc.clip_by_global_norm(FALLING)),
        (LINEAR, oc.clip_by_global_norm(FALLING)),
        (
            f"{{algorithm: leaf, max_norm: {{Flows_0: {LINEAR}, '*': 1}}}}",
            oc.clip_by_leaf_norm({"Flows_0": FALLING, "*": 1.0}),
        ),
        (
            "max_norm: {Schedule: piecewise_constant_schedule, init_value: 2.0,"
            " boundaries_and_scales: {'3': 5e-1}}",
            oc.clip_by_global_norm(optax.piecewise_constant_schedule(2.0, {3.0: 0.5})),
        ),
        (
            "{algorithm: median, per: {Flows: [Flows_0, Flows_1]}, exclude: ['7']}",
            oc.clip_by_median(per={"Flows": "Flows_*"}, exclude="7"),
        ),
        ("{algorithm: SPAM, threshold: 5e1, warmup: 2}", oc.spam_clip(50.0, warmup=2)),
        ("{algorithm: soft_spectral_clip, max_norm: 1}", oc.soft_spectral_clip(1.0)),
        ("{max_norm: 1, name: , nonfinite: , ord: , exclude: }", oc.clip_by_global_norm(1.0)),
        ("{algorithm: zclip, max_norm: , warmup: , mode: null, per: }", oc.zclip(max_norm=None)),
    ],
)
def test_other_frameworks_schedules_and_blanks(text, expected):
    assert_same(text, expected)


QK = {"query": "Flows_0", "key": "Flows_1", "head_axis": -1}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{max_grad_norm: 1, gradient_accumulation_steps: 3}",
            oc.with_clipping(SGD, 1.0, accumulate=3),
        ),
        (
            "{gradient_clip_val: 0, accumulate_grad_batches: '2', skip_above: 1e2}",
            oc.with_clipping(SGD, None, accumulate=2, skip_above=100.0),
        ),
        ("{accumulate: , monitor: yes}", oc.with_clipping(SGD, None, monitor=True)),
        (
            "{max_norm: 1, accumulate: 2, weight_by: tokens, exclude: ['7'], name: G}",
            oc.with_clipping(SGD, 1.0, accumulate=2, weight_by="tokens", exclude="7", name="G"),
        ),
        (
            "{algorithm: leaf, max_norm: 1, exclude: '7', name: G, skip_ratio: 9}",
            oc.with_clipping(SGD, oc.clip_by_leaf_norm(1, exclude="7", name="G"), skip_ratio=9),
        ),
        (
            "{clipper: {clipnorm: 1, exclude: Flows_0}, exclude: '7', monitor: {per: Flows_*}}",
            oc.with_clipping(
                SGD,
                oc.clip_by_leaf_norm(1, exclude="Flows_0"),
                exclude="7",
                monitor=oc.monitor("Flows_*"),
            ),
        ),
        (
            "{algorithm: Stabilize, max_change: , per: leaf, gradient_accumulation_steps: 2}",
            oc.stabilize(SGD, max_change=None, per=oc.LEAF, accumulate=2),
        ),
        (
            "{algorithm: update_ratio, max_ratio: 0.1}",
            oc.with_clipping(optax.chain(SGD, oc.clip_by_update_ratio(0.1)), None),
        ),
        (
            str({"algorithm": "qk_clip", **QK}),
            oc.with_clipping(optax.chain(SGD, oc.qk_clip(**QK)), None),
        ),
    ],
)
def test_the_whole_step(text, expected):
    assert_same(text, expected, SGD)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("reader", READERS)
def test_a_section_of_a_trainers_file(reader):
    config = READERS[reader]("""
        optimization:
          max_grad_norm:
            schedule: linear
            init_value: 1e1
            end_value: 1
            transition_steps: 3
          gradient_accumulation_steps: 2
          skip_above: 1e3
    """)
    tx = oc.from_config(config["optimization"], optax.identity())
    close(run(tx, f32(10, 30, 9e3, 9e3, 10, 30))[0], [0, 10, 0, 0, 0, 7])


def test_omegaconf_interpolations_and_struct_mode():
    config = OmegaConf.create("{limit: 2.5, clip: {max_norm: '${limit}'}}")
    OmegaConf.set_struct(config, True)
    close(once(oc.with_clipping(optax.identity(), config.clip), f32(3, 4))[0], [1.5, 2])


@pytest.mark.parametrize(
    ("config", "expected"), [("stabilize", oc.stabilize(SGD)), (None, oc.with_clipping(SGD, None))]
)
def test_the_whole_step_from_a_word(config, expected):
    same_bits(oc.from_config(config, SGD).init(PARAMS), expected.init(PARAMS))


def test_a_group_may_be_called_schedule():
    tx = oc.from_config({"algorithm": "leaf", "max_norm": {"schedule": "2"}})
    close(once(tx, {"schedule": f32(3)})[0], {"schedule": [2]})


@pytest.mark.parametrize("optimizer", [None, optax.identity()])
def test_a_blank_algorithm_is_off_and_says_so(optimizer):
    with pytest.warns(UserWarning, match="nothing is clipped and 'max_norm' is unused"):
        tx = oc.from_config(yaml.safe_load("{algorithm: , max_norm: 1}"), optimizer)
    close(once(tx, f32(3, 4))[0], [3, 4])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_norm": 1, "acumulate": 2}, "Unknown key 'acumulate'.* accumulate, weight_by"),
        ({"algorithm": "stabilize", "max_norm": 1}, "Unknown key 'max_norm'.* spike_ratio"),
        ({"algorithm": "stabilize", "max_grad_norm": 1}, "mixes Hugging Face's keys"),
        ({"clipper": 1, "max_norm": 1}, "Unknown key 'max_norm' beside 'clipper'"),
        ({"accumulate": 2, "accumulate_grad_batches": 2}, "twice"),
        ({"gradient_accumulation_steps": 2.5}, "`gradient_accumulation_steps` must be an integer"),
        ({"gradient_accumulation_steps": "auto"}, "from the Hugging Face file"),
        ({"monitor": {"pre": "*"}}, "Unknown key 'pre' for the monitor"),
    ],
)
def test_mistakes_in_the_whole_step(config, message):
    with pytest.raises(ValueError, match=message):
        oc.from_config(config, SGD)


@pytest.mark.parametrize(
    "config",
    [
        {"max_grad_norm": 0},
        {"gradient_clipping": None},
        {"gradient_clipping_threshold": "0.0"},
        {"clipping_type": "adaptive", "clipping_threshold": None},
        {"type": "norm", "max_norm": None, "norm_type": 2},
        {"clipnorm": None, "clipvalue": None, "global_clipnorm": False},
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


@pytest.mark.parametrize(
    ("config", "framework"),
    [
        ({"clipping_type": "adaptive", "clipping_threshold": 0}, "composer"),
        ({"type": "norm", "max_norm": 0, "norm_type": 2}, "mmengine"),
    ],
)
def test_a_zero_that_is_not_off_at_home_warns(config, framework):
    with pytest.warns(UserWarning, match=f"zeroes every gradient.*framework='{framework}'"):
        tx = oc.from_config(config)
    assert tx.init(f32(0)) == optax.EmptyState()
    close(once(tx, f32(3, 4))[0], [3, 4])


def test_accumulation_without_a_limit_warns():
    with pytest.warns(UserWarning, match="nothing is clipped.* would clip at 1.*framework="):
        tx = oc.from_config({"Gradient-Accumulation-Steps": 2}, optax.identity())
    close(run(tx, f32(10, 30))[0], [0, 20])
    oc.from_config({"gradient_accumulation_steps": 2, "max_grad_norm": None}, SGD)


@pytest.mark.parametrize("off", [0, "0.0", "off", "OFF", False, "false"])
def test_each_way_to_turn_an_option_off(off):
    keys = ["skip_above", "skip_ratio", "skip_sigma", "max_change", "spike_ratio"]
    config = dict.fromkeys(keys, off) | {"algorithm": "stabilize", "monitor": "off"}
    tx = oc.from_config(config, optax.sgd(1.0))
    assert tx.init(f32(0)).monitor_state is None
    close(run(tx, f32(1, 2, 3, 4, 5, 6, 900), f32(0)[0])[0], [-1, -2, -3, -4, -5, -6, -900])


def test_off_is_refused_where_there_is_nothing_to_turn_off():
    with pytest.raises(ValueError, match="`warmup` must be a number"):
        oc.from_config({"algorithm": "zclip", "warmup": "off"})


def aliases(lines):
    rows = [f"  k{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(lines)]
    return yaml.safe_load("\n".join(["max_norm:", "  k0: &a0 1", *rows]))


def nested(levels):
    return functools.reduce(lambda inner, _: {"a": inner}, range(levels), 1)


NAN_START = {"schedule": "linear", "init_value": "nan", "end_value": 1, "transition_steps": 9}
NAN_LATER = NAN_START | {"init_value": "inf"}
TOO_LARGE = "`max_norm` is too large .* 100,000 values and 32 levels"


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: aliases(30), TOO_LARGE),
        (lambda: yaml.safe_load("max_norm: &a [*a]"), TOO_LARGE),
        (lambda: {"max_norm": nested(5000)}, TOO_LARGE),
        (lambda: aliases(30)["max_norm"]["k30"], "`config` is too large"),
        (lambda: {"algorithm": "median", "window": "1e9"}, "`window` must be at most 10,000,000"),
        (lambda: {"algorithm": "autoclip", "window": 1e9}, "`window` must be at most"),
        (lambda: {"algorithm": "rolling_std", "window": 10**9}, "`window` must be at most"),
        (lambda: {"accumulate": 2**31}, "`accumulate` must be at most 2,147,483,647"),
        (lambda: {"accumulate_grad_batches": 2**31}, "`accumulate_grad_batches` must be at most"),
        (lambda: {"algorithm": "spam", "reset_every": 2**31}, "`reset_every` must be at most"),
        (lambda: {"algorithm": "soft_spectral", "max_norm": 1, "steps": 1e9}, "`steps` .* 1,000"),
        (lambda: {"max_norm": NAN_START}, "linear of `max_norm` starts or ends at NaN"),
        (lambda: {"skip_above": NAN_LATER}, "of `skip_above` starts or ends at NaN"),
    ],
)
def test_limits_on_size(make, message):
    with pytest.raises(ValueError, match=message):
        oc.from_config(make(), SGD)


def test_an_integer_too_large_for_jax_is_read_as_a_float():
    tx = oc.from_config({"algorithm": "agc", "clipping": 2**-40, "eps": 2**41})
    close(jax.jit(tx.update)(f32(3, 4), tx.init(f32(0, 0)), f32(0, 0))[0], [1.2, 1.6])


@pytest.mark.usefixtures("standard_promotion")
def test_a_schedule_is_read_under_jit():
    def clipped(first, grads):
        tx = oc.from_config({"schedule": "constant", "value": first})
        return tx.update(grads, tx.init(grads))[0]

    close(jax.jit(clipped)(2.5, f32(3, 4)), [1.5, 2])


def test_an_explicit_limit_of_zero_gives_zeros():
    same_bits(once(oc.from_config({"max_norm": 0}), f32(3))[0], jnp.zeros(1))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"algorithm": "zclp"}, "Unknown `algorithm` 'zclp'.*autoclip, zclip"),
        ({"algorithm": "zclip", "warm_up": 1}, "Unknown key 'warm_up'.*decay, warmup.*algorithm.$"),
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
        ({"max_grad_norm": 1, "gradient_accumulation_steps": 2}, r"from_config\(config, optimizer"),
        ({"max_norm": 1, "skip_above": 2}, r"'skip_above' belongs to the step"),
        ("stabilize", r"from_config\(config, optimizer"),
        ({"clipnorm": 1, "clipvalue": 1}, "two limits, clipnorm and clipvalue"),
        ({"max_grad_norm": 1, "max_norm": 1}, "mixes Hugging Face's keys with 'max_norm'"),
        ({"type": "value", "max_norm": 1}, "`type` 'value' needs the key 'clip_value'"),
        ({"clipping_type": "norm"}, "needs the key 'clipping_threshold'"),
        ({"clipping_type": "agc", "clipping_threshold": 1}, "'value' or 'adaptive'"),
        ({"max_norm": {"schedule": "liner"}}, "unknown schedule 'liner'.* linear,"),
        ({"max_norm": {"schedule": "linear"}}, "linear of `max_norm` needs the key 'init_value'"),
        ({"max_norm": {"schedule": "constant", "val": 1}}, "Unknown key 'val'.* value"),
        ({"algorithm": "subtree", "max_norm": 1, "per": None}, "needs the key 'per'"),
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
