"""Scores `report` on planted faults and healthy runs, and tries its advice.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import pathlib
from collections.abc import Callable
from typing import Any

import optaxclip as oc
from studies import advice, false_alarms, faults, resuming, sweep
from studies.faults import DEFAULT, FAULTS, LIMITED, MODELS

SEEDS = 3
HELD_OUT = {"denoiser", "flow", *false_alarms.HELD_OUT}  # The rules were set on the others.


def verdict(problem: str, step: str, fault: str | None, seed: int) -> dict:
    """A healthy run is asked at each checkpoint, and one with a fault at the last."""
    if healthy := false_alarms.PROBLEMS.get(problem):
        return false_alarms.verdict(false_alarms.trainer(problem)(seed), healthy.true)
    train, plant = faults.trainer(problem, step), faults.plant_of(fault, seed)
    run, twin = train(seed, plant), train(seed, faults.Plant())
    if fault is None:
        return false_alarms.verdict(run.checkpoints)
    report = oc.report(run.checkpoints[-1])
    return {
        "found": [x.kind for x in report.findings],
        "right": named_rightly(report, FAULTS[fault], plant),
        "lost": not run.held_out <= (twin.held_out + twin.untrained) / 2,
        "resumed": resuming.follow(problem, step, fault, seed),
    }


def named_rightly(report: oc.Report, fault: faults.Fault, plant: faults.Plant) -> int:
    """How many of the first finding's kind, layer and call are right, counted in that order."""
    kinds = fault.kinds.split()
    if [x.kind for x in report.findings[: len(kinds)]] != kinds:
        return 0
    call, groups = report.findings[0].call, report.findings[0].groups
    named = {True: f"layers/{plant.layer}/" in "".join(groups[:1]), False: not groups, None: True}
    if not named[fault.in_layer]:
        return 1
    return 2 + (fault.slack is None or (call is not None and abs(call - plant.call) <= fault.slack))


def run(**job: Any) -> dict:
    return advice.TRIALS[job["advice"]](job["problem"]) if "advice" in job else verdict(**job)


def jobs() -> list[list[dict]]:
    def batch(problem: str, step: str, planted: list) -> list[dict]:
        own = {"problem": problem, "step": step}
        return [own | {"fault": x, "seed": seed} for x in planted for seed in range(SEEDS)]

    names = list(FAULTS)
    by_step = {DEFAULT: names[:-2], LIMITED: names[-2:]}
    planted = [batch(x, step, [None, *own]) for x in MODELS for step, own in by_step.items()]
    healthy = [batch(x, DEFAULT, [None]) for x in false_alarms.PROBLEMS]
    return planted + advice.jobs() + healthy


def tables(rows: list[dict]) -> list[str]:
    def share(chosen: list[dict], holds: Callable[[dict], bool]) -> str:
        return f"{sum(map(holds, chosen))} of {len(chosen)}"

    def column(held_out: bool) -> dict[str, str]:
        own = [x for x in rows if "fault" in x and (x["problem"] in HELD_OUT) == held_out]
        planted, healthy = ([x for x in own if bool(x["fault"]) is y] for y in (True, False))
        default = [x for x in planted if x["step"] == DEFAULT]
        resumed = {
            f"Resumed safely, if the loop {loop}": [
                x["resumed"][loop] for x in planted if loop in x["resumed"]
            ]
            for loop in resuming.LOOPS
        }
        return {
            "Right kind, under `stabilize`": share(default, lambda x: x["right"] >= 1),
            "and layer, and call": share(default, lambda x: x["right"] == 3),
            "The same, with a limit and rewind": share(
                [x for x in planted if x not in default], lambda x: x["right"] == 3
            ),
            "Lost, with no finding": share(
                [x for x in planted if x["lost"]], lambda x: not x["found"]
            ),
            **{title: share(outcomes, resuming.is_safe) for title, outcomes in resumed.items()},
            "Healthy, and told to go back": share(healthy, lambda x: x["sent_back"]),
            "Healthy, with an untrue finding": share(healthy, lambda x: bool(x["untrue"])),
        }

    chosen_on, held_out = column(False), column(True)
    scores = sweep.table(
        ["", "Chosen on", "Held out"], ([x, chosen_on[x], held_out[x]] for x in chosen_on)
    )
    return [scores, *advice.tables([row for row in rows if "advice" in row])]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/diagnosis.jsonl")
    args = parser.parse_args(argv)
    print(*tables(sweep.complete(args.results, jobs(), run)), sep="\n\n")


if __name__ == "__main__":
    main()
