"""Healthy runs, and what the report may truly say of each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import optaxclip as oc
from studies import (
    designed_tasks,
    faults,
    healthy,
    healthy_tasks,
    shifting_tasks,
    study,
    tasks,
)

PARTS = 5  # A run is asked after each.


class Healthy(NamedTuple):
    make: Callable[[], tasks.Task]
    optimizer: str
    rate: float
    true: str = ""  # The kinds of finding that its design bears out.


def _tuned() -> dict[str, Healthy]:
    """The problems of studies/healthy.py that `stabilize` does not harm."""
    every = healthy_tasks.PROBLEMS | healthy_tasks.ODD
    rates = {x: row["rate"] for x, row in healthy.saved().items() if row["ratio"] <= 1.25}
    true = dict.fromkeys(["GRPO", "GRPO, near its reference", "PPO", "DQN", "GAN"], "loss")
    true |= dict.fromkeys(["curriculum", "two tasks in turn"], "loss shift")
    return {x: Healthy(*every[x], rates[x], true.get(x, "")) for x in every if x in rates}


def _of_the_study(*cases: tuple[str, str]) -> dict[str, Healthy]:
    own = study.TASKS
    return {f"{x} ({y})": Healthy(own[x].make, y, own[x].tuned[y]) for x, y in cases}


CHOSEN_ON = {
    **_tuned(),
    **_of_the_study(("flow", "SGD")),
    "cart-pole": Healthy(tasks.cart_pole, "AdamW", study.TASKS["cart-pole"].tuned["AdamW"], "loss"),
    "eight schools": Healthy(healthy_tasks.eight_schools, "AdamW", 0.03),
    "DQN that slips": Healthy(lambda: shifting_tasks.dqn(0.2), "Adam", 1e-3, "loss shift"),
    "an unused leaf": Healthy(designed_tasks.unused_leaf, "AdamW", 0.01, "dead"),
    "an added term": Healthy(designed_tasks.added_term, "Adam", 3e-3, "loss shift"),
    "new labels": Healthy(designed_tasks.new_labels, "Adam", 3e-3, "loss shift"),
    "noise in stages": Healthy(lambda: designed_tasks.rising_noise(4), "Adam", 3e-3, "loss shift"),
}
HELD_OUT = {
    **_of_the_study(("small ResNet", "AdamW"), ("recurrent", "Muon")),
    **_of_the_study(("transformer", "SGD"), ("flow from 0", "AdamW")),
    "logistic GAN": Healthy(lambda: shifting_tasks.gan(False), "Adam, b1 0.5", 3e-3, "loss"),
    "a frozen layer": Healthy(lambda: designed_tasks.frozen(0), "AdamW", 0.01, "dead"),
    "a layer frozen late": Healthy(lambda: designed_tasks.frozen(450), "SGD", 0.03, "dead"),
    "rising noise": Healthy(lambda: designed_tasks.rising_noise(1000), "Adam", 3e-3, "loss shift"),
    "more classes": Healthy(designed_tasks.more_classes, "Adam", 0.01, "loss shift"),
    "annealed VAE": Healthy(designed_tasks.annealed_autoencoder, "Adam", 3e-3, "loss"),
}
PROBLEMS = CHOSEN_ON | HELD_OUT


def _until(calls: jax.Array, tx: Any) -> optax.GradientTransformationExtraArgs:
    """After so many calls, nothing moves. That gives the checkpoints of a task's own loop."""

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple:
        new, held = tx.update(grads, state, params, **extra), (optax.tree.zeros_like(grads), state)
        return optax.tree.where(state.monitor_state.calls_seen < calls, new, held)

    return optax.GradientTransformationExtraArgs(tx.init, update)


@functools.lru_cache(maxsize=1)
def trainer(problem: str) -> Callable[[int], list[dict]]:
    """From a seed to the checkpoints."""
    make, optimizer, rate, _ = PROBLEMS[problem]
    task = make()
    tx = oc.stabilize(tasks.optimizer(optimizer, rate, task.steps), stacked=task.stacked)

    @jax.jit
    def in_one_scan(seed: jax.Array) -> list[dict]:
        params, keys = tasks.start(task, seed)
        return faults.checkpoints(tasks.make_step(task, tx), (params, tx.init(params)), keys, PARTS)

    @jax.jit
    def after(seed: jax.Array, calls: jax.Array) -> dict:
        params, state = tasks.finish(task, _until(calls, tx), seed)
        return {"params": params, "opt_state": state}

    ends = [task.steps * (part + 1) // PARTS for part in range(PARTS)]
    return (lambda seed: [after(seed, x) for x in ends]) if task.loop else in_one_scan


def verdict(saved: list[dict], true: str = "") -> dict:
    reports = [oc.report(one) for one in saved]
    found = {x.kind for report in reports for x in report.findings}
    return {
        "found": sorted(found),
        "untrue": sorted(found - set(true.split())),
        "sent_back": any(x.last_good_call is not None or "Resume" in str(x) for x in reports),
    }
