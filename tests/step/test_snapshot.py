"""What a snapshot holds, where it lives, and what it costs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import optaxclip as oc
from helpers import INF, close, f32, lowered_step, needs_fused_sums, same_bits, slow
from meshes import collectives, make_mesh, old_pmap, on_shards, place
from stuck import START, at, both, bowl, call, clipped, rewinds, root, spoiled, train

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAM = optax.adam(0.01)
P = jax.P


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree) if x.size >= 1000)


def test_it_is_one_copy_of_the_weights_and_moments_that_train():
    params = {"base": jnp.ones(9000), "adapter": jnp.ones(1000)}
    adam = optax.selective_transform(ADAM, freeze_mask={"base": True, "adapter": False})
    without, with_it = (
        oc.stabilize(adam, exclude="base", rewind=x, monitor=None).init(params)
        for x in (False, True)
    )
    assert size(with_it) - size(without) == 3000


@needs_fused_sums
@pytest.mark.full_compiler
@pytest.mark.parametrize(
    ("step", "optimizer"),
    [
        (clipped, optax.adamw(1e-3)),
        (oc.stabilize, optax.adamw(1e-3)),
        slow(clipped, optax.sgd(0.1)),
        slow(clipped, optax.sgd(0.1, 0.9)),
        slow(functools.partial(clipped, accumulate=2), optax.adamw(1e-3)),
    ],
)
def test_it_needs_no_more_scratch_memory(step, optimizer):
    shapes = {"a": (512, 512), "b": (512, 512), "c": (512, 512), "bias": (512,)}
    without, with_it = (
        lowered_step(step(optimizer, rewind=x), shapes, value=1.0).compile().memory_analysis()
        for x in (False, True)
    )
    assert with_it.temp_size_in_bytes < without.temp_size_in_bytes + 0.2 * 4 * 512**2


def test_excluded_leaves_are_neither_slowed_nor_taken_back():
    tx = oc.with_clipping(optax.sgd(0.01), None, rewind=True, exclude="b")
    *_, records = train(tx, bowl, START, np.ones(9), rewind=at(9, 5))
    steps = -0.02 * (records["params"]["b"] + 4)
    close(records["updates"]["b"], np.where(at(9, 5), 0, steps))
    close(records["params"]["w"][6], START["w"])


def test_a_rate_that_the_user_has_set_stays():
    tx = clipped(optax.inject_hyperparams(optax.adam)(0.01), rewind=True)
    params, state, _ = train(tx, bowl, START, np.ones(5))
    state = optax.tree.set(state, learning_rate=jnp.float32(0.003))
    _, state, records = train(tx, bowl, params, np.ones(5), state, rewind=at(5, 1))
    assert rewinds(records) == [1]
    close(optax.tree.get(state, "learning_rate"), 0.003)


def test_a_clipper_within_the_optimizer_keeps_its_history():
    tx = clipped(optax.chain(oc.clip_by_median(name="inner"), ADAM), rewind=True)
    *_, records = train(tx, bowl, START, np.ones(30), rewind=at(30, 20))
    close(records["inner/limit"][21], 2.0)
    assert not any(key.startswith("inner_1") for key in records)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(ADAM, optax.contrib.reduce_on_plateau(accumulation_size=1000)),
        slow(optax.adafactor(0.01, min_dim_size_to_factor=2)),
        slow(optax.contrib.muon(0.01)),
        slow(optax.MultiSteps(ADAM, 2).gradient_transformation()),
        slow(optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), ADAM)),
    ],
)
def test_other_optimizers_go_back_only_when_they_must(optimizer):
    """The first one keeps a best loss of inf."""
    params, scales = START | {"w": np.ones((2, 3), np.float32)}, spoiled(99, np.s_[70:80])
    *_, records = train(clipped(optimizer, rewind=True), bowl, params, scales)
    assert rewinds(records) == [80] and records["skip/skipped_steps"][-1] == 11
    close(call(records["params"], 81), call(records["params"], 50), atol=1e-6)


def test_bfloat16_weights_come_back_bit_for_bit():
    tx, params = clipped(optax.sgd(0.3), rewind=True), optax.tree.cast(START, jnp.bfloat16)

    def loss(params):
        return bowl(optax.tree.cast(params, jnp.float32))

    *_, records = train(tx, loss, params, np.ones(9), rewind=at(9, 7))
    same_bits(call(records["params"], 8), params)
    assert loss(call(records["params"], 7)) < loss(params)


def test_an_infinite_constant_among_the_weights_stays():
    params = START | {"mask": f32(0, -INF)}
    params, _, records = train(
        clipped(ADAM, rewind=True), bowl, params, np.ones(9), rewind=at(9, 5)
    )
    same_bits(params["mask"], f32(0, -INF))
    assert rewinds(records) == [5] and records["skip/skipped_steps"][-1] == 1


@both
@pytest.mark.parametrize("outline", [False, True])
def test_a_running_job_turns_it_on_and_off(step, outline):
    without, with_it = step(ADAM), step(ADAM, rewind=True)
    params, state, _ = train(without, bowl, START, np.ones(9))
    new = jax.eval_shape(with_it.init, START) if outline else with_it.init(START)
    upgraded = oc.upgrade_state(state, new)
    same_bits(oc.upgrade_state(upgraded, without.init(START)), state)
    _, later, records = train(with_it, bowl, params, np.ones(9), upgraded, rewind=at(9, 5))
    close(call(records["params"], 6), params)
    same_bits(oc.upgrade_state(later, with_it.init(START)), later)


def test_a_checkpoint_without_types_reports_and_upgrades():
    serialization = pytest.importorskip("flax.serialization")
    tx = clipped(ADAM, rewind=True)
    _, state, _ = train(tx, bowl, START, np.ones(9), rewind=at(9, 5))
    bare = serialization.msgpack_restore(serialization.to_bytes(state))
    assert "went back once, from call 5 to the weights of call 0" in str(oc.report(bare))
    same_bits(oc.upgrade_state(bare, tx.init(START)), state)


WIDE = {"w": np.linspace(1, 2, 64, dtype=np.float32).reshape(8, 8), "b": np.float32(0.5)}
SPECS = {"w": P("x", "y"), "b": P()}
SCALES = spoiled(30, np.s_[8:18])


def state_specs(tx, state):
    return optax.tree_map_params(
        tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("step", [clipped, slow(oc.stabilize)])
def test_the_copies_keep_the_weights_sharding(step, axis_type):
    tx, mesh = step(ADAM, rewind=5), make_mesh("2d", axis_type)
    expected = train(tx, bowl, WIDE, SCALES)[0]
    with jax.set_mesh(mesh):
        params = place(WIDE, mesh, SPECS)
        first = tx.init(params)
        params, last, records = train(tx, bowl, params, SCALES, first)
        moves, _ = collectives(tx.update, params, last, params)
    assert rewinds(records) == [18] and moves == []
    close(params, expected)
    large = [x for x in jax.tree.leaves((first, last)) if x.shape == (8, 8)]
    assert [x.sharding.spec for x in large] == [SPECS["w"]] * 10


@pytest.mark.parametrize("check_vma", [True, slow(False)])
@pytest.mark.parametrize("step", [clipped, slow(oc.stabilize)])
def test_one_spoiled_shard_takes_all_devices_back(step, check_vma):
    whole, split = step(ADAM, rewind=5), step(ADAM, rewind=5, specs=SPECS)
    specs = state_specs(whole, whole.init(WIDE))
    options = {"check_vma": check_vma}
    on_mesh = on_shards(split.update, (SPECS, specs, SPECS), (SPECS, specs), **options)

    def course(update):
        params, state = WIDE, whole.init(WIDE)
        for index in range(25):
            if index == 7:
                nu = jax.tree.map(np.array, optax.tree.get(state, "nu"))
                nu["w"][-1, -1] = INF
                state = optax.tree.set(state, nu=nu)
            grads = jax.tree.map(lambda x: np.float32(np.asarray(x) - 9), params)
            updates, state = jax.device_get(update(grads, state, params))
            params = jax.tree.map(np.add, params, updates)
        return params, oc.metrics(state)["rewind/count"]

    expected = course(jax.jit(whole.update))
    close(course(on_mesh), expected)
    assert expected[1] == 1


@old_pmap
def test_replicas_go_back_on_the_word_of_one():
    tx = clipped(ADAM, rewind=True, specs=P())
    step = jax.pmap(
        lambda params, state, asked: tx.update(params, state, params, rewind=asked),
        axis_name="d",
        devices=jax.devices("cpu")[:2],
    )
    params, state = jax.tree.map(lambda x: np.stack([x, x]), (START, tx.init(START)))
    for asked in ([False, False], [False, True]):
        _, state = step(params, state, np.array(asked))
    assert oc.metrics(state)["rewind/count"].tolist() == [1, 1]


def test_in_numpyros_loop():
    numpyro = pytest.importorskip("numpyro")
    from numpyro.infer import SVI, Trace_ELBO

    def model():
        numpyro.factor("fit", -root(numpyro.param("w", 1.0)))

    svi = SVI(model, lambda: None, oc.stabilize(optax.adam(0.1), rewind=True), Trace_ELBO())
    result = svi.run(jax.random.key(0), 2000, progress_bar=False)
    close(result.params["w"], 0.01, rtol=0.01)
    assert oc.metrics(result.state)["rewind/count"] > 0


@pytest.mark.slow
def test_in_flowjaxs_loop():
    pytest.importorskip("flowjax")
    from flowjax.distributions import Normal
    from flowjax.flows import coupling_flow
    from flowjax.train import fit_to_data

    key = jax.random.key(0)
    samples = jax.random.normal(key, (1000, 2)).cumsum(1)
    flow = coupling_flow(key, base_dist=Normal(jnp.zeros(2)), flow_layers=3)

    def last_loss(rate, rewind):
        tx = oc.with_clipping(optax.sgd(rate), None, rewind=rewind)
        options = {"max_epochs": 40, "max_patience": 40, "show_progress": False}
        return fit_to_data(key, flow, samples, optimizer=tx, **options)[1]["val"][-1]

    tuned = last_loss(0.03, False)
    assert not last_loss(30.0, False) < 100 and last_loss(30.0, True) < tuned + 0.2


def test_in_nnx():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, clipped(ADAM, rewind=True), wrt=nnx.Param)
    first = np.array(model.kernel[...])

    @nnx.jit
    def step(model, optimizer, asked):
        optimizer.update(model, nnx.grad(lambda x: x(jnp.ones(2)).sum())(model), rewind=asked)

    for asked in (False, False, True):
        close(abs(model.kernel[...] - first).max() > 0.015, asked)
        step(model, optimizer, asked)
    close(model.kernel[...], first, atol=1e-7)
    assert oc.metrics(optimizer.opt_state)["rewind/pace"] == 0.5
