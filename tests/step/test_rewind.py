"""When a run goes back, where to, and how it goes on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, run, same_bits, slow
from stuck import START, at, both, bowl, call, clipped, rewinds, root, spoiled, train

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAM = optax.adam(0.01)
CLIPPED, STABLE = clipped(ADAM, rewind=True), oc.stabilize(ADAM, rewind=True)
each_adam = pytest.mark.parametrize("tx", [CLIPPED, STABLE], ids=["clipped", "stabilize"])
N = 300


def barrier(w):
    return jnp.log(w) + 1e-6 / w**2


@both
@pytest.mark.parametrize(("loss", "rate", "best"), [(root, 0.1, 0.01), (barrier, 0.01, 2e-6**0.5)])
def test_a_run_that_left_its_domain_reaches_the_optimum(step, loss, rate, best):
    w, _, records = train(step(optax.adam(rate), rewind=True), loss, 1.0, np.ones(2000))
    close(w, best, rtol=0.001 if step is oc.stabilize else 0.1)  # A limit of 1 makes Adam chatter.
    assert records["skip/consecutive"].max() < 20 and not records["rewind/stuck"].any()


def test_without_rewind_it_stays_outside():
    w, _, records = train(oc.stabilize(optax.adam(0.1)), root, 1.0, np.ones(100))
    assert w < 0 and records["skip/consecutive"][-1] > 80


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (clipped, {}),
        (oc.stabilize, {"brake": True}),
        slow(clipped, {"accumulate": 3, "brake": True}),
        slow(oc.stabilize, {"accumulate": 64, "skip_ratio": 10.0}),
    ],
)
def test_a_healthy_run_with_stray_nans_is_unchanged(step, options):
    rng = np.random.default_rng(0)
    scales = np.where(rng.random(5000) < 0.2, NAN, rng.lognormal(size=5000))
    adamw = optax.adamw(optax.cosine_decay_schedule(0.01, 5000))
    grads = {"w": scales[:, None] * rng.normal(size=(5000, 3)), "b": scales}
    (updates, state), (expected, _) = (
        run(step(adamw, rewind=x, **options), grads, START, value=scales) for x in (True, False)
    )
    close(updates, expected, atol=1e-7)  # XLA may fuse a product and a sum in only one of them.
    assert oc.metrics(state)["rewind/count"] == 0 and oc.metrics(state)["rewind/pace"] == 1


def test_it_goes_on_as_adam_would_from_the_snapshot_at_half_the_pace():
    adam = optax.adam(optax.linear_schedule(0.1, 0.0, 40))
    tx = oc.with_clipping(adam, None, rewind=5)
    *_, records = train(tx, bowl, START, np.ones(20), rewind=at(20, 13))

    params, state, expected, snapshot = START, adam.init(START), [], None
    for index in range(20):
        if index == 13:
            moments = {key: optax.tree.get(snapshot[1], key) for key in ("mu", "nu")}
            updates, state = optax.tree.sub(snapshot[0], params), optax.tree.set(state, **moments)
        else:
            updates, state = adam.update(jax.grad(bowl)(params), state)
            updates = optax.tree.scale(1 if index < 13 else 1 / (2 - (index - 14) / 1000), updates)
        if index == 10:
            snapshot = params, state
        expected.append(updates)
        params = optax.apply_updates(params, updates)
    close(records["updates"], jax.tree.map(lambda *xs: np.stack(xs), *expected), rtol=1e-4)
    assert records["skip/steps"][-1] == 19 and rewinds(records) == [13]


@each_adam
def test_ten_bad_calls_go_back_and_nine_do_not(tx):
    *_, records = train(tx, bowl, START, spoiled(N, np.s_[70:79]))
    assert rewinds(records) == []
    *_, records = train(tx, bowl, START, spoiled(N, np.s_[70:80]))
    assert rewinds(records) == [80]
    close(call(records["params"], 81), call(records["params"], 50), atol=1e-6)
    assert records["rewind/pace"][80] == 0.5


def test_the_pace_recovers_in_a_thousand_steps():
    *_, records = train(CLIPPED, bowl, START, np.ones(1100), rewind=at(1100, 9))
    close(records["rewind/pace"][509], 2 / 3, rtol=1e-3)
    assert records["rewind/pace"][-1] == 1


@each_adam
def test_a_long_stretch_of_bad_data_costs_one_rewind_and_no_pace(tx):
    *_, records = train(tx, bowl, START, spoiled(N, np.s_[70:250]))
    assert rewinds(records) == [80] and (records["rewind/pace"][81:] == 1).all()
    assert np.flatnonzero(records["rewind/stuck"]).tolist() == list(range(81, 250))
    close(call(records["updates"], 250), call(records["updates"], 51), rtol=0.2)


@pytest.mark.parametrize("length", [10, 11, 12, 13, 14, 15, 25])
def test_a_stretch_that_comes_every_epoch_is_learned(length):
    scales = spoiled(N, np.arange(N) % 45 >= 45 - length)
    _, _, records = train(CLIPPED, bowl, START, scales)
    assert len(rewinds(records)) <= 2 and rewinds(records)[-1] < 90
    assert records["rewind/pace"].min() >= 0.25 and records["rewind/pace"][-1] > 0.5


def test_calls_that_the_caller_skips_do_not_count():
    skip = np.arange(N) % 50 >= 10
    *_, records = train(CLIPPED, bowl, START, spoiled(N, skip, np.s_[60]), skip=skip)
    assert rewinds(records) == [] and not records["rewind/stuck"].any()


def test_a_limit_that_refuses_every_step_counts():
    tx = oc.with_clipping(optax.sgd(1.5), None, rewind=True, skip_above=1e3)
    params, _, records = train(tx, bowl, START, np.ones(N))
    assert len(rewinds(records)) == 1 and bowl(params) < 1e-6


def falls_to_nan(step):
    return jnp.where(step < 60, 0.01, NAN)


@both
@pytest.mark.parametrize(
    ("rate", "loss", "w", "count"),
    [
        pytest.param(0.1, jnp.sqrt, -1.0, 0, id="from the start"),
        pytest.param(1.0, jnp.sqrt, 1e-6, 10, id="at any pace"),
        pytest.param(falls_to_nan, jnp.square, 5.0, 1, id="a NaN rate"),
    ],
)
def test_a_run_that_cannot_be_saved_says_so(step, rate, loss, w, count):
    w, state, records = train(step(optax.adam(rate), rewind=True), loss, w, np.ones(N))
    last = call(records, -1)
    assert last["rewind/count"] == count and last["rewind/stuck"] and np.isfinite(w)
    assert last["skip/consecutive"] >= 20 and not last["skip/stepped"]
    assert "another rewind cannot help" in str(oc.report(state))


def test_nan_weights_are_not_restored_and_it_says_so():
    params, state, _ = train(CLIPPED, bowl, START, np.ones(N))
    params, state, records = train(CLIPPED, bowl, params | {"b": f32(NAN)[0]}, np.ones(N), state)
    assert np.isnan(params["b"]) and np.isfinite(params["w"]).all()
    assert len(rewinds(records)) == 1 and records["rewind/stuck"][-1]
    said = str(oc.report({"params": params, "opt_state": state}))
    assert "did not arrive" in said and "weights hold a NaN" in said and "come last" not in said


def with_spoiled(state, field, leaf, value):
    moment = optax.tree.get(state, field)
    return optax.tree.set(state, **{field: moment | {leaf: jnp.full_like(moment[leaf], value)}})


@each_adam
@pytest.mark.parametrize(("field", "value"), [("mu", NAN), ("nu", INF)])
@pytest.mark.parametrize("leaf", ["w", "b"])
def test_spoiled_moments_are_taken_back(tx, field, value, leaf):
    params, state, _ = train(tx, bowl, START, np.ones(N))
    params, state, records = train(
        tx, bowl, params, np.ones(N), with_spoiled(state, field, leaf, value)
    )
    (when,) = rewinds(records)
    assert when <= 60 and np.isfinite(optax.tree.norm((params, optax.tree.get(state, field))))
    assert (abs(records["updates"][leaf][-1]) > 1e-3).all()


@each_adam
@pytest.mark.parametrize(("field", "value"), [("mu", NAN), ("nu", INF)])
def test_moments_that_were_always_spoiled_fire_the_stop_rule(tx, field, value):
    state = with_spoiled(tx.init(START), field, "w", value)
    params, _, records = train(tx, bowl, START, np.ones(N), state)
    assert records["skip/consecutive"][25] >= 20 and records["rewind/stuck"][-1]
    assert np.isfinite(params["w"]).all()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_without_rewind_a_zeroed_update_is_a_skipped_step(accumulate):
    tx = oc.stabilize(ADAM, accumulate=accumulate)
    state = with_spoiled(tx.init(START), "mu", "w", NAN)
    params, _, records = train(tx, bowl, START, np.ones(20 * accumulate), state)
    same_bits(params, START)
    assert not records["skip/stepped"].any() and not records["skip/steps"].any()
    assert records["skip/consecutive"][-1] == records["update/nonfinite_steps"][-1] == 20


def test_the_callers_word_counts_once_until_a_step_is_taken():
    asked = at(N, 0, *range(70, 90))
    *_, records = train(CLIPPED, bowl, START, np.ones(N), rewind=asked)
    assert rewinds(records) == [70] and records["rewind/pace"].min() == 0.5
    same_bits(records["skip/stepped"] == 0, asked)
    close(call(records["params"], 90), call(records["params"], 51), atol=1e-6)


def test_the_callers_word_holds_at_the_least_pace():
    *_, records = train(CLIPPED, bowl, START, np.ones(N), rewind=np.arange(N) % 2 == 1)
    assert len(rewinds(records)) == N / 2 and records["rewind/pace"].min() == 2**-10


def test_weights_that_blew_up_come_back_whole_in_two_calls():
    tx = oc.with_clipping(optax.sgd(1.8), None, rewind=True)
    params, _, records = train(tx, bowl, START, np.ones(N))
    (when,) = rewinds(records)
    assert abs(records["params"]["w"][when]).min() > 1e8
    assert bowl(call(records["params"], when + 1)) != bowl(START)
    same_bits(call(records["params"], when + 2), START)
    assert bowl(params) < 1e-3 and not records["rewind/missed"].any()


def test_a_slow_divergence_is_not_kept():
    """The norm grows 117-fold in 50 steps, and the run hides its loss."""
    inner = oc.with_clipping(optax.sgd(1.05), None, rewind=True)
    tx = inner._replace(update=lambda *args, value: inner.update(*args))
    *_, state, records = train(tx, bowl, START, np.ones(600))
    (when,) = rewinds(records)
    assert when > 400
    assert f"once, from call {when} to the weights of call 0." in str(oc.report(state))


def test_a_lasting_rise_of_the_norms_is_kept_in_the_end():
    scales = np.where(np.arange(N) < 20, 1, 300)
    *_, records = train(CLIPPED, bowl, START, scales, rewind=at(N, 160))
    assert bowl(call(records["params"], 161)) < bowl(call(records["params"], 115))


@pytest.mark.parametrize(("rise", "before", "expected"), [(1e5, [], []), (5, [30], [30])])
def test_new_data_may_raise_the_loss(rise, before, expected):
    scales = np.where(np.arange(N) < 100, 1, rise)
    *_, records = train(CLIPPED, bowl, START, scales, rewind=at(N, *before))
    assert rewinds(records) == expected


@pytest.mark.parametrize(("rise", "before"), [(1e8, []), (100, [30])])
def test_new_data_that_passes_the_limit_costs_one_rewind_and_no_pace(rise, before):
    scales = np.where(np.arange(N) < 100, 1, rise)
    *_, records = train(CLIPPED, bowl, START, scales, rewind=at(N, *before))
    assert rewinds(records) == [*before, 110]
    assert records["rewind/pace"][112] >= records["rewind/pace"][109]
    assert records["skip/stepped"][111:].all()


def test_a_loss_that_starts_near_zero_may_rise():
    *_, records = train(CLIPPED, bowl, START, np.where(np.arange(N) < 100, 1e-12, 1))
    assert rewinds(records) == []


def test_a_gradient_of_zero_does_not_bar_later_snapshots():
    scales = np.where(np.arange(N) < 100, 0, 1)
    *_, records = train(CLIPPED, bowl, START, scales, rewind=at(N, 200))
    close(call(records["params"], 201), call(records["params"], 150), atol=1e-6)


def test_a_loss_that_blows_up_but_stays_finite_goes_back():
    tx = oc.with_clipping(optax.sgd(1.1), None, rewind=True)
    params, _, records = train(tx, bowl, START, np.ones(N))
    # The loss grows 1.44-fold a step, so it is a million times the first from call 38.
    assert rewinds(records) == [48] and not records["skip/nonfinite"].any()
    assert bowl(params) < 1e-6


@pytest.mark.parametrize("count", [1, 3, 6])
def test_going_back_does_not_revive_wild_first_gradients(count):
    scales = np.where(np.arange(N) < count, 1e6, 1)
    *_, records = train(STABLE, bowl, START, scales, rewind=at(N, 20))
    assert abs(records["updates"]["w"][-1]).min() > 0.003


def test_going_back_drops_the_open_window():
    tx = oc.with_clipping(optax.sgd(0.01), None, rewind=8, accumulate=4, weight_by="tokens")
    extra = {"rewind": at(24, 18), "flush": at(24, 18), "tokens": np.ones(24)}
    *_, records = train(tx, bowl, START, np.ones(24), **extra)
    assert np.flatnonzero(records["skip/stepped"]).tolist() == [3, 7, 11, 15, 22]
    snapshot = call(records["params"], 11)
    close(call(records["params"], 19), snapshot)
    close(call(records["updates"], 22), optax.tree.scale(-0.005, jax.grad(bowl)(snapshot)))


@both
def test_it_saves_a_run_that_accumulates(step):
    w, *_ = train(step(optax.adam(0.1), rewind=True, accumulate=3), root, 1.0, np.ones(3000))
    close(w, 0.01, rtol=0.01)


def test_each_seed_goes_back_on_its_own():
    tx = clipped(optax.adam(0.1), rewind=True)
    one, starts = functools.partial(train, tx, root, scales=np.ones(60)), f32(1, 500)
    ends, state, records = jax.vmap(one)(starts)
    assert rewinds(call(records, 0)) and not rewinds(call(records, 1))
    close(ends, np.array([one(start)[0] for start in starts]), rtol=1e-4)
    assert "Run 0: The run went back" in str(oc.report(state))


def test_eager_calls_go_back_as_compiled_ones_do():
    tx, scales = clipped(ADAM, rewind=2), spoiled(17, np.s_[4:14])
    params, state = START, tx.init(START)
    for scale in scales:
        grads = optax.tree.scale(scale, jax.grad(bowl)(params))
        updates, state = tx.update(grads, state, params, value=scale * bowl(params))
        params = optax.apply_updates(params, updates)
    close(params, train(tx, bowl, START, scales)[0])
    assert oc.metrics(state)["rewind/count"] == 1


def test_a_run_resumed_at_any_call_equals_an_unbroken_one():
    serialization = pytest.importorskip("flax.serialization")
    tx = oc.stabilize(optax.adam(optax.linear_schedule(0.1, 0.01, 99)), rewind=7, brake=True)
    whole = (np.float32(1), tx.init(np.float32(1)))
    broken = whole
    for _ in range(70):
        whole = train(tx, root, whole[0], np.ones(1), whole[1])[:2]
        broken = serialization.from_bytes(whole, serialization.to_bytes(broken))
        broken = train(tx, root, broken[0], np.ones(1), broken[1])[:2]
    same_bits(broken, whole)
    assert oc.metrics(whole[1])["rewind/count"] >= 2


@pytest.mark.parametrize("value", [0, 1, -50, 2.5, NAN, 2**31, "yes", [50]])
@both
def test_refuses_what_is_no_interval(step, value):
    with pytest.raises((TypeError, ValueError), match="`rewind` must be True, False, or"):
        step(ADAM, rewind=value)


def test_mistakes_in_a_call_name_the_fix():
    state, plain = CLIPPED.init(START), clipped(ADAM)
    with pytest.raises(ValueError, match=r"`rewind` copies .* update\(grads, state, params\)"):
        CLIPPED.update(START, state)
    with pytest.raises(TypeError, match="`rewind` must be a Python or traced boolean"):
        CLIPPED.update(START, state, START, rewind=0.5)
    with pytest.raises(ValueError, match=r"it has a rewind.*upgrade_state"):
        plain.update(START, state, START)
    with pytest.raises(ValueError, match=r"it has no rewind.*upgrade_state"):
        CLIPPED.update(START, plain.init(START), START)
    with pytest.raises(ValueError, match="its snapshot lacks b"):
        CLIPPED.update(START, clipped(ADAM, rewind=True, exclude="b").init(START), START)
    with pytest.raises(ValueError, match="Build it with rewind=True"):
        plain.update(START, plain.init(START), START, rewind=True)
    with pytest.warns(UserWarning, match="Did you mean `rewind=`"):
        CLIPPED.update(START, state, START, rewnd=True)


def test_an_optimizer_that_takes_the_keyword_gets_it():
    echo = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda grads, state, params, rewind: (grads + rewind, state)
    )
    close(run(oc.with_clipping(echo, None), f32(0, 0), rewind=at(2, 1))[0], [0, 1])
    *_, records = train(oc.with_clipping(CLIPPED, None), bowl, START, np.ones(9), rewind=at(9, 5))
    assert rewinds(records) == [5]


@pytest.mark.parametrize(
    ("typed", "snapshot"),
    [("on", 50), (True, 50), ("20", 60), (20.0, 60), ("off", None), ("", None)],
)
def test_a_config_gives_the_interval(typed, snapshot):
    tx = oc.from_config({"max_grad_norm": 1.0, "rewind": typed or None}, ADAM)
    if snapshot is None:
        assert "rewind/count" not in oc.metrics(tx.init(START))
    else:
        _, state, _ = train(tx, bowl, START, np.ones(71), rewind=at(71, 70))
        assert f"to the weights of call {snapshot}." in str(oc.report(state))


def test_a_derivative_passes_through_the_snapshot():
    """Two steps lead to the snapshot, two are thrown away, and one is at half the pace."""
    tx = oc.with_clipping(optax.sgd(0.1), None, rewind=2)
    slope = jax.grad(lambda w: train(tx, jnp.square, w, np.ones(6), rewind=at(6, 4))[0])(1.0)
    close(slope, 0.8 * 0.8 * 0.9)
