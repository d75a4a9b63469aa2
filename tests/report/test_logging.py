"""`with_logging`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import optaxclip as oc
from helpers import NAN, close, f32, once, run, same_bits
from meshes import make_mesh, on_shards, place


def test_it_logs_every_so_many_calls_and_changes_nothing():
    inner, logged = oc.with_clipping(optax.trace(0.5), 2.0), {}
    steps, extra = f32(1, 2, 3, NAN, 5, 6, 7), {"loss_scale": jnp.full(7, 2.0)}
    updates, state = run(oc.with_logging(inner, logged.__setitem__, every=2), steps, **extra)
    same_bits((updates, state.inner_state), run(inner, steps, **extra))
    close({step: x["skip/norm"] for step, x in logged.items()}, {2: 1, 4: NAN, 6: 3})
    assert logged[6].keys() == oc.metrics(state).keys()


def test_a_norm_between_two_logs_shows_as_their_peak():
    logged, norms = [], np.ones(30, np.float32)
    norms[13] = 20
    inner = oc.stabilize(optax.sgd(0.01), monitor=oc.monitor(journal=True))
    tx = oc.with_logging(inner, lambda _, x: logged.append(x), every=10)
    jax.block_until_ready(run(tx, norms, 1.0))
    for key in ("clip/peak", "journal/peak"):
        close([x[key] for x in logged], [1, 20, 1])


def test_runs_are_logged_together():
    logged = []
    tx = oc.with_logging(oc.monitor(oc.GLOBAL), lambda *args: logged.append(args), every=3)
    norms = np.arange(16, dtype=np.float32).reshape(2, 2, 4)
    jax.block_until_ready(jax.vmap(jax.vmap(lambda x: run(tx, x)))(norms))
    close(logged, [(3, {"monitor/norm": norms[..., 2]})])


def test_a_step_has_no_effect_that_would_slow_its_dispatch():
    tx = oc.with_logging(oc.monitor())
    assert not jax.make_jaxpr(tx.update)(f32(1), tx.init(f32(1))).effects


@pytest.mark.parametrize("kept", [0, 1], ids=["updates", "state"])
@pytest.mark.parametrize("around", [lambda x: x, jax.checkpoint])
def test_it_logs_once_whatever_is_kept_of_the_result(kept, around):
    steps = []
    tx = oc.with_logging(oc.clip_by_global_norm(1.0), lambda step, _: steps.append(step), every=2)
    jax.block_until_ready(jax.jit(around(lambda x: run(tx, x)[kept]))(f32(1, 2, 3, 4, 5)))
    assert steps == [2, 4]


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "pmap"])
def test_across_devices(how):
    logged, grads = [], np.full((1, 8), 3, np.float32)
    inner = oc.clip_by_global_norm(1.0, specs=P("x") if how == "shard_map" else None)
    tx = oc.with_logging(inner, lambda _, x: logged.append(x["clip/norm_before"]), every=1)
    step, devices = lambda x: once(tx, x)[0], jax.device_count()
    if how == "pmap":
        updates = jax.pmap(step)(np.repeat(grads, devices, 0))[0]
    elif how == "shard_map":
        updates = on_shards(step, P("x"), P("x"))(grads[0])
    else:
        mesh = make_mesh("1d", getattr(AxisType, how.title()))
        updates, devices = jax.jit(step)(place(grads[0], mesh, P("x"))), 1
    close(updates, np.full(8, 8**-0.5))
    close(logged, [72**0.5] * devices)


def test_by_default_it_prints_each_event_once_in_each_run(capsys):
    tx, norms = oc.with_logging(oc.monitor(), every=10), np.ones(100, np.float32)
    spoiled = norms.copy()
    spoiled[[29, 35, 55]], spoiled[71] = NAN, 1e3
    for steps, expected in ((norms, []), (spoiled, ["30", "80"]), (spoiled, ["30", "80"])):
        jax.block_until_ready(run(tx, {"w": steps}))
        reports = capsys.readouterr().out.split("optaxclip: ")[1:]
        assert [report.split()[0] for report in reports] == expected


def test_it_says_once_that_there_is_nothing_to_watch(capsys):
    jax.block_until_ready(run(oc.with_logging(optax.sgd(1.0), every=1), f32(1, 2, 3)))
    assert capsys.readouterr().out.count("no clipper, guard or monitor") == 1


def test_a_running_job_can_adopt_it():
    inner = oc.with_clipping(optax.trace(0.5), 1.0)
    _, old = once(inner, f32(3))
    new = oc.upgrade_state(old, oc.with_logging(inner).init(f32(0)))
    same_bits((new.inner_state, oc.upgrade_state(new, inner.init(f32(0)))), (old, old))


def test_mistakes():
    for arguments, named in (((optax.adam,), "`tx`"), ((oc.zclip(), 10), "`log`")):
        with pytest.raises(TypeError, match=named):
            oc.with_logging(*arguments)
    with pytest.raises(ValueError, match="`every`"):
        oc.with_logging(oc.zclip(), every=0)


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_a_flowjax_run_with_nan_gradients_and_a_finite_loss_is_not_silent(capsys):
    from flowjax.distributions import Normal
    from flowjax.flows import coupling_flow
    from flowjax.train import fit_to_data
    from flowjax.train.losses import MaximumLikelihoodLoss

    def loss(params, *args, **kwargs):  # The norm has no derivative at zero.
        penalty = jnp.linalg.norm(params.base_dist.bijection.loc)
        return MaximumLikelihoodLoss()(params, *args, **kwargs) + penalty

    key = jax.random.key(0)
    flow = coupling_flow(key, base_dist=Normal(jnp.zeros(2)), flow_layers=2)
    tx = oc.with_logging(oc.stabilize(optax.adam(1e-3)))
    options = {"optimizer": tx, "loss_fn": loss, "batch_size": 4, "max_epochs": 1}
    _, losses = fit_to_data(key, flow, jax.random.normal(key, (500, 2)), **options)
    printed = capsys.readouterr().out
    assert np.isfinite(losses["train"]).all()
    assert "first NaN or Inf in base_dist/bijection/loc" in printed and "100 of 100" in printed
