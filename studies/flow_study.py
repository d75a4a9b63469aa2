"""Compares clippers on deep flows, and prints the tables of results/flow_study.md.

Each finished run is added to the results file, so an interrupted study resumes where it stopped.
"""

import argparse
import functools
import itertools
import math
import pathlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
from examples.flow import bits_per_dim, make_step
from optaxclip.flax import TrainState
from studies import data, sweep
from studies.tasks import StackedFlow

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


@functools.lru_cache(1)
def make_run(depth: int, optimizer: str, method: str, steps: int) -> Callable:
    """One compiled program for every learning rate and seed."""
    model = StackedFlow(depth)
    train, validation, test = (jnp.asarray(split.pixels) for split in data.digits())

    @jax.jit
    def run(rate: jax.Array, seed: jax.Array) -> dict[str, jax.Array]:
        shape = optax.cosine_decay_schedule(1.0, steps)
        tx = optax.chain(METHODS[method](depth), OPTIMIZERS[optimizer](lambda t: rate * shape(t)))
        step = make_step(model, train)
        init_key, train_key = jax.random.split(jax.random.key(seed))
        first = model.init(init_key, train[:1])["params"]

        def advance(carry: tuple) -> tuple:
            return step(carry[0], jax.random.fold_in(train_key, carry[0].step))

        last, _ = jax.lax.while_loop(
            lambda carry: (carry[0].step < steps) & jnp.isfinite(carry[1]),
            advance,
            (TrainState.create(apply_fn=model.apply, params=first, tx=tx), 0.0),
        )
        params, state = last.params, last.opt_state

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


def train_once(depth: int, optimizer: str, method: str, steps: int, rate: float, seed: int) -> dict:
    scores = make_run(depth, optimizer, method, steps)(rate, seed)
    return {key: value.item() for key, value in scores.items()}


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

    batches = [
        [
            dict(zip(SETTINGS, (depth, optimizer, method, args.steps, rate, seed), strict=True))
            for rate, seed in itertools.product(RATES[optimizer], range(args.seeds))
        ]
        for depth, optimizer, method in itertools.product(
            args.depths, args.optimizers, args.methods
        )
    ]
    runs: dict[tuple, dict[float, list[dict]]] = {}
    for row in sweep.complete(args.results, batches, train_once):
        by_rate = runs.setdefault((row["optimizer"], row["depth"], row["method"]), {})
        by_rate.setdefault(row["rate"], []).append(row)
    header = ["Layers", "Method", "Test bits/dim", "Rate", "Clip rate", "At the lowest rate"]
    for optimizer in args.optimizers:
        rows = [
            [str(depth), method, *summarize(runs[optimizer, depth, method])]
            for depth, method in itertools.product(args.depths, args.methods)
        ]
        print(f"\n## {optimizer}, at rates of {', '.join(map(str, RATES[optimizer]))}\n")
        print(sweep.table([*header, "Diverged (by rate)"], rows))


if __name__ == "__main__":
    main()
