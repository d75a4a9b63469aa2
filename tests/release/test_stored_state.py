"""States saved by a release must open, whole, in every later one."""

import pickle
import pickletools
import subprocess
import sys

import jax
import optax
import pytest

import optaxclip as oc
import wrapped
from helpers import DATA, NAN, close, f32, once, run, same_bits
from released import KINDS, LET_GO, MIGRATED, advance, file_of, tree_at

each_kind = pytest.mark.parametrize("kind", KINDS)
each_step = pytest.mark.parametrize("kind", MIGRATED)


def assert_resumes(tx, state, saved, lets_go=False):
    fresh = tx.init(tree_at(1))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)
    same_bits(oc.upgrade_state(saved["state"], fresh), state)
    report = oc.metrics(state)
    close({key: report[key] for key in saved["metrics"]}, saved["metrics"])
    updates, later = advance(tx, range(6, 11), state)
    if lets_go:
        assert (report["brake/active"], oc.metrics(later)["brake/active"]) == (1, 0)
    else:
        close(updates, saved["next_updates"], atol=1e-5)


@each_kind
def test_flax_bytes_open_and_resume(kind):
    serialization = pytest.importorskip("flax.serialization")
    saved = serialization.msgpack_restore(file_of(kind, "msgpack").read_bytes())
    state = serialization.from_state_dict(KINDS[kind].init(tree_at(1)), saved["state"])
    same_bits(serialization.to_state_dict(state), saved["state"])
    assert_resumes(KINDS[kind], state, saved)


@each_kind
def test_a_pickle_opens_and_resumes(kind):
    saved = pickle.loads(file_of(kind, "pickle").read_bytes())
    assert_resumes(KINDS[kind], saved["state"], saved)


@each_kind
def test_a_new_pickle_names_the_same_modules(kind):
    def modules(pickled):
        words = (word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str))
        return {word for word in words if word.startswith("optaxclip")}

    saved = modules(file_of(kind, "pickle").read_bytes())
    assert saved and modules(pickle.dumps(KINDS[kind].init(tree_at(1)))) == saved


@each_step
def test_a_pickled_step_is_refused_until_it_is_upgraded(kind):
    tx, saved = KINDS[kind], pickle.loads((DATA / f"states/{kind}.pickle").read_bytes())
    with pytest.raises(ValueError, match=r"0\.3\.0.*oc\.upgrade_state\(state, tx\.init"):
        advance(tx, range(6, 11), saved["state"])
    state = oc.upgrade_state(saved["state"], fresh := tx.init(tree_at(1)))
    assert_resumes(tx, state, saved, kind in LET_GO)
    assert oc.report(saved["state"]).findings == oc.report(state).findings
    same_bits(oc.upgrade_state(jax.tree.leaves(saved["state"]), fresh), state)
    same_bits(oc.upgrade_state(saved["state"], jax.eval_shape(tx.init, tree_at(1))), state)
    same_bits(pickle.loads(pickle.dumps(state)), state)


@each_step
def test_a_steps_flax_bytes_upgrade_and_report_as_its_pickle_does(kind):
    serialization = pytest.importorskip("flax.serialization")
    path, fresh = DATA / f"states/{kind}.msgpack", KINDS[kind].init(tree_at(1))
    saved = serialization.msgpack_restore(path.read_bytes())["state"]
    expected = oc.upgrade_state(
        pickle.loads(path.with_suffix(".pickle").read_bytes())["state"], fresh
    )
    same_bits(oc.upgrade_state(saved, fresh), expected)
    assert oc.report(saved).findings == oc.report(expected).findings


@pytest.mark.parametrize(
    ("kind", "tx"),
    [
        ("median", oc.clip_by_median(window=4, per="flows_*")),
        ("stabilize", oc.stabilize(optax.trace(0.5))),
    ],
)
def test_the_histories_move_into_the_new_defaults(kind, tx):
    saved = pickle.loads((DATA / f"states/{kind}.pickle").read_bytes())
    with pytest.raises(ValueError, match="upgrade_state"):
        advance(tx, range(6, 11), saved["state"])
    state = oc.upgrade_state(saved["state"], tx.init(tree_at(1)))
    same_bits(oc.upgrade_state(saved["state"], jax.eval_shape(tx.init, tree_at(1))), state)
    close({key: oc.metrics(state)[key] for key in saved["metrics"]}, saved["metrics"])
    old = oc.upgrade_state(saved["state"], KINDS[kind].init(tree_at(1)))
    same_bits(oc.upgrade_state(state, KINDS[kind].init(tree_at(1))), old)
    same_bits(pickle.loads(pickle.dumps(state)), state)
    limits = [
        oc.metrics(advance(*x)[1], fields="limit")
        for x in ((tx, [6], state), (KINDS[kind], [6], old))
    ]
    close(*({key: x for key, x in each.items() if key.startswith("clip")} for each in limits))


def test_the_snapshot_of_a_step_within_a_step_moves_whole():
    saved = pickle.loads((DATA / "states/step_in_a_step.pickle").read_bytes())["state"]
    state = oc.upgrade_state(saved, KINDS["step_in_a_step"].init(tree_at(1)))
    assert state.rewind_state.snapshots > 0
    same_bits(*map(jax.tree.leaves, (state.rewind_state._replace(missed=None), saved[2])))


def test_an_old_step_upgrades_under_jit_and_has_no_metrics_before():
    saved = pickle.loads((DATA / "states/weighted.pickle").read_bytes())["state"]
    fresh = KINDS["weighted"].init(tree_at(1))
    same_bits(jax.jit(oc.upgrade_state)(saved, fresh), oc.upgrade_state(saved, fresh))
    with pytest.raises(TypeError, match="upgrade_state"):
        oc.metrics(saved)


@pytest.mark.slow
def test_a_pickled_module_can_be_the_first_import():
    program = "import pickle; print(pickle.loads(b'coptaxclip._rules.zclip\\nZClipState\\n.'))"
    assert b"ZClipState" in subprocess.check_output([sys.executable, "-c", program])


@pytest.mark.parametrize("tx", [oc.zclip(warmup=2, max_norm=None), oc.adagc(warmup=2)])
def test_an_average_that_is_far_behind_is_stored_negative(tx):
    averages = [run(tx, f32(1, 1, 1, 1, *x))[1].rule_state[0] for x in ([1e4], [1e4, 1e4])]
    assert averages[0] > 0 > averages[1]


def test_partly_finite_steps_are_stored_negative():
    tx = oc.clip_per_example(1.0, nonfinite="zero")
    states = [once(tx, f32(5, other), 0.0)[1] for other in (5, NAN)]
    assert states[0].clipped_steps > 0 > states[1].clipped_steps


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", wrapped.CASES)
def test_a_step_that_is_now_built_otherwise_keeps_its_optimizers_state(name):
    (optimizer, _, options), params = wrapped.CASES[name], wrapped.PARAMS
    tx, saved = oc.stabilize(optimizer, **options), pickle.loads(wrapped.FILE.read_bytes())[name]
    state = oc.upgrade_state(saved["state"], fresh := tx.init(params))
    same_bits(oc.upgrade_state(jax.tree.leaves(saved["state"]), fresh), state)
    for field in ("nu", "count" if name in ("sam", "hyperparams") else "z"):
        same_bits(*(optax.tree.get(x, field) for x in (state, saved["state"])))
    steps = oc.metrics(run(tx, [params] * 2, params, state)[1])["skip/steps"]
    assert steps == saved["metrics"]["skip/steps"] + 2 // options.get("accumulate", 1)
