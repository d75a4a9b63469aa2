"""Asks whether each default harms a run that needs no protection, for results/healthy.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable

import numpy as np

from studies import sweep
from studies.healthy_tasks import NOISY, ODD, PROBLEMS
from studies.trials import BARE, CLIPPERS, STEPS, findings, runner, scores

RATES = [float(f"{base}e{power}") for power in range(-4, 2) for base in (1, 3)]
EVERY = PROBLEMS | ODD


@functools.cache
def on_problem(problem: str, method: str) -> Callable:
    return runner(*EVERY[problem], method)


@functools.cache
def errors(problem: str, method: str, rate: float) -> np.ndarray:
    return scores(on_problem(problem, method), 24 if problem in NOISY else 6, rate)


def tuned_rate(problem: str) -> float:
    """The bare optimizer's best. Of equally good rates, the middle one."""
    if "GRPO" in problem:  # A bandit's best rate makes it greedy at once, which tests nothing.
        return 0.01
    means = np.nan_to_num([errors(problem, BARE, rate).mean() for rate in RATES], nan=np.inf)
    best = np.flatnonzero(means == means.min())
    return RATES[best[len(best) // 2]]


def harm(problem: str, method: str, rate: float) -> float:
    """The method's mean error over the bare optimizer's."""
    return sweep.short(errors(problem, method, rate).mean() / errors(problem, BARE, rate).mean())


def run(method: str, problem: str) -> dict:
    rate = tuned_rate(problem)
    row = {"rate": rate, "ratio": harm(problem, method, rate)}
    if method == "stabilize":
        bare = errors(problem, BARE, rate)
        row["spread"] = sweep.short(bare.max() / bare.mean())
        row["found"] = findings(on_problem(problem, method), 0, rate)
    return row


def tables(rows: list[dict]) -> list[str]:
    found = {(row["problem"], row["method"]): row for row in rows}

    def ratios(problem: str, methods: dict) -> list[str]:
        def shown(x: float) -> str:
            text = f"{x:.2f}" if x < 10 else f"{x:.0f}" if x < 1e4 else f"{x:.0e}"
            return f"**{text}**" if x > 1.25 else text

        return [shown(found[problem, method]["ratio"]) for method in methods]

    def of_step(problem: str) -> list[str]:
        row = found[problem, "stabilize"]
        optimizer, spread = f"{EVERY[problem][1]}, {row['rate']:g}", f"{row['spread']:.2f}"
        return [problem, optimizer, *ratios(problem, STEPS), spread, ", ".join(row["found"])]

    header = ["Problem", "Optimizer", *STEPS, "Worst bare seed", "The report"]
    return [
        sweep.table(header, map(of_step, EVERY)),
        sweep.table(["Problem", *CLIPPERS], ([x, *ratios(x, CLIPPERS)] for x in PROBLEMS)),
    ]


def saved() -> dict[str, dict]:
    """By problem, the saved row of `stabilize`. Its rate is the bare optimizer's best."""
    rows = sweep.load(pathlib.Path(__file__).parent / "results/healthy.jsonl")
    return {row["problem"]: row for row in rows if row["method"] == "stabilize"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/healthy.jsonl")
    args = parser.parse_args(argv)
    batches = [
        [
            {"method": x, "problem": problem}
            for x in STEPS | (CLIPPERS if problem in PROBLEMS else {})
        ]
        for problem in EVERY
    ]
    print(*tables(sweep.complete(args.results, batches, run)), sep="\n\n")


if __name__ == "__main__":
    main()
