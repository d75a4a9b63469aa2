"""The benchmark's command works. Nothing here is timed."""

import pytest

import run as benchmark

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_the_benchmark_runs(capsys):
    benchmark.main(["--only", "10 stacked", "--rounds", "2", "--compiles", "1"])
    assert "| 10 stacked flows | subtree |" in capsys.readouterr().out
