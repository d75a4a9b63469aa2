import jax
import jax.numpy as jnp
import optax

import optaxclip as oc
from helpers import NAN, close, f32, once, run
from optaxclip._inspect import kinds
from optaxclip._inspect.metrics import from_records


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
    readings = {reading.name: reading for reading in kinds.read(state)}
    assert list(readings) == ["skip", "g/unit", "clip", "clip_1"]
    assert readings["clip"].groups == ["norm_2", "norm_10", "norm_after", "_rest"]
    close(readings["clip"].fields["norm_before"], [0.03, 0.01, 0.02, 0.04])

    again = from_records([oc.metrics(state) | {"loss/norm_before_x": f32(1, 2)}])
    assert {x.name: x[:3] for x in again} == {x.name: x[:3] for x in readings.values()}
    for reading in again:
        close({key: x[0] for key, x in reading.fields.items()}, readings[reading.name].fields)


def test_a_marker_is_a_field_of_its_own_kind_only():
    for state, kind in kinds.KINDS.items():
        assert [other for other in kinds.KINDS if kind.marker in other._fields] == [state]
        assert kind.wraps in (None, *state._fields)
