"""Against outputs recorded from other implementations. Each file names its source."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import DATA, close, f64, once, run


def cases(name):
    data = json.loads((DATA / f"golden/{name}.json").read_text())
    found = [
        (case.get("inputs", data["inputs"]), case, data["tolerance"]) for case in data["cases"]
    ]
    return pytest.mark.parametrize(("inputs", "case", "tolerance"), found, ids=range(len(found)))


def arrays(tree):
    if isinstance(tree, dict):
        return {key: arrays(value) for key, value in tree.items()}
    return jnp.asarray(np.array(tree, np.float64), jnp.float32)


def matches(actual, expected, tolerance):
    close(actual, arrays(expected), tolerance["rtol_float32_port"], tolerance["atol_float32_port"])


def sequence(inputs):
    return arrays({"a": inputs["a"], "b": inputs["b"]})


def matches_norms(updates, case, tolerance):
    a, b = (np.linalg.norm(f64(updates[key]), axis=1) for key in "ab")
    actual = {"norm": np.hypot(a, b), "norm_a": a, "norm_b": b}
    keys = actual.keys() & case["outputs"].keys()
    assert keys
    for key in keys:
        matches(actual[key], case["outputs"][key], tolerance)


@cases("torch_clip_grad_norm")
def test_torch_norm(inputs, case, tolerance):
    given = case["parameters"]
    clipped, norm = oc.clip_grad_norm(
        arrays(inputs["grads"]), given["max_norm"], given["norm_type"]
    )
    matches({"grads": clipped, "total_norm": norm}, case["outputs"], tolerance)


@cases("torch_clip_grad_value")
def test_torch_value(inputs, case, tolerance):
    clipped = oc.clip_grad_value(arrays(inputs["grads"]), case["parameters"]["clip_value"])
    matches(clipped, case["outputs"]["grads"], tolerance)


@cases("optax_stateless")
def test_optax(inputs, case, tolerance):
    tx = getattr(oc, case["function"])(**case["parameters"])
    matches(once(tx, arrays(inputs["grads"]))[0], case["outputs"]["grads"], tolerance)


@cases("keras_clip")
def test_keras(inputs, case, tolerance):
    ((option, limit),) = case["parameters"].items()
    factory = {
        "clipnorm": oc.clip_by_leaf_norm,
        "global_clipnorm": oc.clip_by_global_norm,
        "clipvalue": oc.clip_by_value,
    }[option]
    matches(once(factory(limit), arrays(inputs["grads"]))[0], case["outputs"]["grads"], tolerance)


def matches_agc(tx, inputs, case, tolerance):
    updates, _ = once(tx, arrays(inputs["grads"]), arrays(inputs["params"]))
    expected = case["outputs"]["grads"]
    matches({key: updates[key] for key in expected}, expected, tolerance | {"atol_float32_port": 0})


@cases("agc_optax")
def test_agc_optax(inputs, case, tolerance):
    matches_agc(oc.adaptive_grad_clip(**case["parameters"]), inputs, case, tolerance)


@cases("agc_timm")
def test_agc_timm(inputs, case, tolerance):
    given = case["parameters"]
    tx = oc.adaptive_grad_clip(
        given["clip_factor"], given["eps"], layout="out_first", ord=given["norm_type"]
    )
    matches_agc(tx, inputs, case, tolerance)


@cases("autoclip_original")
def test_autoclip_original(inputs, case, tolerance):
    tx = oc.autoclip(case["parameters"]["clip_percentile"])
    matches_norms(run(tx, sequence(inputs))[0], case, tolerance)


@cases("autoclip_pypi")
def test_autoclip_package(inputs, case, tolerance):
    given = case["parameters"]
    tx = oc.autoclip(
        100 * given["quantile"],
        window=given["history_length"],
        include_current=False,
        per=oc.GLOBAL if given["global_threshold"] else oc.LEAF,
    )
    matches_norms(run(tx, sequence(inputs))[0], case, tolerance)


@cases("zclip")
def test_zclip(inputs, case, tolerance):
    given = case["parameters"]
    mode = {"adaptive_scaling": "reciprocal", "mean": "mean"}[given["clip_option"]]
    tx = oc.zclip(
        given["z_thresh"],
        decay=given["alpha"],
        warmup=given["warmup_steps"],
        max_norm=given["max_grad_norm"],
        mode="max" if given["mode"] == "percentile" else mode,
    )
    updates, state = run(tx, sequence(inputs))
    matches_norms(updates, case, tolerance)
    final = {"mean": state.rule_state.norm_mean[0], "var": state.rule_state.norm_std[0] ** 2}
    matches(final, case["outputs"]["state_after_call"]["199"], tolerance)


@cases("adagc")
def test_adagc(inputs, case, tolerance):
    given = case["parameters"]
    tx = oc.adagc(
        given["lambda_rel"],
        decay=given["beta"],
        warmup=given["warmup_steps"] - 1,
        max_norm=given["lambda_abs"],
    )
    updates, state = run(tx, sequence(inputs))
    matches_norms(updates, case, tolerance)
    matches(state.rule_state.typical_norm, case["outputs"]["final_gamma"], tolerance)


@cases("levanter_clip_update_norm")
def test_rolling_std(inputs, case, tolerance):
    given = case["parameters"]
    tx = oc.clip_by_rolling_std(given["sigma_factor"], window=given["rolling_interval_length"])
    matches_norms(run(tx, sequence(inputs))[0], case, tolerance)


@cases("skip_maxtext")
def test_skipping(inputs, case, tolerance):
    given, grads, loss = case["parameters"], sequence(inputs), arrays(inputs["loss"])
    if corrupt := case["corrupt"]:
        grads["a"] = grads["a"].at[np.array(corrupt["nan_grad_at"]), 0].set(jnp.nan)
        loss = loss.at[np.array(corrupt["inf_loss_at"])].set(jnp.inf)
    tx = oc.skip_bad_steps(
        optax.identity(), sigma=given["scaling_factor"], window=given["interval"]
    )

    def step(state, inputs):
        updates, state = tx.update(inputs[0], state, value=inputs[1])
        return state, (updates, oc.metrics(state)["skip/skipped"])

    first = tx.init(jax.tree.map(lambda x: x[0], grads))
    _, (updates, skipped) = jax.lax.scan(step, first, (grads, loss))
    assert skipped.tolist() == case["outputs"]["skipped"]
    matches_norms(updates, case, tolerance)


@cases("optax_per_example")
def test_per_example(inputs, case, tolerance):
    given, grads = case["parameters"], arrays(inputs["per_example_grads"])
    params = jax.tree.map(lambda x: x[0], grads)
    if "l2_norm_clip" in given:
        tx = oc.clip_per_example(float(given["l2_norm_clip"]), reduce="sum")
        counts = {"clip/clip_rate": case["outputs"]["num_clipped"]}
    else:
        sizes = {key: 1 if given["uniform"] else x.size for key, x in params.items()}
        total = given["global_l2_norm_clip"]
        limits = {key: total * (n / sum(sizes.values())) ** 0.5 for key, n in sizes.items()}
        tx = oc.clip_per_example(limits, reduce="sum", per=oc.LEAF)
        counts = {f"clip/clip_rate/{k}": n for k, n in case["outputs"]["num_clipped"].items()}
    updates, state = once(tx, grads, params)
    matches(updates, case["outputs"]["sum"], tolerance)
    close({key: 6 * oc.metrics(state)[key] for key in counts}, counts)


@cases("spam_clip")
def test_spam(inputs, case, tolerance):
    given = case["parameters"]
    tx = oc.spam_clip(
        given["threshold"],
        decay=given["beta2"],
        warmup=given["grad_accu_steps"],
        reset_every=given["DeltaT"],
    )
    assert case["outputs"]["a"] != inputs["a"]
    matches(run(tx, sequence(inputs))[0], case["outputs"], tolerance)


@cases("stable_adamw")
def test_stable_adamw(inputs, case, tolerance):
    given, params = case["parameters"], arrays(inputs["params0"])
    tx = oc.stable_adamw(given["lr"], *given["betas"], given["eps"], given["weight_decay"])

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), {f"params_{key}": params[key] for key in params}

    _, path = jax.lax.scan(step, (params, tx.init(params)), sequence(inputs))
    matches(path, case["outputs"], tolerance)


@cases("spectra_soft_clip")
def test_soft_spectral(inputs, case, tolerance):
    tx = oc.soft_spectral_clip(case["parameters"]["clip_c"], steps=case["parameters"]["ns_iter"])
    clipped, _ = once(tx, arrays(inputs["grads"]))
    for key in ("wide", "tall"):
        matches(clipped[key], case["outputs"]["grads"][key], tolerance)
