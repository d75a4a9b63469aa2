"""Each piece of the report's advice, followed on a run that prompts it."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
from studies import faults, healthy, healthy_tasks, rare_tasks, resuming, sweep, tasks
from studies.faults import DEFAULT, MODELS, Plant

TOO_HIGH = [1, 10, 100, 1000]
SEEDS = 4
# Beside the four models, each with its tuned rate. The brake is too tight for the last two.
_SUITED = ("PPO", "DQN", "GAN", "LoRA", "variational", "Muon")
_TOO_TIGHT = ("a mean for a sum", "GRPO, further from it")
_SAVED = healthy.saved()
RATED = {problem: _SAVED[problem]["rate"] for problem in (*_SUITED, *_TOO_TIGHT)}


def finding(checkpoint: dict, kind: str) -> str:
    return next((x for x in oc.report(checkpoint).findings if x.kind == kind), "")


def advised(text: str, pattern: str) -> float:
    """The factor that it names, or 1."""
    found = re.search(pattern.format("([0-9.]+(?:e-[0-9]+)?)"), text)
    return float(found[1]) if found else 1.0


def _scores(**scores: Any) -> dict:
    return {key: float(f"{x:.3g}") if np.isfinite(x) else None for key, x in scores.items()}


def _at_multiples(problem: str) -> tuple[Callable[[int, float], tuple], float]:
    """From a seed and a multiple of the tuned rate to the error and the state; the first error."""
    if problem in MODELS:
        train = faults.trainer(problem, DEFAULT)

        def of_model(seed: int, times: float) -> tuple:
            run = train(seed, Plant(overall_rate=float(times)))
            return run.held_out, run.checkpoints[-1]

        return of_model, train(0, Plant()).untrained
    run, task = healthy.on_problem(problem, "stabilize"), healthy.EVERY[problem][0]()
    untrained = task.held_out(tasks.start(task, 0)[0])
    return lambda seed, times: run(seed, times * RATED[problem]), untrained


def lower_rate(problem: str) -> dict:
    """At each multiple, means over the seeds for which the report names a rate."""
    (train, untrained), rows = _at_multiples(problem), []
    for times in TOO_HIGH:
        tried = []
        for seed in range(24 if problem in healthy_tasks.NOISY else SEEDS):
            before, saved = train(seed, times)
            if text := finding(saved, "rate"):
                left = times * advised(text, "Try {} times")
                tried.append((before, left, train(seed, left)[0]))
        means = zip(("before", "times", "after"), np.mean(tried, 0), strict=True) if tried else ()
        rows.append(_scores(**dict(means)))
    return {"rates": rows} | _scores(untrained=untrained)


def does_as_well(trial: dict, untrained: float) -> bool:
    return trial["after"] - trial["before"] <= resuming.WELL * abs(untrained - trial["before"])


def fit(task: tasks.Task, tx: optax.GradientTransformation, start: dict | None = None) -> dict:
    """The last checkpoint, of a new run or of one that goes on from `start` for as long again."""
    params, keys = tasks.start(task, int(start is not None))
    first = (start["params"], start["opt_state"]) if start else (params, tx.init(params))
    params, state = jax.lax.scan(tasks.make_step(task, tx), first, keys)[0]
    return {"params": params, "opt_state": state}


def _compare(task: tasks.Task, before: dict, after: dict, kind: str, words: str) -> dict:
    if words not in finding(before, kind):
        raise ValueError(f"The report did not say {words!r}:\n{oc.report(before)}")
    return _scores(before=task.held_out(before["params"]), after=task.held_out(after["params"]))


def fresh_moments(_: str) -> dict:
    task, tx = healthy_tasks.perceptron(), oc.stabilize(optax.adam(3e-3))
    early = fit(task._replace(steps=20), tx)
    mu = optax.tree.scale(jnp.nan, optax.tree.get(early["opt_state"], "mu"))
    first = fit(task, tx, early | {"opt_state": optax.tree.set(early["opt_state"], mu=mu)})
    second = fit(task, tx, first | {"opt_state": tx.init(first["params"])})
    return _compare(task, first, second, "moments", "tx.init(params)")


def loosen_clip(_: str) -> dict:
    task = rare_tasks.two_heads(0.03).task._replace(steps=20_000)
    adam = optax.adam(3e-3)
    first = fit(task, oc.stabilize(adam))
    second = fit(task, oc.stabilize(adam, spike_ratio=None), first)
    return _compare(task, first, second, "recurring", "spike_ratio=None")


def raise_limit(_: str) -> dict:
    task, sgd = healthy_tasks.perceptron(), optax.sgd(0.1)
    first, second = (fit(task, oc.with_clipping(sgd, limit)) for limit in (0.01, 1.0))
    return _compare(task, first, second, "limit", "raise it")


def _with_a_wild_batch(task: tasks.Task) -> tasks.Task:
    wild = jax.random.key_data(tasks.start(task, 0)[1][30])

    def loss(params: Any, key: jax.Array) -> jax.Array:
        return jnp.where((jax.random.key_data(key) == wild).all(), 1e6, 1) * task.loss(params, key)

    return task._replace(loss=loss)


def add_clip(_: str) -> dict:
    task, adam = _with_a_wild_batch(healthy_tasks.perceptron()), optax.adam(1e-3)
    first, second = fit(task, optax.chain(oc.monitor(), adam)), fit(task, oc.stabilize(adam))
    return _compare(task, first, second, "spike", "oc.stabilize")


def after_divergence(_: str) -> dict:
    task = healthy_tasks.perceptron()
    first, second = (
        fit(task, optax.chain(oc.monitor(), optax.sgd(optax.linear_schedule(0, rate, 100), 0.9)))
        for rate in (1000.0, 0.01)
    )
    return _compare(task, first, second, "nonfinite", "Lower the learning rate")


def _root() -> tasks.Task:
    """Its optimum, 0.01, lies beside weights at which it is NaN."""
    return tasks.Task(
        lambda key: jnp.ones(()),
        lambda w, key: w - 0.2 * jnp.sqrt(w),
        lambda w: abs(w - 0.01),
        2000,
    )


def unstick(way: str) -> dict:
    task, tx = _root(), oc.stabilize(optax.adam(0.1))
    early, first = fit(task._replace(steps=5), tx), fit(task, tx)
    new = oc.stabilize(optax.adam(0.1 if way == "rewind" else 0.001), rewind=way == "rewind")
    state = oc.upgrade_state(early["opt_state"], new.init(early["params"]))
    return _compare(task, first, fit(task, new, early | {"opt_state": state}), "stuck", "rewind=")


def follow_pace(_: str) -> dict:
    task = tasks.flow()

    def at(rate: float) -> dict:
        sgd = tasks.optimizer("SGD", rate, task.steps)
        return fit(task, oc.with_clipping(sgd, 1.0, rewind=True))

    first = at(10.0)
    second = at(10.0 * advised(finding(first, "rewind"), "rate by {} or"))
    return _compare(task, first, second, "rewind", "multiply the learning rate")


# Each advice with its trial, and the problems that this is given.
OTHERS: dict[str, tuple[Callable[[str], dict], str]] = {
    "`moments`: go on from `tx.init`": (fresh_moments, "a perceptron"),
    "`recurring`: `spike_ratio=None`": (loosen_clip, "weighted labels beside a noisy head"),
    "`limit`: raise it": (raise_limit, "a perceptron under SGD"),
    "`spike`: use `stabilize`": (add_clip, "a perceptron with no clip"),
    "`nonfinite`: lower the rate": (after_divergence, "a perceptron that diverges"),
    "`stuck`: lower the rate": (lambda _: unstick("rate"), "a root's edge"),
    "`stuck`: add `rewind`": (lambda _: unstick("rewind"), "a root's edge"),
    "`rewind`: multiply the rate by the pace": (follow_pace, "a flow of 32 layers"),
}
TRIALS = {"rate": lower_rate} | {name: trial for name, (trial, _) in OTHERS.items()}


def jobs() -> list[list[dict]]:
    rates = [[{"advice": "rate", "problem": x}] for x in (*MODELS, *RATED)]
    return rates + [[{"advice": x, "problem": problem}] for x, (_, problem) in OTHERS.items()]


def tables(rows: list[dict]) -> list[str]:
    found = {(row["advice"], row["problem"]): row for row in rows}

    def change(row: dict) -> str:
        scores = (row[key] for key in ("before", "after"))
        return " → ".join("lost" if x is None or x > 1e3 else f"{x:g}" for x in scores)

    def of_rates(problem: str) -> list[str]:
        def cell(trial: dict) -> str:
            text = f"{change(trial)} ({trial['times']:.2g})"
            return text if does_as_well(trial, row["untrained"]) else f"**{text}**"

        row = found["rate", problem]
        return [problem, f"{row['untrained']:g}", *(cell(x) if x else "" for x in row["rates"])]

    header = ["Problem", "Untrained", "Tuned", *(f"{x} times" for x in TOO_HIGH[1:])]
    others = ([x, problem, change(found[x, problem])] for x, (_, problem) in OTHERS.items())
    return [
        sweep.table(header, map(of_rates, (*MODELS, *RATED))),
        sweep.table(["Advice", "Run", "Error"], others),
    ]
