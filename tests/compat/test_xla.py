"""Each trick of `_compat/xla.py`: what it does for the compiled program, and that it is needed."""

import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import h100
import optaxclip as oc
from helpers import FUSES_SUMS, NAN, close, f32, lowered, lowered_step, norm64, run
from meshes import collectives, make_mesh, place
from optaxclip._compat import xla
from optaxclip._norms.routing import Reduction
from optaxclip._norms.sums import Form

pytestmark = [
    pytest.mark.full_compiler,
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend"),
]


def no_bfloat16_copy_is_stored():
    shapes = dict.fromkeys("abcd", (512, 512))
    compiled = lowered(oc.clip_by_global_norm(1.0), shapes, jnp.bfloat16).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e5  # A leaf takes 5e5 or more.


def the_cap_stores_one_copy():
    compiled = lowered_step(oc.stabilize(optax.adamw(1e-3)), {"a": (512, 512)}).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 4 * 512**2


def many_leaves_lose_no_precision():
    tree = [jnp.full(4096, 0.01)] * 300  # With p below 1, they are added in float32.
    close(jax.jit(lambda x: oc.tree_norm(x, 0.5))(tree), norm64(tree, 0.5), rtol=1e-6)


def a_gpu_stores_no_terms_of_its_columns():
    ours, _ = h100.STEPS["unit-wise AGC"]
    assert h100.program(ours, {"a": (2048, 1024), "b": (2048, 1152)}, 1).scratch < 2e6


def a_gpu_keeps_its_good_point_in_place():
    ours, shapes = h100.REWINDING[0], {"a": (2048, 1024), "b": (2048, 1152), "bias": (7,)}
    assert h100.program(ours, shapes, 1).scratch < 2e6
    assert h100.program(ours, shapes, 8).gathers == 0


def a_gpu_checks_its_moments_in_a_branch():
    program = h100.program(h100.REWINDING[0], {"a": (2048, 1024), "bias": (7,)}, 1)
    assert program.branches == 4  # The other three move the snapshot.


def plain_overwrite(when, new, old):
    return lax.cond(when, lambda: new, lambda: old)


def plain_sums(x, scales, term, axes, devices):
    return jnp.stack([term(x, scale).sum(axes, keepdims=True) for scale in scales], -1)


def single_elements_keep_their_range():
    norm = jax.jit(lambda x: Form.of(2, [x])._of_leaf(x, Reduction((0,))))
    close([norm(f32(2.0**-100))[0, 0], norm(f32(2.0**100))[0, 2]], [2.0**-8, 2.0**8])


def kernels(program):
    unnamed = re.sub(r"%[\w.-]+|param_[\d.]+|, metadata=\{[^}]*\}", "", program.compile().as_text())
    return {kernel for kernel in unnamed.split("\n}\n") if "fusion(" not in kernel}


def groups_share_their_kernels():
    def distinct_kernels(count):
        shapes = {f"flows_{i}": (8, 16) for i in range(count)}
        found = kernels(lowered(oc.clip_by_subtree_norm(1.0, "*"), shapes))
        return sum(kernel.count("f32[8,16]") > 2 for kernel in found)

    assert 0 < distinct_kernels(6) <= distinct_kernels(3)


def leaves_do_not_repeat_the_steps_logic():
    found = kernels(lowered_step(oc.stabilize(optax.adamw(1e-3)), {"a": (512, 512)}))
    assert 0 < max(x.count("\n") for x in found if x.count("f32[512,512]") > 9) < 70


def metrics_share_their_kernels():
    state = oc.monitor(stacked="stack").init({"stack": jnp.ones(100)})
    assert 0 < len(kernels(jax.jit(lambda x: oc.metrics(x)).lower(state))) < 30


def runs_are_logged_together_and_only_when_due():
    steps = []
    tx = oc.with_logging(oc.monitor(), lambda step, _: steps.append(step), every=2)
    states = jax.vmap(tx.init)(np.ones(3, np.float32))
    for _ in range(3):
        _, states = jax.vmap(tx.update)(np.ones(3, np.float32), states)
    assert steps == [2]


def plain_when(flag, act, *args):
    each_run = jax.custom_batching.sequential_vmap(act)
    return lax.cond(flag, each_run, lambda *_: True, *args)


def a_loop_that_drops_its_state_is_logged():
    steps = []
    tx = oc.with_logging(oc.monitor(), lambda step, _: steps.append(step), every=2)
    jax.jit(lambda x: run(tx, x)[0])(f32(1, 2, 3)).block_until_ready()
    assert steps == [2]


def only_a_cpu_sums_in_float64():
    def widens(platform):
        traced = jax.jit(oc.tree_norm).trace(np.ones(9, np.float32))
        return "f64" in traced.lower(lowering_platforms=(platform,)).as_text()

    assert [widens(x) for x in ("cpu", "cuda", "tpu")] == [True, False, False]


def a_maximum_keeps_a_nan():
    x = np.ones(9000, np.float32)
    x[5000] = NAN
    norm = jax.jit(lambda x: oc.tree_norm(x, "inf"))
    assert np.isnan([norm(x), norm(place(x, make_mesh("1d"), P("x")))]).all()


def sharded_layers_are_not_gathered():
    tree = place({"stack": np.ones((8, 4), np.float32)}, make_mesh("1d"), P("x"))
    moves, _ = collectives(lambda x: oc.tree_norm(x, per="stack/*", stacked="stack"), tree)
    assert moves == []


# A trick, the plain expression that it stands for, and what holds only with the trick.
TRICKS = [
    ("narrow", lambda x, dtype: x.astype(dtype), no_bfloat16_copy_is_stored),
    ("apart", lambda leaf: leaf, no_bfloat16_copy_is_stored),
    ("sums_at_scales", plain_sums, a_gpu_stores_no_terms_of_its_columns),
    ("sums_at_scales", plain_sums, single_elements_keep_their_range),
    ("unstack_last", lambda x: jnp.unstack(x, axis=-1), metrics_share_their_kernels),
    ("when_any", plain_when, runs_are_logged_together_and_only_when_due),
    ("after", lambda done, array: array, a_loop_that_drops_its_state_is_logged),
    ("stored_once", lambda leaves, on_mesh: leaves, the_cap_stores_one_copy),
    ("overwrite", plain_overwrite, a_gpu_keeps_its_good_point_in_place),
    ("kept_in_branch", lambda result: result, a_gpu_checks_its_moments_in_a_branch),
    ("concatenate_to_sum", jnp.concatenate, many_leaves_lose_no_precision),
    ("pick_each", lambda pick, indices: list(map(pick, indices)), groups_share_their_kernels),
    ("settled", lambda scalars: scalars, leaves_do_not_repeat_the_steps_logic),
    ("on_cpu", lambda special, general: general(), only_a_cpu_sums_in_float64),
    ("largest_magnitude", lambda x, maximum: maximum(jnp.abs(x)), a_maximum_keeps_a_nan),
    (
        "pad_with_zeros",
        lambda x, starts, shape: lax.dynamic_update_slice(jnp.zeros(shape, x.dtype), x, starts),
        sharded_layers_are_not_gathered,
    ),
]


def marked(check, otherwise=()):
    return {"marks": pytest.mark.h100 if check.__name__.startswith("a_gpu") else otherwise}


CHECKS = list(dict.fromkeys(check for *_, check in TRICKS))


@pytest.mark.parametrize("check", [pytest.param(check, **marked(check)) for check in CHECKS])
def test_with_the_tricks(check):
    if "_store" in check.__name__ and not FUSES_SUMS:
        pytest.skip("this XLA stores what it sums")
    check()


@pytest.mark.parametrize(
    ("trick", "plain", "check"),
    [pytest.param(*x, **marked(x[2], pytest.mark.slow)) for x in TRICKS],
)
def test_without_a_trick(trick, plain, check, monkeypatch, request):
    """When this fails on every JAX that is supported, remove the trick."""
    if check is single_elements_keep_their_range and jax.__version_info__ >= (0, 11):
        pytest.skip("only JAX 0.10 is known to need it")
    monkeypatch.setattr(xla, trick, plain)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    with pytest.raises(AssertionError):
        check()


def test_every_trick_is_listed():
    own = {name for name, x in vars(xla).items() if callable(x) and inspect.getmodule(x) is xla}
    assert {name for name in own if name.islower() and name[0] != "_"} == {x for x, *_ in TRICKS}


def test_no_other_file_steers_xla():
    steering = re.compile("optimization_barrier|platform_dependent|custom_vmap|bitcast_convert")
    files = pathlib.Path(oc.__file__).parent.rglob("*.py")
    assert [file.name for file in files if steering.search(file.read_text())] == ["xla.py"]
