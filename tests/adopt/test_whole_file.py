"""Whole files in each framework's shape. The expected values are from its source."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml
from ml_collections import ConfigDict
from omegaconf import OmegaConf

import optaxclip as oc
from helpers import close, f32, run

GRADS = {"a": f32(3, -4), "b": f32(12)}  # The global norm is 13.
FLAT = np.array([3.0, -4, 12])
OFF, ZERO = FLAT, 0 * FLAT


def at_norm(limit):
    return FLAT * limit / 13


FILES = [
    ("huggingface", "{model_name_or_path: tiny, gradient_accumulation_steps: 4}", at_norm(1), 4),
    ("huggingface", "{max_grad_norm: 3e-1, name: run, exclude: [a], type: sft}", at_norm(0.3), 1),
    ("huggingface", "{max_grad_norm: 0, gradient_clipping: 5}", OFF, 1),
    ("huggingface", "{max_grad_norm: -1}", OFF, 1),
    ("huggingface", "{device_map: {'': 0}, '': 1}", at_norm(1), 1),
    ("huggingface", "{max_grad_norm: null, gradient_accumulation_steps: null}", OFF, 1),
    ("Hugging Face", "{Max-Grad-Norm: '2', seed: 1, Seed: 2}", at_norm(2), 1),
    ("deepspeed", "{zero_optimization: {stage: 2}, gradient_accumulation_steps: 4}", at_norm(1), 4),
    ("deepspeed", "{gradient_clipping: 0, train_batch_size: 64}", OFF, 1),
    ("deepspeed", "{train_batch_size: 8, train_micro_batch_size_per_gpu: 8}", at_norm(1), 1),
    (
        "deepspeed",
        "{gradient_clipping: 2, gradient_accumulation_steps: 3, train_batch_size: auto,"
        " train_micro_batch_size_per_gpu: 4}",
        at_norm(2),
        3,
    ),
    ("maxtext", "{base_config: base.yml, gradient_accumulation_steps: 2}", at_norm(1), 2),
    ("maxtext", "{gradient_clipping_threshold: 0, skip_step_interval: 5}", OFF, 1),
    (
        "lightning",
        "{model: {gradient_clip_val: 9}, trainer: {precision: bf16, gradient_clip_val: 3.5,"
        " gradient_clip_algorithm: value, accumulate_grad_batches: 2}}",
        [3, -3.5, 3.5],
        2,
    ),
    ("lightning", "fit: {trainer: {gradient_clip_val: 2, max_epochs: 1}}", at_norm(2), 1),
    ("lightning", "{gradient_clip_val: 2, max_epochs: 1}", at_norm(2), 1),
    ("lightning", "trainer: {gradient_clip_val: null, gradient_clip_algorithm: null}", OFF, 1),
    ("lightning", "trainer: {gradient_clip_algorithm: norm, accumulate_grad_batches: 3}", OFF, 3),
    ("lightning", "{trainer: null, seed_everything: true}", OFF, 1),
    (
        "composer",
        "{global_train_batch_size: 64, device_train_microbatch_size: auto, algorithms:"
        " {alibi: {}, gradient_clipping: {clipping_type: norm, clipping_threshold: 2}}}",
        at_norm(2),
        1,
    ),
    (
        "composer",
        "parameters: {algorithms: {gradient_clipping:"
        " {clipping_type: adaptive, clipping_threshold: 0.1}}}",
        [0.3, -0.4, 1.2],
        1,
    ),
    ("composer", "gradient_clipping: {clipping_type: value, clipping_threshold: 0}", ZERO, 1),
    ("composer", "{algorithms: {alibi: {}}, gradient_accumulation_steps: 4}", OFF, 1),
    (
        "mmengine",
        "{max_norm: 7, optim_wrapper: {type: AmpOptimWrapper, optimizer: {type: AdamW},"
        " accumulative_counts: 2, clip_grad: {max_norm: 1, error_if_nonfinite: false}}}",
        at_norm(1),
        2,
    ),
    ("mmengine", "optim_wrapper: {clip_grad: {max_norm: 6, norm_type: inf}}", FLAT / 2, 1),
    ("mmengine", "optim_wrapper: {clip_grad: {type: value, clip_value: 1}}", [1, -1, 1], 1),
    ("mmengine", "optim_wrapper: {clip_grad: {max_norm: 0}}", ZERO, 1),
    ("mmengine", "optim_wrapper: {clip_grad: {max_norm: 0, norm_type: 2}}", ZERO, 1),
    ("mmengine", "{max_norm: 7, optim_wrapper: {clip_grad: }}", OFF, 1),
    ("mmengine", "optim_wrapper: {type: OptimWrapper, accumulative_counts: 3}", OFF, 3),
    ("keras", "{name: adam, gradient_accumulation_steps: 4}", OFF, 4),
    ("keras", "{clipnorm: 1, global_clipnorm: null, clipvalue: null}", [0.6, -0.8, 1], 1),
    (
        "keras",
        "{config: {layers: []}, compile_config: {optimizer: {config: {global_clipnorm: 2}}}}",
        at_norm(2),
        1,
    ),
    ("keras", "{optimizer: adam, clipvalue: 1}", [1, -1, 1], 1),
    ("keras", "inner_optimizer: {class_name: SGD, config: {clipvalue: 1}}", [1, -1, 1], 1),
]


def updates_of(tx, calls):
    """For the same gradient at each call, as rows. The weights are that gradient too."""
    steps = {key: jnp.stack([x] * calls) for key, x in GRADS.items()}
    updates = run(tx, steps, GRADS)[0]
    return np.concatenate([updates["a"], updates["b"]], axis=1)


@pytest.mark.parametrize(("framework", "text", "expected", "every"), FILES)
def test_a_whole_file(framework, text, expected, every):
    tx = oc.from_config(yaml.safe_load(text), optax.identity(), framework=framework)
    close(updates_of(tx, every), [ZERO] * (every - 1) + [expected])


@pytest.mark.parametrize("read", [OmegaConf.create, lambda x: ConfigDict(yaml.safe_load(x))])
def test_other_readers_and_a_clipper_alone(read):
    config = read("""
        run: ???
        seed: ${not.there}
        trainer: {gradient_clip_val: 2, logger: "${oc.env:NOT_SET}"}
    """)
    close(updates_of(oc.from_config(config, framework="lightning"), 1), [at_norm(2)])
    close(updates_of(oc.from_config(config, framework="huggingface"), 1), [at_norm(1)])
    with pytest.raises(ValueError, match="whole file, pass framework="):
        oc.from_config(config)


def test_an_interpolated_limit():
    config = OmegaConf.create("{variables: {limit: 2}, max_grad_norm: '${variables.limit}'}")
    close(updates_of(oc.from_config(config, framework="huggingface"), 1), [at_norm(2)])


def test_lightnings_dotted_keys():
    config = {"trainer": {"gradient_clip_val": 9}, "trainer.gradient_clip_val": 2}
    for given in (config, {"trainer.gradient_clip_val": 2}):
        close(updates_of(oc.from_config(given, framework="lightning"), 1), [at_norm(2)])


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("key", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_keras_itself_agrees(key, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    theirs = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2, **{key: 3.5})
    weights = [keras.Variable(0 * x) for x in GRADS.values()]
    for _ in range(2):
        theirs.apply(list(GRADS.values()), weights)
    ours = oc.from_config(theirs.get_config(), optax.sgd(1.0), framework="keras")
    close(updates_of(ours, 2)[1], np.concatenate([x.numpy() for x in weights]))


def test_maxtexts_skipping():
    norms = jnp.array([1.0, 1.2] * 40 + [1.5, 9.0])  # About 4 and 70 deviations above the mean.
    config = {"gradient_clipping_threshold": 0, "skip_step_on_spikes": True}
    for more, expected in [({}, [1.5, 0]), ({"skip_step_scaling_factor": 3}, [0, 0])]:
        tx = oc.from_config(config | more, optax.identity(), framework="maxtext")
        close(run(tx, norms)[0][-2:], expected)


@pytest.mark.parametrize("off", [0, "no", "False", None])
def test_maxtexts_skipping_is_off(off):
    tx = oc.from_config({"skip_step_on_spikes": off}, optax.identity(), framework="maxtext")
    close(run(tx, jnp.array([1.0, 1.2] * 40 + [9.0]))[0][-1], 1)


@pytest.mark.parametrize(
    ("framework", "text", "ignored", "expected"),
    [
        ("huggingface", "training: {max_grad_norm: 2}", "training.max_grad_norm", at_norm(1)),
        ("huggingface", "max_grad_nrom: 2", "max_grad_nrom", at_norm(1)),
        ("huggingface", "a: {gradient_accumulation_steps: 2}", "a.gradient_acc", at_norm(1)),
        ("huggingface", "{max_grad_norm: 2, brake: true}", "brake", at_norm(2)),
        ("lightning", "{a: &a {b: *a}, run: {pl: {gradient_clip_val: 2}}}", "run.pl.grad", OFF),
        ("lightning", "{gradient_clip_val: 2, trainer: {devices: 1}}", "gradient_clip_val", OFF),
        ("lightning", "trainer: {gradient_clip_value: 2}", "trainer.gradient_clip_value", OFF),
        ("mmengine", "train: {clip_grad: {max_norm: 2}}", "train.clip_grad", OFF),
        ("keras", "mine: {config: {clipnorm: 1}}", "mine.config.clipnorm", OFF),
    ],
)
def test_a_key_that_seems_meant_but_is_not_read_warns(framework, text, ignored, expected):
    with pytest.warns(UserWarning, match=f"'{ignored}.* is ignored") as caught:
        tx = oc.from_config(yaml.safe_load(text), framework=framework)
    assert caught[0].filename == __file__
    close(updates_of(tx, 1), [expected])


def test_only_the_keys_that_are_read_are_limited_in_size():
    config = yaml.safe_load("{data: &a [*a], max_grad_norm: 2}")
    close(updates_of(oc.from_config(config, framework="huggingface"), 1), [at_norm(2)])
    endless = yaml.safe_load("data: &a {left: *a, right: *a}")
    close(updates_of(oc.from_config(endless, framework="huggingface"), 1), [at_norm(1)])
    with pytest.raises(ValueError, match="`max_grad_norm` is too large or holds itself"):
        oc.from_config({"max_grad_norm": config["data"]}, framework="huggingface")


@pytest.mark.parametrize(
    ("framework", "text", "message"),
    [
        ("pytorch", "{}", "Unknown `framework` 'pytorch'.* huggingface, deepspeed"),
        ("huggingface", "train.yaml", "`config` must be a mapping.* str"),
        ("huggingface", "max_grad_norm: high", "`max_grad_norm` must be a number"),
        ("huggingface", "gradient_accumulation_steps: 2", r"from_config\(config, optimizer"),
        ("deepspeed", "gradient_clipping: auto", '"auto".* from the Hugging Face file'),
        ("deepspeed", "{train_batch_size: auto, train_micro_batch_size_per_gpu: auto}", '"auto"'),
        ("deepspeed", "{train_batch_size: 64, train_micro_batch_size_per_gpu: 4}", "64 / 4 / GPUs"),
        ("maxtext", "{skip_step_on_spikes: true, skip_step_interval: 64}", "must be 128"),
        ("maxtext", "skip_step_on_spikes: often", "must be true or false"),
        ("lightning", "trainer: trainer.yaml", "`trainer` must be a mapping"),
        ("composer", "algorithms: [gradient_clipping]", "`algorithms` must be a mapping.* list"),
        ("composer", "gradient_clipping: {clipping_type: norm}", "needs .*'clipping_threshold'"),
        ("composer", "gradient_clipping: {clipping_threshold: -1}", "must be zero or more"),
        ("mmengine", "optim_wrapper: {clip_grad: {maxnorm: 1}}", "`clip_grad` needs .*'max_norm'"),
        ("mmengine", "optim_wrapper: {clip_grad: norm}", "`clip_grad` must be a mapping"),
        ("keras", "{clipnorm: 1, clipvalue: 1}", "two limits"),
        (None, "{model: tiny, max_grad_norm: 1}", "'model'.* framework= with one of: huggingface"),
        (None, "{type: sft, seed: 1}", "framework="),
        (None, "trainer: {gradient_clip_val: 1}", "framework="),
    ],
)
def test_mistakes(framework, text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.from_config(yaml.safe_load(text), framework=framework)
