"""Asks whether `rewind` saves lost runs and spares healthy ones, for results/rewinding.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
from studies import healthy_tasks, study, sweep, tasks
from studies.healthy import saved

SEEDS = 5
OFF, ON, BLIND, EAGER = "without", "rewind", "rewind, no loss", "at twice the first loss"
# The task, the optimizer and the clipper, with the tuned rate and some at which the run is lost.
LOST = {
    ("flow", "SGD", 1.0): [0.3, 3, 10, 30],
    ("flow", "AdamW", 1.0): [0.001, 0.1, 0.3, 1],
    ("variational", "SGD", 1.0): [10, 100, 1000],
    ("variational", "AdamW", 1.0): [30, 300, 3000],
    ("small ResNet", "SGD", None): [0.03, 3, 30],
    ("recurrent", "SGD", 1.0): [0.3, 30],
}
# What the loss of a perceptron on digits becomes, and for which of its 2000 calls.
CHANGES = {
    "none": (lambda task: task.loss, 0),
    "the labels are renumbered": (lambda task: healthy_tasks.perceptron(shift=1).loss, 1000),
    "the loss is 100,000 times as large": (lambda task: lambda *x: 1e5 * task.loss(*x), 1000),
    "200 batches are NaN": (lambda task: lambda *x: jnp.nan * task.loss(*x), 200),
}
CHANGE_AT, EARLIER = 1000, 520
# Each with whether the caller has asked for an earlier rewind.
COLUMNS = [(OFF, False), (ON, False), (EAGER, False), (ON, True), (BLIND, True)]
STRAYS = 0.2  # The share of a healthy run's batches that are NaN.


def train(
    task: tasks.Task,
    optimizer: optax.GradientTransformation,
    clipper: float | None,
    method: str,
    seed: jax.Array,
    loss_at: Callable | None = None,
    ask_at: Any = -1,
) -> tuple[jax.Array, jax.Array]:
    """The held-out loss and the count of rewinds. `loss_at` also takes the call's number."""
    tx = oc.with_clipping(optimizer, clipper, rewind=method != OFF)
    params, keys = tasks.start(task, seed)
    loss_at = loss_at or (lambda params, key, _: task.loss(params, key))
    limit = 2 * abs(task.loss(params, keys[0]))

    def step(run: tuple, inputs: tuple) -> tuple:
        params, state, previous = run
        loss, grads = jax.value_and_grad(loss_at)(params, *inputs)
        extra = {} if method == BLIND else {"value": loss}
        if method != OFF:
            rose = (method == EAGER) & (loss > limit) & (previous <= limit)
            extra["rewind"] = rose | (inputs[1] == ask_at)
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state, loss), None

    first = params, tx.init(params), limit
    (params, state, _), _ = jax.lax.scan(step, first, (keys, jnp.arange(task.steps)))
    return task.held_out(params), oc.metrics(state).get("rewind/count", 0)


def over_seeds(run: Callable, *given: Any) -> dict:
    """A loss that is not finite is None."""
    losses, counts = zip(*(run(seed, *given) for seed in range(SEEDS)), strict=True)
    short = [float(f"{x:.4g}") if np.isfinite(x) else None for x in losses]
    return {"losses": short, "rewinds": list(map(int, counts))}


@functools.lru_cache(maxsize=1)
def at_any_rate(name: str, optimizer: str, clipper: float | None, method: str) -> Callable:
    task = study.load(name)
    return jax.jit(
        lambda seed, rate: train(
            task, tasks.optimizer(optimizer, rate, task.steps), clipper, method, seed
        )
    )


def lost(task: str, optimizer: str, clipper: float | None, method: str, rate: float) -> dict:
    return over_seeds(at_any_rate(task, optimizer, clipper, method), float(rate))


def changed(change: str, method: str, earlier: bool) -> dict:
    task = healthy_tasks.perceptron(shift=int("labels" in change))._replace(steps=2000)
    before, (make, calls) = healthy_tasks.perceptron(), CHANGES[change]

    def loss_at(params: Any, key: jax.Array, call: jax.Array) -> jax.Array:
        is_new = (call >= CHANGE_AT) & (call < CHANGE_AT + calls)
        return jax.lax.cond(is_new, make(before), before.loss, params, key)

    adamw, ask_at = tasks.optimizer("AdamW", 0.001, task.steps), EARLIER if earlier else -1
    return over_seeds(jax.jit(lambda seed: train(task, adamw, 1.0, method, seed, loss_at, ask_at)))


def healthy(problem: str, rate: float, method: str) -> dict:
    make, optimizer = healthy_tasks.PROBLEMS[problem]
    task = make()

    def loss_at(params: Any, key: jax.Array, call: jax.Array) -> jax.Array:
        is_stray = jax.random.bernoulli(jax.random.fold_in(key, 1), STRAYS)
        return jnp.where(is_stray, jnp.nan, 1) * task.loss(params, key)

    inner = tasks.optimizer(optimizer, rate, task.steps)
    return over_seeds(jax.jit(lambda seed: train(task, inner, None, method, seed, loss_at)))


def run(**job: Any) -> dict:
    return (lost if "task" in job else changed if "change" in job else healthy)(**job)


def cell(row: dict, worst: bool = False) -> str:
    """The median loss, perhaps the worst, and in brackets the median count of rewinds."""
    losses = [np.inf if x is None else x for x in row["losses"]]
    shown = [np.median(losses), max(losses)] if worst else [np.median(losses)]
    text = ", ".join(f"{x:.3g}" if x < 1e3 else "lost" for x in shown)
    return text if row["method"] == OFF else f"{text} ({np.median(row['rewinds']):.0f})"


def tables(rows: list[dict]) -> list[str]:
    def find(**job: Any) -> dict:
        return next(row for row in rows if job.items() <= row.items())

    def of_lost(task: str, optimizer: str, rates: list[float], rate: float) -> list[str]:
        case = functools.partial(find, task=task, optimizer=optimizer)
        tuned, without = (cell(case(method=OFF, rate=x)) for x in (rates[0], rate))
        saved = (cell(case(method=x, rate=rate), worst=True) for x in (ON, BLIND))
        return [task, f"{optimizer} {rate:g}", tuned, without, *saved]

    def of_change(change: str) -> list[str]:
        return [change, *(cell(find(change=change, method=x, earlier=y)) for x, y in COLUMNS)]

    def of_healthy() -> str:
        spared = [find(problem=problem, method=ON) for problem in healthy_tasks.PROBLEMS]
        count = sum(sum(row["rewinds"]) for row in spared)
        return f"{count} rewinds in {SEEDS * len(spared)} runs"

    cases = (of_lost(*case[:2], rates, x) for case, rates in LOST.items() for x in rates[1:])
    columns = [f"{method}{', after a rewind' if earlier else ''}" for method, earlier in COLUMNS]
    return [
        sweep.table(["Task", "Rate", "tuned", OFF, ON, BLIND], cases),
        sweep.table(["Change", *columns], map(of_change, CHANGES)),
        of_healthy(),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/rewinding.jsonl")
    args = parser.parse_args(argv)

    batches = [
        [
            {"task": task, "optimizer": optimizer, "clipper": clipper, "method": method, "rate": x}
            for x in rates
        ]
        for (task, optimizer, clipper), rates in LOST.items()
        for method in (OFF, ON, BLIND)
    ]
    batches += [[{"change": z, "method": x, "earlier": y} for x, y in COLUMNS] for z in CHANGES]
    batches += [[{"problem": x, "rate": y, "method": ON}] for x, y in tuned_rates().items()]
    print(*tables(sweep.complete(args.results, batches, run)), sep="\n\n")


def tuned_rates() -> dict[str, float]:
    return {x: row["rate"] for x, row in saved().items() if x in healthy_tasks.PROBLEMS}


if __name__ == "__main__":
    main()
