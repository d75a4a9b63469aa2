"""The methods that the small studies compare, and how one of them is run on a task."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optaxclip as oc
from studies import tasks

BARE = "bare"


def before(clipper: Callable) -> Callable:
    return lambda optimizer: optax.chain(clipper(), optimizer)


STEPS = {
    "stabilize": oc.stabilize,
    "no loss": lambda optimizer: tasks.without_loss(oc.stabilize(optimizer)),
}
CLIPPERS = {
    "median": before(oc.clip_by_median),
    "cap": lambda optimizer: optax.chain(optimizer, oc.clip_by_update_ratio()),
    "ZClip": before(oc.zclip),
    "AutoClip": before(oc.autoclip),
    "AdaGC": before(oc.adagc),
    "rolling": before(oc.clip_by_rolling_std),
    "AGC": before(oc.adaptive_grad_clip),
    "SPAM": before(oc.spam_clip),
}
METHODS = {
    **STEPS,
    **CLIPPERS,
    BARE: optax.with_extra_args_support,
    "skip_ratio=10": lambda optimizer: oc.with_clipping(optimizer, None, skip_ratio=10.0),
    "a count of 4": lambda optimizer: optax.chain(
        oc.clip_by_median(recurring=4), oc.stabilize(optimizer, spike_ratio=None)
    ),
    "typical_loss": lambda optimizer: oc.stabilize(optimizer, typical_loss=1e-3),
}


def runner(make: Callable, optimizer: str, method: str) -> Callable:
    """From a seed, a rate and the task's arguments to its score and the last state."""

    @jax.jit
    def run(seed: jax.Array, rate: jax.Array, *given: jax.Array) -> tuple[jax.Array, Any]:
        task = make(*given)
        tx = METHODS[method](tasks.optimizer(optimizer, rate, task.steps))
        params, state = tasks.finish(task, tx, seed)
        return task.held_out(params), state

    return run


def scores(run: Callable, seeds: int, *given: Any) -> np.ndarray:
    return np.array([run(seed, *given)[0] for seed in range(seeds)], float)


def findings(run: Callable, seed: int, *given: Any) -> list[str]:
    """Their kinds, and where the report says that a stage has given way."""
    report = oc.report(run(seed, *given)[1])
    said = [x for x in ("let go", "rare signal") if x in str(report)]
    return [*dict.fromkeys(f"`{x.kind}`" for x in report.findings), *said]
