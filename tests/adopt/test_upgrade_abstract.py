"""`upgrade_state` under `jit`, onto outlines, and through `inject_hyperparams`."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

import optaxclip as oc
from catalog import each, make_params
from helpers import f32, run, same_bits
from meshes import make_mesh, place

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAM, PARAMS = optax.adam(0.1), {"a": f32(1, 2), "b": f32(3)}


def trained(tx, steps=2):
    return run(tx, [PARAMS] * steps, PARAMS)[1]


@each(optimizes=False, ours=True)
def test_an_outline_is_filled_as_init_would(entry):
    params, tx = make_params(), optax.chain(entry.tx, ADAM)
    old = optax.tree.ones_like(ADAM.init(params))
    expected = (entry.tx.init(params), old)
    same_bits(oc.upgrade_state(old, jax.eval_shape(tx.init, params)), expected)


@each(stateful=True, optimizes=False)
def test_an_injected_one_is_added_kept_and_removed(entry):
    params = make_params()
    injected = optax.inject_hyperparams(entry.factory, static_args=entry.static)(**entry.arguments)
    plain, fresh = optax.tree.ones_like(ADAM.init(params)), optax.chain(injected, ADAM).init(params)
    same_bits(oc.upgrade_state(plain, fresh), (fresh[0], plain))
    used = (fresh[0]._replace(count=fresh[0].count + 7), plain)
    same_bits(oc.upgrade_state(flax.serialization.to_state_dict(used), fresh), used)
    same_bits(oc.upgrade_state(used, ADAM.init(params)), plain)


def test_an_injected_step_keeps_its_optimizer():
    old = trained(ADAM)
    new = optax.inject_hyperparams(oc.stabilize)(ADAM).init(PARAMS)
    same_bits(optax.tree.get(oc.upgrade_state(old, new), "mu"), old[0].mu)


def chain(*groupings):
    return optax.chain(*(oc.zclip(per=per) for per in groupings), ADAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (chain("a", "b"), chain("b")),
        (chain("a"), chain("b")),
        (chain("a", "a"), chain("a")),
        (chain("a", "b", "a"), chain("a", "a")),
        (optax.MultiSteps(ADAM, 3), oc.stabilize(ADAM, accumulate=3)),
        (oc.with_clipping(ADAM, 1.0, accumulate=3), optax.MultiSteps(ADAM, 3)),
        (oc.with_clipping(ADAM, 1.0, accumulate=2), optax.MultiSteps(ADAM, 2)),
        (ADAM, optax.apply_if_finite(ADAM, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:An open window moves between")
def test_jit_and_outlines_give_what_concrete_states_do(old, new):
    state, outline = trained(old), jax.eval_shape(new.init, PARAMS)
    expected = oc.upgrade_state(state, new.init(PARAMS))
    for source in (state, flax.serialization.to_state_dict(state)):
        same_bits(oc.upgrade_state(source, outline), expected)
    same_bits(jax.jit(oc.upgrade_state)(source, new.init(PARAMS)), expected)
    same_bits(jax.jit(lambda x: oc.upgrade_state(state, new.init(x)))(PARAMS), expected)
    same_bits(jax.jit(lambda x: oc.upgrade_state(x, outline))(state), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_outline_gives_the_shardings(axis_type):
    mesh, params = make_mesh("1d", axis_type), jnp.ones(8)
    tx, old = oc.stabilize(ADAM, accumulate=2), jax.device_get(run(ADAM, [params], params)[1])

    def sharded(x):
        sharding = NamedSharding(mesh, P("x") if x.shape == (8,) else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    outline = jax.tree.map(sharded, jax.eval_shape(tx.init, params))
    states, on_mesh = [oc.upgrade_state(old, outline)], place(params, mesh, P("x"))
    if axis_type is AxisType.Explicit:  # Types then say it, with no word from the caller.
        with jax.set_mesh(mesh):
            states.append(oc.upgrade_state(old, jax.eval_shape(tx.init, on_mesh)))
            states.append(jax.jit(lambda x, y: oc.upgrade_state(x, tx.init(y)))(old, on_mesh))
    for state in states:
        same_bits(state, oc.upgrade_state(old, tx.init(params)))
        assert {x.sharding.spec for x in jax.tree.leaves(state) if x.shape == (8,)} == {P("x")}


def test_an_nnx_outline():
    def make(tx):
        return nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)

    old, tx = optax.tree.ones_like(make(ADAM).opt_state), oc.stabilize(ADAM)
    outline = nnx.eval_shape(lambda: make(tx))
    expected = oc.upgrade_state(old, make(tx).opt_state)
    same_bits(*map(jax.tree.leaves, (oc.upgrade_state(old, outline.opt_state), expected)))
    with pytest.raises(ValueError, match=r"upgrade optimizer\.opt_state"):
        oc.upgrade_state(nnx.state(make(ADAM)), nnx.state(outline))


@pytest.mark.parametrize(
    "clipper",
    [
        oc.clip_by_rule(oc.Rule(jnp.ones, lambda m, last: (last, m.norm))),
        optax.inject_hyperparams(oc.clip)(1.0),
    ],
)
def test_what_only_init_knows_is_carried_over_or_asked_for(clipper):
    tx = optax.chain(clipper, ADAM)
    outline, state = jax.eval_shape(tx.init, PARAMS), trained(tx)
    same_bits(oc.upgrade_state(state, outline), state)
    with pytest.raises(ValueError, match=r"starts afresh.* new_tx.init\(params\)"):
        oc.upgrade_state(trained(ADAM), outline)


def test_what_cannot_be_known_raises():
    state = trained(oc.with_clipping(ADAM, 1.0, accumulate=2))
    with pytest.raises(ValueError, match=r"may hold a partly accumulated .* outside jit"):
        jax.jit(oc.upgrade_state)(state, ADAM.init(PARAMS))
    with pytest.raises(TypeError, match="`old_state` holds only shapes"):
        oc.upgrade_state(jax.eval_shape(lambda: state), state)
