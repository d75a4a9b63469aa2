"""Properties of the compiled step that its speed rests on. Nothing here is timed."""

import jax
import jax.numpy as jnp
import pytest

import optaxclip as oc
import trees
from helpers import lowered

pytestmark = [pytest.mark.full_compiler, pytest.mark.usefixtures("standard_promotion")]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("clipper", [oc.clip_by_global_norm(1.0), oc.zclip(per="blocks_*")])
def test_no_copy_of_the_gradients_is_stored(clipper, dtype):
    compiled = lowered(clipper, trees.transformer(depth=2), dtype).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6  # The gradients take 30 MB or more.


@pytest.mark.parametrize(
    "make",
    [oc.clip_by_leaf_norm, oc.adaptive_grad_clip, lambda _, **k: oc.zclip(per="flows/*", **k)],
)
def test_the_program_does_not_grow_with_a_stack(make):
    def operations(count):
        return lowered(make(1.0, stacked="flows"), trees.stacked_flows(count)).as_text().count("\n")

    assert operations(1000) <= operations(10)
