"""The promises of docs/architecture.md that depend on how the arithmetic is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxclip as oc
from catalog import each, make_params
from helpers import close, f64, once, same_bits

pytestmark = pytest.mark.full_compiler


@each(per_example=False, accumulates=False, sharp=True, costly=True)
def test_under_the_limit_comes_back_bit_for_bit(entry):
    grads = entry.grads(scale=1e-3)
    grads["flows_0"]["bias"] = jnp.asarray(np.resize(np.float32([1e-40, -0.0, 1e-3, -1e-45]), 16))
    if not entry.widens:
        grads["flows_1"]["bias"] = jnp.asarray(
            np.resize([1e-39, -0.0, 1e-3], 8).astype(jnp.bfloat16)
        )
    same_bits(jax.jit(functools.partial(once, entry.tx))(grads, make_params())[0], grads)


@each(reports_norms=True, accumulates=False, only_a_rule=False, costly=True)
def test_norms_are_right_at_any_magnitude(entry):
    tx, params = entry.tx, make_params()
    step = jax.jit(lambda grads: oc.metrics(once(tx, grads, params)[1]))
    usual = step(entry.grads())
    for scale in (1e-29, 1e28):
        report = step(entry.grads(scale=scale))
        norms = [key for key in report if "norm_before" in key]
        close([report[key] for key in norms], [scale * f64(usual[key]) for key in norms])
        assert norms and all(report[key.replace("before", "after")] > 0 for key in norms)
