"""Sweeps the learning rate under `stabilize` and its rivals, for results/study.md.

Each finished job is added to the results file, so an interrupted study resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

import optaxclip as oc
from studies import pretrained, study_report, sweep, tasks


class Entry(NamedTuple):
    make: Callable[[], tasks.Task]
    tuned: dict[str, float]  # For each optimizer, the best rate under a global limit of 1.
    seeds: int


# The defaults were chosen on these, and the others were held out.
CHOSEN_ON = {
    "flow": Entry(tasks.flow, {"SGD": 0.3, "AdamW": 0.001}, 2),
    "flow from 0": Entry(functools.partial(tasks.flow, offset=6.8), {"AdamW": 0.001}, 2),
    "variational": Entry(tasks.variational, {"SGD": 10, "AdamW": 30}, 3),
    "cart-pole": Entry(tasks.cart_pole, {"AdamW": 0.01}, 6),
    "wide": Entry(tasks.wide, {"AdamW": 0.003, "Muon": 0.03}, 1),
    "recurrent": Entry(tasks.recurrent, {"SGD": 0.3, "AdamW": 0.03, "Muon": 0.03}, 2),
    "transformer": Entry(tasks.transformer, {"SGD": 0.1}, 2),
    "MiniLM": Entry(lambda: pretrained.encoder(pretrained.MINILM), {"AdamW": 0.001}, 2),
    "ResNet-18": Entry(pretrained.resnet18, {"SGD": 0.1, "AdamW": 0.003}, 2),
    "Pythia LoRA": Entry(lambda: pretrained.with_lora(pretrained.pythia()), {"AdamW": 0.0003}, 1),
    "E5 LoRA": Entry(
        lambda: pretrained.with_lora(pretrained.encoder(pretrained.E5)), {"AdamW": 0.01}, 2
    ),
}
HELD_OUT = {
    "small ResNet": Entry(tasks.resnet, {"SGD": 0.1, "AdamW": 0.03}, 3),
    "bad batches": Entry(functools.partial(tasks.transformer, bad=0.02), {"AdamW": 0.01}, 2),
    "Pythia": Entry(pretrained.pythia, {"AdamW": 3e-5}, 1),
}
TASKS = CHOSEN_ON | HELD_OUT
PRETRAINED = ["MiniLM", "ResNet-18", "Pythia", "Pythia LoRA", "E5 LoRA"]
HALF_DECADES = [float(f"{base}e{power}") for power in range(-6, 5) for base in (1, 3)]


def limited(task: tasks.Task, optimizer: str, rate: jax.Array) -> optax.GradientTransformation:
    return oc.with_clipping(tasks.optimizer(optimizer, rate, task.steps), 1.0)


def stabilized(task: tasks.Task, optimizer: str, rate: jax.Array) -> optax.GradientTransformation:
    return oc.stabilize(tasks.optimizer(optimizer, rate, task.steps), stacked=task.stacked)


def momo(task: tasks.Task, optimizer: str, rate: jax.Array) -> optax.GradientTransformation:
    """Unclipped, since it reads the gradient as the slope of the loss."""
    return oc.with_clipping(optax.contrib.momo_adam(tasks.schedule(rate, task.steps)), None)


def prodigy(task: tasks.Task, optimizer: str, rate: jax.Array) -> optax.GradientTransformation:
    """With no warm-up: its estimate is one, and a first rate of zero gives NaN."""
    return oc.with_clipping(
        optax.contrib.prodigy(optax.cosine_decay_schedule(rate, task.steps)), 1.0
    )


def mechanic(task: tasks.Task, optimizer: str, rate: jax.Array) -> optax.GradientTransformation:
    inner = optax.contrib.mechanize(tasks.optimizer(optimizer, rate, task.steps))
    return oc.with_clipping(inner, 1.0)


METHODS = {
    "global 1": limited,
    "stabilize": stabilized,
    "no loss": lambda *given: tasks.without_loss(stabilized(*given)),
    "momo_adam": momo,
    "prodigy": prodigy,
    "mechanize": mechanic,
}
FOR_ADAMW = ("momo_adam", "prodigy", "mechanize")


@functools.cache
def load(task: str) -> tasks.Task:
    return TASKS[task].make()


@functools.lru_cache(maxsize=1)
def make_run(task: tasks.Task, optimizer: str, build: Callable) -> Callable:
    """One compiled program for every learning rate and seed."""

    @jax.jit
    def run(rate: jax.Array, seed: jax.Array) -> jax.Array:
        return task.held_out(tasks.finish(task, build(task, optimizer, rate), seed)[0])

    return run


@functools.cache
def untrained(task: tasks.Task, seeds: int) -> float:
    score = jax.jit(task.held_out)
    return np.mean([score(tasks.start(task, seed)[0]) for seed in range(seeds)])


def train(task: str, optimizer: str, method: str, rate: float, seeds: int) -> dict:
    """The held-out loss of each seed. It is None where it is not finite."""
    run = make_run(load(task), optimizer, METHODS[method])

    def short(loss: float) -> float | None:
        return float(f"{loss:.5g}") if np.isfinite(loss) else None

    return {
        "untrained": short(untrained(load(task), seeds)),
        "losses": [short(run(float(rate), seed)) for seed in range(seeds)],
    }


def jobs(task: str, optimizer: str, method: str) -> list[dict]:
    """From 0.3 to 100 times the tuned rate. Prodigy finds its own, and gets the advised 1."""
    tuned = HALF_DECADES.index(TASKS[task].tuned[optimizer])
    rates = HALF_DECADES[tuned - 1 : tuned + 5]
    if method in FOR_ADAMW and optimizer != "AdamW":
        rates = []
    elif method == "prodigy":
        rates = [1.0]
    shared = {"task": task, "optimizer": optimizer, "method": method, "seeds": TASKS[task].seeds}
    return [shared | {"rate": rate} for rate in rates]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/study.jsonl")
    parser.add_argument("--picture", type=pathlib.Path, default="study.png")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args(argv)

    wanted = {"global 1", *args.methods}
    batches = [
        jobs(task, optimizer, method)
        for task in args.tasks
        for optimizer in TASKS[task].tuned
        for method in METHODS
        if method in wanted
    ]
    rows = sweep.complete(args.results, batches, train)
    results = study_report.Results(rows, list(HELD_OUT), PRETRAINED)
    print(*study_report.tables(results), sep="\n\n")
    study_report.picture(results).savefig(args.picture)


if __name__ == "__main__":
    main()
