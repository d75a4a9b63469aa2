"""`monitor`, alone and in the step. What `report` makes of it is in tests/report."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optaxclip as oc
from helpers import INF, NAN, close, f32, norm64, once, random_like, run, same_bits, slow
from meshes import on_shards


def watch64(norms):
    """One group's usual norm, and its worst spike as (factor, call)."""
    seen, usual, worst = [], 0.0, (0.0, -1)
    for call, norm in enumerate(np.float64(norms)):
        if not 0 < norm < INF:
            continue
        seen.append(norm)
        if len(seen) <= 5:
            usual = np.exp(np.mean(np.log(seen)))
        else:
            worst = max(worst, (norm / usual, call)) if len(seen) > 20 else worst
            usual += (min(norm, 10 * usual) - usual) / min(len(seen), 20)
    return usual, worst


@pytest.mark.full_compiler
@pytest.mark.parametrize("scale", [1, 1e-28, 1e28])
def test_the_record_matches_float64_at_any_scale(scale):
    rng = np.random.default_rng(0)
    odd = rng.choice([1, 0, 1e3, NAN, INF], (80, 6), p=[0.8, 0.05, 0.05, 0.05, 0.05])
    odd[:25][odd[:25] == 1e3] = 1  # The first 20 norms are held to the largest group's.
    norms = np.float32(scale * rng.lognormal(0, 1, (80, 6)) * odd)
    _, state = run(oc.monitor(stacked="s"), {"s": norms})
    usual, worst = zip(*map(watch64, norms.T), strict=True)
    close(state.usual_norm, usual, 1e-4)
    close(np.stack([state.spike_factor, state.spike_call], 1), worst, 1e-4)
    bad = ~np.isfinite(norms)
    close([state.nonfinite_calls, state.first_nonfinite], [bad.sum(0), bad.argmax(0)])
    assert state.spoiled_calls == bad.any(1).sum()


def test_it_changes_no_bit():
    grads = {"a": f32(NAN, -INF, -0.0, 1e-45), "b": jnp.ones(2, jnp.bfloat16), "c": jnp.arange(2)}
    tx = oc.monitor()
    same_bits(jax.jit(tx.update)(grads, tx.init(grads))[0], grads)


@pytest.mark.full_compiler
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("accumulate", [1, slow(3)])
def test_a_step_is_the_same_bit_for_bit_with_it(accumulate):
    grads = random_like({"a": (12, 300), "s": (12, 3, 70)})
    grads["a"] = grads["a"].at[4, 0].set(NAN)
    params = jax.tree.map(lambda x: x[0], grads)
    watched, plain = (
        run(oc.stabilize(optax.adam(0.1), accumulate=accumulate, monitor=m), grads, params)
        for m in (oc.monitor(stacked="s"), None)
    )
    # JAX 0.7 compiles the clipper's sums another way beside the monitor's, and rounds them so.
    same = same_bits if jax.__version_info__ >= (0, 8) else functools.partial(close, atol=1e-7)
    same((watched[0], oc.upgrade_state(watched[1], plain[1])), plain)


def test_metrics():
    grads = {"a": f32(3, 4), "b": f32(0), "c": f32(1)}
    params = {"a": f32(6, 8), "b": f32(0), "c": f32(0)}
    found = oc.metrics(once(oc.monitor(relative=True, name="m"), grads, params)[1])
    expected = {"m/norm/a": 5, "m/norm/b": 0, "m/norm/c": 1}
    assert found == expected | {"m/ratio/a": 0.5, "m/ratio/b": 0, "m/ratio/c": INF}
    assert oc.metrics(once(oc.monitor(oc.GLOBAL, ord=1), grads)[1]) == {"monitor/norm": 8}
    assert oc.metrics(once(oc.monitor(quiet=True), grads)[1]) == {}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_in_the_step_it_sees_skipped_calls_unscaled_and_no_excluded_leaf(accumulate):
    grads = {"a": f32(24, 32), "b": f32(NAN, 1), "amax": f32(NAN)}
    monitor = oc.monitor(relative=True, exclude=oc.optional("amax"))
    tx = oc.with_clipping(
        optax.sgd(1.0), 1.0, accumulate=accumulate, exclude="amax", monitor=monitor
    )
    _, state = once(tx, grads, grads, loss_scale=8.0)
    expected = {"monitor/norm/a": 5, "monitor/norm/b": NAN, "skip/norm": NAN}
    close(oc.metrics(state, fields="norm"), expected)
    assert oc.report(state).suspects == ("b",)


def test_the_monitor_of_stabilize_follows_its_stacks_and_specs():
    tx = oc.stabilize(optax.sgd(1.0), stacked="s", specs=P(None, "x"))
    grads = random_like({"s": (3, 8)})
    grads["s"] = grads["s"].at[1, 7].set(NAN)
    state = on_shards(lambda g: once(tx, g, g)[1], P(None, "x"), P())(grads)
    assert oc.report(state).suspects == ("s/1",)
    close(state.monitor_state.latest_norm[0], norm64(grads["s"][0]))
    assert not any(key.startswith("monitor") for key in oc.metrics(state))


def test_a_run_can_gain_and_lose_a_monitor():
    with_it, without = (oc.with_clipping(optax.trace(0.5), 1.0, monitor=m) for m in (True, None))
    _, old = once(without, f32(3))
    _, new = with_it.update(f32(NAN), oc.upgrade_state(old, with_it.init(f32(0))))
    same_bits(oc.upgrade_state(new, with_it.init(f32(0))), new)
    same_bits(oc.upgrade_state(new, without.init(f32(0))), without.update(f32(NAN), old)[1])
    for tx, state in ((with_it, old), (without, new)):
        with pytest.raises(ValueError, match="upgrade_state"):
            tx.update(f32(1), state)


def test_mistakes():
    for wrong in (oc.monitor, oc.zclip(), "leaf"):
        with pytest.raises(TypeError, match=r"`monitor` must be oc\.monitor\(\.\.\.\)"):
            oc.stabilize(optax.sgd(1.0), monitor=wrong)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        once(oc.monitor(relative=True), f32(1))
    with pytest.raises(ValueError, match="another `relative`"):
        oc.monitor().update(f32(1), oc.monitor(relative=True).init(f32(1)))
    with pytest.raises(ValueError, match="rows for the groups"):
        oc.monitor().update({"a": f32(1)}, oc.monitor().init({"b": f32(1)}))
    with pytest.raises(ValueError, match="`quiet`"):
        oc.monitor(quiet="yes")
