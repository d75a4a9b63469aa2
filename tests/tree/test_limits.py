"""Limits by group and by step."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once, run


def test_limits_by_group():
    grads = {"flows_0": f32(8), "flows_1": f32(8), "flows_2": f32(8), "prior": f32(8)}
    limits = {"flows_0": None, "flows_[01]": lambda step: 2.0, "_rest": jnp.array(3.0), "*": 4}
    updates, _ = once(oc.clip_by_subtree_norm(limits, "flows_*"), grads)
    close(updates, {"flows_0": [8], "flows_1": [2], "flows_2": [4], "prior": [3]})
    updates, _ = once(oc.clip_by_subtree_norm(f32(1, 2, 3, 4), "flows_*"), grads)
    close(updates, {"flows_0": [1], "flows_1": [2], "flows_2": [3], "prior": [4]})


def test_the_catch_all_works_after_keys_are_sorted():
    clip = jax.jit(lambda limits: oc.clip_grad_norm({"a": 8.0, "b": 8.0}, limits, per="*")[0])
    close(clip({"a": 1.0, "*": 2.0}), {"a": 1, "b": 2})


@pytest.mark.parametrize(
    "make", [oc.clip_by_global_norm, oc.clip_by_block_rms, oc.clip, oc.adaptive_grad_clip]
)
def test_a_schedule_counts_every_step(make):
    updates, _ = run(make(optax.linear_schedule(4.0, 1.0, 3)), f32(9, NAN, 9, 9, 9), jnp.ones(()))
    close(updates, [4, NAN, 2, 1, 1])
