"""Each kind of finding on the input that shows it best, and inputs that must give none."""

import copy
import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, f32, run, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")

JOURNAL = oc.monitor(journal=True, stacked="s")
PLAIN = oc.monitor(stacked="s")
either = pytest.mark.parametrize("monitor", [PLAIN, JOURNAL], ids=["plain", "journal"])


def noise(*shape, spread=0.1):
    return np.random.default_rng(0).lognormal(0, spread, shape).astype("f4")


def levels(*stretches):
    """Norms of one group, from pairs of a level and a number of calls."""
    values = np.repeat(np.float32(stretches[::2]), stretches[1::2])
    return {"s": (values * noise(len(values)))[:, None]}


def report(tx, grads, params=None, **extra):
    return oc.report(run(tx, grads, params, **extra)[1])


def brief(report):
    return [(x.kind, x.call) for x in report.findings]


def stabilized(monitor, optimizer=None):
    """In a step, the plain monitor would get a journal."""
    step = functools.partial(oc.stabilize, optimizer or optax.sgd(1e-4))
    return optax.chain(PLAIN, step(monitor=None)) if monitor is PLAIN else step(monitor=monitor)


ONE = {"s": f32(1)}


def test_a_finding_is_a_string_with_a_kind_a_call_and_groups():
    norms = noise(40, 3)
    norms[20:, 1] = NAN
    found = report(PLAIN, {"s": norms})
    for again in (found, copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        (finding,) = again.findings
        assert isinstance(finding, str) and again.last_good_call == 19
        assert (finding.kind, finding.call, finding.groups) == ("nonfinite", 20, ("s/1",))
    assert report(PLAIN, {"s": noise(40, 3)}).last_good_call is None


FALLING = 2.6 + 2.3 * np.exp(-np.arange(800) / 60)


@pytest.mark.parametrize(
    "after",
    [np.geomspace(2.6, 1640, 400), np.full(400, 4.9), np.r_[np.full(360, 2.6), np.full(40, 4.9)]],
    ids=["diverges", "jumps", "has just jumped"],
)
@pytest.mark.parametrize("offset", [0, -4])
def test_a_loss_that_is_well_above_its_best(after, offset):
    loss = (np.r_[FALLING[:400], after] * noise(800, spread=0.03) + offset).astype("f4")
    began = 400 + 360 * (after[10] == 2.6)
    found = report(JOURNAL, levels(1, 800), value=loss)
    ((kind, call),) = brief(found)
    assert kind == "loss" and abs(call - began) <= 12
    if after[-1] > 1000:
        assert began - 32 < found.last_good_call < began and "Resume" in found.findings[0]
    else:  # So does the loss of a new task.
        assert found.last_good_call is None and "Resume" not in str(found)
    assert "cannot tell whether the loss rose" in str(report(PLAIN, levels(1, 800), value=loss))


@pytest.mark.parametrize(
    "loss",
    [
        FALLING * noise(800, spread=0.5),
        np.where(np.arange(800) % 795 == 0, 1e6, FALLING),
        np.where(abs(np.arange(800) - 400) < 50, 100, FALLING),
        np.r_[np.geomspace(2, 1e-6, 600), np.full(200, 1e-4)],
        np.r_[-np.hanning(200), np.zeros(600)],
        np.linspace(-1e-8, 2e-7, 800),
    ],
    ids=["noisy", "one bad batch", "recovered", "tiny", "policy gradient", "rounding"],
)
def test_a_loss_that_is_fine(loss):
    assert not report(JOURNAL, levels(1, 800), value=loss.astype("f4")).findings


@either
def test_a_rate_that_jumps_late_in_the_run(monitor):
    adam = optax.adam(lambda step: jnp.where(step < 400, 1e-3, 1e3))
    found = report(stabilized(monitor, adam), levels(1, 2000), ONE)
    assert brief(found) == [("rate", 400 if monitor is JOURNAL else None)]
    assert found.last_good_call is None
    assert re.search(r"Try 0.000[12] times", found.findings[0])  # The cap is 0.15.


@pytest.mark.parametrize(
    ("rate", "high", "named"), [(1.0, 1000, "0.2"), (1.0, 100, None), (10.0, 500, None)]
)
def test_a_rate_is_named_if_it_set_the_pace_of_most_steps(rate, high, named):
    adam = optax.adam(lambda step: jnp.where(step < high, rate, 1e-3))
    found = report(stabilized(JOURNAL, adam), levels(1, 1100), ONE)
    assert re.findall("Try (.*) times", str(found)) == [named] * bool(named)


def test_the_named_rate_asks_for_the_steps_that_the_brake_allowed():
    def steps(rate):
        tx, extra = oc.stabilize(optax.sgd(rate), max_change=10.0), {"value": np.ones(200, "f4")}
        updates, state = run(tx, {"s": np.ones((200, 1), "f4")}, ONE, **extra)
        return np.median(updates["s"]), str(oc.report(state))

    taken, said = steps(10.0)
    again, said = steps(10.0 * float(re.search("Try (.*) times", said)[1]))
    assert again == pytest.approx(taken, rel=0.1) and "No findings" in said


@pytest.mark.parametrize(("monitor", "calls"), [(PLAIN, 200), (JOURNAL, 200), (JOURNAL, 202)])
def test_a_rate_inside_multisteps(monitor, calls):
    """Inside a window the update is zero, and only a journal recalls the last that was not."""

    def of(rate):
        inner = optax.MultiSteps(optax.adam(rate), 4).gradient_transformation()
        return report(stabilized(monitor, inner), levels(1, calls), ONE).findings

    assert [x.kind for x in of(10.0)] == ["rate"] and not of(1e-3)


def test_a_clipper_named_update_is_no_cap():
    found = report(oc.clip_by_global_norm(1.0, name="update"), levels(5, 40))
    assert brief(found) == [("limit", None)] and "learning rate" not in str(found)


PARAMS = {"blocks": [{"up": {"bias": jnp.ones(2)}} for _ in range(3)]}


def spoiled(tree, value):
    tree = jax.tree.map(lambda x: x, tree)
    tree["blocks"][0]["up"]["bias"] = f32(value, 1)
    return tree


def descend(tx, params, state, loss=lambda x: optax.tree.norm(x)):
    def step(run, _):
        updates, state = tx.update(jax.grad(loss)(run[0]), run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), None

    return jax.lax.scan(step, (params, state), length=100)[0]


@pytest.mark.parametrize(
    ("moment", "value", "kinds"), [("nu", INF, ["moments"]), ("mu", NAN, ["moments", "stuck"])]
)
def test_a_spoiled_moment(moment, value, kinds):
    tx = oc.stabilize(optax.adam(1e-3))
    state = optax.tree.set(tx.init(PARAMS), **{moment: spoiled(PARAMS, value)})
    found = oc.report(descend(tx, PARAMS, state)[1])
    assert [x.kind for x in found.findings] == kinds and "schedule," not in str(found)
    assert found.suspects == ("blocks/0/up/bias",) and f"`{moment}`" in found.findings[0]


@pytest.mark.parametrize("journal", [False, True])
def test_a_nan_weight_is_named_by_the_weights_or_by_a_journal(journal):
    step = oc.stabilize(optax.adam(1e-3), monitor=journal)
    tx = step if journal else optax.chain(oc.monitor(), step)
    params, state = descend(tx, spoiled(PARAMS, NAN), tx.init(PARAMS))
    for given in ((params, state), state if journal else {"params": params, "opt_state": state}):
        found = oc.report(given)
        assert brief(found) == [("weights", 0), ("stuck", 0)] and "float16" not in str(found)
        assert found.suspects == ("blocks/0/up/bias",)
    assert ("pass them to oc.report" in str(oc.report(state))) is not journal


def test_an_infinite_weight_that_is_trained():
    tx = oc.stabilize(optax.adam(1e-3))
    params, state = descend(tx, spoiled(PARAMS, -INF), tx.init(PARAMS), optax.tree.sum)
    assert brief(oc.report(state)) == [("weights", 0)]
    assert oc.report((params, state)).suspects == ("blocks/0/up/bias",)


@pytest.mark.parametrize("tx", [oc.monitor(), oc.monitor("a"), oc.clip_by_global_norm(1.0)])
def test_a_spoiled_leaf_is_found_under_any_grouping(tx):
    params = {"a": f32(1), "attention": {"v": f32(1, NAN)}}
    state = optax.chain(tx, optax.adam(1.0)).init(params)
    (finding,) = oc.report({"params": params, "state": state}).findings
    assert (finding.kind, finding.groups) == ("weights", ("attention/v",))
    (finding,) = oc.report(optax.tree.set(state, nu=params)).findings
    assert (finding.kind, finding.groups) == ("moments", ("attention/v",))


def test_floats_that_are_not_trained_may_be_infinite():
    tx = oc.stabilize(optax.chain(optax.adam(1e-3), optax.contrib.reduce_on_plateau()))
    assert not oc.report({"opt_state": tx.init(PARAMS), "mask": f32(0, -INF), "best": INF}).findings


@either
def test_a_spike_among_the_first_norms(monitor):
    assert brief(report(monitor, {"s": f32(1, 1, 1e3, 1e8)[:, None]})) == [("spike", 3)]


@either
def test_a_gradient_that_starts_as_rounding_has_not_spiked(monitor):
    """As the output bias of a full-batch fit of symmetric data."""
    norms = noise(100, 2)
    norms[:5, 1] *= 1e-4
    assert not report(monitor, {"s": norms}).findings


def test_norms_that_jump_but_stay_below_their_start_have_not_shifted():
    norms = np.r_[np.geomspace(1, 1e-4, 500), np.full(300, 1e-2)].astype("f4")
    assert not report(JOURNAL, {"s": norms[:, None]}).findings


@either
def test_norms_that_rise_and_stay(monitor):
    found = report(stabilized(monitor), levels(1, 200, 50, 400), ONE)
    ((kind, call),) = brief(found)
    assert kind == "shift" and 196 <= call <= 200 and "batch" not in found.findings[0]


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([6.73, 6.77, 8.28, 24.1], True),
        ([-3, -2.9, -2, 40], True),
        ([6.7, 6.701, 6.704, 6.72], False),  # Within any noise.
        ([6.9, 6.8, 6.7, 24.1], False),  # One bad batch.
        ([1, 2, 3, 4], False),
        ([6.7, 24.1], False),
    ],
)
def test_a_loss_that_runs_away_before_any_norm_stands_out(losses, diverged):
    loss = np.float32([*losses, INF, NAN, NAN])
    found = report(JOURNAL, {"s": np.where(np.isfinite(loss), 1, loss)[:, None]}, value=loss)
    assert brief(found) == [("nonfinite", len(losses))]
    assert ("Lower the learning rate" in found.findings[0]) == diverged


def test_norms_that_come_back_have_not_diverged():
    norms = levels(1, 100, 1e-4, 300, 1, 100)
    assert not report(stabilized(JOURNAL), norms, ONE).findings
    text = str(report(stabilized(PLAIN), norms, ONE))
    assert "diverg" not in text and "stabilize" not in text and "learning rate" not in text


@pytest.mark.parametrize(("every", "kinds"), [(101, ["recurring"]), (20, []), (5, [])])
def test_rare_high_norms_matter_only_if_the_clip_removes_them(every, kinds):
    norms = levels(1, 3000)
    norms["s"][7::every] *= max(80, 4 * every)
    found = report(stabilized(JOURNAL), norms, ONE)
    assert [x.kind for x in found.findings] == kinds
    assert ("for a rare signal" in str(found)) == (every == 20)


def test_a_clip_that_lets_no_high_norm_become_ordinary():
    norms = levels(1, 1000)
    norms["s"][3::4] *= 80
    tx = oc.with_clipping(optax.sgd(1e-4), oc.clip_by_median(recurring=None), monitor=JOURNAL)
    assert brief(report(tx, norms, ONE)) == [("recurring", None)]


@either
def test_a_spike_of_the_whole_loss_blames_no_layer(monitor):
    norms = noise(60, 5)
    norms[:, 0] *= 1e-9 * noise(60, spread=0.5)  # Rounding error, as in a key's bias.
    norms[30] *= np.float32([9e4, 1e4, 1e4, 1e4, 1e4])
    norms[40, 0] *= 100
    found = report(monitor, {"s": norms})
    assert brief(found) == [("spike", 30)] and "all layers" in str(found) and not found.suspects


def test_a_spike_of_all_layers_blames_one_that_rose_far_more():
    norms = noise(60, 5)
    norms[30] *= np.float32([1e3, 1e3, 1e6, 1e3, 1e3])
    assert report(PLAIN, {"s": norms}).suspects[0] == "s/2"


def test_a_journal_forgets_no_event():
    norms = noise(600, 3)
    norms[250, 0], norms[420, 1], norms[300, 2], norms[500, 2] = NAN, NAN, 1e3, 1e4
    found = report(stabilized(JOURNAL), {"s": norms}, {"s": f32(1, 1, 1)})
    assert [(x.kind, x.call, x.groups) for x in found.findings] == [
        ("nonfinite", 250, ("s/0",)),
        ("nonfinite", 420, ("s/1",)),
        ("spike", 500, ("s/2",)),
        ("spike", 300, ("s/2",)),
    ]
    assert str(found).count("jax_debug_nans") == 1
    norms[105::10, 0] = NAN
    found = report(stabilized(JOURNAL), {"s": norms}, {"s": f32(1, 1, 1)})
    assert brief(found)[:2] == [
        ("nonfinite", 105),
        ("spike", 500),
    ] and "came at 565, 575, 585, 595." in str(found)


@either
@pytest.mark.parametrize("accumulate", [1, slow(4)])
def test_the_last_good_call_is_before_the_gravest_trouble(monitor, accumulate):
    norms = levels(1, 100, NAN, 1, 1, 289, 1e4, 1, 1, 9, NAN, 200)
    found = report(
        oc.stabilize(optax.sgd(1e-4), monitor=monitor, accumulate=accumulate), norms, ONE
    )
    assert ("stuck", 400) in brief(found) and found.last_good_call == 389


def test_the_advice_for_a_frozen_layer_resumes_and_ends_the_finding():
    grads, params = {"a": np.ones(40, "f4"), "b": np.zeros(40, "f4")}, {"a": 1.0, "b": 1.0}
    state = run(oc.stabilize(optax.adam(1e-3)), grads, params)[1]
    assert brief(oc.report(state)) == [("dead", 0)]
    tx = oc.stabilize(optax.adam(1e-3), exclude="b")
    state = run(tx, grads, params, oc.upgrade_state(state, tx.init(params)))[1]
    assert not oc.report(state).findings and optax.tree.get(state, "count") == 80


def test_the_advice_for_a_loss_scale_that_overflows_float16():
    def train(scale):
        grads = {"s": (scale * jnp.full((20, 1), 4.0)).astype(jnp.float16)}
        return report(stabilized(JOURNAL), grads, ONE, loss_scale=np.full(20, scale, "f4"))

    assert "lower that scale" in train(2.0**15).findings[1] and not train(2.0**10).findings


def test_replicas_are_one_run_and_seeds_share_their_advice():
    norms = np.ones((3, 40, 2), "f4")
    norms[:, 20, 0] = NAN
    states = jax.vmap(lambda x: run(PLAIN, {"s": x})[1])
    for replicas in (norms, norms[:1]):
        assert oc.report(states(replicas)) == report(PLAIN, {"s": norms[0]})
    norms[range(3), range(5, 8), 1] = NAN
    found = oc.report(states(norms))
    assert len(found.findings) == 3 and str(found).count("jax_debug_nans") == 1


def test_counts_read_well_after_one_call_and_after_an_upgrade():
    tx = oc.stabilize(optax.sgd(1e-4))
    assert str(report(tx, levels(1, 1), ONE)).startswith("1 call, 1 step, 0 skipped;")
    state = run(tx, levels(1, 20, NAN, 1, 1, 29), ONE)[1]
    state = oc.upgrade_state(state, oc.stabilize(optax.sgd(1e-4), skip_ratio=9.0).init(ONE))
    assert str(oc.report(state)).startswith("50 calls; since `skip` joined, 0 steps")


def test_two_guards_are_named_in_the_counts():
    tx = optax.chain(*(oc.skip_bad_steps(optax.identity(), name=name) for name in "ab"))
    counts = str(report(tx, f32(1, NAN, 1))).splitlines()[0]
    assert counts == "3 calls; `a` took 2 steps, 1 skipped; `b` took 3 steps, 0 skipped."


def test_a_tree_with_no_state_of_ours_is_refused():
    multi = optax.MultiSteps(optax.adam(1.0), 2)
    for tree in (optax.adam(1.0).init(PARAMS), multi.init(PARAMS), PARAMS, None):
        with pytest.raises(ValueError, match="no state of optaxclip's"):
            oc.report(tree)


@pytest.mark.slow
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("monitor", [True, oc.monitor(journal=True)], ids=["plain", "journal"])
def test_the_eight_schools_in_numpyro_are_healthy(centred, monitor):
    import numpyro
    from numpyro import distributions, infer

    def model():
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        spread = numpyro.sample("spread", distributions.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            own = numpyro.sample(
                "own", distributions.Normal(*(mean, spread) if centred else (0, 1))
            )
            errors = f32(15, 10, 16, 11, 9, 11, 10, 18)
            seen = distributions.Normal(own if centred else mean + spread * own, errors)
            numpyro.sample("seen", seen, obs=f32(28, 8, -3, 7, -1, 1, 18, 12))

    tx = oc.stabilize(optax.adam(0.02), monitor=monitor)
    svi = infer.SVI(model, infer.autoguide.AutoNormal(model), tx, infer.Trace_ELBO())
    fit = jax.jit(lambda state: jax.lax.scan(lambda x, _: svi.update(x), state, length=2000)[0])
    assert [oc.report(fit(svi.init(jax.random.key(seed)))).findings for seed in range(16)] == [
        ()
    ] * 16
