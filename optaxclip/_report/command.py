"""The report in a shell, with the checkpoint to go on from."""

import argparse
import json
import sys

from optaxclip._report.checkpoints.choice import Choice
from optaxclip._report.report import of_choice
from optaxclip._report.text import printable, say


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m optaxclip",
        description="Says what went wrong in a run, when and where, from its checkpoints alone.",
        epilog="It exits with 0 for no findings, 1 for some, and 2 if it could read no checkpoint.",
    )
    parser.add_argument(
        "path", help="an Orbax checkpoint, a file of Flax's bytes, or a folder of these"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)

    # Python's own status for an exception is 1, which would pass for a finding.
    try:
        report = of_choice(choice := Choice(args.path))
    except Exception as error:
        print("optaxclip:", *map(printable, str(error).split()), file=sys.stderr)
        return 2

    whole = {
        "checkpoint": choice.latest.path,
        "findings": [vars(finding) | {"text": finding} for finding in report.findings],
        "suspects": report.suspects,
        "last_good_call": report.last_good_call,
        "last_good_checkpoint": report.last_good_checkpoint,
        "passed_over": {str(path): reason for path, reason in choice.passed_over.items()},
        "text": report,
    }
    say(json.dumps(whole, indent=2, default=str) if args.json else str(report))
    return int(bool(report.findings))
