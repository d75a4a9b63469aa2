"""Compares `oc.stabilize` with other protections on seven tasks, for docs/study.md.

Each finished sweep is added to the results file, so an interrupted study resumes where it stopped.
"""

import argparse
import functools
import itertools
import math
import pathlib
from collections.abc import Callable

import jax
import numpy as np
import optax

import optaxclip as oc
import study_report
import sweep
import tasks

TASKS = {
    "flow": tasks.flow,
    "ResNet": tasks.resnet,
    "variational": tasks.variational,
    "bad batches": functools.partial(tasks.transformer, bad=0.02),
    "transformer": tasks.transformer,
    "recurrent": tasks.recurrent,
    "LoRA": tasks.lora,
}
RATES = {"SGD": [0.01, 0.03, 0.1, 0.3, 1, 3, 10], "AdamW": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1]}
FAR_RATES = [0.1, 0.3, 1, 3, 10, 30, 100]  # For the variational fit: AdamW's step is its rate.


def guarded(clipper: Callable) -> Callable:
    return lambda optimizer, task, **given: oc.with_clipping(
        optimizer, clipper(stacked=task.stacked, **given)
    )


def spectral(
    optimizer: optax.GradientTransformation, task: tasks.Task, max_norm: float
) -> optax.GradientTransformation:
    clipper = oc.soft_spectral_clip(max_norm, axis=dict(task.inputs), stacked=task.stacked)
    return oc.with_clipping(optimizer, clipper)


def stabilized(
    optimizer: optax.GradientTransformation, task: tasks.Task, **limits: float
) -> optax.GradientTransformation:
    return oc.stabilize(optimizer, stacked=task.stacked, **limits)


# A builder and its arguments. These are traced, so that methods share their compiled programs.
fixed, DEFAULTS = guarded(oc.clip_by_global_norm), oc.stabilize.__kwdefaults__
BOTH = {key: DEFAULTS[key] for key in ("spike_ratio", "max_change")}
METHODS = {
    "none": (fixed, {"max_norm": math.inf}),
    "global 0.1": (fixed, {"max_norm": 0.1}),
    "global 1": (fixed, {"max_norm": 1.0}),
    "global 10": (fixed, {"max_norm": 10.0}),
    "AGC": (guarded(oc.adaptive_grad_clip), {"clipping": 0.1, "eps": 0.01}),
    "AutoClip": (guarded(oc.autoclip), {}),
    "ZClip": (guarded(oc.zclip), {}),
    "AdaGC": (guarded(oc.adagc), {}),
    "SPAM": (guarded(oc.spam_clip), {}),
    "spectral 1": (spectral, {"max_norm": 1.0}),
    "median only": (stabilized, BOTH | {"max_change": math.inf}),
    "cap only": (stabilized, BOTH | {"spike_ratio": math.inf}),
    "stabilize": (stabilized, BOTH),
    "stabilize, 1% cap": (stabilized, BOTH | {"max_change": 0.01}),
}


@functools.cache
def load(task: str, length: float) -> tasks.Task:
    whole = TASKS[task]()
    return whole._replace(steps=round(length * whole.steps))


@functools.cache
def make_run(task: tasks.Task, optimizer: str, build: Callable) -> Callable:
    """One compiled program for every learning rate, seed and scale of the loss."""

    @jax.jit
    def run(rate: jax.Array, seed: jax.Array, scale: jax.Array, given: dict) -> jax.Array:
        tx = build(tasks.optimizer(optimizer, rate, task.steps), task, **given)
        return task.held_out(tasks.train(task, tx, seed, scale))

    return run


@functools.cache
def untrained(task: tasks.Task, seeds: int) -> float:
    score = jax.jit(lambda seed: task.held_out(tasks.start(task, seed)[0]))
    return np.mean([score(seed) for seed in range(seeds)])


def train_all(
    task: str, optimizer: str, method: str, scale: float, seeds: int, length: float
) -> dict:
    """The held-out loss for each learning rate and seed. It is None where it is not finite."""
    build, given = METHODS[method]
    run = make_run(load(task, length), optimizer, build)
    rates = FAR_RATES if (task, optimizer) == ("variational", "AdamW") else RATES[optimizer]

    def short(loss: float) -> float | None:
        return float(f"{loss:.5g}") if np.isfinite(loss) else None

    return {
        "rates": rates,
        "untrained": short(untrained(load(task, length), seeds)),
        "losses": [
            [short(run(float(rate), seed, scale, given)) for seed in range(seeds)] for rate in rates
        ],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/study.jsonl")
    parser.add_argument("--picture", type=pathlib.Path, default="study.png")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--optimizers", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--length", type=float, default=1.0, help="multiplies each task's steps")
    args = parser.parse_args(argv)
    if args.seeds < 2:
        parser.error("--seeds must be at least 2, to tell a difference from noise")

    methods = [name for name in METHODS if name in {*args.methods, "global 1", "stabilize"}]
    batches = []
    for task, optimizer in itertools.product(args.tasks, args.optimizers):
        shared = {"task": task, "optimizer": optimizer, "seeds": args.seeds, "length": args.length}
        scales = [1000.0, 0.001] if optimizer == "AdamW" else []
        batches.append(
            [shared | {"method": method, "scale": 1.0} for method in methods]
            + [shared | {"method": "stabilize", "scale": scale} for scale in scales]
        )
    results = study_report.Results(sweep.complete(args.results, batches, train_all))
    print(*study_report.tables(results), sep="\n\n")
    study_report.picture(results).savefig(args.picture)


if __name__ == "__main__":
    main()
