"""The report in a shell, with the checkpoint to go back to."""

import argparse
import contextlib
import json
import pathlib
import sys

from optaxclip._report import checkpoints
from optaxclip._report.findings.note import Harm
from optaxclip._report.report import Case


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m optaxclip",
        description="Says what went wrong in a run, when and where, from a checkpoint alone.",
        epilog="It exits with 0 for no findings, 1 for some, and 2 if it could not read a state.",
    )
    parser.add_argument(
        "path",
        type=pathlib.Path,
        help="an Orbax checkpoint, a file of Flax's bytes, or a folder of these",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)

    # Python's own status for an exception is 1, which would pass for a finding.
    try:
        paths = checkpoints.find(args.path)
        case = Case.at(paths[0])
        report, good = case.report(), _last_good(case, paths)
    except Exception as error:
        print("optaxclip:", *str(error).split(), file=sys.stderr)
        return 2

    if args.json:
        findings = [vars(finding) | {"text": finding} for finding in report.findings]
        whole = {
            "checkpoint": str(paths[0]),
            "findings": findings,
            "suspects": report.suspects,
            "last_good_call": report.last_good_call,
            "last_good_checkpoint": good and str(good),
            "text": str(report),
        }
        print(json.dumps(whole, indent=2))
    elif paths == [args.path]:
        print(report)
    else:
        print(f"{paths[0]} is the latest checkpoint.", report, _verdict(case, good), sep="\n\n")
    return int(bool(report.findings))


def _last_good(latest: Case, paths: list[pathlib.Path]) -> pathlib.Path | None:
    """The latest that is free of the gravest trouble, and whose weights a good call has used."""
    if latest.harm is None or latest.harm is Harm.PASSED:
        return paths[0]

    def is_good(case: Case) -> bool:
        in_time = latest.last_good_call is None or case.calls <= latest.last_good_call
        return in_time and (case.harm is None or case.harm > (latest.harm or Harm.LOST))

    for path in paths[1:]:
        with contextlib.suppress(ValueError):  # One that cannot be read is no good either.
            if is_good(Case.at(path, arrays=False)) and is_good(Case.at(path)):
                return path
    return None


def _verdict(latest: Case, good: pathlib.Path | None) -> str:
    if good is None:
        return "None of these checkpoints is from before the trouble."
    why = "The run came through that, so the" if latest.harm is Harm.PASSED else "The"
    return f"{why} last good checkpoint is {good}."
