"""Value clipping."""

import jax.numpy as jnp
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32

pytestmark = pytest.mark.full_compiler


def test_value_clipping_of_non_finite_elements():
    x = f32(NAN, INF, -INF, 0.5, 2)
    close(oc.clip_grad_value(x, 1.0), [NAN, 1, -1, 0.5, 1])
    close(oc.clip_grad_value(x, 1.0, nonfinite="zero"), [0, 0, 0, 0.5, 1])
    close(oc.clip_grad_value(x, None, min_value=1.0), [NAN, INF, 1, 1, 2])
    close(oc.clip_grad_value(x.astype(jnp.float16), 1e6), [NAN, 65504, -65504, 0.5, 2])


def test_value_clipping_keeps_the_phase():
    x = jnp.array([3 + 4j, 0.1j, 0, 3e38 + 3e38j, complex(0, -INF)], jnp.complex64)
    close(oc.clip_grad_value(x, 1.0), [0.6 + 0.8j, 0.1j, 0, (1 + 1j) / 2**0.5, -1j])
    with pytest.raises(ValueError, match="`min_value` has no meaning for complex"):
        oc.clip_grad_value(x, 1.0, min_value=0.0)


def test_value_bounds_by_leaf_and_by_element():
    grads = {"a": f32(-5, 5), "b": f32(-5, 5)}
    close(oc.clip_grad_value(grads, {"a": 1, "*": 2}, min_value=0), {"a": [0, 1], "b": [0, 2]})
    close(oc.clip_grad_value(grads, f32(1, 2)), {"a": [-1, 2], "b": [-1, 2]})
