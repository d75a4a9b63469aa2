"""`python -m optaxclip` and `report(path)`, on each format of checkpoint."""

import json
import pickle
import shutil
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from helpers import INF, NAN, f32
from meshes import make_mesh, place
from optaxclip._report.checkpoints import formats
from optaxclip._report.command import main
from saved import PARAMS, TX, either, history, save

pytestmark = pytest.mark.usefixtures("standard_promotion")


@either
def test_a_plain_tree_and_a_train_state(tmp_path, shell, suffix):
    tree = history(50)[100]
    wrapped = TrainState(100, None, tree["params"], TX, tree["opt_state"])
    for name, given in (("tree", tree), ("train", wrapped), ("bare", tree["opt_state"])):
        path = save(tmp_path / f"{name}{suffix}", given)
        assert oc.report(path) == oc.report(str(path)) == oc.report(tree)
        assert shell(path) == (1, f"{oc.report(tree)}\n", "")
    assert oc.report(path).suspects == ("layers/1/bias",)


@either
def test_a_folder_names_the_last_good_checkpoint(tmp_path, shell, suffix):
    def verdict(name, saved):
        (folder := tmp_path / name).mkdir()
        for step, tree in saved.items():
            save(folder / f"v2_step_{step}{suffix}", tree)
        (folder / "v2_step_120.orbax-checkpoint-tmp-0").mkdir()
        (folder / "log_7.txt").write_text("Not a checkpoint.")
        status, printed, _ = shell(folder, "--json")
        found, text = json.loads(printed), shell(folder)[1]
        assert found["checkpoint"].endswith(f"_100{suffix}") and found["text"] in text
        good = found["last_good_checkpoint"]
        assert (good or "None of these") in text.splitlines()[-1]
        return status, found, good and int(good.removesuffix(suffix).rpartition("_")[2])

    # The weights of step 60 were the first to give a NaN.
    status, found, good = verdict("stuck", history(60))
    assert (status, found["last_good_call"], good) == (1, 59, 40)
    first = found["findings"][0]
    assert (first["kind"], first["call"], first["groups"]) == ("nonfinite", 60, ["layers/1/bias"])
    assert verdict("hopeless", {x: history(0)[x] for x in (20, 100)})[::2] == (1, None)
    assert verdict("passed", {x: history(50, 51)[x] for x in (20, 100)})[::2] == (1, 100)
    assert verdict("healthy", {100: history()[100]})[::2] == (0, 100)

    # No call tells when a moment became infinite, so the older ones are searched.
    saved = dict(history())
    for step in (80, 100):
        nu = PARAMS | {"head": jnp.full(8, INF)}
        saved[step] = saved[step] | {"opt_state": optax.tree.set(saved[step]["opt_state"], nu=nu)}
    _, found, good = verdict("moments", saved)
    assert (found["suspects"], found["last_good_call"], good) == (["head"], None, 60)


def nnx_run(model, **options):
    optimizer = nnx.Optimizer(model, oc.stabilize(optax.adam(1e-3), **options), wrt=nnx.Param)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))
    grads["head"]["bias"][...] *= NAN
    nnx.jit(lambda *x: nnx.Optimizer.update(*x, value=1.0))(optimizer, model, grads)
    return optimizer


class Scanned(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.layers = nnx.vmap(lambda x: nnx.Linear(2, 2, rngs=nnx.Rngs(x)))(keys)
        self.head, self.norm = (
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
            nnx.BatchNorm(2, rngs=nnx.Rngs(0)),
        )


def test_nnx_with_a_manager_keeps_its_names(tmp_path):
    optimizer = nnx_run(model := Scanned(), brake=True, stacked="layers", accumulate=2)
    model.layers.kernel[...] *= NAN
    items = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    items = {key: ocp.args.StandardSave(x) for key, x in items.items()}
    with ocp.CheckpointManager(tmp_path / "123") as manager:
        manager.save(1, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"a": 1})))
    found = oc.report(tmp_path / "123")
    assert found == oc.report({"model": model, "optimizer": optimizer})
    assert found.suspects == ("layers/kernel", "head/bias")


@pytest.mark.slow
def test_nnx_keeps_a_steps_own_names_and_numbers_a_bare_monitors(tmp_path):
    monitor = oc.monitor({"z": "layers", "a": "head"})
    optimizer = nnx_run(model := Scanned(), monitor=monitor, name="mine")
    assert oc.report(save(tmp_path / "step", nnx.state(optimizer))) == oc.report(optimizer)
    assert oc.report(optimizer).suspects == ("a",)
    bare = nnx.Optimizer(model, monitor, wrt=nnx.Param)
    assert "lacks the groups' names" in str(oc.report(save(tmp_path / "bare", nnx.state(bare))))


def test_equinox(tmp_path, shell):
    model = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.is_array)
    state = oc.stabilize(optax.adam(1e-3)).init(model)
    broken = eqx.tree_at(lambda x: x.layers[1].bias, model, jnp.array([NAN, 0], jnp.bfloat16))
    tree = (broken, state, {"key": jax.random.key(0), "epoch": 3})
    (finding,) = oc.report(save(tmp_path / "saved", tree)).findings
    assert (finding.kind, finding.groups) == ("weights", ("layers/1/bias",))
    eqx.tree_serialise_leaves(tmp_path / "leaves.eqx", state)
    assert "bare arrays" in shell(tmp_path / "leaves.eqx")[2]


@pytest.mark.slow
def test_in_a_process_that_lacks_the_mesh_and_then_the_data(tmp_path):
    mesh = make_mesh("1d", AxisType.Explicit)
    head = place(f32(*[1] * 7, NAN), mesh, P("x"))
    state = jax.tree.map(lambda x: place(x, mesh, P()), history()[100]["opt_state"])
    path = save(tmp_path / "saved", {"params": {"head": head}, "opt_state": state})
    command = [sys.executable, "-m", "optaxclip", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "The weights hold a NaN or Inf in head." in done.stdout

    for file in path.glob("**/d/*"):
        file.write_bytes(b"")
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "is broken" in done.stderr


def test_orbaxs_large_arrays_are_read_one_at_a_time(tmp_path, monkeypatch):
    size = 2**20
    monkeypatch.setattr(formats, "_BATCH", size)
    params = {f"w{index}": np.ones(size // 4, "f4") for index in range(32)}
    params["w17"][-1] = INF
    path = save(tmp_path / "saved", {"params": params, "state": oc.monitor().init(params)})
    seen, held, look = [], [], formats.is_sound

    def spy(array):
        if isinstance(array, np.ndarray) and array.strides != (0,):  # No stand-in.
            seen.append(weakref.ref(array))
            held.append(sum(x().nbytes for x in seen if x() is not None))
        return look(array)

    monkeypatch.setattr(formats, "is_sound", spy)
    assert oc.report(path).suspects == ("w17",) and len(held) >= 32 and max(held) < 3 * size


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def test_what_cannot_be_read_gets_one_line(tmp_path, shell, monkeypatch):
    def refused(name, words):
        status, printed, error = shell(tmp_path / name)
        assert (status, printed, error.count("\n")) == (2, "", 1) and words in error

    refused("nowhere", "nowhere does not exist")
    refused("", "no finished checkpoint")
    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap()))
    refused("pickle", "is a pickle")
    (tmp_path / "empty").touch()
    refused("empty", "is empty")
    save(tmp_path / "tokens.msgpack", {"tokens": np.arange(3)})
    refused("tokens.msgpack", "no weights and no optimizer")
    assert "gs://bucket/run is not a local path" in shell("gs://bucket/run")[2]

    whole = save(tmp_path / "whole.msgpack", history()[20]).read_bytes()
    (tmp_path / "half").write_bytes(whole[: len(whole) // 2])
    refused("half", "broken or incomplete")
    shutil.copytree(save(tmp_path / "whole_data", history()[20]), tmp_path / "index")
    (tmp_path / "index/_METADATA").unlink()
    refused("index", "broken or incomplete")

    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    for name in ("whole_data", "whole.msgpack"):
        refused(name, ".[checkpoints]")


@pytest.mark.parametrize("box", [lambda x: x, lambda x: {"value": x}])
def test_spoiled_batch_statistics_rule_a_checkpoint_out(box, tmp_path, capsys):
    for step, saved in history(50, 51).items():
        statistics = {"norm": {"mean": box(jnp.full(2, NAN if step > 50 else 0)), "mask": f32(INF)}}
        save(tmp_path / f"{step}.msgpack", saved | {"batch_stats": statistics, "mean": NAN})
    assert main([str(tmp_path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [finding["kind"] for finding in found["findings"]] == ["weights", "nonfinite"]
    assert "statistics hold a NaN or Inf in batch_stats/norm/mean." in found["text"]
    assert found["last_good_checkpoint"] == str(tmp_path / "40.msgpack")


def test_the_batch_statistics_of_a_live_nnx_model():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, oc.stabilize(optax.adam(1e-3)), wrt=nnx.Param)
    assert not oc.report((model, optimizer)).findings
    model(jnp.full((3, 2), NAN))
    assert "batch statistics hold a NaN" in oc.report((model, optimizer)).findings[0]
