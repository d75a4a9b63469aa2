"""SPAM's clip, where it goes beyond the reference."""

import jax.numpy as jnp
import numpy as np
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, run

QUICK = {"decay": 0.75, "warmup": 2}  # One step leaves a moment of a quarter of its square.


def test_an_element_that_has_been_zero_passes_and_is_then_held():
    close(run(oc.spam_clip(4.0, **QUICK), f32(0, 0, 0, 2, -50))[0], [0, 0, 0, 2, -2])


@pytest.mark.full_compiler
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_it_has_no_scale(scale):
    close(run(oc.spam_clip(4.0, **QUICK), scale * f32(1, 50))[0], [scale, scale])


@pytest.mark.parametrize(("nonfinite", "expected"), [("propagate", [NAN, 1]), ("zero", [0, 0])])
def test_a_nan_or_inf_leaves_the_moment_alone(nonfinite, expected):
    tx = oc.spam_clip(4.0, **QUICK, nonfinite=nonfinite)
    close(run(tx, f32(1, NAN, INF, 50))[0], [1, *expected, 1])


def test_limits_by_leaf_complex_leaves_and_no_moment_for_what_is_left_out():
    steps = f32(1, 50)
    grads = {
        "a": steps,
        "b": steps,
        "z": jnp.array([1j, 30 + 40j]),
        "frozen": np.ones((2, 99), "f"),
    }
    tx = oc.spam_clip({"a": 16, "b": None, "z": 4}, **QUICK, exclude="frozen")
    updates, state = run(tx, grads)
    close(updates, grads | {"a": [1, 2], "z": [1j, 0.6 + 0.8j]})
    assert state.element_rms["frozen"] is None
    with pytest.raises(ValueError, match="moments are those of other leaves"):
        run(oc.spam_clip(), grads, state=state)
