"""What a monitor's journal records, against NumPy, and what that costs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, lowered_step, needs_fused_sums, once, run, same_bits, slow
from optaxclip._step.journal import TRACKS, Event

WATCH = oc.monitor(journal=True, stacked="s")


def events(state):
    """Oldest first: the kind, the call, how many calls, and the groups that were hit."""
    rows = zip(
        state.event_kinds, state.event_calls, state.event_lengths, state.event_groups, strict=True
    )
    found = [
        (Event(int(k)), c, n, list(np.flatnonzero(g)))
        for k, c, n, g in jax.device_get(list(rows))
        if k
    ]
    return found[::-1]


def track(state, name):
    row = TRACKS.index(name)
    return np.asarray(state.course_means[row])[np.asarray(state.course_counts[row]) > 0]


@pytest.mark.parametrize(("calls", "width"), [(256, 1), slow(257, 2), (1500, 8)])
def test_the_course_holds_the_mean_of_each_stretch(calls, width):
    rng = np.random.default_rng(0)
    grads, loss = rng.lognormal(0, 1, (calls, 3)), rng.normal(0, 5, calls)
    loss[40] = grads[77, 1] = NAN
    state = run(WATCH, {"s": grads.astype("f4")}, {"s": f32(1, 2, 2)}, value=loss.astype("f4"))[1]

    def means(values):
        bins = [x[np.isfinite(x)] for x in np.split(values, range(width, calls, width))]
        return np.array([x.mean() for x in bins if len(x)])

    close(track(state, "loss"), means(loss), atol=1e-5)
    close(track(state, "gradient"), means(np.linalg.norm(grads, axis=1)))
    close(np.exp(track(state, "weights")), np.full(-(-calls // width), 3))
    close(state.latest.recent[1], loss[::-1][:128])
    assert not len(track(state, "step"))


@pytest.mark.parametrize("accumulate", [1, slow(2)])
def test_a_step_tells_it_what_the_clip_and_the_cap_did(accumulate):
    tx = oc.stabilize(optax.sgd(1.0), max_change=0.005, monitor=WATCH, accumulate=accumulate)
    norms = np.repeat(np.float32([[0.1], [0.1], [8.0]]), accumulate, axis=0)
    state = run(tx, {"s": 10 * norms}, {"s": f32(100)})[1].journal_state
    close(track(state, "clip_before"), [1, 1, 80])
    close(track(state, "clip_after"), [1, 1, 2])
    close(np.exp(track(state, "step")), [0.5] * 3)
    close(np.exp(track(state, "factor")), [0.5, 0.5, 0.25])


def test_a_stretch_is_one_event_and_only_the_latest_are_kept():
    norms, loss = np.ones((400, 3), "f4"), np.ones(400, "f4")
    norms[20:25, 1], norms[30, [0, 2]], loss[40], norms[50], loss[50] = NAN, 1e3, INF, NAN, NAN
    state = run(WATCH, {"s": norms}, value=loss)[1]
    assert events(state) == [
        (Event.GRADIENT, 20, 5, [1]),
        (Event.SPIKE, 30, 1, [0, 2]),
        (Event.LOSS, 40, 1, []),
        (Event.LOSS, 50, 1, [0, 1, 2]),
    ]
    close(state.event_sizes[2], 1e3)
    norms[100::3, 0] = NAN
    late = run(WATCH, {"s": norms}, value=loss)[1]
    assert [call for _, call, _, _ in events(late)] == list(range(100, 400, 3))[-32:]
    assert jax.tree.map(jax.typeof, late) == jax.tree.map(jax.typeof, WATCH.init({"s": norms[0]}))


def test_spoiled_weights_a_lost_update_and_a_rewind():
    ones = {"s": np.ones((8, 2), "f4")}
    assert events(run(WATCH, ones, {"s": f32(1, -INF)})[1]) == [(Event.WEIGHTS, 0, 8, [1])]
    sgd = optax.sgd(lambda step: jnp.where(step == 2, NAN, 0.1))
    tx = oc.with_clipping(sgd, 1.0, rewind=True, monitor=True)
    state = run(tx, ones, {"s": f32(1, 1)}, rewind=np.arange(8) == 6)[1].journal_state
    assert events(state) == [(Event.UPDATE, 2, 1, []), (Event.REWIND, 6, 1, [])]
    assert state.event_sizes[0] == 6


def test_the_monitor_of_a_step_always_has_it():
    def has_one(tx):
        return jax.eval_shape(tx.init, f32(1)).journal_state is not None

    sgd = optax.sgd(1.0)
    assert has_one(oc.stabilize(sgd)) and has_one(oc.with_clipping(sgd, 1.0, monitor=True))
    assert has_one(oc.stabilize(sgd, monitor=oc.monitor()))
    assert not has_one(oc.stabilize(sgd, monitor=None))
    with pytest.raises(ValueError, match="`journal`"):
        oc.monitor(journal="yes")


def test_it_changes_no_update():
    grads = {"s": np.random.default_rng(0).lognormal(0, 2, (30, 3)).astype("f4")}
    steps = (oc.stabilize(optax.trace(0.5), brake=True, monitor=x) for x in (True, None))
    same_bits(*(run(tx, grads, {"s": f32(1, 2, 3)}, value=np.ones(30, "f4"))[0] for tx in steps))


def test_it_adds_no_pass_over_the_gradients_or_the_updates():
    def passes(journal, params):
        monitor, grads = oc.monitor(journal=journal), jnp.ones((1000, 1000))
        tx = oc.stabilize(optax.sgd(1.0), brake=True, max_change=None, monitor=monitor)
        program = jax.jit(tx.update).lower(grads, tx.init(grads), params, value=1.0).compile()
        return program.cost_analysis()["bytes accessed"] / grads.nbytes

    without = passes(False, None)
    assert passes(True, None) < without + 0.5 < passes(True, jnp.ones((1000, 1000)))


@needs_fused_sums
@pytest.mark.full_compiler
@pytest.mark.parametrize(
    "step",
    [
        lambda optimizer, monitor: oc.with_clipping(optimizer, 1.0, rewind=True, monitor=monitor),
        lambda optimizer, monitor: optax.chain(monitor, optimizer),
        slow(lambda optimizer, monitor: oc.stabilize(optimizer, brake=True, monitor=monitor)),
    ],
)
def test_it_stores_no_copy(step):
    def scratch(journal):
        tx = step(optax.trace(0.5), oc.monitor(journal=journal))
        program = lowered_step(tx, dict.fromkeys("abcdef", (512, 512)), value=1.0).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(True) < scratch(False) + 512 * 512


def test_a_running_job_adopts_it_and_a_new_monitor_clears_it():
    norms, plain = np.ones((300, 2), "f4"), oc.monitor(stacked="s")
    norms[[10, 290], 0] = NAN
    old = run(plain, {"s": norms})[1]
    state = oc.upgrade_state(old, jax.eval_shape(WATCH.init, {"s": norms[0]}))
    same_bits(state.monitor_state, old)
    state = run(WATCH, {"s": norms}, None, state)[1]
    assert [call for _, call, _, _ in events(state)] == [310, 590]
    assert [x.call for x in oc.report(state).findings] == [10, 310, 590]
    same_bits(oc.upgrade_state(state, plain.init({"s": norms[0]})), state.monitor_state)

    renamed = oc.monitor(journal=True, stacked="s", name="other")
    state = oc.upgrade_state(state, renamed.init({"s": norms[0]}))
    assert not oc.report(state).findings
    assert not events(renamed.update({"s": norms[0]}, state)[1])
    with pytest.raises(ValueError, match="upgrade_state"):
        WATCH.update({"s": norms[0]}, old)


def test_gradients_by_example_go_without_the_weights():
    state = once(oc.monitor(journal=True), jnp.ones((4, 2)), f32(1, 1))[1]
    assert len(track(state, "gradient")) == 1 and not len(track(state, "weights"))
