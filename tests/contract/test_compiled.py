"""Properties of the compiled step that its speed rests on. Nothing here is timed."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import optaxclip as oc
import trees
from helpers import FUSES_SUMS, lowered, lowered_step, needs_fused_sums, slow
from meshes import on_shards

pytestmark = [pytest.mark.full_compiler, pytest.mark.usefixtures("standard_promotion")]
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend")


@on_a_cpu
@needs_fused_sums
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("clipper", [oc.clip_by_global_norm(1.0), slow(oc.zclip(per="blocks_*"))])
def test_no_copy_of_the_gradients_is_stored(clipper, dtype):
    compiled = lowered(clipper, trees.transformer(depth=2), dtype).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6  # The gradients take 30 MB or more.


@on_a_cpu
@needs_fused_sums
@pytest.mark.parametrize(
    ("options", "dtype", "extra"),
    [
        ({}, jnp.float32, {}),
        ({"clipper": None}, jnp.float32, {}),
        ({"accumulate": 4}, jnp.float32, {}),
        ({"exclude": "a"}, jnp.float32, {}),
        slow({"skip_ratio": 9}, jnp.bfloat16, {"loss_scale": 8.0, "skip": False}),
        slow({"accumulate": 4, "weight_by": "n"}, jnp.bfloat16, {"loss_scale": 8.0, "n": 3}),
    ],
)
def test_a_guarded_step_stores_no_copy(options, dtype, extra):
    tx = oc.with_clipping(optax.adamw(1e-3), **{"clipper": 1.0} | options)
    compiled = lowered_step(tx, dict.fromkeys("abcd", (512, 512)), dtype, **extra).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e5  # A leaf takes 5e5 or more.


@on_a_cpu
@needs_fused_sums
def test_a_sharded_guard_stores_no_copy():
    tx, x = oc.skip_bad_steps(optax.adam(1e-3), specs=P("x")), jnp.ones((2048, 512))
    specs = jax.tree.map(lambda leaf: P("x") if leaf.ndim == 2 else P(), tx.init(x))

    def step(params, state, grads):
        updates, state = tx.update(grads, state)
        return params + updates, state

    sharded = on_shards(step, (P("x"), specs, P("x")), (P("x"), specs))
    compiled = jax.jit(sharded, donate_argnums=(0, 1)).lower(x, tx.init(x), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e5


@on_a_cpu
def test_on_any_jax_it_stores_at_most_the_squares():
    compiled = lowered(oc.clip_by_global_norm(1.0), dict.fromkeys("abcd", (512, 512))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 512**2 * 8 + 1e4


def reads(compiled):
    entry = compiled.as_text().partition("\nENTRY ")[2]
    kernels = [line for line in entry.splitlines() if " tuple(" not in line]
    return sum(len(re.findall(r"[( ]%grads[\w.]*[,)]", line)) for line in kernels)


def test_the_guard_adds_no_pass_to_the_clippers():
    clipper, shapes = oc.clip_by_leaf_norm(1.0, stacked="stack"), {"stack": (8, 64, 64)}
    guarded = lowered_step(oc.with_clipping(optax.adamw(1e-3), clipper), shapes)
    assert 0 < reads(guarded.compile()) == reads(lowered(clipper, shapes).compile())


@on_a_cpu
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda x, m: oc.with_clipping(x, 1.0, monitor=m), jnp.float32),
        slow(lambda x, m: oc.with_clipping(x, 1.0, monitor=m), jnp.bfloat16),
        slow(lambda x, m: oc.with_clipping(x, None, monitor=m), jnp.float32),
        slow(lambda x, m: oc.with_clipping(x, 1.0, accumulate=4, monitor=m), jnp.float32),
        slow(lambda x, m: oc.stabilize(x, monitor=m), jnp.float32),
        slow(lambda x, m: optax.chain(m or optax.identity(), oc.zclip(), x), jnp.float32),
    ],
)
def test_a_monitor_adds_no_pass_over_the_gradients_and_no_copy(make, dtype):
    shapes, adamw = {"a": (512, 512), "b": (512, 256)}, optax.adamw(1e-3)
    plain, watched = (
        lowered_step(make(adamw, m), shapes, dtype, loss_scale=8.0).compile()
        for m in (None, oc.monitor())
    )
    assert 0 < reads(watched) == reads(plain)
    scratch = [x.memory_analysis().temp_size_in_bytes for x in (watched, plain)]
    # A journal has 16 kB. An older XLA stores the terms of its sum over the weights.
    assert scratch[0] < scratch[1] + 3e4 or not FUSES_SUMS


@pytest.mark.parametrize(
    ("optimizer", "branches"), [(optax.adamw, False), slow(optax.contrib.muon, True)]
)
def test_only_a_costly_optimizer_waits_in_a_branch(optimizer, branches):
    tx, params = oc.with_clipping(optimizer(1e-3), 1.0, accumulate=4), jnp.ones((4, 4))
    program = jax.make_jaxpr(tx.update)(params, tx.init(params), params)
    outputs = [x.aval.shape for e in program.eqns if e.primitive.name == "cond" for x in e.outvars]
    assert ((4, 4) in outputs) == branches


@pytest.mark.parametrize(
    "make",
    [oc.clip_by_leaf_norm, oc.adaptive_grad_clip, lambda _, **k: oc.zclip(per="flows/*", **k)],
)
def test_the_program_does_not_grow_with_a_stack(make):
    def operations(count):
        return lowered(make(1.0, stacked="flows"), trees.stacked_flows(count)).as_text().count("\n")

    assert operations(1000) <= operations(10)


@pytest.mark.parametrize("make", [oc.clip_by_leaf_norm, oc.adaptive_grad_clip])
def test_the_program_does_not_grow_with_a_nested_stack(make):
    def operations(*counts):
        shapes = {"layers": {"experts": (*counts, 4, 4), "router": (counts[0], 4, 4)}}
        return lowered(make(1.0, stacked=["layers", "experts"]), shapes).as_text().count("\n")

    assert max(operations(4, 100), operations(100, 4)) <= operations(4, 4)
