"""The rules with a history, where they differ from their references."""

import functools

import jax
import numpy as np
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, once, run, same_bits

RULES = [
    functools.partial(oc.autoclip, window=16),
    functools.partial(oc.autoclip, window=16, include_current=False),
    functools.partial(oc.zclip, warmup=5),
    functools.partial(oc.zclip, warmup=5, max_norm=None),
    functools.partial(oc.adagc, warmup=5, max_norm=None),
    functools.partial(oc.clip_by_rolling_std, window=8),
    functools.partial(oc.clip_by_median, 1.5, window=8),
]
# Cached, so that the tests of one rule share its compiled programs.
rules = pytest.mark.parametrize(
    "make", [functools.cache(make) for make in RULES], ids=range(len(RULES))
)


def noisy(count, seed=0):
    return 1 + 0.05 * np.random.default_rng(seed).standard_normal(count, np.float32)


@rules
def test_groups_have_separate_histories(make):
    a, b = 0.1 * noisy(30), 0.01 * noisy(30, 1)
    a[20], b[9], b[25] = 0.9, NAN, 0.5
    together, _ = run(make(per="*"), {"a": a, "b": b})
    close(together, {"a": run(make(), a)[0], "b": run(make(), b)[0]})
    assert together["a"][20] < 0.2 and together["b"][25] < 0.02


@rules
@pytest.mark.parametrize("bad", [NAN, INF, 0.0])
def test_history_is_untouched(make, bad):
    tx = make()
    for length in (0, 3, 12):
        state = run(tx, noisy(length))[1] if length else tx.init(0.0)
        same_bits(tx.update(bad, state)[1].rule_state, state.rule_state)


@rules
@pytest.mark.parametrize("zeros", [0, 1, 40])
def test_zero_gradients_do_not_pin_the_limit(make, zeros):
    norms = 0.5 * noisy(20)
    updates, _ = run(make(), np.concatenate([np.zeros(zeros, np.float32), norms]))
    assert (updates[zeros:] > 0.7 * norms).all()


@pytest.mark.full_compiler
@rules
def test_a_spike_whose_square_overflows_does_not_poison_the_history(make):
    norms = noisy(40)
    norms[[2, 20]] = 1e30
    updates, state = run(make(), norms)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((updates, state.rule_state)))
    assert (updates > 0.5).all()


@pytest.mark.parametrize(("std_floor", "steps"), [(0.0, None), (0.1, 700), (0.2, 130)])
def test_zclip_freezes_after_a_lasting_rise_unless_it_has_a_floor(std_floor, steps):
    norms = noisy(1100) * np.repeat(np.float32([1, 3]), [100, 1000])
    updates, _ = run(oc.zclip(max_norm=None, std_floor=std_floor), norms)
    if steps is None:
        assert updates[-100:].max() < 1.2
    else:
        close(updates[100 + steps :], norms[100 + steps :])


def test_zclip_takes_limits_by_group():
    tx = oc.zclip(max_norm={"a": lambda step: 2.0, "*": None}, per="*")
    close(once(tx, {"a": f32(8), "b": f32(8)})[0], {"a": [2], "b": [8]})


def test_adagc_warms_up_on_the_finite_groups_together():
    updates, _ = once(oc.adagc(), {"a": f32(3), "b": f32(4), "c": f32(NAN)})
    close(updates, {"a": [0.6], "b": [0.8], "c": [NAN]})


AVERAGES = [oc.adagc(), oc.zclip(), oc.zclip(max_norm=None, std_floor=0.1)]
averages = pytest.mark.parametrize("tx", AVERAGES, ids=range(len(AVERAGES)))


@averages
@pytest.mark.parametrize("small_steps", [1, 30, 100, 250])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_small_start_does_not_stall_a_group(tx, small_steps, sparse):
    norms = noisy(460) * np.repeat(np.float32([1e-4, 0.5]), [small_steps, 460 - small_steps])
    if sparse:
        norms[1::2] = 0
    norms[450] = 1e3
    updates, _ = run(tx, norms)
    assert (updates[440:450] >= 0.8 * norms[440:450]).all()
    assert updates[450] < 0.8


def test_adagc_catches_up_by_step_400_beside_another_leaf():
    late = np.repeat(np.float32([1e-4, 0.5]), [1, 399])
    updates, _ = run(oc.adagc(), {"late": late, "usual": np.full(400, 1.5, np.float32)})
    close(updates["late"][-1], 0.5)


@averages
def test_a_burst_of_spikes_is_not_taken_for_a_new_level(tx):
    norms = 0.1 * noisy(460)
    norms[200:205] = 1e3
    norms[210] = 1e3
    assert run(tx, norms)[0].max() < 0.2


@pytest.mark.parametrize(
    "tx",
    [oc.zclip(max_norm=None), oc.clip_by_rolling_std(), oc.clip_by_median(), oc.autoclip()],
    ids=range(4),
)
def test_no_rule_has_a_scale_of_its_own(tx):
    norms = np.float32([0.9, 1.1] * 50 + [10])
    plain, _ = run(tx, norms)
    assert plain[-1] < 2
    for scale in (1e-8, 1e-25, 1e8):
        close(run(tx, np.float32(scale) * norms)[0] / scale, plain)


@pytest.mark.full_compiler
@rules
def test_norms_near_the_least_float_give_no_nan(make):
    norms = np.float32(2e-38 * np.random.default_rng(0).lognormal(0, 0.3, 200))
    assert np.isfinite(run(make(), norms)[0]).all()
