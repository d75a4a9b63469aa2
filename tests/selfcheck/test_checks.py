"""The self-check's checks pass, cover every method, and are neither blind nor on an edge."""

import jax
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, slow
from optaxclip._selfcheck import device
from optaxclip._selfcheck.command import CHECKS
from optaxclip._selfcheck.compare import error

pytestmark = [pytest.mark.full_compiler, pytest.mark.usefixtures("standard_promotion")]

# These select, report, log or convert. None changes a gradient by a formula of its own.
NO_METHODS = {"describe", "from_config", "labels", "metrics", "monitor", "optional", "report"}
NO_METHODS |= {"unless_skipped", "upgrade_state", "where", "with_logging"}
QUICK = {"clip_by_global_norm, beyond float32", "clip_by_global_norm, sharded", "zclip"}

each_check = pytest.mark.parametrize(
    "check", [x if x.name in QUICK else slow(x) for x in CHECKS], ids=lambda check: check.name
)


def test_every_exported_method_has_a_check_that_one_device_can_run():
    methods = {name for name in oc.__all__ if name.islower()} - NO_METHODS
    assert {check.method for check in CHECKS if check.devices == 1} == methods


def test_the_names_tell_the_checks_apart():
    names = {check.name for check in CHECKS}
    assert len(names) == len(CHECKS) and names >= QUICK


@each_check
def test_it_passes(check, form):
    assert error(*check.run()) <= check.tolerance


@each_check
def test_it_fails_if_its_method_is_off_by_two_percent(check, monkeypatch):
    method = getattr(oc, check.method)

    def shrunk(tree):
        return jax.tree.map(lambda x: 0.98 * x, tree)

    def faulty(*args, **options):
        made = method(*args, **options)
        if not isinstance(made, optax.GradientTransformation):
            return (
                shrunk(made) if check.method != "clip_backward" else method(args[0], 0.98 * args[1])
            )

        def update(*args, **extra):
            updates, state = made.update(*args, **extra)
            return shrunk(updates), state

        return optax.GradientTransformationExtraArgs(made.init, update)

    monkeypatch.setattr(oc, check.method, faulty)
    assert error(*check.run()) > check.tolerance


@each_check
def test_no_decision_turns_on_rounding(check, monkeypatch):
    """The device's inputs move by a thousand times float32's rounding, and the results follow."""
    run, rng = device.run, np.random.default_rng(0)

    def moved(x):
        if x.dtype != np.float32:
            return x
        rows = rng.choice([-1e-4, 1e-4], x.shape[:1] + (1,) * (x.ndim - 1))  # So norms move too.
        return x * np.float32(1 + rows)

    monkeypatch.setattr(device, "run", lambda step, *args: run(step, *jax.tree.map(moved, args)))
    assert error(*check.run()) < 0.01


@pytest.mark.parametrize(
    ("found", "expected", "gap"),
    [
        ([1, 4], [2, 4], 0.25),
        ([[1e30], [1e-30]], [[1e30], [2e-30]], 0.5),
        ([NAN, INF, -INF, 0, 3], [NAN, INF, -INF, 0, 2], 0.5),
        ([0, 0], [0, 0], 0),
        ([1, NAN], [1, 1], INF),
        ([1, INF], [1, 1], INF),
        ([1, 1], [1, NAN], INF),
        ([1, -INF], [1, INF], INF),
        ([0, 1e-30], [0, 0], INF),
    ],
)
def test_the_error(found, expected, gap):
    assert error([1.0, np.array(found), 1.0], [1.0, np.array(expected), 1.0]) == gap


@pytest.mark.parametrize("found", [{"a": np.ones(1)}, {"b": np.ones(2)}, {}])
def test_another_shape_or_tree_is_no_match(found):
    with pytest.raises(ValueError):
        error(found, {"a": np.ones(2)})
