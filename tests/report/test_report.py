"""`report` on made-up gradients, and on the forms that a state can take."""

import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optaxclip as oc
from helpers import NAN, f32, once, run, slow
from optaxclip._report.findings.blame import likeliest_first

WATCH = oc.monitor(stacked="s")


def of(tx, steps, params=None, **extra):
    return oc.report(run(tx, steps, params, **extra)[1])


def calm(calls=40, layers=4):
    return np.ones((calls, layers), np.float32)


@pytest.mark.parametrize(
    ("affected", "sound", "wholly", "first"),
    [
        ("embed b0/w b1/w b2/w", "b3/w head", False, "b2/w"),
        ("b2/w b3/w b10/w", "b0/w b1/w", False, "b2/w"),  # The layers run backwards.
        ("Conv_7 Dense_0", "Dense_1", False, "Dense_0"),
        ("b0/d0 b0/d1 b1/d0", "b1/d1 b2/d0 b2/d1", False, "b1/d0"),
        ("embed b9 b10", "head", False, "b10"),
        ("d0/w d0/b d1/w d1/b d2/w", "d2/b d3/w d3/b", True, "d1/w"),
    ],
)
def test_the_layer_next_to_a_sound_one_is_blamed(affected, sound, wholly, first):
    assert likeliest_first(affected.split(), sound.split(), wholly=wholly)[0] == first


def test_the_earliest_nan_comes_first():
    norms = calm()
    norms[10, 0], norms[11:] = NAN, NAN
    report = of(WATCH, {"s": norms})
    assert report.suspects == ("s/0",)
    assert "At call 10," in report.findings[0] and "in 30 of 40 calls" in report.findings[0]


def test_where_all_is_nan_the_spike_before_it_names_the_layer():
    norms = calm()
    norms[19, 1], norms[20:] = 1e6, NAN
    report = of(WATCH, {"s": norms})
    assert report.suspects[0] == "s/1" and "diverged" in report.findings[0]


def test_a_slow_divergence_is_found_and_a_layer_that_wakes_up_is_not():
    norms = calm()
    norms[:, 2] = 1.3 ** np.arange(40)
    (finding,) = of(WATCH, {"s": norms}).findings
    assert "has grown" in finding and "in s/2" in finding
    norms[:, 2] = np.r_[0, 1e-4, [0.5] * 38]
    assert not of(WATCH, {"s": norms}).findings


def test_one_spike_does_not_hide_a_larger_one():
    norms = calm()
    norms[[10, 12], 3] = 1e3, 1e4
    assert of(WATCH, {"s": norms}).findings[0].startswith("At call 12,")


def test_a_group_that_dies_and_those_that_only_pause_or_are_empty():
    norms = calm()
    norms[15:, 0], norms[-15:, 1], norms[:30, 2] = 0, 0, 0
    report = of(WATCH, {"s": norms, "empty": np.ones((40, 0), np.float32)})
    assert report.suspects == ("s/0",) and "zero since call 15" in report.findings[0]


def test_a_limit_that_always_binds_is_given_with_its_factor():
    norms = calm() * np.float32([0.5, 1.2, 50, 4])
    report = of(oc.clip_by_leaf_norm(1.0, stacked="s"), {"s": norms})
    assert report.suspects == ("s/2", "s/3")
    assert "On 100% of steps" in report.findings[0] and "50 times the limit" in report.findings[0]
    noisy = np.random.default_rng(0).lognormal(0, 1, 300).astype(np.float32)
    assert not of(oc.autoclip(), noisy).findings


def test_agc_may_always_clip_a_few_leaves_but_not_all():
    tx, params = oc.adaptive_grad_clip(0.1, stacked="s"), {"s": f32(1, 100, 100, 100)}
    assert not of(tx, {"s": calm()}, params).findings
    assert of(tx, {"s": 1e3 * calm()}, params).suspects[0] == "s/0"


def test_an_update_that_is_not_finite():
    tx = oc.stabilize(optax.sgd(lambda step: jnp.where(step == 1, NAN, 0.001)), monitor=None)
    (finding,) = of(tx, f32(1, 1, 1), 1.0).findings
    assert finding.startswith("On 1 of 3 steps, the cap met a NaN or Inf in the optimizer's")


def test_skipped_windows_count_as_steps_and_not_as_calls():
    tx = oc.with_clipping(optax.sgd(1.0), 1.0, accumulate=4, skip_above=0.1)
    (finding,) = of(tx, f32(*[1] * 12, NAN)).findings
    assert "3 of 3 steps and 1 of 13 micro-batches" in finding and "most of them" in finding


def test_without_a_monitor_it_says_what_it_knows_and_how_to_learn_more():
    grads = {"a": f32(3, 4), "b": f32(NAN, 1)}
    guarded = oc.report(once(oc.with_clipping(optax.sgd(1.0), 1.0), grads)[1])
    assert not guarded.suspects and "skipped 1 of 1 step." in guarded.findings[0]
    by_leaf = oc.report(once(oc.clip_by_leaf_norm(1.0), grads)[1])
    assert by_leaf.suspects == ("b",)
    plain = oc.report(oc.clip(1.0).init(grads))
    assert not plain.findings and "no clipper" in str(plain) and "No findings" not in str(plain)
    assert all("oc.monitor()" in str(report) for report in (guarded, by_leaf, plain))
    assert "oc.monitor(journal=True)" in str(oc.report(oc.monitor().init(grads)))
    assert "value=loss" in str(oc.report(once(oc.monitor(journal=True), grads)[1]))


def test_a_monitor_behind_the_guard_is_not_taken_at_its_word():
    report = of(oc.skip_bad_steps(oc.monitor()), f32(1, NAN, 1))
    assert "Look for a NaN gradient" in report.findings[0] and "only 2 of 3 calls" in str(report)


def test_a_run_that_recovers_has_not_diverged():
    norms = calm()
    norms[19, 1], norms[20] = 1e6, NAN
    assert "diverged" not in of(WATCH, {"s": norms}).findings[0]


def test_each_finding_names_its_runs_and_the_page_stays_short():
    norms = np.ones((3, 4, 40, 300), np.float32)
    norms[0, 1, 20, 7], norms[2, 3, 30, 9] = 1e3, NAN
    states = jax.vmap(jax.vmap(lambda x: run(WATCH, {"s": x})[1]))
    report = oc.report(states(norms))
    assert [x[:23] for x in report.findings] == [
        "Run (2, 3): At call 30,",
        "Run (0, 1): At call 20,",
    ]
    assert report.suspects == ("s/9", "s/7") and str(report).startswith("12 runs: 40 calls")
    one_axis = jax.tree.map(lambda x: x[2], states(norms))
    assert oc.report(one_axis).findings[0].startswith("Run 3: ")

    norms[..., 5, :200] = NAN
    assert oc.report(states(norms[[1, 1, 1]])).findings[0].startswith("All runs: ")
    norms.reshape(12, 40, 300)[range(12), range(10, 22), 250] = 1e5
    report = oc.report(states(norms))
    assert len(report.findings) > 12 and len(str(report)) < 2500


def test_inside_jit_it_says_what_to_do():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(oc.report)(oc.monitor().init(f32(1)))


@pytest.mark.parametrize("accumulate", [1, slow(2)])
def test_a_checkpoint_gives_the_same_report_with_or_without_a_target(accumulate, through_orbax):
    tx = oc.stabilize(optax.sgd(9.0), stacked="s", accumulate=accumulate)
    norms, params = calm(), {"s": jnp.ones(4)}
    norms[7, 2] = NAN
    _, state = run(tx, {"s": norms}, params)
    expected, saved = oc.report(state), flax.serialization.to_bytes(state)
    assert len(expected.findings) == 2
    for restored in (
        flax.serialization.from_bytes(tx.init(params), saved),
        flax.serialization.msgpack_restore(saved),
        pickle.loads(pickle.dumps(state)),
        through_orbax({"opt_state": state, "params": params}),
    ):
        assert oc.report(restored) == expected


@pytest.mark.usefixtures("standard_promotion")
def test_a_restored_nnx_optimizer(through_orbax):
    def make():
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        tx = oc.with_logging(oc.stabilize(optax.adam(1e-3)))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    model, optimizer = make()
    grads = nnx.grad(lambda model: jnp.sqrt(model.layers[0].bias[...]).sum())(model)
    nnx.jit(nnx.Optimizer.update)(optimizer, model, grads)
    _, fresh = make()
    raw = nnx.to_pure_dict(nnx.state(optimizer))
    nnx.update(fresh, through_orbax(nnx.state(optimizer), nnx.state(fresh)))
    assert oc.report(fresh.opt_state).suspects == ("layers/0/bias",)
    assert oc.report(fresh) == oc.report(optimizer)
    for nameless in (raw, jax.tree.map(lambda x: {"value": x}, raw)):
        assert oc.report(nameless) == oc.report(optimizer)


@pytest.mark.usefixtures("standard_promotion")
def test_a_restored_equinox_state(tmp_path):
    params = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.is_array)
    grads = eqx.tree_at(lambda x: x.layers[1].bias, params, f32(NAN, 0))
    tx = oc.with_clipping(optax.sgd(1.0), 1.0, monitor=True)
    eqx.tree_serialise_leaves(tmp_path / "state", jax.jit(tx.update)(grads, tx.init(params))[1])
    restored = eqx.tree_deserialise_leaves(tmp_path / "state", tx.init(params))
    assert oc.report(restored).suspects == ("layers/1/bias",)
