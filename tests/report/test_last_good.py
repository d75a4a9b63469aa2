"""A checkpoint is good only on evidence, and only damage sends a run back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, f32, run, slow
from saved import fill, good, kinds

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"a": f32(1), "b": f32(1)}
SGD = optax.sgd(1e-4)
DEFAULT = oc.stabilize(SGD)
JOURNAL = oc.monitor(journal=True)


def saves(tx, norms, at, *, value=None, unused=False, first=0):
    """Files for the steps `at`, of an optimizer that began at step `first`."""
    norms = np.float32(norms)[:, None]
    grads, losses = (
        {"a": norms, "b": np.full_like(norms, not unused)},
        np.float32(value or [1] * len(norms)),
    )

    def step(state, given):
        state = tx.update(given[0], state, PARAMS, value=given[1])[1]
        return state, state

    states = jax.device_get(jax.lax.scan(step, tx.init(PARAMS), (grads, losses))[1])
    return {
        f"{x}.msgpack": {
            "params": PARAMS,
            "opt_state": jax.tree.map(lambda y, x=x: y[x - first - 1], states),
        }
        for x in at
    }


STEPS = {
    "stabilize": DEFAULT,
    "no monitor": oc.with_clipping(SGD, 9.0),
    "no journal": optax.chain(oc.monitor(), oc.with_clipping(SGD, 9.0)),
    "no guard": optax.chain(JOURNAL, SGD),
    "only a monitor": optax.chain(oc.monitor(), SGD),
    "only a clipper": optax.chain(oc.clip_by_global_norm(9.0), SGD),
}


@pytest.mark.parametrize("earlier", [1, NAN], ids=["the first NaN", "a later one"])
@pytest.mark.parametrize("name", [*STEPS, slow("accumulate"), slow("rewind")])
def test_a_loop_that_stops_at_its_nans(name, earlier, tmp_path):
    tx = STEPS.get(name) or oc.stabilize(SGD, **{name: {"accumulate": 2, "rewind": True}[name]})
    norms = [1] * 20 + [earlier] + [1] * 117 + [NAN] * 10
    files = saves(tx, norms, (50, 100, 139, 148))
    for stop in (139, 148):
        found = oc.report(
            fill(tmp_path / str(stop), {x: files[x] for x in list(files)[: 3 + (stop > 139)]})
        )
        assert good(found) == "100" and "came through" not in str(found)
        assert found.last_good_call in (137, None) and "resume" in str(found).lower()
    assert found.last_good_call == 137 or name.startswith("only")


def test_weights_that_have_given_only_nans_are_not_good_though_finite(tmp_path):
    files = saves(DEFAULT, [1] * 100 + [NAN], (99, 100, 101))
    assert good(oc.report(fill(tmp_path, files))) == "99"
    assert oc.report(tmp_path / "101.msgpack").last_good_checkpoint is None
    assert oc.report(tmp_path / "99.msgpack").last_good_checkpoint == tmp_path / "99.msgpack"


def test_many_bad_batches_do_not_lead_back_to_the_start(tmp_path):
    norms = [NAN if x % 7 == 3 else 1 for x in range(200)]
    found = oc.report(fill(tmp_path, saves(DEFAULT, norms, (60, 120, 180, 200))))
    assert (found.last_good_call, good(found)) == (198, "180")


def test_a_run_that_came_through_or_has_an_unused_leaf_goes_on_from_the_latest(tmp_path):
    files = saves(DEFAULT, [1] * 50 + [NAN, 1e4] + [1] * 148, (40, 200), unused=True)
    found = oc.report(fill(tmp_path, files))
    assert kinds(found) == ["dead", "nonfinite", "spike"] and "by design" in found.findings[0]
    assert (found.last_good_call, good(found)) == (None, "200") and "Resume" not in str(found)


CALLS = np.arange(1000)
FALLING = 0.1 + 2 * np.exp(-CALLS / 40)
BY_DESIGN = {
    "a critic": np.interp(CALLS, [0, 20, 1000], [1, 0.5, 300]),
    "a KL term": 1e-8 + 0.05 * (CALLS / 1000) ** 2,
    "a KL term after a warm-up": 1e-3 + 0.05 * np.maximum(CALLS / 1000 - 0.3, 0),
    "a term that is switched on": FALLING + 50 * (CALLS >= 500),
    "a loss that is switched on": 3.0 * (CALLS >= 500),
    "a loss that is faded in": np.maximum(CALLS / 100 - 5, 0),
    "a harder task": np.where(CALLS < 960, 1e-3 * FALLING, np.roll(FALLING, 960)),
    "a term that is faded in": FALLING + np.maximum(CALLS / 100 - 5, 0),
}


@pytest.mark.parametrize("name", BY_DESIGN)
def test_a_loss_that_may_rise_by_design(name, tmp_path):
    loss = BY_DESIGN[name] * np.random.default_rng(0).lognormal(0, 0.05, 1000)
    found = oc.report(fill(tmp_path, saves(JOURNAL, [1] * 1000, (10, 400, 1000), value=list(loss))))
    assert kinds(found) == ["loss"] and "That is expected if" in found.findings[0]
    assert (found.last_good_call, good(found)) == (None, "1000") and "Resume" not in str(found)


def test_such_a_loss_does_not_date_other_damage(tmp_path):
    loss, norms = list(BY_DESIGN["a critic"]), [1] * 999 + [NAN]
    found = oc.report(fill(tmp_path, saves(JOURNAL, norms, (10, 900, 1000), value=loss)))
    assert (found.last_good_call, good(found)) == (998, "900")


@pytest.mark.parametrize(("since", "end"), [(500, 1e3), (60, 1e12)])
@pytest.mark.parametrize("last", [1, NAN])
def test_a_loss_that_runs_away(since, end, last, tmp_path):
    loss = [*FALLING[:since], *np.geomspace(FALLING[since], end, 1000 - since)]
    files = saves(JOURNAL, [1] * 999 + [last], (30, 450, 530, 700, 1000), value=loss)
    found = oc.report(fill(tmp_path, files))
    assert kinds(found)[0] == "loss" and good(found) == ("450" if since == 500 else "30")


@pytest.mark.parametrize(
    "before",
    [optax.with_extra_args_support(optax.adam(1e-4)), DEFAULT],
    ids=["joined", "began again"],
)
@pytest.mark.parametrize(("sound", "expected"), [(35, "200"), (0, "100")])
def test_steps_are_not_calls(before, sound, expected, tmp_path):
    files = saves(before, [1] * 200, (100, 200))
    files |= saves(DEFAULT, [1] * sound + [NAN] * (300 - sound), (250, 500), first=200)
    assert good(oc.report(fill(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("outside", "owner"),
    [
        (lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(), "optax.MultiSteps"),
        (lambda tx: optax.chain(optax.apply_every(2), tx), "optax.apply_every"),
    ],
)
def test_an_accumulator_outside_the_step_is_named(outside, owner, tmp_path):
    norms = [1] * 50 + [NAN] + [1] * 49
    files = saves(optax.with_extra_args_support(outside(DEFAULT)), norms, (40, 60, 100))
    found = oc.report(fill(tmp_path, files))
    assert owner in found.findings[0] and "accumulate=" in found.findings[0] and good(found) == "40"
    assert found == oc.report(files["100.msgpack"]) and found.suspects[0] == "a"
    mended = saves(oc.stabilize(SGD, accumulate=2), norms, [100])["100.msgpack"]
    assert oc.metrics(mended)["skip/steps"] == 49


def descent(tx, loss, steps, at, told=True):
    def step(run, _):
        value, grads = jax.value_and_grad(loss)(run[0])
        updates, state = tx.update(grads, run[1], run[0], **{"value": value} if told else {})
        return ((optax.apply_updates(run[0], updates), state),) * 2

    runs = jax.device_get(jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), length=steps)[1])
    return {f"{x}.msgpack": jax.tree.map(lambda y, x=x: y[x - 1], runs) for x in at}


@pytest.mark.parametrize(
    ("rate", "told", "stop"), [(3.0, True, 208), (3.0, True, 216), (1.1, False, 300)]
)
def test_an_explosion_that_is_still_finite(rate, told, stop, tmp_path):
    tx = optax.chain(JOURNAL, optax.sgd(lambda step: jnp.where(step < 200, 1e-3, rate)))
    files = descent(
        tx, lambda x: optax.tree.norm(x, squared=True), stop, (100, 190, stop - 2, stop), told
    )
    found = oc.report(fill(tmp_path, files))
    assert good(found) == "190" and "lower" in found.findings[0].lower()


@pytest.mark.parametrize("monitor", [oc.monitor(), JOURNAL], ids=["plain", "journal"])
def test_a_gradient_that_wakes_from_rounding_has_not_exploded(monitor):
    state = run(monitor, np.float32([1e-14] * 100 + [1] * 200)[:, None], f32(1))[1]
    assert oc.report(state).last_good_call is None and "Resume" not in str(oc.report(state))


def test_an_unclipped_spike_that_ends_in_nans_much_later(tmp_path):
    norms = [1] * 30 + [1e20] + [1] * 60 + [NAN] * 9
    found = oc.report(fill(tmp_path, saves(oc.monitor(), norms, (25, 50, 100))))
    assert good(found) == "25" and "Lower the learning rate" in found.findings[0]
    assert oc.report(saves(DEFAULT, norms, [100])).last_good_call == 90


def test_an_explosion_under_a_monitor_that_keeps_no_course(tmp_path):
    norms = [1] * 100 + list(np.geomspace(1, 1e20, 200))
    found = oc.report(fill(tmp_path, saves(oc.monitor(), norms, (100, 200, 300))))
    assert (kinds(found), good(found)) == (["shift"], "100")


def test_with_no_guard_the_gradient_comes_before_what_it_spoils():
    tx = optax.chain(JOURNAL, optax.adam(0.3))
    saved = descent(tx, lambda x: (x["a"] + jnp.sqrt(x["b"])).sum(), 20, [20])
    found = oc.report(saved["20.msgpack"])
    assert kinds(found)[:3] == ["nonfinite", "weights", "moments"]


def test_a_nan_that_the_optimizer_drops_is_no_damage(tmp_path):
    tx = optax.chain(JOURNAL, optax.zero_nans(), optax.sgd(1e-2))
    files = descent(tx, lambda x: (x["a"] ** 2 + jnp.sqrt(0 * x["b"])).sum(), 50, (25, 50))
    found = oc.report(fill(tmp_path, files))
    assert (kinds(found), found.suspects, good(found)) == (["nonfinite"], ("b",), "50")


def test_no_fault_hides_another():
    tx = oc.stabilize(optax.adam(1e-3))
    state = optax.tree.set(tx.init(PARAMS), nu=PARAMS | {"b": f32(INF)})
    tree = {
        "params": PARAMS | {"a": f32(NAN)},
        "opt_state": state,
        "batch_stats": {"var": f32(NAN)},
    }
    found = oc.report(tree)
    assert [(x.kind, x.groups) for x in found.findings] == [
        ("weights", ("a",)),
        ("moments", ("b",)),
        ("weights", ()),
    ]
    assert "keep the weights" not in str(found)


def test_a_mask_among_the_weights_is_no_damage():
    params = {"a": f32(1), "mask": f32(0, -INF)}
    state = run(DEFAULT, {"a": np.ones((5, 1), "f4"), "mask": np.zeros((5, 2), "f4")}, params)[1]
    assert not oc.report({"params": params, "opt_state": state}).findings


def test_one_stretch_of_nans_is_one_finding():
    norms, loss = np.ones((60, 1), "f4"), np.ones(60, "f4")
    norms[20:26], loss[22:24], norms[55:], loss[56:] = NAN, NAN, NAN, NAN
    found = oc.report(run(DEFAULT, norms, f32(1), value=loss)[1])
    assert [x.call for x in found.findings] == [55, 20]
    assert found.findings[0].startswith("From call 55 to 59")


def test_two_steps_are_named_and_keep_their_own_clocks(tmp_path):
    fast = saves(DEFAULT, [1] * 130 + [NAN] * 20, (50, 100, 150)).values()
    slower = saves(DEFAULT, [1] * 30, (10, 20, 30)).values()
    pairs = ({"critic": x, "maker": y} for x, y in zip(fast, slower, strict=True))
    found = oc.report(fill(tmp_path, {f"{i}.msgpack": x for i, x in enumerate(pairs)}))
    assert "\n`critic`: 150 calls, 130 steps" in str(found) and "\n`maker`: 30 calls" in str(found)
    assert all(x.startswith("`critic`: ") for x in found.findings) and good(found) == "1"


def test_the_loss_of_a_second_step_is_read():
    states = [
        saves(DEFAULT, [1] * 1000, [1000], value=list(x)) for x in (FALLING, BY_DESIGN["a critic"])
    ]
    (finding,) = oc.report([x["1000.msgpack"] for x in states]).findings
    assert finding.startswith("`1`: Since about call")


def test_at_most_one_line_follows_no_findings():
    for tx in STEPS.values():
        state = run(tx, jnp.ones((3, 1)), f32(1))[1]
        assert str(oc.report(state)).partition("No findings.")[2].strip().count("\n") == 0
