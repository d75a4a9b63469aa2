"""Asks whether a clip that lets a signal in still stops corrupt batches, for results/corrupt.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

from studies import rare_tasks, shifting_tasks, sweep, tasks
from studies.trials import BARE, findings, runner, scores


class Fault(NamedTuple):
    make: Callable[..., tasks.Task]
    optimizer: str
    rate: float
    seeds: int
    cases: dict[str, tuple]  # The arguments of `make`.
    methods: tuple[str, ...] = (BARE, "a count of 4", "stabilize", "no loss")


CODES = {
    **{
        f"{share:.0%}, mean {mean:g}, noise {noise:g}": (share, mean, noise, 0)
        for share in (0.01, 0.03)
        for mean, noise in ((0.0, 1.0), (5.0, 1.0), (50.0, 1.0), (5.0, 0.1), (5.0, 0.01))
    },
    "every 33rd, mean 5, noise 1": (0.0, 5.0, 1.0, 33),
    "every 300th, mean 5, noise 1": (0.0, 5.0, 1.0, 300),
    "every 50th, mean 50, noise 10": (0.0, 50.0, 10.0, 50),
}
FAULTS = {
    "Codes, AdamW": Fault(rare_tasks.coded, "AdamW, long warm-up", 0.3, 12, CODES),
    "Codes, SGD": Fault(rare_tasks.coded, "SGD", 0.003, 12, CODES),
    "In turn": Fault(
        rare_tasks.recurring,
        *("AdamW", 0.03, 12),
        {
            "every 20th weighs 100": (20, 100.0, 0.0),
            "every 20th is off by 30": (20, 1.0, 30.0),
            "every 20th is off by 150": (20, 1.0, 150.0),
            "every 300th is off by 150": (300, 1.0, 150.0),
        },
    ),
    "Random targets": Fault(
        functools.partial(tasks.transformer, 0.03),
        *("AdamW", 0.01, 3),
        {f"3%, weight {x:g}": (x,) for x in (5.0, 50.0, 300.0)},
        (BARE, "a count of 4", "stabilize"),
    ),
    "A stretch": Fault(
        shifting_tasks.corrupt_stretch,
        *("Adam", 1.0, 6),
        {"none": (0,), "20 batches": (20,)},
        (BARE, "stabilize", "typical_loss"),
    ),
}


def run(fault: str, method: str) -> dict:
    """By case: each seed's score, and what the report says of the worst."""
    make, optimizer, rate, seeds, cases, _ = FAULTS[fault]
    train = runner(make, optimizer, method)
    by_case = {case: scores(train, seeds, rate, *given) for case, given in cases.items()}
    row = {"scores": {case: [sweep.short(x, 4) for x in each] for case, each in by_case.items()}}
    if method in ("stabilize", "no loss"):
        worst = {case: int(each.argmax()) for case, each in by_case.items()}
        row["found"] = {case: findings(train, worst[case], rate, *cases[case]) for case in cases}
    return row


def tables(rows: list[dict]) -> list[str]:
    found = {(row["fault"], row["method"]): row for row in rows}

    def table(name: str, fault: Fault) -> str:
        def of_case(case: str) -> list[str]:
            own = [found[name, method] for method in fault.methods]
            said = "; ".join(", ".join(x["found"][case]) or "nothing" for x in own if "found" in x)
            return [case, *(f"{max(x['scores'][case]):g}" for x in own), said]

        return sweep.table([name, *fault.methods, "The report"], map(of_case, fault.cases))

    return [table(*each) for each in FAULTS.items()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/corrupt.jsonl")
    args = parser.parse_args(argv)
    batches = [[{"fault": x, "method": y}] for x, fault in FAULTS.items() for y in fault.methods]
    print(*tables(sweep.complete(args.results, batches, run)), sep="\n\n")


if __name__ == "__main__":
    main()
