"""What `python -m optaxclip.selfcheck` prints, and its exit status. Nothing here is timed."""

import re
import subprocess
import sys
import types

import jax
import optax
import pytest

import optaxclip as oc
from helpers import NAN, ROOT
from optaxclip._selfcheck import command, speed, timing

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture
def two_checks(monkeypatch):
    chosen = [check for check in command.CHECKS if check.method in ("clip_by_value", "unscale")]
    monkeypatch.setattr(command, "CHECKS", chosen)


def call(capsys, *arguments):
    return command.main(list(arguments)), capsys.readouterr().out


def broken(*args, **options):
    raise RuntimeError("no kernel image")


@pytest.mark.usefixtures("two_checks")
def test_it_prints_the_device_each_check_and_the_verdict(capsys):
    status, text = call(capsys, "--only", "checks")
    assert status == 0 and text.startswith("Device: cpu") and f"JAX {jax.__version__}" in text
    assert re.search(r"^unscale, float16 +\d\.\de-0\d +1e-05  ok$", text, re.MULTILINE)
    assert re.search(r"\nOK on cpu, in \d+ s: all 2 checks passed.\n\Z", text) and "|" not in text


@pytest.mark.usefixtures("two_checks")
@pytest.mark.parametrize(
    ("planted", "shown"),
    [
        (lambda *args, **options: oc.clip(0.6), "3.3e-01 +1e-05  FAILED"),
        (lambda *args, **options: optax.scale(NAN), "inf +1e-05  FAILED"),
        (broken, "raised +1e-05  FAILED: RuntimeError"),
    ],
    ids=["a wrong result", "a NaN", "an exception"],
)
def test_a_fault_fails_its_check_and_the_rest_still_run(capsys, monkeypatch, planted, shown):
    monkeypatch.setattr(oc, "clip_by_value", planted)
    status, text = call(capsys, "--only", "checks")
    assert status == 1 and re.search(rf"\nclip_by_value +{shown}\nunscale.* ok\n", text)
    assert re.search(r"\nFAILED on cpu, .*: 1 of 2 checks failed.\n\Z", text)


def test_a_check_that_needs_more_devices_is_not_counted_as_passed(capsys, monkeypatch):
    (check,) = (x for x in command.CHECKS if x.method == "clip")
    monkeypatch.setattr(command, "CHECKS", [check, check._replace(run=broken, devices=999)])
    status, text = call(capsys, "--only", "checks")
    assert status == 0 and "Not run: 1 " in text and "all 1 checks passed" in text


@pytest.mark.usefixtures("two_checks")
def test_a_timed_step_that_raises_is_a_failure_unless_memory_ran_out(capsys, monkeypatch):
    def too_large(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(speed, "Runner", too_large)
    status, text = call(capsys, "--tiny")
    assert status == 0 and text.endswith("passed; the speed table is incomplete.\n")
    monkeypatch.setattr(speed, "Runner", broken)
    status, text = call(capsys, "--tiny")
    assert status == 1 and re.search(r"FAILED on cpu, .*; a timed step raised \w+\.\n\Z", text)


def test_it_leaves_out_what_it_has_no_time_for(capsys, monkeypatch):
    monkeypatch.setattr(command, "_SECONDS", -1)
    status, text = call(capsys, "--only", "speed", "--tiny")
    assert status == 0 and text.count("No time was left") == 3 and "incomplete" in text


@pytest.mark.slow
def test_the_table_has_the_manuals_columns_and_every_row(capsys, monkeypatch):
    monkeypatch.setattr(speed, "ROUNDS", 3)
    status, text = call(capsys, "--only", "speed", "--tiny")
    header, _, *rows = (line for line in text.splitlines() if line.startswith("|"))
    assert status == 0 and header in (ROOT / "docs/evidence.md").read_text()
    shape = r"\| (.+?) \| (.+?) \| N \| N ±N \| N \| N \| N / N \|".replace("N", r"[\d.]+")
    assert [re.fullmatch(shape, row).groups() for row in rows] == [
        (step, ours)
        for step in ("optimizer alone", "whole step, 128 tokens", "whole step, 1024 tokens")
        for ours in ("global clip", "`with_clipping`", "`stabilize`")
    ]
    assert "Rounds: 3, 3, 3." in text and text.endswith("the speed table is complete.\n")


@pytest.mark.slow
def test_a_backend_may_not_tell_its_memory(capsys, monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda self: None)
    monkeypatch.setattr(speed, "SCENARIOS", speed.SCENARIOS[:1])
    monkeypatch.setattr(speed, "ROUNDS", 1)
    assert speed.print_table({"kernel": (4, 4)})
    assert capsys.readouterr().out.count("| ? / ? |") == 3


@pytest.fixture
def runner(monkeypatch):
    """Makes contenders that advance a false clock, by so much for each step and for the wait."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    return lambda step, wait=0: lambda count: setattr(clock, "now", clock.now + count * step + wait)


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 3), (31, 8), (1000, 40)])
def test_the_rounds_are_bounded_by_time(runner, seconds, rounds):
    times = timing.race({"a": runner(1), "b": runner(2)}, 40, seconds=seconds)
    assert times == {"a": [1] * rounds, "b": [2] * rounds}


def test_short_steps_run_ahead_so_that_the_wait_hardly_counts(runner):
    contenders = {"a": runner(0.001, wait=0.001)}
    assert timing.race(contenders, 1)["a"] == pytest.approx([0.002])
    assert timing.race(contenders, 1, run_ahead=0.1)["a"] == pytest.approx([0.001], rel=0.03)


def test_it_is_a_command_that_the_package_does_not_import():
    code = (
        "import runpy, sys, jax, optaxclip\n"
        "assert not [name for name in sys.modules if 'selfcheck' in name]\n"
        "from optaxclip._selfcheck import command\n"
        "command.CHECKS[:] = [command.CHECKS[0]._replace(run=lambda: (1.0, 2.0))]\n"
        "runpy.run_module('optaxclip.selfcheck', run_name='__main__')\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "--only", "checks"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 1 and done.stdout.endswith("1 of 1 checks failed.\n"), done
