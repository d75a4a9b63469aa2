"""Weights and moments that are not finite, also in a run that never used this package."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, f32, run
from saved import PARAMS, either, fill, good, kinds

pytestmark = pytest.mark.usefixtures("standard_promotion")


@either
def test_a_run_that_never_used_us(suffix, tmp_path, shell):
    def tree(head=1.0, nu=0.0):
        state = optax.tree.set(optax.adam(1e-3).init(PARAMS), nu=PARAMS | {"head": jnp.full(8, nu)})
        layers = PARAMS["layers"] | {"bias": f32(head, 1, 1)}
        beside = {"losses": f32(1, NAN), "best": INF, "mask": f32(0, -INF)}
        return {"params": PARAMS | {"layers": layers}, "opt_state": state, **beside}

    status, printed, _ = shell(fill(tmp_path, {f"1{suffix}": tree(), f"2{suffix}": tree()}))
    assert status == 0 and "No findings" in printed and printed.endswith(f"2{suffix}.\n")
    found = oc.report(fill(tmp_path, {f"3{suffix}": tree(nu=INF), f"4{suffix}": tree(NAN, INF)}))
    assert [(x.kind, x.groups) for x in found.findings] == [
        ("weights", ("layers/bias",)),
        ("moments", ("head",)),
    ]
    assert (found.last_good_call, good(found)) == (None, "2")


@pytest.mark.parametrize("name", ["mu", "v", "trace", "value", "ema"])
@pytest.mark.parametrize("form", ["alone", "under params", "beside Adam", "in boxes"])
def test_a_weight_is_one_under_any_name(name, form, tmp_path):
    params = {name: f32(NAN, 1), "layer": {name: f32(1, INF), "kernel": f32(1)}}
    tree = {
        "alone": params,
        "under params": {"params": params},
        "beside Adam": {"net": params, "optimizer": optax.adam(1.0).init(params)},
        "in boxes": {
            "model": {
                name: {"value": params[name]},
                "layer": {x: {"value": y} for x, y in params["layer"].items()},
            }
        },
    }[form]
    (finding,) = oc.report(fill(tmp_path, {"1.msgpack": tree})).findings
    assert finding.kind == "weights" and {x.removeprefix("net/") for x in finding.groups} == {
        name,
        f"layer/{name}",
    }


SOUND, SPOILED = ({"layer": {"w": f32(1, x)}} for x in (1, NAN))
ADAM = optax.adam(1.0).init(SOUND)
OURS = {"params": SOUND, "opt_state": oc.stabilize(optax.adam(1.0)).init(SOUND)}


@pytest.mark.parametrize(
    ("tree", "kind", "name"),
    [
        ({"params": SOUND, "ema_params": SPOILED}, "weights", "ema_params/layer/w"),
        (OURS | {"target_params": SPOILED}, "weights", "target_params/layer/w"),
        ({"maker": OURS, "critic": {"params": {"k": f32(NAN)}}}, "weights", "critic/k"),
        ({"w": f32(1), "b": np.float32(NAN), "best": INF}, "weights", "b"),
        (
            {"model": {"params": SOUND, "opt_state": optax.tree.set(ADAM, mu=SPOILED)}},
            "moments",
            "layer/w",
        ),
    ],
)
def test_each_copy_of_the_weights_is_searched(tree, kind, name, tmp_path):
    (finding,) = oc.report(fill(tmp_path, {"1.msgpack": tree})).findings
    assert (finding.kind, finding.groups) == (kind, (name,))


def test_any_other_array_is_named_but_is_no_damage(tmp_path):
    found = oc.report(fill(tmp_path, {"1.msgpack": OURS | {"buffer": f32(NAN)}}))
    assert good(found) == "1" and "not known to be trained: buffer" in str(found)


def test_a_run_that_is_stuck_under_optaxs_guard(tmp_path):
    tx, norms = optax.apply_if_finite(optax.sgd(1.0), 100), np.float32([1] * 10 + [NAN] * 20)
    states = {f"{x}.msgpack": (f32(1), run(tx, norms[:x, None], f32(1))[1]) for x in (5, 15, 30)}
    found = oc.report(fill(tmp_path, states))
    assert (kinds(found), good(found)) == (["stuck"], "5") and "the last 20 steps" in str(found)
