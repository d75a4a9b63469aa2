"""Scores `report` on planted faults and healthy runs, and tries its advice.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax

import optaxclip as oc
from studies import advice, faults, healthy_tasks, rewinding, study, sweep, tasks
from studies.faults import DEFAULT, FAULTS, LIMITED, MODELS

SEEDS = 3
HEALTHY = {
    **{x: (*healthy_tasks.PROBLEMS[x], rate) for x, rate in rewinding.tuned_rates().items()},
    "eight schools": (healthy_tasks.eight_schools, "AdamW", 0.03),
    **{
        f"{name} ({optimizer})": (
            study.TASKS[name].make,
            optimizer,
            study.TASKS[name].tuned[optimizer],
        )
        for name, optimizer in [
            *(("flow", "SGD"), ("cart-pole", "AdamW"), ("small ResNet", "AdamW")),
            *(("recurrent", "Muon"), ("transformer", "SGD"), ("flow from 0", "AdamW")),
        ]
    },
}
# The thresholds were set on the other models and problems.
HELD_OUT = {"denoiser", "flow", "rare counts", "skewed noise", "Muon", "rare rows"}
HELD_OUT |= {"small ResNet (AdamW)", "recurrent (Muon)", "transformer (SGD)", "flow from 0 (AdamW)"}


@functools.lru_cache(maxsize=1)
def healthy_trainer(problem: str, step: str) -> Callable[[int], list[dict]]:
    make, optimizer, rate = HEALTHY[problem]
    task = make()
    tx = faults.STEP_OF[step](
        tasks.optimizer(optimizer, rate, task.steps), None, stacked=task.stacked
    )

    @jax.jit
    def train(seed: jax.Array) -> list[dict]:
        params, keys = tasks.start(task, seed)
        return faults.checkpoints(tasks.make_step(task, tx), (params, tx.init(params)), keys)

    return train


@functools.cache
def halfway(model: str, step: str, seed: int) -> float:
    """The held-out loss at which half of a healthy run's gain is lost."""
    twin = faults.trainer(model, step)(seed, faults.Plant())
    return float(twin.held_out + twin.untrained) / 2


def train(problem: str, step: str, fault: str | None, seed: int) -> tuple[list[dict], bool]:
    """One run's checkpoints, and whether it is lost."""
    if problem in HEALTHY:
        return healthy_trainer(problem, step)(seed), False
    run = faults.trainer(problem, step)(seed, faults.plant_of(fault, seed))
    return run.checkpoints, not run.held_out <= halfway(problem, step, seed)


def verdict(problem: str, step: str, fault: str | None, seed: int) -> dict:
    """A healthy run is asked at each checkpoint, and one with a fault at the last."""
    saved, lost = train(problem, step, fault, seed)
    if fault is None:
        return {"found": sorted({x.kind for one in saved for x in oc.report(one).findings})}
    report = oc.report(saved[-1])
    return {
        "found": [x.kind for x in report.findings],
        "right": named_rightly(report, FAULTS[fault], faults.plant_of(fault, seed)),
        "lost": lost,
        "last_good_call": report.last_good_call,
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
    healthy = [batch(x, DEFAULT, [None]) for x in HEALTHY]
    return planted + advice.jobs() + healthy


def tables(rows: list[dict]) -> list[str]:
    def share(chosen: list[dict], holds: Callable[[dict], bool]) -> str:
        return f"{sum(map(holds, chosen))} of {len(chosen)}"

    def column(held_out: bool) -> list[str]:
        own = [x for x in runs if (x["problem"] in HELD_OUT) == held_out]
        planted, healthy = ([x for x in own if bool(x["fault"]) is y] for y in (True, False))
        lost = [x for x in planted if x["lost"]]
        return [
            *(share(planted, lambda x, n=n: x["right"] >= n) for n in (1, 2, 3)),
            share(lost, lambda x: not x["found"]),
            share(lost, is_late),
            share(healthy, lambda x: bool(x["found"])),
        ]

    runs = [row for row in rows if "fault" in row]
    titles = ["Right kind", "and layer", "and call", "Lost, with no finding"]
    titles += ["Lost, and the last good call is too late", "Healthy, with a finding"]
    header = ["", "Chosen on", "Held out"]
    columns = [column(held_out) for held_out in (False, True)]
    trials = [row for row in rows if "advice" in row]
    return [sweep.table(header, zip(titles, *columns, strict=True)), *advice.tables(trials)]


def is_late(row: dict) -> bool:
    call = row["last_good_call"]
    return call is not None and call >= faults.plant_of(row["fault"], row["seed"]).call


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/diagnosis.jsonl")
    args = parser.parse_args(argv)
    print(*tables(sweep.complete(args.results, jobs(), run)), sep="\n\n")


if __name__ == "__main__":
    main()
