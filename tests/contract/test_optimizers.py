"""Every optimizer and wrapper of Optax, inside `stabilize`."""

import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, random_like, same_bits, slow
from optimizers import CASES, EXPORTS, OTHERS, REFUSED

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:.*(inject_stateful_hyperparams|optimistic_adam).* deprec"),
]
QUICK = ["lookahead", "prodigy", "sam, in a chain"]

# A bowl, in a model so large that a sound step is far below the cap. What some parts freeze or
# take out, the bias and the mean of each row, starts at its optimum.
SHAPES = {"w": (6, 4), "b": (4,)}
BEST = jax.tree.map(lambda x: 3 + np.asarray(x) / 4, random_like(SHAPES))
OFFSET = np.asarray(random_like(SHAPES, seed=1)["w"])
START = BEST | {"w": BEST["w"] + OFFSET - OFFSET.mean(1, keepdims=True)}

CALLS, EARLY = 1500, 30  # Later, some chatter about the optimum, and the brake calms them.
HEALTHY = np.ones(CALLS, np.float32), np.zeros(CALLS, bool)
SPOILED, BACK = 7, 25  # The first gradient is wild, one is NaN, and one call asks to go back.
FAULTY = HEALTHY[0].copy(), np.arange(CALLS) == BACK
FAULTY[0][[0, SPOILED]] = 1e4, NAN


def bowl(params):
    return optax.tree.norm(optax.tree.sub(params, BEST), squared=True) / 4


def update(tx, case, keywords, state, params, scale=1.0, rewind=False):
    def loss(weights):
        return scale * bowl(weights)

    value, grad = jax.value_and_grad(loss)(getattr(params, "fast", params))
    known = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss, "rewind": rewind}
    known["grad_fn"] = lambda weights, _: jax.grad(loss)(weights)
    grads = jax.tree.map(lambda x: jnp.stack([x, x]), grad) if case.by_example else grad
    return tx.update(grads, state, params, **{key: known[key] for key in keywords})


def trainer(tx, case, keywords):
    """From each call's scale and wish to go back, to its first weights and state."""

    def step(run, inputs):
        updates, state = update(tx, case, keywords, run[1], run[0], *inputs)
        return (optax.apply_updates(run[0], updates), state), run

    @jax.jit
    def train(scales, asked):
        params = optax.LookaheadParams.init_synced(START) if case is CASES["lookahead"] else START
        params, states = jax.lax.scan(step, (params, tx.init(params)), (scales, asked))[1]
        return params, at(states, np.s_[:EARLY])

    return train


def at(tree, calls):
    return jax.tree.map(lambda x: x[calls], tree)


def assert_converged(params):
    last = jax.tree.map(lambda x: np.asarray(x)[-1], params)
    assert bowl(getattr(last, "fast", last)) < bowl(START) / 200


def assert_no_key_returns(states):
    for leaf in jax.tree.leaves(states):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) or leaf.dtype == jnp.uint32:
            keys = map(tuple, np.asarray(jax.random.key_data(leaf)))
            changes = [key for key, _ in itertools.groupby(keys)]
            assert len(set(changes)) == len(changes) > 2


def schedule_reader(case):
    """For each of the early calls, the counts that the optimizer's state gives its schedule."""

    def schedule(count):
        jax.debug.callback(lambda count: seen.append(int(count)), count)
        return case.rate

    seen, step = [], jax.jit(functools.partial(update, case.make(schedule), case, case.keywords))

    def read(states, params):
        states, params = jax.device_get((states, params))
        for call in range(EARLY):
            seen.clear()
            jax.block_until_ready(step(*at((states, params), call)))
            jax.effects_barrier()
            yield from [sorted(seen)] * bool(seen)

    return read


@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in CASES])
def test_it_runs_as_it_does_bare_and_comes_through_faults(name):
    case = CASES[name]
    optimizer = case.make(optax.constant_schedule(case.rate) if case.is_scheduled else case.rate)
    bare, _ = trainer(optimizer, case, case.keywords)(*HEALTHY)
    assert_converged(bare)
    read_schedule = schedule_reader(case) if case.is_scheduled else None

    for rewind in [False] if case.is_whole else [False, True]:
        keywords = [*case.keywords, "value", *["rewind"] * rewind]
        train = trainer(oc.stabilize(optimizer, rewind=rewind), case, keywords)
        params, _ = train(*HEALTHY)
        close(at(params, np.s_[:EARLY]), at(bare, np.s_[:EARLY]), atol=1e-4)
        assert_converged(params)

        params, states = train(*FAULTY)
        assert_converged(params)
        assert_no_key_returns(states.opt_state)
        same_bits(at(params, SPOILED + 1), at(params, SPOILED))
        if read_schedule:
            counts = np.array(list(read_schedule(states.opt_state, params)))
            assert (np.diff(counts, axis=0) >= 0).all() and counts[-1].min() > 5
        if rewind:
            figures = oc.metrics(states)
            assert (figures["rewind/count"][-1], figures["rewind/missed"][-1]) == (1, 0)
            gaps = abs(params["w"][:BACK] - params["w"][BACK + 1]).max((1, 2))
            assert gaps.argmin() < 5 and gaps.min() < 1e-5


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_whole])
@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"rewind": True}, "`rewind`"),
        ({"brake": True}, "the brake"),
        ({"typical_loss": 1.0}, "the brake"),
        ({"max_change": 0.02, "brake": 0.2}, "the brake and `max_change`"),
    ],
)
def test_one_that_needs_its_steps_whole_refuses_what_would_change_them(name, option, words):
    optimizer = CASES[name].make(CASES[name].rate)
    with pytest.raises(ValueError, match=f"needs its steps whole: .*Leave out {words}"):
        jax.eval_shape(oc.stabilize(optimizer, **option).init, START)
    with pytest.raises(ValueError, match=r"needs its steps whole: .*Leave oc\.brake out"):
        jax.eval_shape(oc.brake(optimizer).init, START)


@pytest.mark.parametrize("guard", [oc.stabilize, oc.skip_bad_steps])
@pytest.mark.parametrize("name", REFUSED)
def test_one_whose_state_changes_its_structure_is_refused(name, guard):
    with pytest.raises(TypeError, match=r"optax\.monitor .* Chain it before or after"):
        guard(optax.chain(REFUSED[name], optax.sgd(0.1))).init(START)


def test_every_export_is_listed():
    def may_make_one(export):
        if inspect.isclass(export):
            return hasattr(export, "init") and not issubclass(export, tuple | optax.WrappedSchedule)
        return callable(export) and not export.__module__.startswith(homes_of_others)

    homes_of_others = ("optax.losses", "optax.schedules._schedule", "optax.schedules._join")
    homes_of_others += ("typing", "collections")
    found = {name for name, export in EXPORTS.items() if may_make_one(export)}
    assert found - OTHERS == {name.partition(",")[0] for name in [*CASES, *REFUSED]}
