"""The benchmark's command works. Nothing here is timed."""

import jax
import pytest

import run as benchmark
import seeing
import trees
from helpers import norm64
from optaxclip._selfcheck.transformer import transformer_loss

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    benchmark.main(["--only", "10 stacked", "--rounds", "2", "--compiles", "1"])
    assert "| 10 stacked flows | subtree |" in capsys.readouterr().out


def test_the_whole_step_has_a_gradient_for_every_leaf():
    params = trees.fill(trees.transformer(width=8, depth=1), "float32")
    grads = jax.jit(jax.grad(transformer_loss), static_argnums=1)(params, 128)
    del grads["blocks_0"]["key"]["bias"]  # The softmax cancels it.
    assert all(norm64(leaf) > 0 for leaf in jax.tree.leaves(grads))


@pytest.mark.slow
def test_the_benchmark_of_the_monitor_runs(capsys, monkeypatch):
    monkeypatch.setattr(trees, "transformer", lambda: {"kernel": (4, 4)})
    seeing.main(["--rounds", "2", "--groups", "3"])
    printed = capsys.readouterr().out
    assert "| stabilize | monitor |" in printed and "| 3 | all | 18 |" in printed
