"""The self-check in a shell."""

import argparse
import importlib.metadata
import os
import platform
import time
import traceback

import jax
import numpy as np
import optax

import optaxclip as oc
from optaxclip._report.text import say
from optaxclip._selfcheck import speed
from optaxclip._selfcheck.checks import arrays, norms, rules, sharded, steps
from optaxclip._selfcheck.compare import Check, error
from optaxclip._selfcheck.transformer import transformer

CHECKS = [*norms.CHECKS, *arrays.CHECKS, *rules.CHECKS, *steps.CHECKS, *sharded.CHECKS]
_SECONDS = 510  # The speed table cuts itself short by then, but for its last three rounds.


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m optaxclip.selfcheck",
        description="On JAX's default device, checks each method and the step against float64 "
        "references, and times them beside Optax. It takes under ten minutes.",
        epilog="It exits with 1 if a check fails or a timed step raises. To be slow is no failure.",
    )
    parser.add_argument("--only", choices=["checks", "speed"], help="run just this part")
    parser.add_argument("--tiny", action="store_true", help="time a toy model, as a dry run")
    args = parser.parse_args(argv)

    start, passed, verdict = time.perf_counter(), True, []
    _print_machine()
    if args.only != "speed":
        passed, summary = _run_checks()
        verdict.append(summary)
    if args.only != "checks":
        ran, summary = _run_speed(args.tiny, start + _SECONDS)
        passed, verdict = passed and ran, [*verdict, summary]
    where = f"on {jax.devices()[0].device_kind}, in {time.perf_counter() - start:.0f} s"
    say(f"{'OK' if passed else 'FAILED'} {where}: {'; '.join(verdict)}.")
    return int(not passed)


def _print_machine() -> None:
    host = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    kind, count = jax.devices()[0].device_kind, jax.local_device_count()
    say(f"Device: {kind} ({jax.default_backend()}), one of {count}. Host: {host}.")
    say(
        f"optaxclip {oc.__version__}, JAX {jax.__version__}, "
        f"jaxlib {importlib.metadata.version('jaxlib')}, Optax {optax.__version__}, "
        f"NumPy {np.__version__}, Python {platform.python_version()}.\n"
    )


def _line(name: str, found: str, tolerance: str, outcome: str) -> None:
    say(f"{name:<46} {found:>8} {tolerance:>9}  {outcome}".rstrip())


def _run_checks() -> tuple[bool, str]:
    """Whether all passed, and that in words."""
    possible = [check for check in CHECKS if check.devices <= jax.local_device_count()]
    _line("Check against float64", "Error", "Tolerance", "")
    failed = sum(not _passes(check) for check in possible)
    if left_out := len(CHECKS) - len(possible):
        say(f"Not run: {left_out} checks that need several devices.")
    say("")
    if failed:
        return False, f"{failed} of {len(possible)} checks failed"
    return True, f"all {len(possible)} checks passed"


def _passes(check: Check) -> bool:
    try:
        found = error(*check.run())
    except Exception as raised:
        traceback.print_exc()
        _line(check.name, "raised", f"{check.tolerance:.0e}", f"FAILED: {type(raised).__name__}")
        return False
    passed = found <= check.tolerance
    _line(check.name, f"{found:.1e}", f"{check.tolerance:.0e}", "ok" if passed else "FAILED")
    return passed


def _run_speed(tiny: bool, deadline: float) -> tuple[bool, str]:
    """Whether nothing went wrong, and that in words. Too little free memory is no fault of ours."""
    try:
        is_whole = speed.print_table(transformer(16, 1) if tiny else transformer(), deadline)
    except Exception as raised:
        traceback.print_exc()
        if "RESOURCE_EXHAUSTED" not in str(raised):
            return False, f"a timed step raised {type(raised).__name__}"
        is_whole = False
    say("")
    return True, f"the speed table is {'complete' if is_whole else 'incomplete'}"
