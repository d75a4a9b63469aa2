"""The methods that Optax has too take its arguments and give its results."""

import optax
import pytest

import optaxclip as oc
from helpers import RANKS, close, f32, once, random_like


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip", {"max_delta": 0.5}),
        ("clip_by_global_norm", {"max_norm": 2.0}),
        ("clip_by_block_rms", {"threshold": 0.7}),
        ("adaptive_grad_clip", {"clipping": 0.9, "eps": 0.5, "axis": None}),
    ],
)
def test_drop_in_for_optax(name, options):
    grads, params = random_like(RANKS, 1), random_like(RANKS, 2)
    expected, _ = once(getattr(optax, name)(**options), grads, params)
    close(once(getattr(oc, name)(**options), grads, params)[0], expected)
    close(once(getattr(oc, name)(*options.values()), grads, params)[0], expected)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "name", ["clip", "clip_by_global_norm", "clip_by_block_rms", "adaptive_grad_clip"]
)
def test_code_that_passes_no_real_state(name):
    grads, params = random_like({"w": (3, 2), "b": (2,)}, 1), random_like({"w": (3, 2), "b": (2,)})
    ours, theirs = (getattr(library, name)(0.1) for library in (oc, optax))
    for state in (None, (), theirs.init(params), ours.init(None), ours.init({})):
        close(ours.update(grads, state, params)[0], theirs.update(grads, None, params)[0])
    old, new = (optax.chain(clipper, optax.adam(0.1)) for clipper in (theirs, ours))
    close(*(tx.update(grads, old.init(params), params) for tx in (new, old)))


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (oc.clip_by_global_norm(optax.constant_schedule(1.0)), "`max_norm` is a schedule"),
        (oc.clip({"*": optax.constant_schedule(1.0)}), "`max_delta` is a schedule"),
        (oc.clip_by_rule(lambda m: m.step), "the rule reads `step`"),
    ],
)
def test_what_counts_steps_needs_its_state(tx, reason):
    with pytest.raises(ValueError, match=f"`state` is empty, but {reason}"):
        tx.update([f32(3, 4)], None)


@pytest.mark.parametrize(
    "tx", [oc.clip_by_update_ratio(1.0), oc.clip_by_rule(lambda m: m.param_norm)]
)
def test_rules_that_only_read_the_weights_need_no_state(tx):
    close(tx.update(f32(6, 8), None, f32(0, 5))[0], [3, 4])


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("ord", [None, 1, 2, "inf", "infinity", float("inf")])
def test_tree_norm_takes_optaxs_arguments(ord, squared):
    tree = [f32(3, -4), f32(2)]
    close(oc.tree_norm(tree, ord, squared), optax.tree.norm(tree, ord, squared))
