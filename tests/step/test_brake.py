"""The brake, against its formulas in float64, and in runs whose rate is far too high."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optaxclip as oc
from helpers import (
    INF,
    NAN,
    close,
    f32,
    f64,
    lowered_step,
    needs_fused_sums,
    norm64,
    once,
    random_like,
    run,
    same_bits,
    slow,
)
from meshes import on_shards
from optaxclip._selfcheck.reference.step import Brake

pytestmark = pytest.mark.usefixtures("standard_promotion")

SHAPES = {"a": (4, 3), "b": (3,), "stack": (4, 5)}
PARAMS = random_like(SHAPES, 99)
PLAIN = oc.with_clipping(optax.identity(), None, brake=True)


def gradients(count, scale=1.0):
    return [random_like(SHAPES, seed, scale) for seed in range(count)]


def factors(risks, losses, tx=PLAIN):
    """The identity's risk is the square of its gradient."""
    grads = np.sqrt(f32(*risks))
    return run(tx, grads, value=f32(*losses))[0] / grads


STEPS = np.arange(60)
COURSES = {
    "level": 2,
    "to zero": 0.8**STEPS,
    "through zero": 1.05 - STEPS / 10,
    "rising": 1.05**STEPS,
}


@pytest.mark.parametrize("trend", COURSES)
def test_the_factor_follows_its_formula(trend):
    rng = np.random.default_rng(0)
    risks = rng.lognormal(0, 1, 60) * np.where(STEPS < 40, 3, 0.01)
    losses = COURSES[trend] * rng.lognormal(0, 0.3, 60)
    expected = list(map(Brake().factor, risks, losses))
    assert min(expected) < 0.2
    close(factors(risks, losses), expected, rtol=1e-4)


def test_the_rates_decay_takes_effect_but_an_early_surge_is_forgotten():
    after_200 = factors([40.0] * 200 + [4.0] * 200, [4.0] * 400)
    close(after_200[np.array([199, 210, 399])], [0.01, 0.01, 0.02], rtol=0.05)
    after_10 = factors([4.0] * 10 + [0.1] * 390, [4.0] * 400)
    close(after_10[np.array([9, 200])], [0.1, 1])


@pytest.mark.parametrize("at", [0, 4, 20])
def test_a_spike_shortens_only_its_own_step(at):
    risks = np.where(np.arange(400) == at, 1e12, 0.1)
    found = np.asarray(factors(risks, [4.0] * 400))
    assert found[at] < 1e-12 and (np.delete(found, at) == 1).all()


@pytest.mark.parametrize("first", [1e-20, 1e20, NAN, INF])
def test_an_odd_first_loss_is_forgotten(first):
    found = factors([40.0] * 400, [first] + [4.0] * 399)
    close(found[2:], [0.01] * 398)


def test_a_stretch_of_easy_batches_does_not_stall_the_run():
    found = factors([0.1] * 400, [4.0] * 100 + [1e-9] * 100 + [4.0] * 200)
    assert (found[205:] == 1).all()


UNFIT = {
    "zero": ([0.0], 0),
    "negative": ([-2.0], 0),
    "rounding": ([1e-8] * 9, 5),
    "a small penalty": ([5e-3] * 9, 5),
    "about zero": ([0.5, 0.4, 0.3, -0.1, 0.2], 4),
    "doubled": ([4.0] * 20 + [8.1] * 5, 24),
}


@pytest.mark.parametrize(("start", "call"), UNFIT.values(), ids=UNFIT)
def test_it_lets_go_for_good_of_a_loss_that_it_does_not_suit(start, call):
    losses = f32(*start, *[0.1] * (400 - len(start)))
    updates, state = run(PLAIN, np.full(400, 6, "f4"), value=losses)
    assert (updates[:call] < 0.1).all() and (updates[call:] == 6).all()
    assert oc.metrics(state)["brake/active"] == 0
    assert str(report := oc.report(state)).count("The brake let go") == 1
    assert call > 10 or not report.findings


@pytest.mark.parametrize("start", [x for x, _ in UNFIT.values()], ids=UNFIT)
def test_with_a_typical_loss_it_holds_on(start):
    tx = oc.with_clipping(optax.identity(), None, brake=True, typical_loss=3.6)
    updates, state = run(tx, np.full(40, 6, "f4"), value=f32(*start, *[1] * (40 - len(start))))
    close(updates, [0.06] * 40)
    assert oc.metrics(state)["brake/active"] == 1


def test_the_losses_of_steps_that_risk_nothing_are_no_start():
    updates, _ = run(PLAIN, f32(0, 0, 6, 6), value=f32(0, -1, 3.6, 3.6))
    close(updates, [0, 0, 0.06, 0.06])


@pytest.mark.parametrize(
    ("options", "extra", "length"),
    [
        ({}, {"value": 10.0}, 0.2),
        ({"typical_loss": 10.0}, {}, 0.2),
        ({}, {}, 0.5),
        ({"brake": False}, {"value": 10.0}, 0.5),
        ({"max_change": None}, {"value": 10.0}, 5),
        ({"max_change": None, "brake": True}, {"value": 10.0}, 0.2),
    ],
    ids=str,
)
def test_by_default_it_brakes_if_it_knows_the_loss(options, extra, length):
    updates, state = once(oc.stabilize(optax.sgd(1.0), **options), f32(3, 4), f32(60, 80), **extra)
    close(norm64(updates), length)
    assert oc.metrics(state).get("brake/active", 0) == (length == 0.2)


def descend(tx, unit=1.0, steps=300, seed=0):
    """The excess loss of a noisy regression, over the first."""

    def step(run, key):
        weights, state = run
        x = jax.random.normal(key, (8, 4))
        noise = 0.1 * jax.random.normal(jax.random.fold_in(key, 1), (8,))

        def loss(weights):
            return unit * jnp.square(x @ (weights - 1) + noise).mean()

        value, grads = jax.value_and_grad(loss)(weights)
        updates, state = tx.update(grads, state, weights, value=value)
        return (weights + updates, state), None

    start = jnp.zeros(4), tx.init(jnp.zeros(4))
    (weights, state), _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(seed), steps))
    return jnp.square(weights - 1).mean(), state


@pytest.mark.parametrize("optimizer", [optax.adam, slow(optax.sgd)])
def test_far_too_high_a_rate_still_reaches_the_optimum(optimizer):
    inner = optimizer(optax.cosine_decay_schedule(1000.0, 300, 0.01))

    def errors(tx):  # One run is chaotic. With no cap, its loss can double and the brake let go.
        return jax.vmap(lambda seed: descend(tx, seed=seed))(jnp.arange(9))

    assert jnp.median(errors(oc.with_clipping(inner, 1.0))[0]) > 0.1
    error, state = errors(oc.with_clipping(inner, 1.0, brake=True, typical_loss=4.0))
    assert jnp.median(error) < 0.02
    assert "the brake shortened" in oc.report(state).findings[0]


def test_a_healthy_run_has_no_finding():
    _, state = descend(oc.stabilize(optax.adam(0.02)))
    assert not oc.report(state).findings and "the brake slowed 0% of steps" in str(oc.report(state))


def test_the_unit_of_the_loss_does_not_matter():
    tx = oc.stabilize(optax.adam(10.0, eps=0.0), brake=True)
    small, usual, large = jax.vmap(lambda x: descend(tx, x, steps=40))(f32(2**-40, 1, 2**40))[0]
    close([small, large], [usual, usual], rtol=1e-3)


CLIPPERS = {
    "none": None,
    "global": 1.0,
    "inf": slow(oc.clip_by_global_norm(0.1, ord="inf")),
    "groups": oc.clip_by_leaf_norm({"a": 1.0, "*": 2.0}, exclude="b"),
    "agc": slow(oc.adaptive_grad_clip(0.5)),
    "value": slow(oc.clip(0.3)),
    "optax": optax.clip_by_block_rms(0.1),
}


@pytest.mark.parametrize("clipper", CLIPPERS.values(), ids=CLIPPERS)
def test_the_risk_is_of_the_clipped_gradient(clipper):
    grads = gradients(1)
    clipped = run(oc.with_clipping(optax.identity(), clipper), grads, PARAMS)[0]
    free = run(oc.with_clipping(optax.adam(1.0), clipper), grads, PARAMS)[0]
    tx = oc.with_clipping(optax.adam(1.0), clipper, brake=0.2)
    updates, state = run(tx, grads, PARAMS, value=f32(0.25))
    risk = sum(norm64(clipped[key]) * norm64(free[key]) for key in SHAPES)
    close([oc.metrics(state)[f"brake/{key}"] for key in ("risk", "factor")], [risk, 0.05 / risk])
    close(updates, jax.tree.map(lambda x: f64(x) * 0.05 / risk, free))


def test_the_risk_is_of_the_mean_of_clipped_examples():
    tx = oc.with_clipping(optax.identity(), oc.clip_per_example(1.0), brake=True)
    _, state = once(tx, f32([3, 0], [0, 0.5]), f32(0, 0), value=1.0)
    close(oc.metrics(state)["brake/risk"], 0.5**2 + 0.25**2)


@pytest.mark.parametrize(
    "build",
    [
        lambda **x: oc.stabilize(optax.adam(1.0), brake=True, per="stack/*", **x),
        slow(
            lambda **x: oc.with_clipping(
                optax.adam(1.0), oc.clip_by_leaf_norm(1.0, exclude="stack/1", **x), brake=True
            )
        ),
    ],
)
def test_a_stack_brakes_as_its_layers_would(build):
    def listed(tree):
        return tree | {"stack": list(jnp.moveaxis(tree["stack"], -2, 0))}

    grads = [x | {"stack": x["stack"].at[0].mul(0).at[2].mul(9)} for x in gradients(3)]
    stacked, _ = run(build(stacked="stack"), grads, PARAMS, value=jnp.ones(3) / 9)
    each, _ = run(build(), list(map(listed, grads)), listed(PARAMS), value=jnp.ones(3) / 9)
    close(listed(stacked), each)


def test_the_cap_sees_the_braked_update():
    tx = oc.stabilize(optax.sgd(1.0), brake=True, max_change=0.01)
    for loss, length in ((10.0, 0.2), (100.0, 1.0)):
        updates, state = run(tx, f32([3, 4]), f32(60, 80), value=f32(loss))
        close(updates, [[-0.6 * length, -0.8 * length]])
        close(oc.metrics(state)["update/norm_before"], loss / 50)


@pytest.mark.parametrize("build", [oc.stabilize, optax.inject_hyperparams(oc.stabilize)])
@pytest.mark.parametrize(("given", "limit"), [({}, 2), ({"max_change": 0.005}, 0.5)])
def test_it_loosens_only_the_default_cap(build, given, limit):
    tx = build(optax.sgd(1.0), brake=True, **given)
    close(norm64(once(tx, f32(3, 4), f32(60, 80), value=1e9)[0]), limit)


@pytest.mark.full_compiler
@pytest.mark.parametrize(
    "build",
    [
        lambda **x: oc.stabilize(optax.adamw(0.1), max_change=0.005, **x),
        slow(lambda **x: oc.with_clipping(optax.adamw(0.1), 1.0, accumulate=2, **x)),
        slow(lambda **x: oc.with_clipping(optax.sgd(0.1, 0.9), oc.clip(0.5), **x)),
    ],
)
def test_where_it_does_not_bind_it_changes_no_bit(build):
    grads, losses = gradients(12), jnp.full(12, 1e3)
    plain, braked = (run(build(brake=x), grads, PARAMS, value=losses) for x in (False, True))
    same_bits(braked[0], plain[0])
    same_bits(braked[1].opt_state, plain[1].opt_state)


def test_a_window_of_scaled_micro_batches_brakes_as_one_batch():
    def build(accumulate):
        return oc.with_clipping(optax.adam(1.0), 1.0, brake=True, accumulate=accumulate)

    grads, losses = random_like((8, 2, 5)), abs(random_like((8, 2), 1))
    whole, _ = run(build(1), grads.mean(1), value=losses.mean(1))
    scales = jnp.full(16, 512.0)
    parts, _ = run(build(2), 512 * grads.reshape(16, 5), value=losses.ravel(), loss_scale=scales)
    close(parts[1::2], whole, rtol=1e-4)


def test_an_excluded_leaf_is_neither_counted_nor_slowed():
    tx = oc.with_clipping(optax.identity(), None, brake=True, exclude="scale")
    updates, _ = once(tx, {"w": f32(3, 4), "scale": f32(1e9)}, value=50.0)
    close(updates, {"w": [0.6, 0.8], "scale": [1e9]})


def test_an_update_that_is_not_finite_does_not_stall_the_run():
    optimizer = optax.scale_by_schedule(lambda step: jnp.where(step == 7, NAN, 0.01))
    tx = oc.stabilize(optimizer, brake=True)
    updates, _ = run(tx, jnp.ones(10), jnp.ones(()), value=jnp.ones(10))
    close(updates, [0.01] * 7 + [0, 0.01, 0.01])


def test_each_device_brakes_by_the_whole_gradient_and_the_mean_loss():
    def build(specs):
        return oc.stabilize(optax.adam(1.0), brake=True, stacked="stack", specs=specs)

    specs = {"a": P("x"), "b": P(), "stack": P("x")}
    by_step = jax.tree.map(lambda spec: P(None, *spec), specs)
    grads = jax.tree.map(lambda *xs: jnp.stack(xs), *gradients(3))
    losses = abs(random_like((4, 3))) / 9

    def steps(grads, params, losses):
        return run(build(specs), grads, params, value=losses[0])[0]

    sharded = on_shards(steps, (by_step, specs, P("x")), by_step)(grads, PARAMS, losses)
    expected, state = run(build(None), grads, PARAMS, value=losses.mean(0))
    assert oc.metrics(state)["brake/factor"] < 0.1
    close(sharded, expected)


def test_a_typical_loss_stands_in_for_the_value():
    tx = oc.with_clipping(optax.identity(), None, brake=True, typical_loss=50.0)
    for extra in ({}, {"value": 1e-9}):
        close(once(tx, f32(3, 4), **extra)[0], [0.6, 0.8])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_without_a_loss_the_error_gives_both_fixes(accumulate):
    tx = oc.stabilize(optax.sgd(1.0), brake=True, accumulate=accumulate)
    with pytest.raises(TypeError, match=r"value=loss.*typical_loss"):
        once(tx, f32(1), f32(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"brake": x}, "`brake` must be") for x in (0, 1, -0.1, 20, NAN, "yes", [0.1], abs)),
        *(({"brake": True, "typical_loss": x}, "`typical_loss` must") for x in (0, -1, INF, True)),
        *(({"typical_loss": 1.0, x: None}, "Add brake=True") for x in ("brake", "max_change")),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.stabilize(optax.sgd(1.0), **options)


@pytest.mark.parametrize("braked", [oc.brake, lambda tx: oc.stabilize(tx, brake=True)])
def test_gradients_by_example_are_refused_unless_the_brake_is_auto(braked):
    sgd, examples = optax.chain(oc.clip_per_example(9.0), optax.sgd(0.1)), f32([1], [3])
    close(once(oc.stabilize(sgd), examples, f32(0), value=0.01)[0], [-0.2])
    with pytest.raises(ValueError, match="such as clip_per_example, outside the step"):
        once(braked(sgd), examples, f32(0), value=1.0)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"brake": True}, {"brake": True}),
        ({"Brake": "On"}, {"brake": True}),
        ({"brake": "2e-1", "typical-loss": "10.8"}, {"brake": 0.2, "typical_loss": 10.8}),
        *(({"brake": x}, {"brake": False}) for x in ("off", "False", "no", None, "null")),
        ({"brake": "Auto", "typical_loss": None}, {"brake": "auto"}),
    ],
)
def test_a_config_gives_the_same_step(config, options):
    def step(tx):
        return jax.device_get(once(tx, f32(3, 4), f32(60, 80), value=100.0))

    inner = optax.sgd(10.0)
    for base, direct in (
        ({"algorithm": "stabilize"}, oc.stabilize(inner, **options)),
        ({"max_grad_norm": 1.0}, oc.with_clipping(inner, 1.0, **options)),
    ):
        same_bits(step(oc.from_config(base | config, inner)), step(direct))


def test_a_config_of_the_brake_needs_the_optimizer():
    with pytest.raises(ValueError, match=r"from_config\(config, optimizer\)"):
        oc.from_config({"max_norm": 1.0, "brake": True})


@pytest.mark.parametrize("build", [oc.stabilize, slow(lambda x, **y: oc.with_clipping(x, 1, **y))])
def test_a_running_job_turns_the_brake_on_and_off(build):
    plain, braked = (build(optax.adam(1.0), brake=x) for x in (False, True))
    grads, losses = gradients(7), jnp.ones(7)
    _, old = run(plain, grads, PARAMS, value=losses)
    with pytest.raises(ValueError, match=r"it has no brake.*upgrade_state"):
        run(braked, grads, PARAMS, old, value=losses)

    new = oc.upgrade_state(old, braked.init(PARAMS))
    same_bits(oc.upgrade_state(old, jax.eval_shape(braked.init, PARAMS)), new)
    same_bits(oc.upgrade_state(new, plain.init(PARAMS)), old)
    assert oc.metrics(new)["brake/factor"] == 1
    _, later = run(braked, grads, PARAMS, new, value=losses)
    assert optax.tree.get(later, "count") == 14 and oc.metrics(later)["brake/factor"] < 1
    with pytest.raises(ValueError, match=r"it has a brake.*upgrade_state"):
        run(plain, grads, PARAMS, later, value=losses)


@needs_fused_sums
@pytest.mark.full_compiler
@pytest.mark.parametrize("build", [oc.stabilize, slow(lambda x, **y: oc.with_clipping(x, 1, **y))])
def test_it_stores_one_copy_of_the_updates(build):
    shapes = {f"layer_{i}": (512, 512) for i in range(4)}
    step = lowered_step(build(optax.adamw(1e-3), brake=True), shapes, value=1.0).compile()
    assert step.memory_analysis().temp_size_in_bytes < 1.05 * 4 * 4 * 512**2


def test_the_wrapper_follows_the_formula_in_a_chain():
    rng = np.random.default_rng(0)
    grads, losses = np.float32(rng.normal(size=(40, 3))), np.float32(rng.lognormal(size=40))
    tx = optax.chain(optax.clip(1.0), oc.brake(optax.sgd(2.0), 0.3))
    steps, model = -2 * np.clip(f64(grads), -1, 1), Brake(0.3)
    expected = [x * model.factor(x @ x / 2, loss) for x, loss in zip(steps, losses, strict=True)]
    close(run(tx, grads, value=losses)[0], np.array(expected), rtol=1e-4)


def test_the_wrapper_brakes_as_the_step_does_and_shares_its_state():
    options = {"exclude": "b", "typical_loss": 0.5}
    step = oc.with_clipping(
        optax.adam(1.0), oc.clip_by_global_norm(None, stacked="stack"), brake=True, **options
    )
    wrapper = oc.brake(optax.adam(1.0), stacked="stack", **options)
    (ours, state), (theirs, expected) = (run(tx, gradients(12)) for tx in (wrapper, step))
    close(ours, theirs)
    close(oc.metrics(state), oc.metrics(expected, fields=["factor", "risk", "active"]))
    same_bits(oc.upgrade_state(state, step.init(PARAMS)).brake_state, state.brake_state)
    same_bits(oc.upgrade_state(state, optax.adam(1.0).init(PARAMS)), state.opt_state)
    assert oc.report(state).findings[0].kind == "rate"


def test_the_wrapper_names_its_own_arguments():
    with pytest.raises(ValueError, match="`share` must be a share of the loss"):
        oc.brake(optax.sgd(1.0), 2.0)
    with pytest.raises(TypeError, match=r"value=loss.*typical_loss"):
        once(oc.brake(optax.sgd(1.0)), f32(1))
