"""Runs that are larger or longer than the study's, for results/larger.md.

Each finished job is added to the results file, so an interrupted run resumes where it stopped.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable

import jax

from studies import data, networks, pretrained, study, sweep, tasks

COLUMNS = {"global 1": [1, 30], "stabilize": [1, 30], "no loss": [1]}  # Times the tuned rate.


def long_run() -> tasks.Task:
    return tasks.next_token(
        lambda key: networks.fresh_neox(key, tasks.VOCABULARY, width=48, depth=2),
        lambda params, tokens: networks.neox(params, tokens, heads=3),
        data.text(),
        steps=20_000,
    )


# Each with the rates among which a global limit of 1 is tuned.
RUNS = {
    "DistilGPT2": (pretrained.distilgpt2, [3e-5, 1e-4, 3e-4]),
    "SmolLM2": (pretrained.smollm2, [3e-5, 1e-4, 3e-4]),
    "Pythia-160M": (pretrained.pythia_160m, [3e-6, 1e-5, 3e-5]),
    "20,000 steps": (long_run, [1e-3, 3e-3, 1e-2]),
}


@functools.lru_cache(maxsize=1)
def load(name: str) -> tasks.Task:
    return RUNS[name][0]()


@functools.lru_cache(maxsize=1)
def trainer(name: str, method: str) -> Callable:
    """The weights are an argument, since they are too large to compile as constants."""
    task = load(name)

    @functools.partial(jax.jit, donate_argnums=0)
    def train(params: dict, keys: jax.Array, rate: jax.Array) -> dict:
        tx = study.METHODS[method](task, "AdamW", rate)
        return jax.lax.scan(tasks.make_step(task, tx), (params, tx.init(params)), keys)[0][0]

    return train


def run(name: str, method: str, rate: float) -> dict:
    task = load(name)
    score, (params, keys) = jax.jit(task.held_out), tasks.start(task, 0)
    untrained = sweep.short(score(params), 4)
    loss = sweep.short(score(trainer(name, method)(params, keys, rate)), 4)
    return {"untrained": untrained, "loss": loss}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/larger.jsonl")
    args = parser.parse_args(argv)

    def job(name: str, method: str, rate: float) -> dict:
        return {"name": name, "method": method, "rate": sweep.short(rate)}

    tuning = [[job(name, "global 1", x) for x in rates] for name, (_, rates) in RUNS.items()]
    rows = sorted(sweep.complete(args.results, tuning, run), key=lambda row: -row["loss"])
    best = {row["name"]: row for row in rows}
    batches = [
        [job(name, method, times * best[name]["rate"]) for times in multiples]
        for name in RUNS
        for method, multiples in COLUMNS.items()
    ]
    columns = [x if y == 1 else f"at {y} times" for x in COLUMNS for y in COLUMNS[x]]
    found = iter(sweep.complete(args.results, batches, run))

    def cells(name: str) -> list[str]:
        tuned, untrained = best[name]["loss"], best[name]["untrained"]
        losses = [next(found)["loss"] for _ in columns]
        regrets = [min(max((x - tuned) / (untrained - tuned), 0), 1) for x in losses]
        shown = (f"{x:.3f} ({y:.2f})" for x, y in zip(losses, regrets, strict=True))
        return [name, f"{best[name]['rate']:g}", f"{untrained:.3f}", *shown]

    print(sweep.table(["Run", "Tuned rate", "Before", *columns], map(cells, RUNS)))


if __name__ == "__main__":
    main()
