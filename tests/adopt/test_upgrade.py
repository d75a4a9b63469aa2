import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optaxclip as oc
from helpers import close, f32, run, same_bits, slow

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAM = optax.adamw(optax.linear_schedule(0.1, 0.0, 100))
X = jnp.ones((1, 3))
OLD = {
    "none": ADAM,
    "optax": optax.chain(optax.clip_by_global_norm(1.0), ADAM),
    "optax-guarded": optax.apply_if_finite(optax.chain(optax.clip(1.0), ADAM), 3),
    "ours": optax.chain(oc.autoclip(window=4), oc.clip(1.0), ADAM),
    "ours-guarded": oc.with_clipping(ADAM, oc.adagc(), skip_sigma=3.0),
}
NEW = [
    optax.chain(oc.zclip(per="*"), ADAM),
    oc.with_clipping(ADAM, oc.adaptive_grad_clip(), accumulate=2),
    ADAM,
]


def adam_of(state):
    def is_adam(x):
        return isinstance(x, optax.ScaleByAdamState | optax.ScaleByScheduleState)

    return jax.tree.leaves([x for x in jax.tree.leaves(state, is_adam) if is_adam(x)])


@pytest.mark.parametrize("old", [x if x == "optax-guarded" else slow(x) for x in OLD])
def test_linen_checkpoints(old, through_orbax):
    params = nn.Sequential([nn.Dense(3) for _ in range(12)]).init(jax.random.key(0), X)["params"]
    _, state = run(OLD[old], [params] * 3, params)
    packed = flax.serialization.to_bytes(state)
    sources = [
        flax.serialization.from_bytes(OLD[old].init(params), packed),
        flax.serialization.msgpack_restore(packed),
        through_orbax({"state": state})["state"],
    ]
    for tx in NEW:
        fresh = tx.init(params)
        for source in sources:
            upgraded = oc.upgrade_state(source, fresh)
            same_bits(adam_of(upgraded), adam_of(state))
            assert jax.tree.structure(upgraded) == jax.tree.structure(fresh)
        assert adam_of(run(tx, [params] * 2, params, upgraded)[1])[0] in (4, 5)


@pytest.mark.slow
@pytest.mark.parametrize("old", ["optax-guarded", "ours-guarded"])
def test_nnx_checkpoints(old, through_orbax):
    model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(12)))
    step = nnx.jit(lambda model, opt: opt.update(model, nnx.grad(lambda m: m(X).sum())(model)))
    before = nnx.Optimizer(model, OLD[old], wrt=nnx.Param)
    step(model, before)
    raw = through_orbax(nnx.state(before))
    for tx in NEW[:2]:
        by_state, by_field = (nnx.Optimizer(model, tx, wrt=nnx.Param) for _ in range(2))
        nnx.update(by_state, oc.upgrade_state(raw, nnx.state(by_state)))
        by_field.opt_state = oc.upgrade_state(before.opt_state, by_field.opt_state)
        assert by_state.step[...] == 1
        for after in (by_state, by_field):
            same_bits(adam_of(after.opt_state), adam_of(before.opt_state))
            step(model, after)


def test_an_unchanged_clipper_keeps_its_history_and_a_regrouped_one_does_not():
    steps = {"a": f32(1, 2, 3), "b": f32(4, 5, 6)}
    params = {"a": 0.0, "b": 0.0}
    _, state = run(optax.chain(oc.zclip(per="a"), ADAM), steps, params)
    kept = oc.upgrade_state(state, oc.with_clipping(ADAM, oc.zclip(3.0, per="a")).init(params))
    close(optax.tree.get(kept, "norm_mean"), [2, 5])
    regrouped = oc.upgrade_state(state, optax.chain(oc.zclip(per="b"), ADAM).init(params))
    close(optax.tree.get(regrouped, "norm_mean"), [0, 0])


def test_a_partly_accumulated_gradient_is_kept_or_refused():
    old, new = optax.MultiSteps(ADAM, 3), oc.with_clipping(ADAM, oc.clip(99.0), accumulate=3)
    steps = f32(1, 2, 3, -4, 5, -9)
    _, state = run(old, steps[:4], 1.0)
    resumed, _ = run(new, steps[4:], 1.0, oc.upgrade_state(state, new.init(1.0)))
    close(resumed, run(old, steps, 1.0)[0][4:])
    with pytest.raises(ValueError, match="partly accumulated"):
        oc.upgrade_state(state, ADAM.init(1.0))


def test_a_window_that_may_hold_a_sum_warns_and_a_closed_one_resumes():
    old = optax.MultiSteps(ADAM, 3, use_grad_mean=False)
    new = oc.with_clipping(optax.chain(optax.scale(3.0), ADAM), None, accumulate=3)
    steps = f32(1, 2, 3, -4, 5, -9)
    for source, target in ((old, new), (new, old)):
        with pytest.warns(UserWarning, match="use_grad_mean=False.*right after an optimizer step"):
            oc.upgrade_state(run(source, steps[:5], 1.0)[1], target.init(1.0))
    state = oc.upgrade_state(run(old, steps[:3], 1.0)[1], new.init(1.0))
    close(run(new, steps[3:], 1.0, state)[0], run(old, steps, 1.0)[0][3:])


@pytest.mark.parametrize("option", [{"weight_by": "n"}, {"exclude": "b"}], ids=str)
def test_accumulation_changes_its_options_between_windows_only(option):
    plain, other = (oc.with_clipping(ADAM, 1.0, accumulate=2, **x) for x in ({}, option))
    params = {"a": f32(1), "b": f32(2)}
    for old, new in ((plain, other), (other, plain)):
        _, closed = run(old, [params] * 2, params, n=jnp.ones(2))
        upgraded = oc.upgrade_state(flax.serialization.to_state_dict(closed), new.init(params))
        same_bits(adam_of(upgraded), adam_of(closed))
        same_bits(oc.metrics(upgraded), oc.metrics(closed))
        assert optax.tree.get(upgraded, "gradient_step") == 1
        _, opened = old.update(params, closed, params, n=1)
        with pytest.raises(ValueError, match=r"partly accumulated.*`weight_by` or `exclude`"):
            oc.upgrade_state(opened, new.init(params))


def test_a_closed_window_leaves_nothing_to_multi_steps():
    old, new = (
        oc.with_clipping(optax.identity(), None, accumulate=2),
        optax.MultiSteps(optax.identity(), 2),
    )
    upgraded = oc.upgrade_state(run(old, f32(1e9, 1e9))[1], new.init(0.0))
    close(run(new, f32(1, 2), state=upgraded)[0], [0, 1.5])


def test_inside_partition_and_inject_hyperparams():
    def make(*clipper):
        parts = {
            name: optax.chain(*clipper, optax.inject_hyperparams(optax.adam)(0.1)) for name in "ab"
        }
        return optax.partition(parts, {"a": "a", "b": "b"})

    params = {"a": f32(1), "b": f32(2)}
    _, state = run(make(), [params] * 2)
    same_bits(adam_of(oc.upgrade_state(state, make(oc.zclip()).init(params))), adam_of(state))


def test_history_stays_with_its_label():
    def make(a, b):
        return optax.partition({"a": optax.chain(a, ADAM), "b": optax.chain(b, ADAM)}, ["a", "b"])

    params = [f32(1), f32(2)]
    _, state = run(make(oc.zclip(), optax.identity()), [params], params)
    for first, expected in ((oc.zclip(), [[1], [0]]), (optax.identity(), [[0]])):
        upgraded = oc.upgrade_state(state, make(first, oc.zclip()).init(params))
        close([x for _, x in optax.tree.get_all_with_path(upgraded, "norm_mean")], expected)


def test_an_injected_clipper_can_be_replaced():
    old = optax.chain(optax.inject_hyperparams(optax.clip_by_global_norm)(1.0), ADAM)
    _, state = run(old, f32(1, 2), jnp.ones(()))
    same_bits(adam_of(oc.upgrade_state(state, NEW[1].init(jnp.ones(())))), adam_of(state))


def test_moments_never_move_to_another_parameter():
    params = [f32(1), f32(2)]
    first, second = (
        optax.masked(ADAM, mask).init(params) for mask in ([True, False], [False, True])
    )
    with pytest.raises(ValueError, match="Cannot tell what belongs where"):
        oc.upgrade_state(flax.serialization.to_state_dict(first), second)


def test_several_optimizers_at_once():
    old = {"g": run(ADAM, [f32(1)], f32(1))[1], "d": run(OLD["optax"], [f32(2)], f32(1))[1]}
    new = {"g": optax.chain(oc.zclip(), ADAM).init(f32(0)), "d": NEW[1].init(f32(0))}
    same_bits(adam_of(oc.upgrade_state(old, new)), adam_of(old))


W = {"w": f32(1, 2)}


@pytest.mark.parametrize(
    "new_state",
    [
        optax.sgd(0.1).init(W),
        optax.sgd(0.1, momentum=0.9).init(W),
        optax.adabelief(0.1).init(W),
        optax.chain(optax.adam(0.1), optax.adam(0.1)).init(W),
        optax.adam(optax.constant_schedule(0.1)).init(W),
        optax.adam(0.1).init({"w": f32(1)}),
        optax.adam(0.1).init({"v": f32(1, 2)}),
        optax.adam(0.1).init({"w": [f32(1, 2), f32(1, 2)]}),
        optax.adam(0.1, mu_dtype=jnp.bfloat16).init(W),
    ],
)
def test_it_raises_where_it_cannot_tell(new_state):
    _, old_state = run(optax.adam(0.1), [W])
    copies = jax.device_get((old_state, new_state))
    with pytest.raises(ValueError, match="Cannot tell what belongs where"):
        oc.upgrade_state(old_state, new_state)
    same_bits((old_state, new_state), copies)
