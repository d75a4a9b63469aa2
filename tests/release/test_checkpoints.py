"""Runs that 0.3.0 saved go on as they did there, by the upgrade steps of the manual."""

import functools
import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optaxclip as oc
import trainers
from helpers import DATA, close, f32, run, same_bits, slow
from optaxclip._report.command import main
from released import tree_at
from trainers import LAST, SAVED, STEPS, TRAINERS, figures

pytestmark = pytest.mark.usefixtures("standard_promotion")

FOLDER = DATA / "checkpoints/0.3.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def restore(path):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path)


def resume_orbax(job, path):
    saved = restore(path)
    job.params, job.opt_state = saved["params"], oc.upgrade_state(saved["opt_state"], job.opt_state)


def resume_nnx(job, path):
    saved = restore(path)
    for name, part in (("model", job.model), ("optimizer", job.optimizer)):
        nnx.update(part, oc.upgrade_state(saved[name], nnx.state(part)))


def resume_equinox(job, path):
    with path.open("rb") as file:
        job.params, leaves = eqx.tree_deserialise_leaves(file, job.params), []
        while file.peek(1):
            leaves.append(jnp.load(file))
    job.opt_state = oc.upgrade_state(leaves, job.opt_state)


def assert_same(found, expected, rtol):
    added = ["brake/active", "brake/factor", "brake/risk", "rewind/missed"]
    kept = {k: x for k, x in found["metrics"].items() if k in expected["metrics"] or k not in added}
    found = found | {"metrics": kept}
    assert kept.keys() == expected["metrics"].keys()
    close(found, expected, rtol, atol=rtol / 10)


@pytest.mark.parametrize("kind", [x if x == "everything" else slow(x) for x in STEPS])
@pytest.mark.parametrize("library", TRAINERS)
def test_a_run_goes_on_with_the_same_moments_and_updates(library, kind):
    job, (saved, later) = TRAINERS[library](kind), EXPECTED[f"{library}_{kind}"]
    globals()[f"resume_{library}"](job, FOLDER / f"{library}_{kind}")
    found = figures(job.params, job.opt_state)
    assert (found["params"], found["moments"]) == (saved["params"], saved["moments"])
    assert_same(found, saved, 1e-6)
    job.advance(range(SAVED, LAST))
    assert_same(figures(job.params, job.opt_state), later, 1e-5)


@pytest.mark.parametrize("kind", STEPS)
def test_the_command_reads_them(kind, capsys):
    reports = []
    for library in ("orbax", "nnx"):
        assert main([str(FOLDER / f"{library}_{kind}"), "--json"]) == 1
        reports.append(json.loads(capsys.readouterr().out))
        metrics = EXPECTED[f"{library}_{kind}"][0]["metrics"]
        counts = f"{SAVED} calls, {metrics['skip/steps']} steps, {metrics['skip/skipped_steps']} "
        assert reports[-1]["text"].startswith(counts)
        first = [x["call"] for x in reports[-1]["findings"] if x["kind"] == "nonfinite"]
        assert first == [None if kind == "clipped" else trainers.NAN_AT]
    numbered = ["lacks the groups' names" in report["text"] for report in reports]
    assert numbered == [False, kind != "clipped"]


@pytest.mark.slow
def test_a_keras_model_goes_on_in_the_manuals_class(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(oc, "stabilize", functools.partial(oc.stabilize, max_change=0.005))
    keras, _ = trainers.keras_with_the_manuals_class()
    network, (saved, later) = keras.models.load_model(FOLDER / "model.keras"), EXPECTED["keras"]
    assert_same(figures(network.get_weights(), network.optimizer.state()), saved, 1e-6)
    assert_same(trainers.fit_keras(network), later, 1e-5)


def old_state(kind):
    return pickle.loads((DATA / f"states/{kind}.pickle").read_bytes())["state"]


@pytest.mark.parametrize("form", [lambda state: state, jax.tree.leaves], ids=["tree", "leaves"])
def test_a_stage_that_is_new_starts_afresh(form):
    old, options = old_state("stabilize"), {"rewind": True, "accumulate": 2}
    plain, fresh = (oc.stabilize(optax.trace(0.5), **x).init(tree_at(1)) for x in ({}, options))
    kept, state = oc.upgrade_state(old, plain), oc.upgrade_state(form(old), fresh)
    new = {x: getattr(fresh, x) for x in fresh._fields if getattr(plain, x) is None}
    assert len(new) == 2 and kept.opt_state.trace["stack"].all()
    same_bits((kept.brake_state, kept.journal_state), (fresh.brake_state, fresh.journal_state))
    same_bits(state, kept._replace(**new))


def test_leaves_may_be_of_today_or_of_the_optimizer_alone_but_must_fit():
    tx = oc.stabilize(optax.adam(0.1), brake=True, typical_loss=1.0)
    state, fresh = run(tx, f32([1, 2], [3, 4]), f32(0, 0))[1], tx.init(f32(0, 0))
    same_bits(oc.upgrade_state(jax.tree.leaves(state), fresh), state)
    adopted = oc.upgrade_state(jax.tree.leaves(state.opt_state), fresh)
    same_bits(adopted, fresh._replace(opt_state=state.opt_state))
    with pytest.raises(ValueError, match=r"a list of \d+ arrays, whose shapes do not fit"):
        oc.upgrade_state(jax.tree.leaves(state)[1:], fresh)


def test_a_chain_that_is_shaped_like_an_old_step_stays_what_it_is():
    tx = optax.chain(oc.monitor(), oc.skip_bad_steps(optax.chain(oc.zclip(), optax.adam(0.1))))
    state = run(tx, f32(1, jnp.nan, 3), 0.0)[1]
    same_bits(oc.upgrade_state((0.0, {"tx": state}), (0.0, {"tx": tx.init(0.0)}))[1]["tx"], state)


def test_injected_limits_stay_when_the_cap_is_no_longer_among_them():
    build = optax.inject_hyperparams(oc.stabilize, static_args="accumulate")
    old = build(optax.sgd(1.0), max_change=0.01, spike_ratio=7.0).init(0.0)
    given = build(optax.sgd(1.0), max_change=1.0).init(0.0)
    close(oc.upgrade_state(old, given).hyperparams, {"spike_ratio": 7, "max_change": 0.01})
    with pytest.warns(UserWarning, match="`max_change` is dropped.*pass max_change=0.005"):
        state = oc.upgrade_state(old, build(optax.sgd(1.0)).init(0.0))
    close(state.hyperparams, {"spike_ratio": 7})
