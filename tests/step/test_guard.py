"""Skipping bad steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import INF, NAN, close, f32, norm64, once, random_like, run, same_bits, slow
from regression import CLIP, W

pytestmark = pytest.mark.usefixtures("standard_promotion")


def protected(state):
    window = state.accumulator_state
    return state.opt_state, state.clip_state, window and (window.mini_step, window.acc_grads)


@pytest.mark.parametrize("accumulate", [slow(1), 3])
@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_nan_reaches_nothing(accumulate, dtype, wrap):
    tx = oc.with_clipping(optax.adamw(0.1, weight_decay=0.5), oc.autoclip(), accumulate=accumulate)
    good, update = list(random_like((6, 3), dtype=dtype)), wrap(tx.update)
    _, state = run(tx, good[:4], W)
    kept = protected(state)
    for streak in range(1, 8 if wrap is jax.jit else 3):
        updates, state = update(good[0].at[1].set([NAN, INF][streak % 2]), state, W)
        same_bits(updates, jnp.zeros(3))
        same_bits(protected(state), kept)
        report = oc.metrics(state)
        assert [report[f"skip/{x}"] for x in ("skipped", "skipped_steps", "consecutive")] == [
            1,
            streak,
            streak,
        ]
        assert not np.isfinite(report["skip/norm"])
    updates, state = run(tx, good[4:], W, state)
    close(updates, run(tx, good, W)[0][4:])
    assert oc.metrics(state)["skip/skipped"] == oc.metrics(state)["skip/consecutive"] == 0


def test_it_never_gives_up():
    updates, state = run(oc.skip_bad_steps(optax.adam(0.1)), jnp.full(1000, NAN))
    assert not updates.any() and oc.metrics(state)["skip/consecutive"] == 1000


@pytest.mark.filterwarnings("ignore:The optimizer keeps .* in bfloat16")
@pytest.mark.parametrize("params_dtype", [jnp.float32, jnp.bfloat16])
def test_bfloat16_gradients_keep_the_optimizers_dtypes(params_dtype):
    params, steps = W.astype(params_dtype), random_like((4, 3), dtype=jnp.bfloat16)
    plain = optax.chain(CLIP, optax.adam(0.1))
    expected = run(plain, steps.astype(jnp.float32))[0]
    for tx in (oc.skip_bad_steps(plain), oc.with_clipping(optax.adam(0.1), CLIP)):
        close(run(tx, steps, params)[0], expected, atol=3e-3)


def test_outliers_are_judged_after_accumulation():
    tx = oc.with_clipping(optax.identity(), CLIP, accumulate=2, skip_above=3.0)
    updates, state = run(tx, f32(5, 0, 4, 4, NAN, 4, 4))
    close(updates, [0, 1, 0, 0, 0, 0, 0])
    report = oc.metrics(state)
    assert [report[f"skip/{x}"] for x in ("norm", "skipped_steps", "consecutive")] == [4, 3, 2]


def test_a_loss_spike_skips_and_a_lasting_shift_is_accepted():
    tx = oc.with_clipping(optax.identity(), CLIP, skip_sigma=3.0)
    losses = jnp.concatenate([-5 + 0.1 * jnp.sin(jnp.arange(80.0)), jnp.full(40, -1.0)])
    updates, _ = run(tx, jnp.ones(120), value=losses)
    assert updates[:80].all() and not updates[80] and updates[-20:].all()


def test_two_optimizers_clip_differently():
    first = oc.with_clipping(optax.sgd(1.0), oc.clip_by_global_norm(1.0, name="g"))
    second = oc.with_clipping(optax.sgd(1.0), oc.clip(2.0), name="d")
    both = optax.partition({"g": first, "d": second}, {"g": "g", "d": "d"})
    steps = {"g": [f32(3, 4), f32(NAN, 0)], "d": [f32(3, 1), f32(1, 1)]}
    steps = {name: jnp.stack(grads) for name, grads in steps.items()}
    expected = {"g": [[-0.6, -0.8], [0, 0]], "d": [[-2, -1], [-1, -1]]}
    close({"g": run(first, steps["g"])[0], "d": run(second, steps["d"])[0]}, expected)
    updates, state = run(both, steps)
    close(updates, expected)
    report = oc.metrics(state)
    assert [report[x] for x in ("g/norm_before", "d/skipped", "skip/skipped")] == [5, 0, 1]


def test_the_wrapped_optimizer_is_traced_once():
    traces = []
    inner = optax.stateless(lambda updates, _: traces.append(1) or updates)
    tx = oc.with_clipping(inner, CLIP, accumulate=2)
    jax.jit(tx.update)(W, tx.init(W))
    assert len(traces) == 1


CALM = [0.9, 1.1] * 5


def taken(tx, norms, **extra):
    return [bool(x) for x in run(tx, f32(*norms), **extra)[0]]


@pytest.mark.full_compiler
@pytest.mark.parametrize(
    ("clipper", "grads"),
    [
        (oc.autoclip(), [1e20, 1]),
        (None, [1.5e19, 1.5e19]),
        (oc.clip_by_global_norm(lambda step: NAN), [3, 4]),
        (oc.adaptive_grad_clip(), [3, 4]),  # One weight is NaN.
        (oc.clip_by_global_norm(1.0, exclude="0"), [1e20, 1]),
        (oc.clip_by_global_norm(1e30, ord="inf"), [1e20, 1]),
        (oc.clip(lambda step: NAN), [3, 4]),
        slow(optax.chain(oc.clip(1e30), oc.zclip(max_norm=None)), [1e20, 1]),
        slow(optax.scale(1e10), [1e10, 1]),
    ],
)
def test_poison_that_passes_the_clipper_is_refused(clipper, grads):
    tx, params = oc.with_clipping(optax.adam(0.1), clipper), list(f32(1, NAN))
    updates, state = run(tx, [list(f32(*grads))], params)
    same_bits(updates, [f32(0), f32(0)])
    same_bits(protected(state), protected(tx.init(params)))
    report = oc.metrics(state)
    assert (report["skip/skipped_steps"], report["skip/nonfinite"]) == (1, 0)
    close(report["skip/norm"], np.hypot(*grads))


@pytest.mark.full_compiler
@pytest.mark.parametrize(
    "tx",
    [
        oc.with_clipping(optax.identity(), 1.0),
        oc.with_clipping(optax.identity(), oc.clip_by_leaf_norm(1.0, exclude="1")),
        oc.with_clipping(optax.identity(), oc.clip(0.5**0.5)),
        oc.skip_bad_steps(CLIP),
    ],
)
def test_a_vast_gradient_that_is_clipped_is_taken(tx):
    updates, state = run(tx, [[f32(3e38, 3e38), f32(0)]])
    close(updates[0][0], [0.5**0.5] * 2)
    assert (oc.metrics(state)["skip/stepped"], oc.metrics(state)["skip/nonfinite"]) == (1, 0)


@pytest.mark.parametrize("p", [None, 0.5])
def test_a_guard_without_a_clipper_refuses_what_overflows(p):
    assert taken(oc.skip_bad_steps(optax.adam(0.1), ord=p), [1e20, 1e19]) == [False, True]


@pytest.mark.parametrize(
    "clipper",
    [
        oc.clip_by_subtree_norm(1.0, "stack/*", stacked="stack"),
        oc.clip_by_global_norm(1.0, stacked="stack", exclude="stack/0"),
        oc.clip_by_global_norm(1.0, ord=1),
        slow(oc.adaptive_grad_clip(exclude="head")),
    ],
)
def test_the_guard_judges_the_whole_norm_whatever_the_clipper_measures(clipper):
    grads = random_like({"stack": (3, 2, 2), "head": (5,)})
    _, state = run(oc.with_clipping(optax.identity(), clipper), [grads], grads)
    close(oc.metrics(state)["skip/norm"], norm64(grads))


@pytest.mark.parametrize("rule", [{"sigma": 6.0}, {"ratio": 10.0}], ids=str)
def test_zero_steps_are_not_recorded(rule):
    norms = ([0] * 49 + [1]) * 8
    assert sum(taken(oc.skip_bad_steps(optax.identity(), **rule), norms, value=f32(*norms))) == 8


def test_one_spike_does_not_hide_the_next_from_the_median():
    tx = oc.with_clipping(optax.identity(), None, skip_ratio=10)
    norms = [*CALM, 1000, *CALM[:5], 50, 8]
    assert taken(tx, norms) == [norm < 10 for norm in norms]


def test_the_median_waits_for_five_norms_and_follows_a_shift():
    tx = oc.skip_bad_steps(optax.identity(), ratio=2.0, window=8)
    assert taken(tx, [1, 1, 1, 1, 99, 99]) == [True] * 5 + [False]
    assert taken(tx, [1e-8] * 8 + [1] * 7) == [True] * 8 + [False] * 5 + [True] * 2


def test_a_call_that_the_caller_skips_is_counted_but_not_recorded():
    tx = oc.skip_bad_steps(optax.identity(), ratio=2.0)
    skips = jnp.arange(15) < 9
    assert taken(tx, [99] * 9 + [1] * 5 + [3], skip=skips) == [False] * 9 + [True] * 5 + [False]
    updates, state = once(tx, f32(1), skip=True)
    assert updates == 0 and oc.metrics(state)["skip/skipped_steps"] == 1


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    "guard", [oc.skip_bad_steps, oc.stabilize, lambda tx: oc.with_clipping(tx, None, accumulate=2)]
)
def test_half_precision_moments_warn(guard, dtype):
    with pytest.warns(
        UserWarning, match=r"[mn]u/w in b?float16.*weights and the state in float32"
    ) as caught:
        guard(optax.adam(1e-2)).init({"w": jnp.ones(2, dtype), "x": jnp.ones(2, dtype)})
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.usefixtures("standard_promotion")
def test_a_state_that_was_made_in_float32_stays_so():
    adam, params = optax.adam(1e-2, eps=1e-4), jnp.float16(1)
    tx = oc.stabilize(adam, spike_ratio=None)
    for grads in (np.float16([1] + [1e4] + [1] * 38), np.float16([1e-3] * 40)):
        updates, _ = run(tx, grads, params, tx.init(optax.tree.cast(params, jnp.float32)))
        close(updates, run(adam, np.float32(grads))[0], rtol=1e-4)


@pytest.mark.usefixtures("standard_promotion")
def test_the_advice_for_half_precision_moves_every_weight():
    """In bfloat16, a step of 3e-6 is lost on any weight above 0.001."""
    tx, start = oc.stabilize(optax.adamw(3e-6)), random_like((1000,), scale=0.02)

    def step(run, _):
        grads = jax.grad(lambda w: jnp.sum((w.astype(jnp.bfloat16) - 1) ** 2).astype(float))(run[0])
        updates, state = tx.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), None

    (end, _), _ = jax.lax.scan(step, (start, tx.init(start)), length=100)
    close(end - start, np.full(1000, 3e-4), rtol=0.01)


def test_a_first_moment_in_bfloat16_is_no_cause_for_a_warning():
    state = oc.stabilize(optax.adam(1e-2, mu_dtype=jnp.bfloat16)).init({"nu": jnp.ones(2)})
    assert optax.tree.get(state, "mu")["nu"].dtype == jnp.bfloat16
