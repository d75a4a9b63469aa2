"""Files that inherit, or that set the step in another place. The facts are from each source."""

import re

import optax
import pytest
import yaml
from ml_collections import ConfigDict
from omegaconf import OmegaConf

import optaxclip as oc
from helpers import close, f32

GRADS = f32(12, -16)  # The norm is 20.
READERS = [yaml.safe_load, OmegaConf.create]
STEPS = "gradient_accumulation_steps"
HF = f"max_grad_norm: 2, {STEPS}: 1"
MAXTEXT = f"base_config: post_train/dpo.yml, gradient_clipping_threshold: 10, {STEPS}: 1"
BASE = "_base_: [../schedule_1x.py]"
BY_VALUE = "algorithms: {gradient_clipping: {clipping_type: value, clipping_threshold: 2}}"
BY_NORM = BY_VALUE.replace("value", "norm")
SCHEDULER = "lightning.pytorch.callbacks.GradientAccumulationScheduler"

# Each file is without its outer braces, and is followed by what its error must say.
REFUSED = {
    "huggingface": [
        ("defaults: [base, _self_]", "`defaults`.* resolved config"),
        ("defaults: [{train: sft}], max_grad_norm: 2", f"`defaults`.* set '{STEPS}' in"),
        (f"defaults: [_self_, {{experiment: big}}], {HF}", "`defaults`.* override.* resolved"),
        ("deepspeed: ds.json, max_grad_norm: 0.3", "`deepspeed` .* uses 1"),
        ("deepspeed: {bf16: {enabled: auto}}, max_grad_norm: 0", "`deepspeed` .* uses 1"),
        ("deepspeed: {gradient_clipping: 0.5}", "`deepspeed.gradient_clipping`.* `max_grad_norm`"),
        ("deepspeed: {gradient_clipping: 0}", "`deepspeed.gradient_clipping`"),
        ("deepspeed_config: {gradient_clipping: 0.5}", "`deepspeed_config` is Accelerate's"),
        ("megatron_lm_config: {megatron_lm_gradient_clipping: 2}", "`megatron_lm_config`"),
        ("accelerator_config: {gradient_accumulation_kwargs: {num_steps: 4}}", "num_steps`.* Move"),
        ("accelerator_config: accelerator.json", "`accelerator_config` can set"),
    ],
    "deepspeed": [
        ("optimizer: {params: {max_grad_norm: 2}}", "max_grad_norm`.* to `gradient_clipping`"),
        ("deepspeed_config: {deepspeed_config_file: ds.json}", "`deepspeed_config`"),
        ("type: DeepSpeedStrategy, config: ds.json", "`config`.* resolved config"),
    ],
    "maxtext": [
        ("base_config: post_train/dpo.yml", "`base_config`.* resolved config"),
        ("base_config: rl.yml", "`base_config`.* resolved config"),
        ("base_config: team/base.yml", "`base_config`"),
        ("base_config: my_base.yml", "`base_config`"),
        (MAXTEXT, "set 'skip_step_on_spikes' in"),
        (f"{MAXTEXT}, skip_step_on_spikes: true", "set 'skip_step_interval', 'skip_step_scal"),
        ("model_name: gpt3-6b, gradient_clipping_threshold: 2", "`model_name`.* with 1"),
        ("student_overrides: {gradient_clipping_threshold: 0}", "`student_overrides.gradient_c"),
        ("student_overrides: {skip_step_on_spikes: true}", "`student_overrides.skip_step_on"),
    ],
    "lightning": [
        ("defaults: [{trainer: default}]", "`defaults`"),
        (
            "defaults: [base], trainer: {gradient_clip_val: 2, accumulate_grad_batches: 1}",
            "set 'gradient_clip_algorithm' in",
        ),
        ("fit: {config: base.yaml}", "`config` is a file.* resolved config"),
        ("trainer: {callbacks: [callbacks.yaml]}", "`callbacks.0` is a file"),
        ("trainer: {strategy: strategy.yaml}", "`strategy` is a file"),
        (f"trainer: {{callbacks: [Timer, {{class_path: {SCHEDULER}}}]}}", "`callbacks.1.* epochs"),
        (f"trainer: {{callbacks: {{class_path: {SCHEDULER}}}}}", "Scheduler"),
        ("trainer.callbacks+: GradientAccumulationScheduler", "Scheduler"),
        (f"callbacks: {{grow: {{_target_: {SCHEDULER}}}}}, trainer: {{devices: 1}}", "Scheduler"),
        ("trainer: {strategy: {init_args: {config: ds.json}}}", "`strategy.init_args.config`"),
        ("trainer.strategy.config: ds.json", "`strategy.config`.* `gradient_clip_val`"),
        (
            "trainer: {gradient_clip_val: 2, strategy: {config: {gradient_clipping: 3}}}",
            "`strategy.config.gradient_clipping`",
        ),
    ],
    "composer": [
        (f"fsdp_config: {{sharding_strategy: FULL_SHARD}}, {BY_VALUE}", "`fsdp_config`.* max norm"),
        (f"parameters: {{fsdp_config: {{}}, {BY_VALUE}}}", "`fsdp_config`"),
        (f"parallelism_config: {{fsdp: {{}}}}, {BY_VALUE}", "{max_norm: LIMIT, ord: inf}"),
        ("grad_clip_norm: 2", "`grad_clip_norm`.* `algorithms.gradient_clipping.clipping_thr"),
        ("deepspeed_config: {gradient_clipping: 2}", "`deepspeed_config.gradient_clipping`"),
        ("deepspeed_config: ds.json", "`deepspeed_config`"),
        ("algorithms: {clip: {clipping_threshold: 2}}", "`algorithms.clip.clipping_threshold`"),
    ],
    "mmengine": [
        (BASE, "`_base_`.* resolved config"),
        (f"{BASE}, optim_wrapper: {{clip_grad: null}}", "set 'accumulative_counts' in"),
        (
            f"{BASE}, optim_wrapper: {{accumulative_counts: 1, clip_grad: {{max_norm: 2}}}}",
            "set 'norm_type' in",
        ),
        ("strategy: {gradient_clipping: 2}", '`strategy.gradient_clipping`.*="deepspeed"'),
        ("strategy: {type: DeepSpeedStrategy}", "`strategy.type`"),
        (f"{BASE}, optim_wrapper: {{_delete_: true, type: DeepSpeedOptimWrapper}}", "DeepSpeed"),
        ("strategy: {plugin: {type: GeminiPlugin, max_norm: 2}}", "`strategy.plugin.max_norm`"),
        ("optim_wrapper: {g: {clip_grad: {max_norm: 2}}}", "`optim_wrapper.g.clip_grad`.* several"),
        ("optim_wrapper: {d: {accumulative_counts: 2}}", "`optim_wrapper.d.accumulative_counts`"),
        ("optimizer_config: {grad_clip: {max_norm: 35}}", "`optimizer_config.grad_clip` is mmcv"),
    ],
    "keras": [("compile_config: {optimizer: {config: {optimizer_map: {a: 1}}}}", "several")],
}

# Their healthy neighbours, each with the norm that it leaves.
READ = {
    "huggingface": [
        (f"defaults: [{{model: gpt2}}, _self_], {HF}", 2),
        ("defaults: [_self_, {debug: null}, {override hydra/launcher: joblib}]", 1),
        ("defaults: {seed: 1}", 1),
        ("deepspeed: ds.json", 1),
        ("deepspeed: null, deepspeed_config: {}, max_grad_norm: 2", 2),
        ("deepspeed: {gradient_clipping: auto}, max_grad_norm: 2", 2),
        ("deepspeed: {gradient_clipping: 2.0}, max_grad_norm: 2", 2),
        ("accelerator_config: {gradient_accumulation_kwargs: {num_steps: 1}}", 1),
    ],
    "deepspeed": [
        (f"type: DeepSpeedStrategy, config: ds.json, gradient_clipping: 2, {STEPS}: 1", 2),
        ("optimizer: {type: Adam, params: {lr: 0.1}}", 1),
    ],
    "maxtext": [
        ("base_config: ../base.yml, model_name: gpt3-6b", 1),
        ("base_config: src/MaxText/configs/base.yml", 1),
        ("base_config: null, model_name: gemma3-4b, gradient_clipping_threshold: 2", 2),
        (f"{MAXTEXT}, skip_step_on_spikes: false", 10),
        ("student_overrides: {model_name: llama3.1-8b}", 1),
        ("student_overrides: {gradient_clipping_threshold: 2}, gradient_clipping_threshold: 2", 2),
    ],
    "lightning": [
        ("trainer: {strategy: deepspeed_stage_2, gradient_clip_val: 2}", 2),
        ("trainer: {strategy: {init_args: {config: null}}, callbacks: null}", 20),
        ("trainer: {gradient_clip_val: 2, strategy: {config: {gradient_clipping: 2}}}", 2),
        ("callbacks: [{class_path: Saver, path: out.json, to: '${not.there}'}]", 20),
    ],
    "composer": [
        (f"fsdp_config: {{sharding_strategy: FULL_SHARD}}, {BY_NORM}", 2),
        (f"fsdp_config: null, {BY_VALUE}", 8**0.5),
        (f"grad_clip_norm: 5, {BY_NORM}", 2),
        (f"defaults: [base], {BY_NORM}", 2),
        ("grad_clip_norm: -1.0", 20),
    ],
    "mmengine": [
        (f"{BASE}, optim_wrapper: {{_delete_: true, clip_grad: {{max_norm: 2}}}}", 2),
        (f"{BASE}, optim_wrapper: {{accumulative_counts: 1, clip_grad: null}}", 20),
        (
            f"{BASE}, optim_wrapper: "
            "{accumulative_counts: 1, clip_grad: {_delete_: true, max_norm: 2}}",
            2,
        ),
        ("strategy: {type: DDPStrategy}, optim_wrapper: {clip_grad: {max_norm: 2}}", 2),
        ("optimizer_config: {grad_clip: {max_norm: 9}}, optim_wrapper.clip_grad.max_norm: 2", 2),
    ],
}


def rows(table):
    return [(name, f"{{{text}}}", x) for name, files in table.items() for text, x in files]


@pytest.mark.parametrize(("framework", "text", "message"), rows(REFUSED))
def test_a_file_that_may_mean_another_step_is_refused(framework, text, message):
    for read in READERS:
        with pytest.raises(ValueError, match=message):
            oc.from_config(read(text), optax.identity(), framework=framework)


@pytest.mark.parametrize(("framework", "text", "norm"), rows(READ))
def test_a_file_that_has_the_last_word_is_read(framework, text, norm):
    for read in READERS:
        tx = oc.from_config(read(text), framework=framework)
        close((tx.update(GRADS, tx.init(GRADS))[0] ** 2).sum() ** 0.5, norm)


def test_the_advice_for_composer_under_fsdp_limits_the_max_norm():
    with pytest.raises(ValueError, match="FSDP") as caught:
        oc.from_config(yaml.safe_load(f"{{fsdp_config: {{}}, {BY_VALUE}}}"), framework="composer")
    advice = re.search("{.*}", str(caught.value))[0].replace("LIMIT", "2")
    tx = oc.from_config(yaml.safe_load(advice))
    close(tx.update(GRADS, tx.init(GRADS))[0], [1.5, -2])


def test_a_config_in_python_may_hold_classes_and_objects():
    strategy = {"type": type("DeepSpeedStrategy", (), {})}
    with pytest.raises(ValueError, match="DeepSpeed in charge"):
        oc.from_config(ConfigDict({"strategy": strategy}), framework="mmengine")
    callback = type("GradientAccumulationScheduler", (), {})()
    with pytest.raises(ValueError, match="goes by epochs"):
        oc.from_config({"callbacks": [callback]}, framework="lightning")
