"""ZClip and AdaGC on bursts of spikes, against their papers in float64."""

import jax
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, run
from optaxclip._selfcheck.reference.rules import adagc64, zclip64


def bursts(height):
    norms = 0.5 + 0.1 * np.random.default_rng(0).random(400, np.float32)
    for start, length in ((120, 2), (170, 3), (230, 8), (300, 30)):
        norms[start : start + length] *= height
    return norms


papers = pytest.mark.parametrize(("make", "model"), [(oc.zclip, zclip64), (oc.adagc, adagc64)])


@papers
@pytest.mark.parametrize(
    ("given", "heights"), [({}, (12, 100, 700)), ({"catch_up": None}, (12, 1e4, 1e30))], ids=str
)
def test_bursts_are_clipped_as_in_the_paper(make, model, given, heights):
    tx = make(max_norm=None, **given)
    for norms in map(bursts, heights):
        close(run(tx, norms)[0], model(np.float64(norms)), rtol=1e-4)


@papers
def test_a_lower_trigger_lifts_the_average_from_the_second_spike(make, model):
    norms = bursts(50)
    found, paper = run(make(max_norm=None, catch_up=10), norms)[0], model(np.float64(norms))
    close(found[:122], paper[:122], rtol=1e-4)
    assert found[329] > 5 * paper[329]


@pytest.mark.parametrize("make", [oc.zclip, oc.adagc])
def test_none_ends_a_catch_up_that_a_stored_state_had_begun(make):
    _, state = run(make(warmup=2), f32(1e-5, 1e-5, 1e-5, 0.5, 0.5))
    going_on, ended = (
        run(make(warmup=2, catch_up=x), f32(*[0.5] * 200), state=state)[0] for x in (1e3, None)
    )
    assert going_on[-1] == 0.5 and ended[-1] < 1e-4


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("first_rate", [1e-6, 2e-3])
def test_by_default_adagc_follows_a_lora_from_its_small_start(first_rate):
    """The first factor's gradient is in proportion to the second, which a warm-up keeps small."""
    target = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
    schedule = optax.linear_schedule(first_rate, 0.02, 100)

    def share_kept(**given):
        tx = optax.chain(oc.adagc(**given), optax.adam(schedule))

        def step(carry, key):
            noisy = target + jax.random.normal(key, (8, 8))
            grads = jax.grad(lambda p: ((p["down"] @ p["up"] - noisy) ** 2).mean())(carry[0])
            updates, state = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), oc.metrics(state)[
                "clip/scale/down"
            ]

        params = {"down": target[:, :2] / 3, "up": np.zeros((2, 8), np.float32)}
        keys = jax.random.split(jax.random.key(0), 400)
        return jax.lax.scan(step, (params, tx.init(params)), keys)[1][-50:].mean()

    assert share_kept() > 0.8 and share_kept(catch_up=None) < 0.1


@pytest.mark.parametrize("make", [oc.zclip, oc.adagc])
@pytest.mark.parametrize("value", [0, 1, -5.0, NAN, True])
def test_a_bad_trigger_is_named(make, value):
    with pytest.raises((TypeError, ValueError), match=r"`catch_up`.*None"):
        make(catch_up=value)
