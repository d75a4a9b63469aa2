"""Asks whether a signal that few batches hold survives the clip, for results/rare.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable

import jax

from studies import rare_tasks, sweep, tasks
from studies.rare_tasks import counts, labels, rewards, weighted
from studies.trials import BARE, findings, runner, scores

SEEDS, RATE = 3, 0.02
KINDS = {
    "labels": labels,
    "labels, from the prior": functools.partial(labels, at_prior=True),
    "summed": functools.partial(labels, summed=True),
    "summed, from the prior": functools.partial(labels, summed=True, at_prior=True),
    "weighted": weighted,
    "weighted, from the prior": functools.partial(weighted, at_prior=True),
    "weighted, in a perceptron": functools.partial(weighted, hidden=32),
    "counts": counts,
    "rewards of 1": rewards,
    "rewards of 100": functools.partial(rewards, size=100.0),
    "rewards of 100, with noise": functools.partial(rewards, size=100.0, noise=0.05),
    "weighted, beside a noisy head": rare_tasks.two_heads,
}
SHARES = [0.01, 0.03, 0.1, 0.3]
OTHERS = ["median", "a count of 4", "rolling", "ZClip", "AutoClip", "AdaGC", "skip_ratio=10"]


def fitting(kind: str) -> Callable[[jax.Array], tasks.Task]:
    """The task for a share, scored by the fitted rate over the true one."""

    def make(share: jax.Array) -> tasks.Task:
        task, fitted = KINDS[kind](share)
        return task._replace(held_out=fitted, steps=20_000)

    return make


def run(kind: str, method: str) -> dict:
    fit, rate = runner(fitting(kind), "AdamW", method), RATE / (10 if "perceptron" in kind else 1)
    row = {"fitted": [sweep.short(scores(fit, SEEDS, rate, x).mean()) for x in SHARES]}
    return row | ({"found": findings(fit, 0, rate, SHARES[1])} if method == "stabilize" else {})


def tables(rows: list[dict]) -> list[str]:
    found = {(row["kind"], row["method"]): row for row in rows}

    def cells(kind: str, method: str) -> list[str]:
        return [f"{abs(x):.2f}" for x in found[kind, method]["fitted"]]

    def of_kind(kind: str) -> list[str]:
        pairs = zip(cells(kind, "stabilize"), cells(kind, BARE), strict=True)
        said = ", ".join(found[kind, "stabilize"]["found"])
        return [kind, *(f"{ours} ({bare})" for ours, bare in pairs), said]

    shares = [f"{x:.0%}" for x in SHARES]
    return [
        sweep.table(["Signal", *shares, "The report, at 3%"], map(of_kind, KINDS)),
        sweep.table(["Rule", *shares], ([x, *cells("labels", x)] for x in OTHERS)),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/rare.jsonl")
    args = parser.parse_args(argv)
    batches = [[{"kind": kind, "method": x} for x in (BARE, "stabilize")] for kind in KINDS]
    batches += [[{"kind": "labels", "method": x} for x in OTHERS]]
    print(*tables(sweep.complete(args.results, batches, run)), sep="\n\n")


if __name__ == "__main__":
    main()
