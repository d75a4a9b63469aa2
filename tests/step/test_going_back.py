"""What a rewind leaves of the optimizer's state, and what it says if the weights do not arrive."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, run, same_bits, slow
from stuck import START, at, both, bowl, call, clipped, rewinds, spoiled, train

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAM, SGD = optax.adam(0.01), optax.sgd(1.0)


def test_a_plateau_keeps_its_scale_and_sees_no_new_one():
    """The loss is flat for four calls. It then falls, and after the rewind it falls again."""
    plateau = optax.contrib.reduce_on_plateau(patience=1)
    tx = oc.with_clipping(optax.chain(SGD, plateau), None, rewind=True)
    losses = f32(9, 9, 9, 9, 5, 4, 3, 9, 8, 7, 6)
    updates, state = run(tx, jnp.ones(11), 0.0, value=losses, rewind=at(11, 7))
    close(optax.tree.get(state, "scale"), 0.001)
    close(updates[8:], [-0.0005] * 3, rtol=0.01)


def test_a_schedule_with_a_state_of_its_own_goes_on():
    class Halving:
        def init(self):
            return jnp.ones(())

        def update(self, state, **_):
            return state / 2

        def __call__(self, state, **_):
            return state

    tx = oc.with_clipping(optax.inject_hyperparams(optax.sgd)(Halving()), None, rewind=True)
    close(run(tx, jnp.ones(5), 0.0, rewind=at(5, 3))[0], [-1, -0.5, -0.25, 0, -0.125 / 2])


@pytest.mark.parametrize(
    ("optimizer", "share"),
    [
        (optax.MultiSteps(SGD, 3), 1 / 3),
        (optax.MultiSteps(SGD, 3, use_grad_mean=False), 1),
        (optax.chain(SGD, optax.apply_every(3)), 1),
        (oc.with_clipping(SGD, None, accumulate=3), 1 / 3),
    ],
)
def test_the_optimizers_open_window_is_dropped(optimizer, share):
    """The snapshot holds the first micro-batch, and the window at the rewind two others."""
    grads, tx = (
        f32(100, 200, 300, 400, 500, 0, 1, 2, 4),
        clipped(optimizer, clipper=None, rewind=True),
    )
    updates, _ = run(tx, grads, 0.0, rewind=at(9, 5))
    close(updates[5:], [0, 0, 0, -7 * share / 2], rtol=0.01)


def shared(first, second):
    """Both optimizers move the same weights."""

    def update(grads, state, params, **extra):
        steps = [tx.update(grads, x, params, **extra) for tx, x in zip(pair, state, strict=True)]
        return optax.tree.add(steps[0][0], steps[1][0]), (steps[0][1], steps[1][1])

    pair = first, second
    return optax.GradientTransformationExtraArgs(lambda x: (first.init(x), second.init(x)), update)


WATCHED = clipped(optax.scale_by_adam(), rewind=True, monitor=True)
ASTRAY = {
    "a rate after it": optax.chain(WATCHED, optax.scale_by_learning_rate(0.01)),
    "a factor after it": optax.chain(clipped(ADAM, rewind=True), optax.scale(0.9)),
    "a mask after it": optax.chain(
        clipped(ADAM, rewind=True), optax.masked(optax.scale(0.5), {"w": False, "b": True})
    ),
    "two on one weight": shared(*(clipped(ADAM, rewind=True, name=x) for x in ("skip", "other"))),
}


@pytest.mark.parametrize("tx", ASTRAY.values(), ids=ASTRAY)
def test_a_rewind_that_does_not_arrive_is_not_reported_as_one(tx):
    _, state, records = train(tx, bowl, START, spoiled(99, np.s_[70:80]))
    assert (records["rewind/count"][-1], records["rewind/missed"][-1]) == (0, 1)
    assert records["skip/stepped"][82:].all()
    said = str(oc.report(state))
    assert "At call 80, a rewind to the weights of call 50 did not arrive" in said
    assert "must come last" in said and "went back" not in said and "1 rewind" not in said


def test_it_is_not_drawn_as_one():
    pytest.importorskip("matplotlib")
    from optaxclip._report import panels, records

    def marks(tx):
        figures = train(tx, bowl, START, spoiled(99, np.s_[70:80]))[2]
        history = records.History({key: x for key, x in figures.items() if "/" in key}, None, None)
        return [mark[0] for mark in panels.marks(history, [])]

    assert marks(ASTRAY["a factor after it"]) == [] and marks(clipped(ADAM, rewind=True)) == [80]


def test_until_the_next_call_the_report_does_not_claim_that_it_arrived():
    _, state, _ = train(ASTRAY["a rate after it"], bowl, START, np.ones(9), rewind=at(9, 8))
    assert "set out once, from call 8" in str(oc.report(state))


def test_a_later_rewind_that_arrives_is_the_only_one():
    inner = clipped(ADAM, rewind=True, monitor=True)

    def update(grads, state, params, *, gain, **extra):
        updates, state = inner.update(grads, state, params, **extra)
        return optax.tree.scale(gain, updates), state

    extra = {"rewind": at(30, 10, 20), "gain": np.where(np.arange(30) < 15, 0.5, 1)}
    _, state, records = train(inner._replace(update=update), bowl, START, np.ones(30), **extra)
    assert np.flatnonzero(records["rewind/missed"]).tolist() == list(range(12, 20))
    assert "went back once, from call 20" in (said := str(oc.report(state)))
    assert "Before that" not in said


def test_a_step_that_rewinds_is_not_capped_by_one_around_it():
    inner = clipped(optax.sgd(1.0), rewind=True, name="inner")
    *_, records = train(oc.stabilize(inner), bowl, START, np.ones(9), rewind=at(9, 5))
    close(call(records["params"], 6), START)
    with pytest.raises(ValueError, match="holds a step that rewinds"):
        clipped(inner, brake=True).init(START)


@both
def test_weights_that_were_loaded_as_the_manual_says_stay(step):
    tx, loaded = step(ADAM, rewind=True), optax.tree.scale(2.0, START)
    _, before, _ = train(tx, bowl, START, np.ones(60))
    state = tx.init(loaded)._replace(opt_state=before.opt_state)
    params, _, records = train(tx, bowl, loaded, spoiled(60, np.s_[:15], np.s_[20:]), state)
    same_bits(call(records["params"], 15), loaded)
    assert rewinds(records) == [38]
    close(params, loaded, atol=1e-6)


def course(name):
    """A wild start, and then NaN moments under that name."""
    adam = optax.inject_hyperparams(optax.adam)(0.01)
    tx, model = oc.stabilize(adam, rewind=5), collections.namedtuple("ModelState", [name, "z"])
    params = {name: {"threshold": f32(1, 2)}, "z": model(f32(3), f32(4))}

    def loss(params):
        return sum(jnp.sum((x - 9) ** 2) for x in jax.tree.leaves(params))

    params, state, _ = train(tx, loss, params, f32(1e6, *[1] * 29))
    moments = state.opt_state.inner_state[0]
    mu = moments.mu | {name: {"threshold": f32(NAN, NAN)}}
    inner = (moments._replace(mu=mu), *state.opt_state.inner_state[1:])
    state = state._replace(opt_state=state.opt_state._replace(inner_state=inner))
    broken = params | {name: {"threshold": f32(NAN, 1)}}
    found = [oc.report({"params": x, "opt_state": state}).findings[0] for x in (params, broken)]
    params, state, records = train(tx, loss, params, jnp.ones(30), state)
    upgraded = oc.upgrade_state(state, oc.with_clipping(adam, 1.0).init(params))
    same_bits(upgraded.opt_state, state.opt_state)
    return jax.tree.leaves(params), rewinds(records), [(x.kind, len(x.groups)) for x in found]


@pytest.mark.parametrize(
    "name", ["hyperparams", *map(slow, ["count", "nu", "inner_state", "scale", "cache", "value"])]
)
def test_a_leaf_may_have_any_name(name):
    params, when, found = course(name)
    close(params, course("plain")[0])
    assert len(when) == 1 and found == [("moments", 1), ("weights", 1)]
