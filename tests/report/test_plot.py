import io
import re
import sys

import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, slow
from optaxclip import plot


def records(tx, steps):
    state, update, result = tx.init(steps[0]), jax.jit(tx.update), []
    for grads in steps:
        state = update(grads, state, steps[0])[1]
        result.append(oc.metrics(state) | {"loss": 1.0})
    return result


def saved(figure):
    figure.savefig(file := io.BytesIO())
    file.seek(0)
    return file


def draw(records, **options):
    figure = plot.history(records, **options)
    saved(figure)
    return figure


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def marks(axes):
    return {line.get_label(): line for line in axes.lines}


def test_clipped_and_non_finite_steps_are_marked():
    (axes,) = draw(records(oc.clip_by_global_norm(2.0), list(f32(1, 5, NAN, 1, 3)))).axes
    lines = marks(axes)
    assert list(lines["clipped"].get_xdata()) == [1, 4]
    assert list(lines["not finite"].get_xdata()) == [2]
    close(np.ma.filled(lines["norm"].get_ydata(), NAN), [1, 5, NAN, 1, 3])
    close(lines["limit"].get_ydata(), [2] * 5)


def test_skipped_steps_are_drawn_at_their_own_norms():
    tx = oc.with_clipping(optax.identity(), 1.0, skip_above=100)
    (axes,) = draw(records(tx, list(f32(2, 0.5, 1e6, 0.5, NAN)))).axes
    lines = marks(axes)
    close(lines["skipped"].get_xydata(), [[2, 1e6]])
    close(np.ma.filled(lines["norm"].get_ydata(), NAN), [2, 0.5, NAN, 0.5, NAN])
    assert list(lines["not finite"].get_xdata()) == [4]
    assert list(lines["clipped"].get_xdata()) == [0]
    assert axes.get_ylim()[1] > 1e6


def test_beside_groups_the_guard_has_its_own_panel():
    tx = oc.with_clipping(optax.identity(), oc.clip_by_leaf_norm(1.0), skip_above=100)
    figure = draw(records(tx, [{"a": x, "b": x} for x in f32(1, 1e3, 2)]))
    assert titles(figure) == ["skip", "clip/a", "clip/b"]
    close(marks(figure.axes[0])["skipped"].get_xydata(), [[1, 2**0.5 * 1e3]])


def test_an_accumulated_skip_is_drawn_once():
    tx = oc.with_clipping(optax.identity(), 1.0, skip_above=100, accumulate=2)
    lines = marks(draw(records(tx, list(f32(1, 1, 1e3, 1e3, 1, 1)))).axes[0])
    close(lines["skipped"].get_xydata(), [[3, 1e3]])


def test_events_between_two_records_are_marked_at_the_next():
    tx = optax.chain(oc.clip_by_global_norm(2.0), oc.skip_bad_steps(optax.identity()))
    kept = records(tx, list(f32(1, 1, 1, NAN, 1)))[::2]
    lines = marks(draw(kept, steps=[0, 20, 40]).axes[0])
    assert list(lines["norm"].get_xdata()) == [0, 20, 40]
    assert list(lines["not finite"].get_xdata()) == list(lines["skipped"].get_xdata()) == [40]


def heat(figure):
    """The axes of the heat map, with its cells and those that are marked as not finite."""
    (axes,) = [axes for axes in figure.axes if axes.images]
    cells, spoiled = (image.get_array() for image in axes.images)
    return axes, cells, spoiled[..., 3] > 0


@pytest.mark.parametrize(("groups", "steps"), [(12, 5000), slow(200, 100_000)])
def test_one_spike_in_a_small_group_stands_out_and_is_named(groups, steps):
    norms = np.random.default_rng(0).lognormal(0, 0.2, (groups, steps))
    norms[7] *= 1e-4
    norms[7, 3210] = 0.1
    figure = draw({f"clip/norm_before/flows_{i}": row for i, row in enumerate(norms)})
    axes, cells, _ = heat(figure)
    assert re.fullmatch(r"A: at step 3210, flows_7 is (9..|1,0..) times.*n", titles(figure)[1])
    shades = axes.images[0].norm(cells.ravel())
    assert shades.max() == pytest.approx(1) and np.sort(shades)[-2] < 0.3
    pixels = np.asarray(matplotlib.image.imread(saved(figure)))[::-1]
    x, y = map(int, axes.transData.transform((3210, 7)))
    brightest = axes.images[0].cmap(1.0)
    near = pixels[y - 5 : y + 6, x - 5 : x + 6]
    assert np.isclose(near, brightest, atol=0.02).all(-1).sum() >= 9
    assert len(axes.get_yticklabels()) <= 24


def test_the_first_nan_is_named_and_a_large_start_is_not():
    norms = np.ones((6, 40))
    norms[:, 0], norms[:3, 20], norms[:, 30] = 100, NAN, NAN
    figure = draw({f"monitor/norm/flows_{i}": row for i, row in enumerate(norms)})
    assert titles(figure)[1] == "A: at step 20, flows_2 is not finite; others that are not: 2"
    assert np.array_equal(heat(figure)[2], np.isnan(norms))


@pytest.mark.slow
def test_stacked_records_of_several_runs_with_the_cap_and_the_loss():
    tx = oc.stabilize(optax.sgd(0.01), monitor=oc.monitor(stacked="s"))

    def step(state, grads):
        state = tx.update({"s": grads}, state, {"s": jnp.ones(5)})[1]
        return state, oc.metrics(state)

    grads = jnp.ones((3, 20, 5)).at[1, 12, 3].set(500)
    stacked = jax.vmap(lambda x: jax.lax.scan(step, tx.init({"s": x[0]}), x)[1])(grads)
    listed = [{key: x[:, i] for key, x in jax.device_get(stacked).items()} for i in range(20)]
    loss = np.asarray(grads).sum(-1)
    figure = draw(stacked, loss=loss)
    first, monitor, spike, clip, cap = titles(figure)
    assert (first, monitor, clip) == ("loss", "monitor: 5 groups", "clip") and "cap" in cap
    assert spike == "A: at step 12 of run 1, s/3 is 500 times its median"
    close(marks(figure.axes[0])["run 1"].get_ydata(), loss[1])
    same = saved(draw(listed, loss=list(loss.T))), saved(draw(stacked | {"x": loss}, loss="x"))
    assert {x.getvalue() for x in same} == {saved(figure).getvalue()}


def test_the_brake_rewinds_and_findings_are_drawn():
    tx = oc.stabilize(optax.sgd(1.0), brake=True, rewind=True)

    def step(state, call):
        grads = {"a": jnp.where(call == 5, NAN, 1.0), "b": 1.0}
        state = tx.update(grads, state, {"a": 1.0, "b": 1.0}, value=1.0, rewind=call == 20)[1]
        return state, oc.metrics(state)

    state, stacked = jax.lax.scan(step, tx.init({"a": 1.0, "b": 1.0}), jnp.arange(30))
    figure = draw(stacked, report=oc.report(state))
    clip, pace, _ = figure.axes
    lines = marks(pace)
    assert list(np.flatnonzero(lines["brake/factor"].get_ydata().mask)) == [5, 20]
    close(lines["brake/factor"].get_ydata()[:5], np.full(5, 0.05))
    close(lines["rewind/pace"].get_ydata()[19:21], [1, 0.5])
    for axes in figure.axes:
        assert [marks(axes)[x].get_xdata()[0] for x in ("_nonfinite", "_rewind")] == [5, 20]
    assert [x.get_text() for x in clip.texts] == ["5: nonfinite a", "20: rewind"]


def test_a_run_that_stays_nan_shows_what_led_up_to_that():
    norms = np.ones((6, 300))
    norms[:, 24:] = NAN
    figure = draw({f"monitor/norm/flows_{i}": row for i, row in enumerate(norms)}, loss=norms[0])
    axes, _, spoiled = heat(figure)
    assert axes.get_xlim()[1] < 35 and axes.get_xlabel().endswith("to its last, 299)")
    colours = axes.images[1].get_array()
    assert spoiled[:, 24:].all() and list(np.flatnonzero(colours[0, :, 0] > colours[0, :, 1])) == [
        24
    ]
    assert titles(figure)[2] == "A: at step 24, no group is finite"


def test_a_peak_between_two_records_is_drawn():
    figure = draw({"clip/norm_before": np.ones(3), "clip/peak": f32(1, 20, 1)})
    close(marks(figure.axes[0])["peak"].get_xydata(), [[1, 20]])


def test_a_loss_may_be_negative_or_not_finite():
    figure = draw({"clip/norm_before": np.ones(5)}, loss=[1, -1, -2, 1e9, NAN])
    assert figure.axes[0].get_yscale() == "symlog"
    assert list(marks(figure.axes[0])["not finite"].get_xdata()) == [4]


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
    for option in ({"steps": [0, 1]}, {"steps": [2, 1, 0]}, {"loss": [1.0]}, {"loss": "nope"}):
        with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
            plot.history({"clip/norm_before": np.ones(3)}, **option)
    with pytest.raises(TypeError, match="`report`"):
        plot.history({"clip/norm_before": np.ones(3)}, report="run/100")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install"):
        plot.history([])
