import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once, run
from optaxclip._report.metrics import parse, read
from optaxclip._report.parts import find
from optaxclip._stored.kinds import KINDS


def test_fields():
    _, state = run(oc.clip_by_global_norm(2.0), f32(1, NAN, 2, 1, 5))
    expected = {"norm_before": 5, "norm_after": 2, "scale": 0.4, "limit": 2, "clip_rate": 0.25}
    expected = {f"clip/{field}": x for field, x in (expected | {"nonfinite_steps": 1}).items()}
    close(oc.metrics(state), expected)
    close(jax.jit(oc.metrics)(state), expected)
    assert all(value.shape == () for value in oc.metrics(state).values())


def test_scale_where_the_quotient_of_the_norms_is_undefined():
    grads = {"zero": f32(0), "nan": f32(NAN), "vast": f32(3e38, 3e38)}
    report = oc.metrics(once(oc.clip_by_leaf_norm(None, nonfinite="zero"), grads)[1])
    assert [report[f"clip/scale/{group}"] for group in grads] == [1, 0, 1]
    assert jnp.isnan(oc.metrics(once(oc.clip_by_global_norm(1.0), grads)[1])["clip/scale"])


def test_groups_keep_their_names_and_order_through_jit():
    grads = {f"flows_{i}": f32(i) for i in range(12)} | {"a": f32(99)}
    tx = oc.clip_by_subtree_norm(1.0, "flows_*")
    report = oc.metrics(jax.jit(tx.update)(grads, tx.init(grads))[1])
    expected = [(f"clip/norm_before/flows_{i}", i) for i in range(12)]
    assert list(report.items())[:13] == [*expected, ("clip/norm_before/_rest", 99)]


def test_shared_names_are_numbered_around_those_in_use():
    names = ["clip", "clip", "clip_1", "clip"]
    tx = optax.chain(*(oc.clip_by_global_norm(i, name=name) for i, name in enumerate(names)))
    report = oc.metrics(once(tx, f32(1))[1])
    assert [report[f"{name}/limit"] for name in ("clip", "clip_2", "clip_1", "clip_3")] == [
        0,
        1,
        2,
        3,
    ]


def test_no_clipper_no_metrics():
    assert oc.metrics(optax.chain(oc.clip(1.0), optax.adam(1.0)).init(f32(1))) == {}


def test_metrics_outlive_a_donated_state():
    tx = oc.skip_bad_steps(oc.clip_by_global_norm(1.0))
    _, state = once(tx, f32(3))
    report = oc.metrics(state)
    jax.jit(tx.update, donate_argnums=1)(f32(7), state)
    assert report["clip/norm_before"] == report["skip/norm"] == 3


def test_the_clip_rate_holds_in_a_long_run():
    tx = oc.clip_by_global_norm(1.0)
    steps = jnp.full(1, 2**24, jnp.int32)
    _, state = run(
        tx,
        jnp.full(4000, 2.0),
        state=tx.init(0.0)._replace(finite_steps=steps, clipped_steps=steps),
    )
    close(oc.metrics(state)["clip/clip_rate"], 1)


def test_keys_read_back_as_the_readings_that_they_came_from():
    clippers = oc.adaptive_grad_clip(name="g/unit"), oc.zclip(per="norm_*"), oc.autoclip()
    tx = oc.with_clipping(optax.sgd(1.0), optax.chain(*clippers), accumulate=2)
    grads = {"norm_10": f32(1), "norm_after": f32(2), "norm_2": f32(3), "limit": f32(4)}
    _, state = run(tx, [grads] * 2, grads)
    readings = {reading.name: reading for reading in read(find(state))}
    assert list(readings) == ["skip", "g/unit", "clip", "clip_1"]
    assert readings["clip"].groups == ["norm_2", "norm_10", "norm_after", "_rest"]
    close(readings["clip"].fields["norm_before"], [0.03, 0.01, 0.02, 0.04])

    record = oc.metrics(state)
    again = parse([*record, "loss/norm_before_x", "grad/norm", 3])
    assert {x.name: x[:3] for x in again} == {x.name: x[:3] for x in readings.values()}
    for reading in again:
        close(
            readings[reading.name].fields,
            {field: [record[x] for x in keys] for field, keys in reading.fields.items()},
        )


def test_a_name_or_group_may_hold_the_word_of_a_field():
    tx = optax.chain(oc.monitor(), oc.clip_by_leaf_norm(1.0, name="grad/norm"))
    found = parse(oc.metrics(tx.init({"norm_before": f32(1), "x": {"norm": {"scale": f32(1)}}})))
    groups = ["norm_before", "x/norm/scale"]
    assert [x[:3] for x in found] == [
        ("clipper", "grad/norm", groups),
        ("monitor", "monitor", groups),
    ]


def test_fields_and_groups_choose_the_keys():
    tx = oc.with_clipping(optax.sgd(1.0), oc.clip_by_leaf_norm(1.0), monitor=oc.monitor())
    _, state = once(tx, {"a": f32(3), "b": f32(4)})
    assert oc.metrics(state, fields="norm") == {
        "monitor/norm/a": 3,
        "monitor/norm/b": 4,
        "skip/norm": 5,
    }
    assert list(oc.metrics(state, fields=("limit", "steps"))) == [
        "skip/steps",
        "clip/limit/a",
        "clip/limit/b",
    ]
    assert list(oc.metrics(state, groups=False)) == [x for x in oc.metrics(state) if "skip" in x]
    with pytest.raises(ValueError, match=r"`fields` must be one of 'norm_before'.*'norms'"):
        oc.metrics(state, fields=["norms"])


def test_many_groups_of_many_runs_agree_inside_and_outside_jit():
    tx, norms = oc.monitor(stacked="s"), np.arange(100, dtype=np.float32).reshape(2, 50)
    states = jax.vmap(lambda x: once(tx, {"s": x})[1])(norms)
    expected = {f"monitor/norm/s/{index}": norms[:, index] for index in range(50)}
    for fetch in (oc.metrics, jax.jit(oc.metrics), jax.jit(jax.vmap(oc.metrics))):
        close(fetch(states), expected)


def test_on_the_host_one_fetch_brings_the_figures_and_not_the_optimizer(monkeypatch):
    params, fetched, fetch = {"s": jnp.ones((100, 50))}, [], jax.device_get
    state = oc.stabilize(optax.adam(1.0), per="s/*", stacked="s", accumulate=2).init(params)
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.append(x) or fetch(x))
    values = oc.metrics(state).values()
    assert len(values) > 600 and all(isinstance(value, jax.Array) for value in values)
    assert {(x.device.platform, x.committed) for x in values} == {("cpu", False)}
    assert len(fetched) == 1 and max(map(np.size, jax.tree.leaves(fetched))) == 100


def test_a_marker_is_a_field_of_its_own_kind_only():
    for kind in KINDS.values():
        marked = [state for state in KINDS if kind.marker in state._fields]
        assert {KINDS[state] for state in marked} == {kind}
        assert any(kind.wraps in (None, *state._fields) for state in marked)


@pytest.mark.parametrize("read", [oc.metrics, jax.jit(oc.metrics)])
def test_sums_of_counters_stop_at_the_largest_int32(read):
    most = 2**31 - 1

    def near_the_end(state, *fields):
        def fill(path, x):
            return jnp.full_like(x, most - 1) if getattr(path[-1], "name", "") in fields else x

        return jax.tree.map_with_path(fill, state)

    tx = oc.clip_by_global_norm(lambda step: jnp.where(step == most, 2.0, 1.0))
    state = near_the_end(tx.init(f32(4)), "finite_steps", "nonfinite_steps")
    updates, state = tx.update(f32(4), state)
    assert updates == 2 and f"{most:,}" in str(oc.report(state))
    state = oc.with_clipping(optax.sgd(1.0), 1.0, accumulate=2).init(f32(4))
    counts = "skipped_steps", "consecutive_skips", "dropped_batches", "consecutive_drops"
    figures = read(near_the_end(state, *counts))
    assert figures["skip/skipped_steps"] == figures["skip/consecutive"] == most


@pytest.mark.parametrize("wrong", [oc.clip_by_global_norm(1.0), "checkpoints/"])
def test_what_cannot_be_a_state_warns(wrong):
    with pytest.warns(UserWarning, match="not a state"):
        assert oc.metrics(wrong) == {}
