"""Each piece of the report's advice, followed on a run that prompts it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
from studies import faults, healthy_tasks, rare_tasks, sweep, tasks
from studies.faults import DEFAULT, MODELS, STEPS, Plant

TOO_HIGH = [10, 100, 1000]
GONE_BACK = ["rate changes sign", "corrupt data", "NaN weight", "NaN first moment", "NaN for good"]


def finding(checkpoint: dict, kind: str) -> str:
    return next((x for x in oc.report(checkpoint).findings if x.kind == kind), "")


def advised(text: str, pattern: str) -> float:
    """The factor that it names, or 1."""
    found = re.search(pattern.format("([0-9.]+(?:e-[0-9]+)?)"), text)
    return float(found[1]) if found else 1.0


def _scores(**scores: Any) -> dict:
    return {key: float(f"{x:.3g}") if np.isfinite(x) else None for key, x in scores.items()}


def lower_rate(model: str) -> dict:
    train, rows = faults.trainer(model, DEFAULT), []
    for times in TOO_HIGH:
        first = train(0, Plant(overall_rate=float(times)))
        factor = advised(finding(first.checkpoints[-1], "rate"), "Try {} times")
        second = train(0, Plant(overall_rate=times * factor))
        rows.append(_scores(before=first.held_out, times=times * factor, after=second.held_out))
    return {"rates": rows} | _scores(tuned=train(0, Plant()).held_out)


def go_back(fault: str, model: str) -> dict:
    """To the latest checkpoint before the last good call, with the cause removed."""
    train = faults.trainer(model, DEFAULT)
    first = train(0, faults.plant_of(fault, 0))
    fifths = oc.report(first.checkpoints[-1]).last_good_call // (STEPS // 5)
    second = train(0, Plant(), (fifths * STEPS // 5, first.checkpoints[fifths - 1]))
    return _scores(before=first.held_out, after=second.held_out)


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
BY_MODEL = {"rate": lower_rate} | {x: functools.partial(go_back, x) for x in GONE_BACK}
TRIALS = BY_MODEL | {name: trial for name, (trial, _) in OTHERS.items()}


def jobs() -> list[list[dict]]:
    by_model = [[{"advice": x, "problem": model} for x in BY_MODEL] for model in MODELS]
    return by_model + [[{"advice": x, "problem": problem}] for x, (_, problem) in OTHERS.items()]


def tables(rows: list[dict]) -> list[str]:
    found = {(row["advice"], row["problem"]): row for row in rows}

    def change(row: dict) -> str:
        scores = (row[key] for key in ("before", "after"))
        return " → ".join("lost" if x is None or x > 1e3 else f"{x:g}" for x in scores)

    def of_rates(model: str) -> list[str]:
        row = found["rate", model]
        return [
            model,
            f"{row['tuned']:g}",
            *(f"{change(x)} ({x['times']:g})" for x in row["rates"]),
        ]

    back = ([x, *(change(found[x, model]) for model in MODELS)] for x in GONE_BACK)
    others = ([x, problem, change(found[x, problem])] for x, (_, problem) in OTHERS.items())
    return [
        sweep.table(["Model", "Tuned", *(f"{x} times" for x in TOO_HIGH)], map(of_rates, MODELS)),
        sweep.table(["Gone back after", *MODELS], back),
        sweep.table(["Advice", "Run", "Error"], others),
    ]
