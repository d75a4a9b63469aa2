import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32
from optaxclip import plot


def records(tx, steps):
    state, update, result = tx.init(steps[0]), jax.jit(tx.update), []
    for grads in steps:
        state = update(grads, state, steps[0])[1]
        result.append(oc.metrics(state) | {"loss": 1.0})
    return result


def draw(records):
    figure = plot.history(records)
    figure.savefig(io.BytesIO())
    return figure


def marks(axes):
    return {line.get_label(): line for line in axes.lines}


def test_clipped_and_non_finite_steps_are_marked():
    (axes,) = draw(records(oc.clip_by_global_norm(2.0), list(f32(1, 5, NAN, 1, 3)))).axes
    lines = marks(axes)
    assert list(lines["clipped"].get_xdata()) == [1, 4]
    assert list(lines["not finite"].get_xdata()) == [2]
    close(np.ma.filled(lines["norm"].get_ydata(), NAN), [1, 5, NAN, 1, 3])
    close(lines["limit"].get_ydata(), [2] * 5)


def test_a_skipped_step_does_not_repeat_the_one_before():
    tx = oc.with_clipping(optax.identity(), oc.clip_by_global_norm(2.0))
    lines = marks(draw(records(tx, list(f32(5, NAN, 1)))).axes[0])
    assert list(lines["skipped"].get_xdata()) == [1]
    assert list(lines["clipped"].get_xdata()) == [0]


def test_a_clipper_in_front_of_a_guard_shows_what_it_saw():
    tx = optax.chain(oc.clip_by_global_norm(2.0), oc.skip_bad_steps(optax.identity()))
    lines = marks(draw(records(tx, list(f32(5, NAN, 1)))).axes[0])
    assert list(lines["not finite"].get_xdata()) == list(lines["skipped"].get_xdata()) == [1]


def test_many_groups_get_a_heat_map():
    steps = [{"s": jnp.arange(1.0, 101)}, {"s": jnp.ones(100).at[10].set(NAN)}]
    _, heat = draw(records(oc.clip_by_leaf_norm(9.0, stacked="s"), steps)).axes
    norms, spoiled = (image.get_array() for image in heat.images)
    close(norms[:, 0], np.arange(1, 101))
    assert np.argwhere(spoiled[..., 3]).tolist() == [[10, 1]]
    assert len(heat.get_yticklabels()) <= 20


@pytest.mark.parametrize("value", [0.0, NAN, 1.0])
@pytest.mark.parametrize(
    ("tx", "panels"),
    [
        (oc.clip_by_global_norm(None), 1),
        (oc.adaptive_grad_clip(stacked="s"), 2),
        (oc.skip_bad_steps(optax.identity()), 1),
    ],
)
def test_degenerate_runs(tx, panels, value):
    assert len(draw(records(tx, [{"s": jnp.full(5, value)}])).axes) == panels


def test_keys_that_only_resemble_metrics_are_ignored():
    own = {"train/skipped_steps": 3, "train/norm_before_decay": 1.0, "layer/norms": np.ones(2)}
    steps = records(oc.clip_by_global_norm(2.0), list(f32(1, 5)))
    (axes,) = draw([record | own for record in steps]).axes
    assert axes.get_title("left") == "clip" and "skipped" not in marks(axes)


def test_records_may_keep_only_some_fields():
    tx = oc.with_clipping(optax.identity(), oc.clip_by_global_norm(2.0))
    kept = ("clip/norm_before", "skip/skipped", "skip/skipped_steps")
    steps = [{key: record[key] for key in kept} for record in records(tx, list(f32(5, NAN, 1)))]
    assert list(marks(draw(steps).axes[0])) == ["norm", "skipped"]


def test_mistakes(monkeypatch):
    with pytest.raises(ValueError, match="`records` holds no norms"):
        plot.history([{"loss": 1.0}])
    with pytest.raises(TypeError, match="`records` must be a list"):
        plot.history({"clip/norm_before": 1.0})
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install"):
        plot.history([])
