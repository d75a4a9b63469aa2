"""Folders as people save them. No file is passed over in silence, and none hides the others."""

import json
import pickle
import shutil

import flax.serialization
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import optaxclip as oc
from helpers import NAN, f32, slow
from optaxclip._report.checkpoints import formats
from saved import PARAMS, either, fill, good, history, kinds

pytestmark = pytest.mark.usefixtures("standard_promotion")


def dying():
    """Two sound checkpoints, and a dead one."""
    return [history(50)[x] for x in (20, 40, 100)]


NAMES = [
    "step_20 step_40 last",
    "checkpoint_20 checkpoint_40 checkpoint_final",
    "20 40 interrupted",
    "checkpoint_0.5 checkpoint_0.75 checkpoint_1.5",
    "checkpoint_0.25 checkpoint_0.5 checkpoint_1",
    "step_20_loss_0.9 step_40_loss_0.5 step_100_loss_0.26",
    "step_20_loss_0.9 step_40_loss_0.5 step_100_loss_nan",
    "loss_0.9_step_20 loss_0.5_step_40 loss_0.26_step_100",
    "epoch1_step60 epoch2_step90 epoch3_step40",
    "first best last",
    "ppl_35_step_20 ppl_28_step_40 ppl_21_step_100",
    "ckpt_12-30-2026 ckpt_12-31-2026 ckpt_01-01-2027",
    "resnet50_20 resnet50_40 resnet50_last",
    "lr1e-3_20_seed_7 lr1e-3_40_seed_7 lr1e-3_100_seed_7",
    "net20 net40 net100",
]


@pytest.mark.parametrize("suffix", [".msgpack", slow("")])
@pytest.mark.parametrize("names", NAMES)
def test_the_dead_newest_is_read_whatever_its_name(names, suffix, tmp_path, shell):
    names = names.split()
    fill(tmp_path, {x + suffix: y for x, y in reversed(list(zip(names, dying(), strict=True)))})
    status, printed, _ = shell(tmp_path)
    found = oc.report(tmp_path)
    assert status == 1 and printed == f"{found}\n" and found == oc.report(dying()[2])
    assert (
        printed.startswith(f"{tmp_path / names[2]}{suffix} is the latest")
        and good(found) == names[1]
    )


def test_a_last_one_counts_even_if_the_optimizer_began_again(tmp_path):
    fill(tmp_path, {"step_100.msgpack": history()[100], "last.msgpack": history(10)[20]})
    assert (
        oc.report(tmp_path) == oc.report(history(10)[20])
        and good(oc.report(tmp_path)) == "step_100"
    )


def test_one_that_its_name_does_not_place_is_named(tmp_path):
    healthy = {"step_100.msgpack": history()[100], "last.msgpack": history()[20]}
    found = oc.report(fill(tmp_path, healthy))
    assert not found.findings and good(found) == "step_100" and "last.msgpack" in str(found)
    found = oc.report(fill(tmp_path, {"crash.msgpack": history(10)[20]}))
    assert kinds(found) == ["checkpoint"] and "crash.msgpack is damaged" in str(found)
    assert good(found) == "step_100"


def test_two_optimizers_in_files_of_their_own(tmp_path):
    for name, run in (("critic", history(50)), ("maker", history())):
        fill(tmp_path, {f"{name}_{x}.msgpack": run[x] for x in (40, 60, 100)})
    found = oc.report(tmp_path)
    assert good(found) == "critic_40" and "maker_100" in str(found)


@pytest.mark.parametrize("form", ["seed{}_step100.msgpack", "seed_{}/state.msgpack"])
@pytest.mark.parametrize("dead", [0, 1])
def test_one_seed_neither_hides_another_nor_stands_in_for_it(form, dead, tmp_path):
    seeds = {form.format(dead): dying()[2], form.format(1 - dead): history()[100]}
    found = oc.report(fill(tmp_path, seeds))
    assert found == oc.report(dying()[2]) and good(found) is None and "Passed over" in str(found)


@pytest.mark.parametrize("layout", ["{item}_{step}.msgpack", "{step}/{item}.msgpack"])
@pytest.mark.parametrize("params", [{}, {"params": b""}], ids=["missing", "empty"])
def test_a_checkpoint_that_was_half_written(layout, params, tmp_path):
    half = {"opt_state": history()[60]["opt_state"], **params}
    for step, tree in ((40, history()[40]), (60, half)):
        fill(tmp_path, {layout.format(item=x, step=step): y for x, y in tree.items()})
    found = oc.report(tmp_path)
    assert kinds(found) == ["checkpoint"] and good(found) in ("40", "opt_state_40")


def test_side_files_and_links_are_not_taken_for_checkpoints(tmp_path):
    sides = {"history.msgpack": {"accuracy": f32(1, 2)}, "config.msgpack": {"depth": 3}}
    fill(tmp_path, sides | {"1.msgpack": {"params": {"w": f32(1)}}})
    (tmp_path / "latest").symlink_to("1.msgpack")
    found = oc.report(tmp_path)
    assert not found.findings and good(found) == "1" and all(x in str(found) for x in sides)
    assert good(oc.report(fill(tmp_path, {"1.msgpack": {"params": {"w": f32(NAN)}}}))) is None


def test_replicas_keep_their_count_and_items_may_have_numbers(tmp_path):
    def tree(step):
        return {"params": {"w": f32(1, 1)}, "step": np.full(2, step)}

    assert (
        good(oc.report(fill(tmp_path / "a", {"model.msgpack": tree(9), "best.msgpack": tree(3)})))
        == "model"
    )
    items = {f"{x}/{y}.msgpack": tree(x) for x in (1, 2) for y in ("q1", "host_0")}
    assert good(oc.report(fill(tmp_path / "b", items))) == "2"


@pytest.mark.parametrize("name", ["step_120.msgpack", "last.msgpack", "step_last.msgpack"])
@pytest.mark.parametrize("fault", ["empty", "cut short", "a pickle", "an empty folder"])
def test_a_newest_that_cannot_be_read_is_a_finding(name, fault, tmp_path, shell):
    whole = flax.serialization.to_bytes(history()[100])
    contents = {"empty": b"", "cut short": whole[:999], "a pickle": pickle.dumps(1)}
    fill(tmp_path, {name: contents[fault]}) if fault in contents else (tmp_path / name).mkdir()
    status, printed, _ = shell(fill(tmp_path, {"step_100.msgpack": whole}), "--json")
    found = json.loads(printed)
    assert status == 1 and [x["kind"] for x in found["findings"]] == ["checkpoint"]
    assert found["text"].startswith(f"{tmp_path / name} is") and "100 calls" in found["text"]
    assert found["last_good_checkpoint"] == str(tmp_path / "step_100.msgpack")


def test_a_broken_older_one_is_named_and_is_not_good(tmp_path):
    files = dict(zip(["20.msgpack", "40.msgpack", "100.msgpack"], dying(), strict=True))
    found = oc.report(fill(tmp_path, files | {"40.msgpack": b"\x82"}))
    assert good(found) == "20" and "checkpoint" not in kinds(found)
    assert f"Passed over (not whole): {tmp_path / '40.msgpack'}" in str(found)


def test_all_other_files_are_listed(tmp_path, shell):
    others = {
        "config.json": b"{}",
        "log_700.txt": b"",
        "loss_900.png": b"\x89PNG",
        "logs_2027/a": b"",
    }
    fill(tmp_path, others | {"100.msgpack": history()[100], "120.msgpack.tmp": b"\x82"})
    status, printed, _ = shell(tmp_path, "--json")
    found = json.loads(printed)
    listed = {x.removeprefix(f"{tmp_path}/"): y for x, y in found["passed_over"].items()}
    assert status == 0 and all(x in found["text"] for x in listed)
    assert listed == {"120.msgpack.tmp": "unfinished"} | {
        x.removesuffix("/a"): "not a checkpoint of Orbax's or Flax's" for x in others
    }


@pytest.mark.parametrize(
    "layout",
    [
        "{item}_{step}.msgpack",
        "{step}/{item}.msgpack",
        slow("{item}_{step}"),
        slow("{step}/{item}"),
    ],
)
def test_items_in_files_of_their_own_are_one_checkpoint(layout, tmp_path):
    spoiled = history()[60] | {"params": PARAMS | {"head": jnp.full(8, NAN)}}
    for step, tree in ((40, history()[40]), (60, spoiled)):
        fill(tmp_path, {layout.format(item=x, step=step): y for x, y in tree.items()})
    found = oc.report(tmp_path)
    assert found == oc.report(spoiled) and good(found) in ("40", "opt_state_40")
    if "/" in layout:
        assert oc.report(tmp_path / "40").last_good_checkpoint == tmp_path / "40"


def test_weights_without_their_optimizer_are_no_evidence(tmp_path):
    files = {f"opt_state_{x}.msgpack": history(50)[x]["opt_state"] for x in (40, 100)}
    found = oc.report(
        fill(tmp_path, files | {f"params_{x}.msgpack": PARAMS for x in (40, 70, 100, 130)})
    )
    assert "stuck" in kinds(found) and good(found) == "opt_state_40"
    assert all(f"params_{x}" in str(found) for x in (40, 70, 130))


def test_a_managers_folder_with_odd_and_broken_items(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (20, 40):
            items = {key: ocp.args.StandardSave(x) for key, x in history()[step].items()}
            manager.save(
                step, args=ocp.args.Composite(**items, seen=ocp.args.ArraySave(jnp.ones(2)))
            )
    for marker in (tmp_path / "40").glob("**/commit_success.txt"):  # Orbax opens it all the same.
        marker.unlink()
    found = oc.report(tmp_path)
    assert found == oc.report(history()[40]) and good(found) == "40" and "40/seen" in str(found)
    (tmp_path / "40/params/_METADATA").unlink()
    found = oc.report(tmp_path)
    assert (kinds(found), good(found)) == (["checkpoint"], "20") and "40/params is broken" in str(
        found
    )
    alone = oc.report(tmp_path / "40")
    assert (kinds(alone), good(alone)) == (["checkpoint"], None) and "40 calls" in str(alone)


@either
def test_runs_are_not_merged(suffix, tmp_path, shell):
    fill(tmp_path / "runs/first", {f"best{suffix}": dying()[1], f"last{suffix}": dying()[2]})
    found = oc.report(tmp_path / "runs/first")
    assert found == oc.report(dying()[2]) and good(found) == "best"
    shutil.copytree(tmp_path / "runs/first", tmp_path / "runs/second")
    for parent in (tmp_path, tmp_path / "runs"):
        status, _, error = shell(parent)
        assert status == 2 and all(str(tmp_path / "runs" / x) in error for x in ("first", "second"))


def test_a_path_may_begin_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(fill(tmp_path, {"20.msgpack": history()[20]})))
    assert good(oc.report("~")) == "20"


def test_each_file_is_read_once_and_only_as_far_back_as_needed(tmp_path, monkeypatch):
    sound, spoiled = (flax.serialization.to_bytes({"params": {"w": f32(x)}}) for x in (1, NAN))
    fill(tmp_path, {str(x): sound if x < 100 else spoiled for x in range(300)})
    read, load = [], formats.load
    monkeypatch.setattr(formats, "load", lambda x, **y: read.append(int(x.name)) or load(x, **y))
    assert good(oc.report(tmp_path)) == "99" and read == list(range(299, 98, -1))


def test_orbax_is_asked_a_bounded_number_of_times(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_BATCH", 1)
    fill(tmp_path, {"1": {"params": {f"w{x}": np.ones(4, "f4") for x in range(128)}}})
    asked, restore = [], ocp.PyTreeCheckpointHandler.restore
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler, "restore", lambda *x, **y: asked.append(1) or restore(*x, **y)
    )
    assert good(oc.report(tmp_path)) == "1" and len(asked) == 32
