"""`Stabilized` and `protect`, in `model.fit`. Keras's own optimizers are the references."""

import pickle

import jax
import keras
import numpy as np
import optax
import pytest

import optaxclip as oc
from helpers import close, same_bits, slow
from optaxclip.keras import Stabilized, protect

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.sin(np.arange(64, dtype=np.float32)).reshape(32, 2)
Y = X.sum(1, keepdims=True)
HOLED = np.where(np.arange(32)[:, None] == 9, np.float32("nan"), X)
# With these, the step is its optimizer's whenever the gradient is finite.
GUARD_ALONE = {"spike_ratio": None, "max_change": None, "monitor": None, "brake": False}


def network(optimizer, *layers, name="head", metrics=None, **dense):
    keras.utils.set_random_seed(0)
    head = keras.layers.Dense(1, name=name, **dense)
    model = keras.Sequential([keras.Input((2,)), *layers, head], name="net")
    model.compile(optimizer, loss="mse", metrics=metrics)
    return model


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, batch_size=8, shuffle=False, verbose=0, **options).history


def sgd(rate, **options):
    return Stabilized(rate, optimizer="sgd", **GUARD_ALONE | options)


def figures(model):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return oc.metrics(optimizer.state())


CALLBACKS = {
    "scheduler": lambda: keras.callbacks.LearningRateScheduler(
        lambda epoch: [0.2, 0.0, 0.3][epoch]
    ),
    "plateau": lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9),
}


@pytest.mark.parametrize("callback", ["scheduler", slow("plateau")])
def test_a_callback_sets_the_rate(callback):
    ours, theirs = network(sgd(0.1)), network(keras.optimizers.SGD(0.1))
    found, expected = (fit(x, epochs=3, callbacks=[CALLBACKS[callback]()]) for x in (ours, theirs))
    assert found["learning_rate"] == expected["learning_rate"] != [0.1] * 3
    close(ours.get_weights(), theirs.get_weights())
    assert ours.optimizer.iterations == 12


@pytest.mark.slow
def test_a_schedule_weight_decay_and_a_constraint():
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)
    ours = Stabilized(rate, optimizer="AdamW", optimizer_args={"weight_decay": 0.3}, **GUARD_ALONE)
    theirs = keras.optimizers.AdamW(rate, weight_decay=0.3, epsilon=1e-8)
    models = [network(x, kernel_constraint=keras.constraints.MaxNorm(0.5)) for x in (ours, theirs)]
    for model in models:
        fit(model, epochs=2)
    close(*(model.get_weights() for model in models), rtol=1e-4, atol=1e-6)
    close(np.linalg.norm(models[0].get_weights()[0]), 0.5)


def test_a_protected_step_trains_and_logs_as_keras_does():
    def made(optimizer):
        dense = keras.layers.Dense(4, kernel_regularizer="l2")
        layers = dense, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1)
        return network(optimizer, *layers, metrics=["mae"])

    protect(ours := made(sgd(0.1)))
    theirs, weights = made(keras.optimizers.SGD(0.1)), np.arange(30) / 30
    logs = [fit(x, X[:30], Y[:30], epochs=2, sample_weight=weights) for x in (ours, theirs)]
    assert list(logs[0]) == ["loss", "mae"]
    close(*logs)
    close(ours.get_weights(), theirs.get_weights(), atol=1e-6)


def test_a_protected_model_can_be_compiled_with_another_optimizer():
    protect(model := network(Stabilized()))
    model.compile(keras.optimizers.SGD(0.1), loss="mse")
    assert fit(model) == fit(network(keras.optimizers.SGD(0.1)))


def test_a_mask_spares_the_biases_their_decay():
    def matrices(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    arguments = {"weight_decay": 0.5, "mask": matrices}
    optimizer = Stabilized(0.1, optimizer="adamw", optimizer_args=arguments, **GUARD_ALONE)
    weights = [keras.Variable([[1.0]]), keras.Variable([1.0])]
    optimizer.apply([0 * x.value for x in weights], weights)
    close([x.value for x in weights], [[[0.95]], [1]])


def test_a_protected_model_brakes_and_keeps_its_statistics_but_not_its_seeds():
    layers = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.1, seed=1)
    protect(model := network(Stabilized(10.0), *layers))
    fit(model, HOLED)
    means = X.reshape(4, 8, 2).mean(1)
    close(layers[0].moving_mean.value, means[0] / 8 + means[2] / 4 + means[3] / 2, atol=1e-7)
    assert layers[1].seed_generator.state.value[1] == 4
    found = figures(model)
    assert (found["skip/steps"], found["brake/active"]) == (3, 1) and found["brake/factor"] < 0.1
    assert oc.report(model.optimizer.state()).findings[0].call == 1


@pytest.mark.slow
def test_float16_with_keras_own_loss_scale(tmp_path, request):
    keras.config.set_dtype_policy("mixed_float16")
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    model = network(Stabilized(0.1), keras.layers.BatchNormalization(momentum=0.5))
    before = model.evaluate(X, Y, verbose=0)
    protect(model)
    fit(model, HOLED, epochs=10)
    assert model.evaluate(X, Y, verbose=0) < before / 10
    assert figures(model)["brake/active"] == 1 and figures(model)["skip/norm"] < 10
    assert figures(model)["skip/skipped_steps"] == 10 and model.optimizer.dynamic_scale >= 2**10
    model.save(tmp_path / "half.keras")
    same_bits(figures(keras.models.load_model(tmp_path / "half.keras")), figures(model))
    keras.config.set_dtype_policy("float32")  # Keras now leaves its wrapper out.
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        loaded = keras.models.load_model(tmp_path / "half.keras")
    same_bits(loaded.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_state_that_starts_as_the_weights_themselves():
    fit(model := network(Stabilized(0.1, optimizer="schedule_free_sgd", brake=False)))
    assert figures(model)["skip/steps"] == 4


@keras.saving.register_keras_serializable("tests")
def momentum(learning_rate, decay):
    return optax.chain(optax.trace(decay), optax.scale_by_learning_rate(learning_rate))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.05, "optimizer": optax.lion, "rewind": 2, "accumulate": 3},
        {
            "learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 20),
            "optimizer": momentum,
            "optimizer_args": {"decay": 0.7},
            "per": {"all": ["kernel", "bias"]},
        },
    ],
)
def test_a_saved_model_goes_on_as_an_unbroken_one(options, tmp_path):
    ends = [keras.Input((2,)) for _ in range(3)]
    towers = [keras.Model(x, keras.layers.Dense(1, name="proj")(x)) for x in ends[:2]]
    model = keras.Model(ends[2], [tower(ends[2]) for tower in towers])
    assert len({x.path for x in model.weights}) == 2  # Of four.
    model.compile(Stabilized(**options), loss=["mse", "mse"])
    protect(model)
    fit(model, HOLED, [Y, 3 - Y], epochs=2)
    model.save(tmp_path / "twins.keras")
    loaded = keras.models.load_model(tmp_path / "twins.keras")
    same_bits(figures(loaded), figures(model))
    same_bits(figures(pickle.loads(pickle.dumps(model))), figures(model))
    protect(loaded)
    for each in (model, loaded):
        fit(each, X, [3 - Y, Y])
    same_bits(loaded.get_weights(), model.get_weights())


def test_weights_load_with_the_rate_and_the_state_under_other_names(tmp_path):
    saved, other = network(Stabilized(0.1)), network(Stabilized(0.5), name="a_longer_name")
    with pytest.warns(UserWarning, match=r"not given the loss.*protect\(model\)"):
        saved.optimizer.apply([np.ones(x.shape, "float32") for x in saved.weights], saved.weights)
    saved.save_weights(path := tmp_path / "run.weights.h5")
    other.optimizer.build(other.weights)
    other.load_weights(path)
    assert other.optimizer.iterations == 1
    same_bits(*([x.value for x in model.optimizer.variables] for model in (other, saved)))


def test_another_optimizers_state_is_passed_over_as_keras_does(tmp_path):
    saved, model = network(keras.optimizers.Adam()), network(Stabilized())
    for each in (saved, model):
        each.optimizer.build(each.weights)
    saved.save_weights(path := tmp_path / "adam.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(path)


def test_a_loop_of_ones_own_passes_keywords_and_fp8_scales_are_assigned():
    weight, scale = keras.Variable([1.0, 2.0]), keras.Variable(1.0)
    scale.overwrite_with_gradient = True
    optimizer, grad = sgd(1.0, brake=True), np.float32([3, 4])
    optimizer.apply([grad, np.float32(5)], [weight, scale], value=25.0)
    close([weight.value, scale.value], [[0.7, 1.6], 5])
    slots, values = ([x.value for x in group] for group in (optimizer.variables, [weight, scale]))
    step = jax.jit(optimizer.stateless_apply)
    same_bits(step(slots, [grad, np.float32(9)], values, value=25.0, skip=True)[0], values)


@pytest.mark.slow
def test_moments_are_sharded_as_their_weights():
    sharing = keras.distribution
    layouts = sharing.LayoutMap(sharing.DeviceMesh((2, 4), ("batch", "model")))
    layouts[".*wide/kernel"] = (None, "model")
    with sharing.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model = network(Stabilized(0.1, rewind=True), keras.layers.Dense(8, name="wide"))
        protect(model)
        fit(model, HOLED)
    copies = [x for x in jax.tree.leaves(model.optimizer.state()) if x.shape == (2, 8)]
    assert {x.addressable_shards[0].data.shape for x in copies} == {(2, 2)} and len(copies) == 5
    assert figures(model)["skip/steps"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": 0.1}, "Use optimizer=.adamw."),
        ({"clipnorm": 1.0}, "`clipnorm` is no option"),
        ({"learning_rate": optax.adam(0.1)}, "The rate comes first"),
        ({"learning_rate": keras.optimizers.Adam()}, "The rate comes first"),
        ({"optimizer": "adma"}, "must name one of Optax's"),
        ({"optimizer": "apply_updates"}, "must name one of Optax's"),
        ({"optimizer": optax.adam(0.1)}, "function of `learning_rate`"),
        ({"rewind": 1}, "`rewind`"),
    ],
)
def test_a_bad_argument(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Stabilized(**options)


def test_other_mistakes(monkeypatch):
    class Custom(keras.Model):
        def train_step(self, state, data): ...

    with pytest.raises(TypeError, match="`train_step` of its own"):
        protect(Custom())
    with pytest.raises(ValueError, match=r"needs model\.compile"):
        protect(network("adam"))
    model = network(Stabilized())
    with pytest.raises(TypeError, match="give it a `mask`"):
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    with pytest.raises(ValueError, match="no state yet"):
        model.optimizer.state()
    model.optimizer.build(model.weights)
    with pytest.raises(ValueError, match="a gradient for each variable"):
        model.optimizer.apply([model.weights[1].value], model.weights[1:])
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=jax"):
        Stabilized()
