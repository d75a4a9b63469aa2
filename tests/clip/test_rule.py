"""What the driver shows a rule, and what it does with the answer."""

import jax.numpy as jnp

import optaxclip as oc
from helpers import INF, NAN, close, f32, once, run
from optaxclip._clip.driver import clipper
from optaxclip._clip.rule import stateless
from optaxclip._tree.grouping import Options


def test_what_a_rule_is_shown():
    seen = []
    tx = oc.clip_by_rule(lambda m: seen.append(m) or m.extra["budget"], per="*", ord=1)
    grads, params = {"a10": f32(1, -2), "a9": f32(NAN)}, {"a10": f32(5, 6), "a9": f32(-7)}
    _, state = once(tx, grads, params, budget=1.5)
    updates, _ = tx.update(grads, state, params, budget=1.5)
    close(updates["a10"], [0.5, -1])
    m = seen[-1]
    close((m.norm, m.param_norm, m.size, m.step), ([0, 3], [7, 11], [1, 2], [0, 1]))


def test_the_driver_keeps_a_bad_group_out_of_the_state():
    rule = oc.Rule(
        lambda n: {"calls": jnp.zeros((n, 2))}, lambda m, s: (INF, {"calls": s["calls"] + 1})
    )
    _, state = run(oc.clip_by_rule(rule, per="*"), {"a": f32(1, NAN, INF), "b": f32(1, 1, 1)})
    close(state.rule_state["calls"], [[1, 1], [3, 3]])


def test_a_rule_cannot_flip_the_sign():
    close(once(oc.clip_by_rule(lambda m: -1), f32(3, 4))[0], [0, 0])


def test_a_rule_finds_only_the_callers_arguments_in_extra():
    def rule(m, max_norm):
        assert m.extra == {"max_norm": 9}
        return max_norm

    tx = clipper(stateless(rule), Options(per="*"), max_norm={"a": 1.0, "*": lambda step: 2.0})
    close(once(tx, {"a": f32(8), "b": f32(8)}, max_norm=9)[0], {"a": [1], "b": [2]})
