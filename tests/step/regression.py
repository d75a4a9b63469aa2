"""A small least-squares problem for the tests of the step."""

import jax.numpy as jnp

import optaxclip as oc
from helpers import random_like

CLIP = oc.clip_by_global_norm(1.0)
X, Y, W = random_like([(12, 3), (12,), (3,)])


def loss_of(w, x=X, y=Y):
    return jnp.mean((x.astype(w.dtype) @ w - y.astype(w.dtype)) ** 2).astype(jnp.float32)
