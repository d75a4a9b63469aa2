"""Runs every code block of the README and the manual, and every docstring example."""

import doctest
import importlib
import pkgutil
import re
import textwrap

import jax
import jax.numpy as jnp
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import optaxclip as oc
from helpers import ROOT, clip64, close, random_like
from optaxclip._report.command import main

pytestmark = pytest.mark.usefixtures("standard_promotion")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Their own tests run them, and go on from there.
FURTHER = ("blow-up.md", "loops.md", "stabilize.md", "training-step.md")
DOCTESTS = [
    test
    for module in pkgutil.walk_packages(oc.__path__, "optaxclip.")
    for test in doctest.DocTestFinder().find(
        importlib.import_module(module.name),
        globs={"jax": jax, "jnp": jnp, "optax": optax, "oc": oc},
    )
    if test.examples
]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, capsys):
    """A `text` block is what the code before it prints. `.ci/run` runs the README's commands."""
    namespace = {}
    for language, code in blocks(page):
        if language == "python":
            capsys.readouterr()
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "text":
            assert capsys.readouterr().out == code
        else:
            assert page.name == "README.md" and code.startswith("python3 -m venv")
    return namespace


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name not in FURTHER],
    ids=lambda page: page.name,
)
def test_page(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, capsys)


@pytest.mark.slow
def test_the_training_step_and_its_chunks(capsys):
    page = run_page(ROOT / "docs/training-step.md", capsys)

    def loss(params, x):
        return jnp.sum(jnp.tanh(x @ params) ** 2)

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(820, 820), (1024, 820)]]
    jitted = jax.jit(page["clipped_mean"], static_argnums=(0, 3))
    whole, chunked = (
        jitted.lower(loss, *shapes, x).compile().memory_analysis() for x in (1024, 16)
    )
    assert whole.temp_size_in_bytes > 2700e6 and chunked.temp_size_in_bytes < 150e6
    params, batch = random_like((3, 3), 1), random_like((7, 3), 2)
    each = [clip64(jax.grad(loss)(params, x), 1.0) for x in batch]
    close(page["clipped_mean"](loss, params, batch, 4), sum(each) / 7)


def test_the_first_run_survives_far_too_high_a_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opening = blocks(ROOT / "docs/index.md")[:2]
    assert opening == blocks(ROOT / "README.md")[:2]
    exec(opening[0][1].replace("adamw(1e-2)", "adamw(10.0)"), run := {})
    assert run["loss"] < run["log"][0]["loss"] / 4
    assert "rate" in [finding.kind for finding in run["report"].findings]


def test_the_api_page_has_every_export():
    page = (ROOT / "docs/api.md").read_text()
    shown = re.findall(r"^::: optaxclip\.(\S+)$", page, re.M) + re.findall(r"`oc\.([A-Z]+)`", page)
    assert sorted(shown) == sorted([*oc.__all__, "plot.history"])


def test_the_command_and_tensorboard_show_what_the_manual_says(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page := ROOT / "docs/blow-up.md", capsys)
    assert main(["checkpoints/"]) == 1
    assert textwrap.indent(capsys.readouterr().out, "    ") in page.read_text()
    events = EventAccumulator(str(tmp_path / "runs/demo")).Reload()
    assert [event.value for event in events.Scalars("clip/norm_before/flows_0")][:2] == [5, 10]


def test_rewinding_to_a_checkpoint(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit = run_page(ROOT / "docs/stabilize.md", capsys)["fit"]
    # The eleventh step leaves the domain, so the newest checkpoint is itself bad.
    run = fit(jnp.ones(()), [1.0] * 22, "at_the_edge", every=11)
    close(run["params"], 0.95)
    assert oc.metrics(run["state"])["skip/steps"] == 1
    with pytest.raises(RuntimeError, match="stuck at any pace"):
        fit(jnp.ones(()), ([1.0] * 2 + [jnp.nan] * 11) * 12, "hopeless")


@pytest.mark.slow
def test_other_peoples_loops(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    run_page(ROOT / "docs/loops.md", capsys)


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    assert doctest.DocTestRunner().run(test).failed == 0


def test_every_public_function_has_an_example():
    functions = {name for name in oc.__all__ if name.islower()}
    assert functions <= {test.name.rpartition(".")[2] for test in DOCTESTS}
