"""XLA's program for an H100. It is compiled, not run."""

import jax
import pytest

import h100

pytestmark = [
    pytest.mark.h100,
    pytest.mark.full_compiler,
    pytest.mark.usefixtures("standard_promotion"),
]


@pytest.mark.parametrize("step", h100.STEPS)
@pytest.mark.parametrize("devices", [1, 8])
def test_branches_rounds_and_scratch(step, devices):
    ours = h100.program(h100.STEPS[step][0], h100.TREES["8 matrices, 24M"], devices)
    assert ours.kernels > 8
    assert ours.branches == ours.gathers == 0
    assert ours.all_reduces == (devices > 1)
    assert ours.scratch < 2e6


@pytest.mark.parametrize("devices", [1, 8])
def test_no_terms_are_stored_for_awkward_shapes(devices):
    shapes = {"embed": (50_264, 768), "down": (2048, 512), "conv": (8, 3, 256, 256), "bias": (7,)}
    for ours, _ in h100.STEPS.values():
        assert h100.program(ours, shapes, devices).scratch < 4e6  # The least matrix takes more.


def test_the_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setattr(h100, "TREES", {"tiny": {"kernel": (256, 128)}})
    monkeypatch.setattr(h100, "STEPS", {"global clip": h100.STEPS["global clip"]})
    h100.main([])
    printed = capsys.readouterr().out
    assert f"compiled, not run. JAX {jax.__version__}" in printed
    assert "| tiny | 8 | global clip |" in printed
