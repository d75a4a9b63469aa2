"""Runs that a release saved go on as they did there: 0.3.0's by the upgrade steps of the manual."""

import json
import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import keras
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optaxclip as oc
import trainers
from helpers import DATA, close, f32, run, same_bits, slow
from optaxclip._report.command import main
from optaxclip.keras import Stabilized, protect
from released import tree_at
from trainers import LAST, SAVED, TRAINERS, figures

pytestmark = pytest.mark.usefixtures("standard_promotion")

OLD, NEW = DATA / "checkpoints/0.3.0", DATA / "checkpoints/0.4.0"  # Formats 1 and 2.
EXPECTED = {folder: json.loads((folder / "expected.json").read_text()) for folder in (OLD, NEW)}


def each_run(folder):
    runs = [name.split("_") for name in EXPECTED[folder] if name != "keras"]
    cases = [run if run[1] == "everything" else slow(*run) for run in runs]
    return pytest.mark.parametrize(("library", "kind"), cases)


def restore(path, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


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


def open_orbax(job, path):
    saved = restore(path, {"params": job.params, "opt_state": job.opt_state})
    job.params, job.opt_state = saved["params"], saved["opt_state"]


def open_nnx(job, path):
    saved = restore(path, {"model": job.params, "optimizer": nnx.state(job.optimizer)})
    nnx.update(job.model, saved["model"])
    nnx.update(job.optimizer, saved["optimizer"])


def open_equinox(job, path):
    with path.open("rb") as file:
        job.params, job.opt_state = eqx.tree_deserialise_leaves(file, (job.params, job.opt_state))


def open_linen(job, path):
    saved = flax.serialization.from_bytes(job.state(), path.read_bytes())
    job.params, job.opt_state = saved.params, saved.opt_state


def assert_same(found, expected, rtol):
    added = ["brake/active", "brake/factor", "brake/risk", "rewind/missed"]
    kept = {k: x for k, x in found["metrics"].items() if k in expected["metrics"] or k not in added}
    found = found | {"metrics": kept}
    assert kept.keys() == expected["metrics"].keys()
    close(found, expected, rtol, atol=rtol / 10)


def assert_goes_on(folder, load, library, kind):
    job, (saved, later) = TRAINERS[library](kind), EXPECTED[folder][f"{library}_{kind}"]
    load(job, folder / f"{library}_{kind}")
    found = figures(job.params, job.opt_state)
    assert (found["params"], found["moments"]) == (saved["params"], saved["moments"])
    assert_same(found, saved, 1e-6)
    job.advance(range(SAVED, LAST))
    assert_same(figures(job.params, job.opt_state), later, 1e-5)


@each_run(OLD)
def test_a_run_of_format_1_goes_on_with_the_same_moments_and_updates(library, kind):
    assert_goes_on(OLD, globals()[f"resume_{library}"], library, kind)


@each_run(NEW)
def test_a_run_of_format_2_opens_unchanged(library, kind):
    assert_goes_on(NEW, globals()[f"open_{library}"], library, kind)


@pytest.mark.parametrize("kind", ["clipped", "stabilized", "everything"])
@pytest.mark.parametrize("folder", EXPECTED, ids=lambda folder: folder.name)
def test_the_command_reads_them(folder, kind, capsys):
    reports = []
    for library in ("orbax", "nnx"):
        assert main([str(folder / f"{library}_{kind}"), "--json"]) == 1
        reports.append(json.loads(capsys.readouterr().out))
        metrics = EXPECTED[folder][f"{library}_{kind}"][0]["metrics"]
        counts = f"{SAVED} calls, {metrics['skip/steps']} steps, {metrics['skip/skipped_steps']} "
        assert reports[-1]["text"].startswith(counts)
        first = [x["call"] for x in reports[-1]["findings"] if x["kind"] == "nonfinite"]
        assert first == [None if kind == "clipped" else trainers.NAN_AT]
    numbered = ["lacks the groups' names" in report["text"] for report in reports]
    assert numbered == [False, folder == OLD and kind != "clipped"]


loads_layers = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="an earlier Keras than the one that saved them cannot build the layers",
)


def assert_keras_holds(network, saved):
    assert_same(figures(network.get_weights(), network.optimizer.state()), saved, 1e-6)
    assert network.optimizer.iterations == 8
    close(network.optimizer.learning_rate.value, 0.05)


@loads_layers
def test_a_keras_model_of_the_old_manuals_class_loads_into_ours():
    network = keras.models.load_model(OLD / "model.keras")
    assert type(network.optimizer) is Stabilized
    assert_keras_holds(network, EXPECTED[OLD]["keras"][0])


@pytest.mark.slow
def test_its_weights_go_on_as_they_did_under_the_old_cap():
    (saved, later), head = EXPECTED[OLD]["keras"], keras.layers.Dense(1, name="head")
    network = keras.Sequential([keras.Input((2,)), head], name="net")
    network.compile(Stabilized(0.05, max_change=0.005, brake=False), loss="mse")
    network.optimizer.build(network.trainable_variables)
    network.load_weights(OLD / "model.keras")
    assert_keras_holds(network, saved)
    assert_same(trainers.fit_keras(network), later, 1e-5)


@pytest.mark.slow
@loads_layers
def test_a_keras_model_of_format_2_goes_on():
    network, (saved, later) = keras.models.load_model(NEW / "model.keras"), EXPECTED[NEW]["keras"]
    assert_keras_holds(network, saved)
    protect(network)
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
