"""The manual's main table of speed and memory, as Markdown."""

import functools
import gc
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optaxclip as oc
from optaxclip._report.text import say
from optaxclip._selfcheck.timing import Runner, race, ratio, training_step
from optaxclip._selfcheck.transformer import Shapes, fill, transformer_loss

BRAKE: dict[str, Any] = {"brake": True, "typical_loss": 10.0}  # It binds on every step.
ROUNDS = 40
_RUN_AHEAD = 0.02  # Seconds: one step on a CPU, and many on a GPU.
_PEERS = {"global clip": "clip", "`with_clipping`": "guard", "`stabilize`": "guard"}


class Scenario(NamedTuple):
    title: str
    tokens: int  # Zero if the gradients are given.
    seconds: float  # For its rounds.


SCENARIOS = [
    Scenario("optimizer alone", 0, 35),
    Scenario("whole step, 128 tokens", 128, 55),
    Scenario("whole step, 1024 tokens", 1024, 130),
]


def adamw(*clippers: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(*clippers, optax.adamw(1e-3))


def row(*cells: str) -> None:
    say(f"| {' | '.join(cells)} |")


def _contenders() -> dict[str, optax.GradientTransformation]:
    """The first is in no ratio of compile times, so it bears a GPU's tuning of matrix products."""
    clipped = adamw(optax.clip_by_global_norm(1.0))
    return {
        "none": adamw(),
        "clip": clipped,
        "global clip": adamw(oc.clip_by_global_norm(1.0)),
        "guard": optax.apply_if_finite(clipped, 5),
        "`with_clipping`": oc.with_clipping(adamw(), 1.0),
        "`stabilize`": oc.stabilize(adamw(), **BRAKE),
    }


def _whole_step(
    tokens: int, tx: optax.GradientTransformation, params: Any, state: Any, _: None
) -> Any:
    return training_step(tx, params, state, jax.grad(transformer_loss)(params, tokens))


def _figure(x: float) -> str:
    return f"{x:.2f}" if x < 10 else f"{x:.0f}"


def _print_rows(scenario: Scenario, params: Any, deadline: float) -> tuple[int, float]:
    """Returns the number of rounds, and the seconds that passed before them."""
    start, runners = time.perf_counter(), {}
    step = functools.partial(_whole_step, scenario.tokens) if scenario.tokens else training_step
    for name, tx in _contenders().items():
        runners[name] = Runner(step, tx, params, None if scenario.tokens else params)
        runners[name].compile()
    ready = time.perf_counter()
    seconds = min(scenario.seconds, deadline - ready)
    times = race(runners, ROUNDS, seconds=seconds, run_ahead=_RUN_AHEAD)
    for name, peer in _PEERS.items():
        scratch = runners[name].scratch, runners[peer].scratch
        row(
            scenario.title,
            name,
            _figure(1e3 * float(np.median(times[name]))),
            ratio(times[name], times[peer]),
            f"{np.median(np.divide(times[name], times['none'])):.2f}",
            f"{runners[name].compile_times[0] / runners[peer].compile_times[0]:.2f}",
            " / ".join("?" if x is None else _figure(x / 1e6) for x in scratch),
        )
    return len(times["none"]), ready - start


def print_table(shapes: Shapes, deadline: float = math.inf) -> bool:
    """Whether it is whole. It leaves out the steps that it could not compile by the `deadline`."""
    params = fill(shapes, "float32")
    size = sum(x.size for x in jax.tree.leaves(params))
    say(f"A transformer of {size / 1e6:.2g}M parameters under AdamW. Below 1, ours is faster.")
    say("The peer is optax.clip_by_global_norm, inside apply_if_finite for the guarded rows.\n")
    header = ["Step", "Ours", "ms", "÷ Optax", "÷ no clipping", "Compile ÷ Optax"]
    row(*header, "Scratch MB, ours / Optax")
    say("|---" * (len(header) + 1) + "|")
    counts, setup = [], 0.0
    for scenario in SCENARIOS:
        if time.perf_counter() + setup > deadline:
            break
        rounds, setup = _print_rows(scenario, params, deadline)
        counts.append(str(rounds))
        gc.collect()  # The device gets these contenders' weights and moments back.
    say(f"\nRounds: {', '.join(counts) or 'none'}. ± is half the interquartile range.")
    for scenario in SCENARIOS[len(counts) :]:
        say(f"No time was left for the {scenario.title}. Run again with --only speed.")
    return len(counts) == len(SCENARIOS)
