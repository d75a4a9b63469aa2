"""Asks whether each default harms a run that needs no protection, for results/healthy.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable

import jax
import numpy as np
import optax

import optaxclip as oc
from studies import sweep, tasks
from studies.healthy_tasks import PROBLEMS, RARE

BARE, SEEDS = "bare", 6
RATES = [float(f"{base}e{power}") for power in range(-4, 2) for base in (1, 3)]
SHARES = [0.05, 0.08, 0.1, 0.12, 0.15, 0.3]
WEIGHTS = [5.0, 15.0, 50.0, 300.0]


def before(clipper: Callable) -> Callable:
    return lambda optimizer: optax.chain(clipper(), optimizer)


DEFAULTS = {
    "stabilize": oc.stabilize,
    "brake": functools.partial(oc.stabilize, brake=True),
    "median": before(oc.clip_by_median),
    "cap": lambda optimizer: optax.chain(optimizer, oc.clip_by_update_ratio()),
    "ZClip": before(oc.zclip),
    "AutoClip": before(oc.autoclip),
    "AdaGC": before(oc.adagc),
    "rolling": before(oc.clip_by_rolling_std),
    "AGC": before(oc.adaptive_grad_clip),
    "SPAM": before(oc.spam_clip),
}
METHODS = DEFAULTS | {
    BARE: lambda optimizer: optimizer,
    "skip_ratio=10": lambda optimizer: oc.with_clipping(optimizer, None, skip_ratio=10.0),
    "cap and median": lambda optimizer: optax.chain(
        oc.clip_by_median(), oc.stabilize(optimizer, spike_ratio=None)
    ),
}
ON_RARE = [BARE, *(x for x in DEFAULTS if x not in ("cap", "AGC", "SPAM")), "skip_ratio=10"]
ON_CORRUPT = [BARE, "cap and median", "stabilize", "brake"]


def scorer(make: Callable, optimizer: str, method: str, seeds: int) -> Callable:
    """From a rate and the task's arguments to each seed's score, with one compiled program."""

    @jax.jit
    def score(seed: jax.Array, rate: jax.Array, *given: jax.Array) -> jax.Array:
        task = make(*given)
        tx = METHODS[method](tasks.optimizer(optimizer, rate, task.steps))
        return task.held_out(tasks.train(task, tx, seed))

    return lambda *given: np.array([score(seed, *given) for seed in range(seeds)], float)


@functools.cache
def on_problem(problem: str, method: str) -> Callable:
    return functools.cache(scorer(*PROBLEMS[problem], method, SEEDS))


def tuned_rate(problem: str) -> float:
    """The bare optimizer's best. Of equally good rates, the middle one."""
    errors = np.nan_to_num([on_problem(problem, BARE)(rate).mean() for rate in RATES], nan=np.inf)
    best = np.flatnonzero(errors == errors.min())
    return RATES[best[len(best) // 2]]


def harm(problem: str, method: str, rate: float) -> float:
    """The method's mean error over the bare optimizer's."""
    errors, bare = (on_problem(problem, x)(rate) for x in (method, BARE))
    return float(f"{errors.mean() / bare.mean():.3g}")


def fitted_rates(kind: str, method: str, shares: list[float] = SHARES) -> list[float]:
    """Over the true rate, for each share of batches that hold the signal."""

    def make(share: jax.Array) -> tasks.Task:
        task, fitted = RARE[kind](share)
        return task._replace(held_out=fitted, steps=20_000)

    score = scorer(make, "AdamW", method, 3)
    return [round(score(0.02, share).mean(), 3) for share in shares]


def corrupt_losses(method: str) -> list[float]:
    score = scorer(functools.partial(tasks.transformer, 0.03), "AdamW", method, 4)
    return [round(score(0.01, weight).mean(), 3) for weight in WEIGHTS]


def run(method: str, problem: str | None = None, kind: str | None = None) -> dict:
    if problem:
        rate = tuned_rate(problem)
        return {"rate": rate, "ratio": harm(problem, method, rate)}
    return {"scores": fitted_rates(kind, method) if kind else corrupt_losses(method)}


def tables(rows: list[dict]) -> list[str]:
    found = {(row["problem"] or row["kind"], row["method"]): row for row in rows}

    def shown(ratio: float) -> str:
        text = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}" if ratio < 1e4 else f"{ratio:.0e}"
        return f"**{text}**" if ratio > 1.25 else text

    def healthy(problem: str) -> list[str]:
        cells = [found[problem, method] for method in DEFAULTS]
        optimizer = f"{PROBLEMS[problem][1]} {cells[0]['rate']:g}"
        return [problem, optimizer, *(shown(x["ratio"]) for x in cells)]

    def rare(method: str) -> list[str]:
        by_share = zip(*(found[kind, method]["scores"] for kind in RARE), strict=True)
        return [method, *(", ".join(f"{abs(x):.2f}" for x in each) for each in by_share)]

    corrupt = ([x, *(f"{y:.3f}" for y in found[None, x]["scores"])] for x in ON_CORRUPT)
    return [
        sweep.table(["Problem", "Optimizer", *DEFAULTS], map(healthy, PROBLEMS)),
        sweep.table(["Share of batches", *(f"{x:.0%}" for x in SHARES)], map(rare, ON_RARE)),
        sweep.table(["Weight of a corrupt batch", *(f"{x:g}" for x in WEIGHTS)], corrupt),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/healthy.jsonl")
    args = parser.parse_args(argv)

    def jobs(methods: list[str], problem: str | None = None, kind: str | None = None) -> list[dict]:
        return [{"method": method, "problem": problem, "kind": kind} for method in methods]

    batches = [jobs(list(DEFAULTS), problem=problem) for problem in PROBLEMS]
    batches += [*(jobs(ON_RARE, kind=kind) for kind in RARE), jobs(ON_CORRUPT)]
    print(*tables(sweep.complete(args.results, batches, run)), sep="\n\n")


if __name__ == "__main__":
    main()
