"""Compares clippers on deep flows, and prints the tables of docs/flow-study.md.

Each finished run is added to the results file, so an interrupted study resumes where it stopped.
"""

import argparse
import itertools
import json
import math
import os
import pathlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import data
import optaxclip as oc
from flow import Coupling, bits_per_dim, make_step

EACH_FLOW = {"per": "flows/*", "stacked": "flows"}
METHODS = {
    "none": lambda depth: optax.identity(),
    "global 1": lambda depth: oc.clip_by_global_norm(1.0),
    "global √N": lambda depth: oc.clip_by_global_norm(math.sqrt(depth)),
    "per-flow 1": lambda depth: oc.clip_by_subtree_norm(1.0, **EACH_FLOW),
    "value 0.01": lambda depth: oc.clip_by_value(0.01),
    "AGC 0.1": lambda depth: oc.adaptive_grad_clip(0.1, eps=0.01, stacked="flows"),
    "AutoClip": lambda depth: oc.autoclip(),
    "ZClip": lambda depth: oc.zclip(),
    "AdaGC": lambda depth: oc.adagc(stacked="flows"),
    "rolling std": lambda depth: oc.clip_by_rolling_std(),
}
OPTIMIZERS = {"SGD": lambda rate: optax.sgd(rate, momentum=0.9), "Adam": optax.adam}
RATES = {"SGD": [0.003, 0.01, 0.03, 0.1, 0.3, 1.0], "Adam": [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]}
SETTINGS = ("depth", "optimizer", "method", "steps", "rate", "seed")


class StackedFlow(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        layers = nn.scan(
            Coupling, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth
        )
        z, changes = layers(name="flows")(x, None)
        return z, changes.sum(0)


def make_run(depth: int, optimizer: str, method: str, steps: int) -> Callable:
    """One compiled program for every learning rate and seed."""
    model = StackedFlow(depth)
    train, validation, test = (jnp.asarray(split.pixels) for split in data.digits())

    @jax.jit
    def run(rate: jax.Array, seed: jax.Array) -> dict[str, jax.Array]:
        shape = optax.cosine_decay_schedule(1.0, steps)
        tx = optax.chain(METHODS[method](depth), OPTIMIZERS[optimizer](lambda t: rate * shape(t)))
        step = make_step(model, tx, train)
        init_key, train_key = jax.random.split(jax.random.key(seed))
        first = model.init(init_key, train[:1])["params"]

        def advance(carry: tuple) -> tuple:
            index, params, state, _ = carry
            return index + 1, *step(params, state, jax.random.fold_in(train_key, index))

        _, params, state, _ = jax.lax.while_loop(
            lambda carry: (carry[0] < steps) & jnp.isfinite(carry[3]),
            advance,
            (0, first, tx.init(first), 0.0),
        )

        def score(params: dict, pixels: jax.Array) -> jax.Array:
            return bits_per_dim(model, params, pixels, jax.random.key(0))

        rates = [value for key, value in oc.metrics(state).items() if "clip_rate" in key]
        return {
            "diverged": ~(score(params, train) < score(first, train)),
            "validation": score(params, jnp.tile(validation, (2, 1))),
            "test": score(params, jnp.tile(test, (2, 1))),
            "clip_rate": jnp.mean(jnp.array(rates)) if rates else jnp.nan,
        }

    return run


def load(path: pathlib.Path) -> dict[tuple, dict]:
    lines = path.read_text().splitlines() if path.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith("}")]  # One may be cut short.
    return {tuple(row[key] for key in SETTINGS): row for row in rows}


def study(programs: list[tuple], seeds: int, path: pathlib.Path) -> dict[tuple, dict]:
    done, lock = load(path), threading.Lock()
    path.parent.mkdir(parents=True, exist_ok=True)

    def finish(program: tuple) -> None:
        run = make_run(*program)
        for rate, seed in itertools.product(RATES[program[1]], range(seeds)):
            if (settings := (*program, rate, seed)) not in done:
                row = dict(zip(SETTINGS, settings, strict=True))
                row |= {key: value.item() for key, value in run(rate, seed).items()}
                with lock, path.open("a") as file:
                    file.write("\n" + json.dumps(row))

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        list(tqdm(pool.map(finish, programs), total=len(programs)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return load(path)


def summarize(by_rate: dict[float, list[dict]]) -> list[str]:
    """The test score at the rate with the best validation score, among those that never diverge."""
    failures = [sum(run["diverged"] for run in runs) for runs in by_rate.values()]
    share = sum(failures) / sum(map(len, by_rate.values()))
    diverged = f"{share:.0%} ({' '.join(map(str, failures))})"
    slowest = f"{np.mean([run['test'] for run in by_rate[min(by_rate)]]):.3f}"
    stable = [rate for rate, failed in zip(by_rate, failures, strict=True) if not failed]
    if not stable:
        return ["-", "-", "-", slowest, diverged]
    best = min(stable, key=lambda rate: np.mean([run["validation"] for run in by_rate[rate]]))
    scores = [run["test"] for run in by_rate[best]]
    clip_rate = np.mean([run["clip_rate"] for run in by_rate[best]])
    spread = np.std(scores, ddof=min(1, len(scores) - 1))
    shown = "-" if np.isnan(clip_rate) else f"{clip_rate:.0%}"
    return [f"{np.mean(scores):.3f} ± {spread:.3f}", f"{best:g}", shown, slowest, diverged]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=pathlib.Path, default="runs/flow_study.jsonl")
    parser.add_argument("--depths", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args(argv)

    programs = list(itertools.product(args.depths, args.optimizers, args.methods, [args.steps]))
    rows = study(programs, args.seeds, args.results)
    for optimizer in args.optimizers:
        print(f"\n{optimizer}, learning rates {', '.join(map(str, RATES[optimizer]))}\n")
        print(
            "| Layers | Method | Test bits/dim | Rate | Clip rate | At the lowest rate "
            "| Diverged (by rate) |"
        )
        print("|---" * 7 + "|")
        for depth, method in itertools.product(args.depths, args.methods):
            program = (depth, optimizer, method, args.steps)
            by_rate = {
                rate: [rows[*program, rate, seed] for seed in range(args.seeds)]
                for rate in RATES[optimizer]
            }
            print("|", " | ".join([str(depth), method, *summarize(by_rate)]), "|")


if __name__ == "__main__":
    main()
