"""Properties of the compiled step that its speed rests on. Nothing here is timed."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
import run as benchmark
import trees

pytestmark = pytest.mark.usefixtures("standard_promotion")


def lowered(clipper, shapes, dtype=jnp.float32):
    def abstract(dtype):
        return jax.eval_shape(
            lambda: jax.tree.map(
                lambda s: jnp.zeros(s, dtype), shapes, is_leaf=lambda x: isinstance(x, tuple)
            )
        )

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    tx, params = optax.chain(clipper, optax.adamw(1e-3)), abstract(jnp.float32)
    jitted = jax.jit(step, donate_argnums=(0, 1))
    return jitted.lower(params, jax.eval_shape(tx.init, params), abstract(dtype))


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


def test_the_benchmark_runs(capsys):
    benchmark.main(["--only", "10 stacked", "--rounds", "2", "--compiles", "1"])
    assert "| 10 stacked flows | subtree |" in capsys.readouterr().out
