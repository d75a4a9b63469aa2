"""Whatever arrives, the optimizer is handed nothing harmful, and every refusal is counted."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, slow
from model import Model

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
