"""Runs every code block of the README and the manual, and every docstring example."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import optaxclip as oc
from helpers import slow

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.name == "loops.md" else page for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_page(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, capsys)


def test_tensorboard_reads_what_the_recipe_writes(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/metrics.md", capsys)
    events = EventAccumulator(str(tmp_path / "runs/demo")).Reload()
    assert [event.value for event in events.Scalars("clip/norm_before/flows_0")][:2] == [5, 10]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    assert doctest.DocTestRunner().run(test).failed == 0


def test_every_public_function_has_an_example():
    functions = {name for name in oc.__all__ if name.islower()}
    assert functions <= {test.name.rpartition(".")[2] for test in DOCTESTS}
