"""Everything that `optax` and `optax.contrib` export, as an optimizer at a sound rate.

Each entry makes one from a rate. A part or a wrapper is completed with Adam or SGD.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import contrib

KEY = jax.random.key(0)
NONE = optax.MaskedNode()
MATRIX = {"weight_dimension_numbers": lambda _: {"w": contrib.MuonDimensionNumbers(), "b": NONE}}
ONLY_W = {"w": True, "b": False}


class Case(NamedTuple):
    make: Callable
    rate: float = 0.02
    is_scheduled: bool = True  # Whether the rate may be a schedule.
    is_whole: bool = False  # Whether it needs its steps whole.
    keywords: tuple[str, ...] = ()  # Those that it needs.
    by_example: bool = False


def adam_after(part, *args, **case):
    return Case(lambda rate: optax.chain(part(*args), optax.adam(rate)), **case)


def adam_before(part, *args, **case):
    return Case(lambda rate: optax.chain(optax.adam(rate), part(*args)), **case)


def adam_in(wrapper, *args, **case):
    return Case(lambda rate: wrapper(optax.adam(rate), *args), **case)


def scaled(part, *args, rate=0.02, **case):
    return Case(lambda x: optax.chain(part(*args), optax.scale_by_learning_rate(x)), rate, **case)


def fixed(make, rate, **case):
    return Case(make, rate, is_scheduled=False, **case)


def searched(search):
    return Case(lambda rate: optax.chain(optax.sgd(rate), search(20)), 0.5, **SEARCH)


def sam(rate, **options):
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.01))
    return contrib.sam(optax.adam(rate), ascent, **options)


def parted(rate, partition):
    return partition({True: optax.adam(rate), False: optax.sgd(rate, 0.9)}, ONLY_W)


def falling(rate):
    return lambda count: -(rate(count) if callable(rate) else rate)


def negated(scale_by):
    return lambda rate: optax.chain(scale_by(rate), optax.scale(-1.0))


SEARCH = {"is_whole": True, "keywords": ("value", "grad", "value_fn")}
VALUE = {"keywords": ("value",)}
LIKE_ADAM = [
    *("adabelief", "adam", "adamax", "adamaxw", "adamw", "adan", "amsgrad", "lion", "nadam"),
    *("nadamw", "novograd", "radam", "sign_sgd", "signum", "yogi"),
    *("acprop", "ademamix", "adopt", "galore", "madgrad", "muon"),
]
SCALERS = [
    *("adam", "adamax", "adan", "amsgrad", "belief", "factored_rms", "lion", "novograd", "radam"),
    *("sign", "yogi", "acprop", "ademamix", "adopt", "galore"),
]
EXPORTS = {name: getattr(x, name) for x in (contrib, optax) for name in dir(x) if name[0] != "_"}

CASES = {
    **{name: Case(EXPORTS[name]) for name in LIKE_ADAM},
    **{f"scale_by_{name}": scaled(EXPORTS[f"scale_by_{name}"]) for name in SCALERS},
    # Other optimizers.
    "adadelta": Case(optax.adadelta, 5.0),
    "adafactor": Case(lambda rate: optax.adafactor(rate, min_dim_size_to_factor=2), 0.005),
    "adagrad": Case(optax.adagrad, 0.05),
    "cocob": Case(contrib.cocob, 1.0),
    "dadapt_adamw": Case(contrib.dadapt_adamw, 1.0),
    "dog": Case(contrib.dog, 1.0),
    "dowg": Case(contrib.dowg, 0.1),
    "dpsgd": Case(lambda x: contrib.dpsgd(x, 10.0, 0.001, KEY), 0.1, by_example=True),
    "fromage": Case(optax.fromage, 0.005),
    "lamb": Case(optax.lamb, 0.005),
    "lars": Case(optax.lars, 1.0),
    "lbfgs": Case(optax.lbfgs, 1.0, **SEARCH),
    "momo": Case(contrib.momo, 0.05, **VALUE),
    "momo_adam": Case(contrib.momo_adam, **VALUE),
    "noisy_sgd": Case(lambda rate: optax.noisy_sgd(rate, key=KEY), 0.05),
    "optimistic_adam": fixed(optax.optimistic_adam, 0.02),
    "optimistic_adam_v2": Case(optax.optimistic_adam_v2),
    "optimistic_gradient_descent": Case(optax.optimistic_gradient_descent, 0.05),
    "polyak_sgd": Case(lambda rate: optax.polyak_sgd(1.0, rate), 0.1, **VALUE),
    "prodigy": Case(contrib.prodigy, 1.0),
    "rmsprop": Case(optax.rmsprop, 0.005),
    "rprop": fixed(lambda rate: optax.rprop(rate, max_step_size=rate), 0.02),
    "schedule_free_adamw": fixed(contrib.schedule_free_adamw, 0.05, is_whole=True),
    "schedule_free_sgd": fixed(contrib.schedule_free_sgd, 0.5, is_whole=True),
    "sgd": Case(optax.sgd, 0.05),
    "simplified_ademamix": Case(contrib.simplified_ademamix, 0.002),
    "sm3": fixed(optax.sm3, 0.1),
    "sophia": Case(contrib.sophia, 0.01, keywords=("obj_fn",)),
    # Other parts that set the step.
    "ema": scaled(optax.ema, 0.5, rate=0.05),
    "normalize": scaled(contrib.normalize, rate=0.05),
    "normalize_by_update_norm": scaled(optax.normalize_by_update_norm, rate=0.05),
    "scale": fixed(lambda rate: optax.scale(-rate), 0.05),
    "scale_by_adadelta": scaled(optax.scale_by_adadelta, rate=5.0),
    "scale_by_backtracking_linesearch": searched(optax.scale_by_backtracking_linesearch),
    "scale_by_cocob": fixed(contrib.scale_by_cocob, 100.0),
    "scale_by_distance_over_gradients": scaled(optax.scale_by_distance_over_gradients, rate=1.0),
    "scale_by_lbfgs": scaled(optax.scale_by_lbfgs, rate=0.03),
    "scale_by_learning_rate": Case(optax.scale_by_learning_rate, 0.05),
    "scale_by_madgrad": Case(contrib.scale_by_madgrad),
    "scale_by_muon": scaled(lambda: optax.masked(contrib.scale_by_muon(**MATRIX), ONLY_W)),
    "scale_by_optimistic_gradient": scaled(optax.scale_by_optimistic_gradient, rate=0.05),
    "scale_by_param_block_norm": scaled(optax.scale_by_param_block_norm, rate=0.003),
    "scale_by_param_block_rms": scaled(optax.scale_by_param_block_rms, rate=0.01),
    "scale_by_polyak": scaled(optax.scale_by_polyak, rate=0.1, **VALUE),
    "scale_by_rms": scaled(optax.scale_by_rms, rate=0.005),
    "scale_by_rprop": fixed(negated(lambda x: optax.scale_by_rprop(x, max_step_size=x)), 0.02),
    "scale_by_rss": scaled(optax.scale_by_rss, rate=0.05),
    "scale_by_schedule": Case(lambda rate: optax.scale_by_schedule(falling(rate)), 0.05),
    "scale_by_simplified_ademamix": scaled(contrib.scale_by_simplified_ademamix, rate=0.002),
    "scale_by_sm3": scaled(optax.scale_by_sm3, rate=0.1),
    "scale_by_stddev": scaled(optax.scale_by_stddev, rate=0.005),
    "scale_by_trust_ratio": scaled(optax.scale_by_trust_ratio, rate=0.005),
    "scale_by_zoom_linesearch": searched(optax.scale_by_zoom_linesearch),
    "trace": scaled(optax.trace, 0.5),
    # Parts that go beside an optimizer.
    "adaptive_grad_clip": adam_after(optax.adaptive_grad_clip, 0.1),
    "add_decayed_weights": adam_after(optax.add_decayed_weights, optax.constant_schedule(1e-3)),
    "add_noise": adam_after(optax.add_noise, 0.01, 0.5, KEY),
    "apply_every": adam_before(optax.apply_every, 3, rate=0.01),
    "centralize": scaled(optax.centralize, rate=0.05),
    "clip": adam_after(optax.clip, 0.1),
    "clip_by_block_rms": adam_after(optax.clip_by_block_rms, 0.1),
    "clip_by_global_norm": adam_after(optax.clip_by_global_norm, 0.1),
    "differentially_private_aggregate": adam_after(
        contrib.differentially_private_aggregate, 10.0, 0.001, KEY, by_example=True
    ),
    "freeze": adam_before(optax.freeze, {"w": False, "b": True}),
    "identity": adam_after(optax.identity),
    "keep_params_nonnegative": adam_before(optax.keep_params_nonnegative),
    "reduce_on_plateau": adam_before(contrib.reduce_on_plateau, **VALUE),
    "set_to_zero": adam_before(lambda: optax.masked(optax.set_to_zero(), {"w": False, "b": True})),
    "snapshot": adam_after(optax.snapshot, "size", optax.tree.norm),
    "stateless": adam_before(optax.stateless, lambda updates, _: updates),
    "stateless_with_tree_map": adam_before(optax.stateless_with_tree_map, lambda x, _: jnp.tanh(x)),
    "zero_nans": adam_after(optax.zero_nans),
    "hutchinson_estimator_diag_hessian": Case(
        functools.partial(
            contrib.sophia, hessian_diagonal_fn=contrib.hutchinson_estimator_diag_hessian(KEY)
        ),
        0.01,
        keywords=("obj_fn",),
    ),
    # Wrappers.
    "MultiSteps": adam_in(optax.MultiSteps, 3),
    "MultiSteps, with a keyword": Case(
        lambda x: optax.MultiSteps(optax.chain(optax.adam(x), contrib.reduce_on_plateau()), 3),
        **VALUE,
    ),
    "apply_if_finite": adam_in(optax.apply_if_finite, 3),
    "chain": adam_in(optax.chain),
    "conditionally_mask": adam_in(optax.conditionally_mask, lambda step: step % 2 == 0),
    "conditionally_transform": adam_in(optax.conditionally_transform, lambda step: step >= 0),
    "flatten": adam_in(optax.flatten),
    "inject_hyperparams": Case(optax.inject_hyperparams(optax.adam)),
    "inject_stateful_hyperparams": Case(lambda x: optax.inject_stateful_hyperparams(optax.adam)(x)),
    "lookahead": adam_in(optax.lookahead, 5, 0.5, is_whole=True),
    "masked": adam_after(lambda: optax.masked(optax.ema(0.5), ONLY_W)),
    "mechanize": adam_in(
        functools.partial(contrib.mechanize, weight_decay=0.0, s_init=1e-3), rate=1.0, is_whole=True
    ),
    "multi_transform": Case(functools.partial(parted, partition=optax.multi_transform)),
    "named_chain": adam_in(lambda adam: optax.named_chain(("adam", adam))),
    "partition": Case(functools.partial(parted, partition=optax.partition)),
    "sam": Case(sam, is_whole=True),
    "sam, in a chain": Case(lambda rate: optax.chain(optax.clip(9.0), sam(rate)), is_whole=True),
    "sam, opaque": Case(functools.partial(sam, opaque_mode=True), keywords=("grad_fn",)),
    "schedule_free": Case(lambda x: contrib.schedule_free(optax.rmsprop(x), x), is_whole=True),
    "selective_transform": adam_in(
        functools.partial(optax.selective_transform, freeze_mask={"w": False, "b": True})
    ),
    "split_real_and_imaginary": adam_in(contrib.split_real_and_imaginary),
    "with_extra_args_support": adam_in(optax.with_extra_args_support),
}

# Those that `init` refuses.
REFUSED = {
    "monitor": optax.monitor({"size": optax.tree.norm}),
    "measure_with_ema": optax.monitor({"size": optax.measure_with_ema(optax.tree.norm, 0.9)}),
}
# What makes no transformation, beside states, types, losses and schedules.
OTHERS = {
    *("apply_updates", "bias_correction", "global_norm", "incremental_update", "init_empty_state"),
    *("matrix_inverse_pth_root", "microbatch", "multi_normal", "nnls", "periodic_update"),
    *("per_example_global_norm_clip", "per_example_layer_norm_clip", "power_iteration"),
    *("safe_increment", "safe_int32_increment", "safe_norm", "safe_root_mean_squares"),
    *("scale_gradient", "schedule_free_eval_params", "skip_large_updates", "skip_not_finite"),
    *("tree_map_params", "update_infinity_moment", "update_moment", "update_moment_per_elem_norm"),
    *("value_and_grad_from_state", "GaLoreDimensionNumbers"),
}
