"""A short run of each example."""

import ast
import math
import re

import jax
import numpy as np
import pytest

from examples import flow, gan, language_model, resnet
from helpers import ROOT, close, random_like, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_imports_no_other_file_of_the_project(path):
    nodes = (
        x
        for x in ast.walk(ast.parse(path.read_text()))
        if isinstance(x, ast.Import | ast.ImportFrom)
    )
    modules = {getattr(x, "module", x.names[0].name).partition(".")[0] for x in nodes}
    own = {"examples", "studies", *(x.stem for x in ROOT.glob("examples/*.py"))}
    assert "optaxclip" in modules and not modules & own


def test_the_flows_log_determinant_is_its_jacobians():
    model, x = flow.Flow(3), random_like((1, 6))
    shapes = jax.tree.map(np.shape, model.init(jax.random.key(0), x))
    params = random_like(shapes, scale=0.3)
    jacobian = jax.jacobian(lambda row: model.apply(params, row[None])[0][0])(x[0])
    close(model.apply(params, x)[1][0], np.linalg.slogdet(jacobian)[1], atol=1e-5)


@pytest.mark.parametrize("clip", [x if x == "per-flow" else slow(x) for x in flow.CLIPPERS])
def test_flow(clip, tmp_path, capsys):
    picture = tmp_path / "flow.png"
    bits = flow.main(
        [*f"--clip {clip} --depth 4 --steps 60 --lr 0.01 --plot".split(), str(picture)]
    )
    assert bits < math.log2(flow.LEVELS)
    rate = "-" if clip == "value" else r"[\d.]+%"
    printed = capsys.readouterr().out
    assert len(re.findall(rf"flows_\d +[\d.]+ +{rate}", printed)) == 4
    assert "No findings." in printed
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_resnet(capsys):
    accuracy = resnet.main(["--depth", "2", "--steps", "80", "--seeds", "1", "--lr", "1"])
    assert accuracy["agc"][0] > 0.7 > accuracy["none"][0]
    assert "No findings." in capsys.readouterr().out


@pytest.fixture
def two_devices(monkeypatch):
    """Eight would repeat the optimizer's work eight times over."""
    monkeypatch.setattr(jax, "device_count", lambda: 2)


def trains(test):
    """Here running takes longer than compiling, so optimized code pays."""
    return pytest.mark.slow(pytest.mark.full_compiler(test))


@trains
def test_the_language_model_resumes(tmp_path, capsys, two_devices):
    argv = ["--methods", "zclip", "--steps", "80"]
    unbroken = language_model.main(argv)
    assert unbroken["zclip"][0] < 5
    # Of 79 good micro-batches, the last is alone in its window.
    printed = capsys.readouterr().out
    assert "40 steps, 1 skipped" in printed
    assert "At call 70, the gradient had its first NaN" in printed
    assert "At call 60, the gradient spiked" in printed
    argv += ["--checkpoints", str(tmp_path)]
    language_model.main([*argv, "--stop", "55"])
    close(language_model.main(argv), unbroken)
    assert "resuming after micro-batch 55" in capsys.readouterr().out


@trains
def test_qk_clip_holds_muons_logits(two_devices):
    found = language_model.main(["--methods", "muon", "qk-clip", "--steps", "200"])
    assert found["qk-clip"][1] < 1.2 * language_model.MAX_LOGIT < found["muon"][1]
    assert found["qk-clip"][0] < 4


@pytest.mark.slow
def test_gan(capsys):
    before, after = gan.main(["--steps", "300"])
    assert after < before
    printed = capsys.readouterr().out
    assert "generator/clip_rate/params/Dense_0" in printed and printed.count("No findings.") == 2


@trains
def test_the_language_model_is_healthy_on_clean_text(capsys, two_devices):
    language_model.main(["--methods", "zclip", "--steps", "80", "--clean"])
    assert "No findings." in capsys.readouterr().out
