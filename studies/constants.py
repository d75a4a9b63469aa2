"""Takes each tuned constant of the step out in turn, for results/constants.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import contextlib
import functools
import pathlib
from collections.abc import Callable
from math import inf
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import optaxclip as oc
from studies import healthy, rare, rare_tasks, rewinding, shifting_tasks, study, sweep, tasks

# For each module, the value with which a constant does nothing.
WITHOUT = {
    "clip": {
        "_methods.median": {"_CEILING": inf, "_WILD_ONES": 0},
        "_methods.signal": {
            **{"_HIGH": 1, "FLOOR": 0, "_OPPOSED": -1, "_BALANCE": inf, "_REACH": inf},
            **{"_LONGEST_PERIOD": inf, "_MOST_PULL": inf, "_ALONG": -inf},
        },
    },
    "brake and cap": {
        "_step.brake": {
            **{"_EARLY": 1, "_HEADROOM": inf, "_MOST_DECAY": 1e30, "_EARNED": 0},
            **{"_MOST_SCALE": 1e30, "_RISE": inf, "_NEGLIGIBLE": 0},
        },
        "_step.cap": {"_MIN_PARAM_NORM": 1e-30, "_TIGHT": 0, "_STEEPNESS": 0, "_GRACE": 0},
    },
    "rewind": {
        "_step.rewind": {
            "_MOST_DRAG": inf,
            "_RECOVERY": inf,
            "_CALM": 1e30,
            "_BLOWN": inf,
            "_RISE": inf,
        }
    },
}


class Trial(NamedTuple):
    stage: str
    make: Callable[[], tasks.Task]
    optimizer: str
    rate: float
    seeds: int = 4
    method: str = "stabilize"


def _healthy(stage: str, problem: str, rate: float) -> Trial:
    return Trial(stage, *healthy.EVERY[problem], rate, 8)


def _swept(stage: str, task: str, optimizer: str, times: float, seeds: int = 1) -> Trial:
    entry = study.TASKS[task]
    return Trial(stage, entry.make, optimizer, times * entry.tuned[optimizer], seeds)


def _coded(*given: float) -> Trial:
    return Trial("clip", functools.partial(rare_tasks.coded, *given), "SGD", 0.003, 8)


def _small(rate: float, optimizer: str, *stretch: float) -> Trial:
    """Weights so small that the cap does little."""
    make = functools.partial(shifting_tasks.corrupt_stretch, *stretch)
    return Trial("brake and cap", make, optimizer, rate, 8)


def _recurring(period: int, **how: float) -> Trial:
    return Trial("clip", functools.partial(rare_tasks.recurring, period, **how), "AdamW", 0.03, 8)


TRIALS = {
    "rare labels": Trial("clip", lambda: rare.KINDS["labels"](0.03).task, "AdamW", 0.02),
    "weighted labels": _healthy("clip", "weighted labels", 0.01),
    "skewed noise": _healthy("clip", "skewed noise", 0.01),
    "codes in 5%": _coded(0.05, 50.0, 1.0, 0),
    "codes, little noise": _coded(0.03, 5.0, 0.01, 0),
    "codes, no loss": _coded(0.03, 50.0, 1.0, 0)._replace(
        optimizer="AdamW, long warm-up", rate=0.3, method="no loss"
    ),
    "mild codes in 3%": _coded(0.03, 5.0, 0.1, 0, -99.0),
    "mild codes, every 33rd": _coded(0.0, 5.0, 0.1, 33, -99.0),
    "a heavy batch, every 20th": _recurring(20, weight=100.0),
    "a wild batch, every 20th": _recurring(20, weight=100.0, shift=150.0),
    "a shifted batch, every 300th": _recurring(300, shift=150.0),
    "GRPO, near its reference": Trial(
        "brake and cap", lambda: shifting_tasks.grpo(0.04, 0.3), "Adam", 0.03
    ),
    "GAN": _healthy("brake and cap", "GAN", 0.003),
    "curriculum": _healthy("brake and cap", "curriculum", 0.01),
    "exact fit": _healthy("brake and cap", "exact fit", 0.01),
    "full batch": _healthy("brake and cap", "full batch", 0.03),
    "DQN": _healthy("brake and cap", "DQN", 0.003),
    "exact fit at 100 times": _healthy("brake and cap", "exact fit", 1.0),
    "small weights at 100 times": _small(0.1, "Adam", 0),
    "a wild first loss": _small(0.1, "Adam", 1, 0, 1.0),
    "a surge of the rate": _small(0.001, "Adam, with a surge", 0),
    "variational at 100 times": _swept("brake and cap", "variational", "SGD", 100, 3),
    "recurrent at 10 times": _swept("brake and cap", "recurrent", "Muon", 10),
    "ResNet-18": _swept("brake and cap", "ResNet-18", "SGD", 1),
    "Pythia LoRA at 100 times": _swept("brake and cap", "Pythia LoRA", "AdamW", 100),
    "E5 LoRA": _swept("brake and cap", "E5 LoRA", "AdamW", 1),
    "a lost flow": _swept("rewind", "flow", "SGD", 30, 2),
    "a lost fit": _swept("rewind", "variational", "AdamW", 100, 5),
    "a lost fit under SGD": _swept("rewind", "variational", "SGD", 100, 5),
}


def run(trial: str) -> dict:
    """The mean score with every constant, and without each. They are traced, to compile once."""
    stage, make, optimizer, rate, seeds, method = TRIALS[trial]
    task, modules = make(), WITHOUT[stage]
    without = {f"{module}.{name}": x for module in modules for name, x in modules[module].items()}
    usual = {name: float(functools.reduce(getattr, name.split("."), oc)) for name in without}

    @jax.jit
    def score(seed: jax.Array, constants: dict) -> jax.Array:
        inner = tasks.optimizer(optimizer, rate, task.steps)
        with contextlib.ExitStack() as patches:
            for name, value in constants.items():
                patches.enter_context(mock.patch(f"optaxclip.{name}", value))
            if stage == "rewind":
                return rewinding.train(task, inner, 1.0, rewinding.ON, seed)[0]
            tx = oc.stabilize(inner, stacked=task.stacked)
            tx = tasks.without_loss(tx) if method == "no loss" else tx
            return task.held_out(tasks.finish(task, tx, seed)[0])

    def mean(constants: dict) -> float:
        found = np.mean([score(seed, constants) for seed in range(seeds)])
        return sweep.short(np.nan_to_num(found, nan=1e30, posinf=1e30))

    jax.clear_caches()  # They hold the constants of an earlier trace.
    return {
        "all": mean(usual),
        "without": {x: mean(usual | {x: float(y)}) for x, y in without.items()},
    }


def table(rows: list[dict]) -> str:
    def worst(name: str) -> list[str]:
        row = max(
            (x for x in rows if name in x["without"]), key=lambda x: x["without"][name] / x["all"]
        )
        scores = (f"{x:g}" if x < 1e6 else "lost" for x in (row["all"], row["without"][name]))
        return [f"`{name.split('.', 1)[1]}`", row["trial"], *scores]

    names = dict.fromkeys(name for row in rows for name in row["without"])
    return sweep.table(["Constant", "Where it matters most", "With", "Without"], map(worst, names))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/constants.jsonl")
    args = parser.parse_args(argv)
    print(table(sweep.complete(args.results, [[{"trial": x}] for x in TRIALS], run)))


if __name__ == "__main__":
    main()
