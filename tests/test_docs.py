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
FURTHER = ("blow-up.md", "loops.md", "methods.md", "stabilize.md", "training-step.md")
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


@pytest.fixture
def training_step(capsys):
    return run_page(ROOT / "docs/training-step.md", capsys)


def test_the_recipes_for_lora_and_an_average(training_step):
    params = {"base": jnp.ones((8, 8)), "lora_a": jnp.ones((8, 1)), "lora_b": jnp.ones((1, 8))}
    tx = training_step["tx"]
    updates, state = tx.update(params, tx.init(params), params)
    assert oc.metrics(state)["clip/norm_before"] == 4 and not updates["base"].any()

    tx = oc.stabilize(optax.sgd(10.0), accumulate=2)
    params = average = jnp.array([60.0, 80.0])
    state = tx.init(params)
    for _ in range(3):
        updates, state = jax.jit(tx.update)(jnp.array([3.0, 4.0]), state, params)
        params = optax.apply_updates(params, updates)
        average = training_step["new_average"](average, params, state, decay=0.5)
    close(average, jnp.array([59.85, 79.8]))


@pytest.mark.slow
def test_fp8_scales_outlast_a_bad_batch(training_step):
    nn, x = training_step["nn"], jnp.full((1, 2), 3.0)
    layer = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)

    @jax.jit
    def step(variables, state, x):
        grads = jax.grad(lambda variables: 64 * layer.apply(variables, x).sum())(variables)
        return training_step["fp8_step"](variables, state, grads, loss_scale=64)

    variables = jax.jit(layer.init)(jax.random.key(0), x)
    state = training_step["fp8_tx"].init(variables)
    for batch in (x, jnp.nan * x):
        variables, state = step(variables, state, batch)
    (scales,) = variables[training_step["FP8"]].values()
    assert scales["input_amax_history"].max() == 3


@pytest.mark.slow
def test_clipping_examples_in_chunks(training_step):
    def loss(params, x):
        return jnp.sum(jnp.tanh(x @ params) ** 2)

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(820, 820), (1024, 820)]]
    jitted = jax.jit(training_step["clipped_mean"], static_argnums=(0, 3))
    whole, chunked = (
        jitted.lower(loss, *shapes, x).compile().memory_analysis() for x in (1024, 16)
    )
    assert whole.temp_size_in_bytes > 2700e6 and chunked.temp_size_in_bytes < 150e6
    params, batch = random_like((3, 3), 1), random_like((7, 3), 2)
    each = [clip64(jax.grad(loss)(params, x), 1.0) for x in batch]
    close(training_step["clipped_mean"](loss, params, batch, 4), sum(each) / 7)


def test_the_readmes_four_clippers_train_a_flow():
    exec(blocks(ROOT / "README.md")[0][1], made := {})
    params = {"flows_0": jnp.ones(2), "flows_1": jnp.ones(2)}
    for name in ("by_norm", "by_value", "each_flow", "agc"):
        updates, _ = jax.jit(made[name].update)(params, made[name].init(params), params)
        assert all((x < 0).all() for x in updates.values()), name


def test_the_first_run_survives_far_too_high_a_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opening = blocks(ROOT / "docs/index.md")[:2]
    assert opening == blocks(ROOT / "README.md")[1:3]
    exec(opening[0][1].replace("adamw(1e-2)", "adamw(10.0)"), run := {})
    assert run["loss"] < run["log"][0]["loss"] / 4
    assert "rate" in [finding.kind for finding in run["report"].findings]


def test_the_api_page_says_what_every_export_is_for():
    exports = list(oc.__all__)
    for module in ("plot", "flax", "keras"):
        exports += [f"{module}.{x}" for x in importlib.import_module(f"optaxclip.{module}").__all__]
    page = (ROOT / "docs/api.md").read_text()
    tables = "".join(re.findall(r"^\| Name \| For \|\n(.*?\n)\n", page, re.M | re.S))
    assert sorted(re.findall(r"^\| `(\S+)` \| \S+ .+ \|$", tables, re.M)) == sorted(exports)
    rendered = re.findall(r"^::: optaxclip\.(\S+)$", page, re.M)
    assert sorted(rendered) == sorted(x for x in exports if not x.isupper())


def test_the_command_and_tensorboard_show_what_the_manual_says(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = run_page(page := ROOT / "docs/blow-up.md", capsys)["records"]
    assert main(["checkpoints/"]) == 1
    ending = capsys.readouterr().out.splitlines(keepends=True)[-3:]
    assert textwrap.indent("".join(ending), "    ") in page.read_text()
    events = EventAccumulator(str(tmp_path / "runs/demo")).Reload()
    logged = [event.value for event in events.Scalars("clip/norm_before")]
    assert logged == [record["clip/norm_before"] for record in records] != []


def test_the_spectral_clip_bounds_whole_kernels_of_an_attention(capsys):
    page = run_page(ROOT / "docs/methods.md", capsys)
    attention, x = page["nn"].MultiHeadAttention(4), random_like((16, 256), 0)
    params = jax.jit(attention.init)(jax.random.key(1), x)
    grads = jax.jit(jax.grad(lambda params: jnp.sum(attention.apply(params, x) ** 2)))(params)
    updates, _ = jax.jit(page["spectral"].update)(grads, page["spectral"].init(params))
    kernels = [layer["kernel"].reshape(256, 256) for layer in updates["params"].values()]
    assert 0.0095 < max(jnp.linalg.norm(kernel, 2) for kernel in kernels) < 0.0101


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
