"""What a step's state holds, and what it says of the latest call."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, run, same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

EVERYTHING = {"accumulate": 2, "brake": True, "rewind": True, "skip_above": 100.0}


@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_the_optimizers_own_state_is_at_one_place(options):
    adam, every = optax.adam(1e-3), options.get("accumulate", 1)
    grads, losses = f32(1, 1.5, 1), jnp.ones(3 * every)
    state = run(oc.stabilize(adam, **options), grads.repeat(every), 0.0, value=losses)[1]
    close(state.opt_state, run(adam, grads)[1])


def test_each_call_is_recorded():
    sgd = optax.sgd(lambda step: jnp.where(step == 2, NAN, 0.1))
    tx = oc.stabilize(sgd, **EVERYTHING)

    def call(state, inputs):
        state = tx.update(inputs[0], state, 0.0, value=9.0, rewind=inputs[1])[1]
        return state, state.last

    grads = f32(1, NAN, 1, 500, 500, 1, 1, 1, 1, 1)
    info = jax.lax.scan(call, tx.init(0.0), (grads, jnp.arange(10) == 9))[1]
    flags = ("stepped", "dropped", "skipped", "update_nonfinite", "rewound")
    calls = {flag: getattr(info, flag).nonzero()[0].tolist() for flag in flags}
    assert list(calls.values()) == [[2, 6], [1, 9], [4, 8], [8], [9]] and info.rewound[9] == 7
    close(info.grad_norm, grads)
    close(info.update_norm, [0, 0, 0.1, 0, 0, 0, 0.1, 0, 0, 0])


@pytest.mark.parametrize("option", ["accumulate", "brake", "rewind"])
def test_a_state_with_other_stages_is_refused(option):
    plain, other = (
        oc.with_clipping(optax.sgd(1.0), 1.0, **x) for x in ({}, {option: EVERYTHING[option]})
    )
    for tx, owner, words in ((plain, other, "an?"), (other, plain, "no")):
        with pytest.raises(ValueError, match=f"it has {words} {option[:-1]}.*upgrade_state"):
            tx.update(1.0, owner.init(0.0), 0.0, value=1.0)


def test_the_stored_names_are_always_the_new_steps():
    params = {"a": 0.0, "b": 0.0}
    old, new = (oc.stabilize(optax.sgd(1.0), per=x).init(params) for x in "ab")
    same_bits(oc.upgrade_state(old, new).stored_names, new.stored_names)
    assert old.stored_names.tobytes() != new.stored_names.tobytes()
