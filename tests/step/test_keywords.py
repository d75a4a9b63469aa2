"""Which keywords the step uses up, and which it warns of."""

import jax
import optax
import pytest

import optaxclip as oc
from helpers import NAN, close, f32, once
from regression import CLIP, W, loss_of

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_only_the_loss_and_the_callers_own_keywords_reach_the_optimizer(accumulate):
    def update(grads, state, params, **extra):
        seen.append(set(extra))
        return grads, state

    seen, spy = [], optax.GradientTransformationExtraArgs(lambda _: (), update)
    clipper = oc.clip_by_rule(lambda m: m.extra["loss_scale"])
    tx = oc.with_clipping(spy, clipper, accumulate=accumulate, weight_by="n")
    close(once(tx, f32(9), loss_scale=2, flush=True, skip=False, n=1, value=1, own=1)[0], [2])
    once(oc.skip_bad_steps(spy), f32(9), skip=False, flush=True)
    assert seen == [{"value", "own"}, {"flush"}]


def test_a_line_search_with_a_loss_scale():
    loss, grads = jax.value_and_grad(loss_of)(W)
    extra = {"value": loss, "grad": grads, "value_fn": loss_of}
    tx = oc.with_clipping(optax.lbfgs(), None)
    updates = jax.jit(lambda: once(tx, 8 * grads, W, loss_scale=8, **extra)[0])()
    assert loss_of(W + updates) < loss


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("loss", "value"), ("loss_scal", "loss_scale"), ("Flush", "flush"), ("skp", "skip")],
)
def test_a_near_miss_warns_once(typed, meant):
    tx = oc.with_clipping(optax.identity(), None)
    with pytest.warns(UserWarning, match=f"`{typed}=`. Did you mean `{meant}=`") as caught:
        for _ in range(2):
            tx.update(f32(1), tx.init(f32(1)), **{typed: NAN})
    assert [warning.filename for warning in caught] == [__file__]


def test_the_guard_alone_warns_too():
    with pytest.warns(UserWarning, match="Did you mean `value=`"):
        once(oc.skip_bad_steps(optax.identity()), f32(1), loss=NAN)


def test_no_warning_for_a_keyword_that_has_its_use():
    scaled = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda grads, state, params, *, loss, **_: (loss * grads, state)
    )
    close(once(oc.with_clipping(scaled, CLIP), f32(1), loss=2, value_fn=max, step=1)[0], [2])
    close(once(oc.with_clipping(optax.identity(), CLIP), f32(1), loss=2, value=2)[0], [1])


def test_a_loss_that_comes_with_its_aux():
    with pytest.raises(TypeError, match=r"With has_aux, pass value\[0\]"):
        once(oc.with_clipping(optax.identity(), None), f32(1), value=(2.0, {"accuracy": 1}))


def own_update(grads, state, params, *, gain=1.0):
    return gain * grads, state


OWN = optax.GradientTransformationExtraArgs(optax.init_empty_state, own_update)
SCALED = optax.GradientTransformationExtraArgs(
    optax.init_empty_state, lambda grads, state, params, *, value, **_: (value * grads, state)
)
WRAPPERS = [oc.skip_bad_steps, oc.with_logging, lambda tx: oc.with_clipping(tx, None)]
WRAPPERS += [lambda tx: oc.brake(tx, typical_loss=1e9)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (OWN, 2),
        (optax.GradientTransformation(*OWN), 2),
        (OWN._replace(update=lambda *args, gain: own_update(*args, gain=gain)), 2),
        (optax.chain(optax.identity(), OWN), 2),
        (optax.MultiSteps(OWN, 1), 2),
        (optax.MultiSteps(SCALED, 1), 3),
        (optax.MultiSteps(SCALED, 1).gradient_transformation(), 3),
        (optax.GradientTransformation(OWN.init, jax.jit(optax.identity().update)), 1),
    ],
)
def test_an_optimizer_gets_just_the_keywords_that_it_takes(wrapper, optimizer, expected):
    close(
        once(wrapper(optimizer), f32(1), f32(0), value=3.0, gain=2.0, grads_fn=max)[0], [expected]
    )


def test_an_optimizers_own_type_error_comes_through():
    faulty = OWN._replace(update=lambda *args, **_: own_update(*args, gian=2))
    with pytest.raises(TypeError, match="unexpected keyword argument 'gian'"):
        once(oc.with_clipping(faulty, None), f32(1), value=1.0)
