"""Whatever arrives, the optimizer is handed nothing harmful, and every refusal is counted."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, slow
from optaxclip._selfcheck.checks.steps import momentum_sgd
from optaxclip._selfcheck.reference.step import Model, Stabilized

pytestmark = pytest.mark.full_compiler

CALLS = 120
LIMIT_FROM_CALL = oc.clip_by_rule(lambda m: m.extra["limit"])


def draw_call(rng, weighted):
    def mostly(usual, *rare):
        return np.float32(rng.choice(rare) if rng.random() < 0.12 else usual)

    scale = mostly(rng.choice([1, 1000, 1024]), -1, 0, INF, NAN)
    grads = rng.uniform(0.5, 1.5, 3) * [1, -1, 1] * rng.choice([1] * 8 + [0, 300, 1e18, 1e25])
    grads = (grads * (scale if 0 < scale < INF else 1)).astype(np.float32)
    grads[rng.integers(3)] += mostly(0, NAN, INF, -INF, 3e38)
    return grads, {
        "value": mostly(rng.uniform(1, 2), NAN, INF, 1e30),
        "loss_scale": scale,
        "limit": mostly(rng.choice([1, INF]), NAN, -1, 0, 1e30),
        "skip": rng.random() < 0.05,
        "flush": rng.random() < 0.25,
        **({"tokens": mostly(rng.choice([0, 1, 7, 500]), -2, NAN, INF)} if weighted else {}),
    }


def spy(on_call):
    """An optimizer whose state is what it was last handed, and how often it has run."""

    def update(grads, state, params=None, *, value, limit):
        on_call(grads)
        return grads, {"grads": grads, "loss": value, "runs": state["runs"] + 1}

    def init(params):
        return {"grads": params, "loss": jnp.zeros(()), "runs": jnp.zeros((), int)}

    return optax.GradientTransformationExtraArgs(init, update)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("select", {"skip_ratio": 10.0}),
        ("select", {"accumulate": 3, "weight_by": "tokens"}),
        ("branch", {"accumulate": 2, "skip_above": 1e27}),
        slow("select", {"weight_by": "tokens", "skip_above": 1e27}),
        slow("select", {"accumulate": 2, "skip_ratio": 10.0}),
        slow("foreign", {"accumulate": 2}),
        slow("branch", {}),
        slow("eager", {"accumulate": 2, "weight_by": "tokens", "skip_ratio": 10.0}),
    ],
    ids=str,
)
def test_random_calls(way, options):
    watched = []

    def watch(grads):
        if way == "branch":  # A callback cannot be selected away.
            jax.debug.callback(watched.append, grads, ordered=True)

    clipper = optax.chain(LIMIT_FROM_CALL) if way == "foreign" else LIMIT_FROM_CALL
    tx, params = oc.with_clipping(spy(watch), clipper, **options), jnp.zeros(3)

    def step(grads, state, extra):
        updates, state = tx.update(grads, state, **extra)
        seen = {key: optax.tree.get(state, key) for key in ("grads", "loss", "runs")}
        return state, (updates, seen, oc.metrics(state))

    step = step if way == "eager" else jax.jit(step)
    for seed in range(1 if way == "eager" else 6):
        rng, model, state = np.random.default_rng(seed), Model(**options), tx.init(params)
        restore_at, last, taken = rng.integers(CALLS), (np.zeros(3), 0), []
        watched.clear()
        for index in range(CALLS):
            if index == restore_at:
                state = pickle.loads(pickle.dumps(state))
            grads, extra = draw_call(rng, "weight_by" in options)
            handed, expected = model.call(grads, **{key: float(x) for key, x in extra.items()})
            state, outputs = step(grads, state, jax.tree.map(jnp.asarray, extra))
            updates, seen, report = jax.device_get(outputs)
            assert {key: report[key] for key in expected} == expected, (seed, index)
            last = handed or last
            taken += [last[0]] * bool(handed)
            slack = 1e-6 * np.abs(last[0]).max()
            close(updates, last[0] * bool(handed), atol=slack)
            close(seen, {"grads": last[0], "loss": last[1], "runs": model.steps}, atol=slack)
            assert np.isfinite(np.square(seen["grads"]).sum())
        assert model.steps > 10 and model.refusals > 10
        if way == "branch":
            jax.effects_barrier()
            close(np.array(watched), np.array(taken), atol=1e-6)


def draw_run(rng, options):
    """Calls with stray faults, and with stretches of NaNs and of high losses."""
    stretch, left = None, 0
    for index in range(3 * CALLS):
        if (left := left - 1) < 0:
            stretch, left = rng.choice(["calm"] * 3 + ["nan", "high"]), rng.integers(5, 25)
        size = rng.choice([1, 50, NAN], p=[0.88, 0.06, 0.06]) * (1e3 if index == 0 else 1)
        grads = rng.normal(0.5, 1, 3) * (NAN if stretch == "nan" else size)
        extra = {
            "value": rng.uniform(1, 2) * 0.99**index * (1e9 if stretch == "high" else 1),
            "rate": rng.choice([0.01, 0.3, 30, NAN], p=[0.4, 0.4, 0.17, 0.03]),
            "tokens": rng.integers(1, 9) if "weight_by" in options else None,
        }
        odds = {"skip": 0.03, "flush": 0.1, "rewind": 0.01 if "rewind" in options else None}
        flags = {key: rng.random() < x for key, x in odds.items() if x}
        yield np.float32(grads), {k: np.float32(x) for k, x in extra.items() if x} | flags


@pytest.mark.parametrize(
    "options",
    [
        {"rewind": 7},
        {"brake": False, "rewind": 5, "accumulate": 3, "weight_by": "tokens", "skip_ratio": 10.0},
        slow({}),
        slow({"accumulate": 2}),
        slow({"brake": True, "rewind": 4, "accumulate": 2, "skip_above": 20.0}),
    ],
    ids=str,
)
def test_random_calls_with_the_brake_the_cap_and_rewind(options):
    tx = oc.stabilize(momentum_sgd(), **options)

    @jax.jit
    def step(grads, state, weights, extra):
        updates, state = tx.update(grads, state, weights, **extra)
        return state, (updates, oc.metrics(state))

    for seed in range(6):
        rng, model = np.random.default_rng(seed), Stabilized(**options)
        state = tx.init(weights := np.float32([20, -30, 10]))
        for index, (grads, extra) in enumerate(draw_run(rng, options)):
            told = {key: x if isinstance(x, bool) else float(x) for key, x in extra.items()}
            update, expected = model.call(grads, np.float64(weights), **told)
            state, outputs = step(grads, state, weights, extra)
            updates, report = jax.device_get(outputs)
            found = {key: report[key] for key in expected}
            assert found == pytest.approx(jax.tree.map(float, expected), 1e-4), (seed, index)
            close(updates, update, atol=1e-4 * np.abs(update).max())
            weights = weights + updates
        assert 0 < report["update/clip_rate"] < 1 and report.get("rewind/count", 9) > 1
