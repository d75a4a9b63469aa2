"""How the guard looks into a program on each JAX."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, run

STEPS = [f32(3, 4), f32(NAN, 1), f32(0, 2), f32(6, 8), f32(0, 4)]


def make(limit=1.0):
    return oc.with_clipping(optax.trace(0.5), oc.clip_by_global_norm(limit), accumulate=2)


def branches_on_the_updates(tx):
    program = jax.make_jaxpr(tx.update)(jnp.ones(7), tx.init(jnp.ones(7)))
    outputs = (x for e in program.eqns if e.primitive.name == "cond" for x in e.outvars)
    return (7,) in [x.aval.shape for x in outputs]


@pytest.mark.usefixtures("standard_promotion")
def test_this_jax_needs_no_branch():
    assert not branches_on_the_updates(make())
    unit = jnp.array([1, 2]) / 5**0.5  # The direction of both windows' means.
    updates, _ = run(make(), STEPS)
    close(updates, [[0, 0], [0, 0], unit, [0, 0], 1.5 * unit])
    slope = jax.grad(lambda limit: run(make(limit), STEPS)[0].sum())(1.0)
    close(slope, 2.5 * 3 / 5**0.5)


def test_only_the_editor_uses_jax_extend():
    files = pathlib.Path(oc.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "jax.extend" in file.read_text()] == ["editor.py"]


def test_the_editor_is_loaded_only_before_0_12_2():
    loaded = "optaxclip._compat.editor" in sys.modules
    assert loaded == (jax.__version_info__ < (0, 12, 2))
