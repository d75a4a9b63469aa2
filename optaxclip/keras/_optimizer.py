"""A Keras optimizer whose variables are the leaves of the state of `stabilize`."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from optaxclip._adopt.upgrade import upgrade_state
from optaxclip._step.assemble import stabilize
from optaxclip._step.skipped import newest_sound

Factory = Callable[..., optax.GradientTransformation]

_KEYWORDS = contextvars.ContextVar[Mapping[str, Any]]("keywords")
_IN_PLACE_OF = {
    "weight_decay": 'optimizer="adamw", optimizer_args={"weight_decay": ...}',
    "gradient_accumulation_steps": "accumulate",
}
_UNPROTECTED = (
    "Stabilized is not given the loss, so it has no brake, and BatchNorm has no guard. Call "
    "optaxclip.keras.protect(model), also after load_model. To do without, pass brake=False."
)


@contextlib.contextmanager
def telling(**keywords: Any) -> Iterator[None]:
    """Meanwhile `update` gets these keywords, for which Keras's own calls have no room."""
    token = _KEYWORDS.set({**_KEYWORDS.get({}), **keywords})
    try:
        yield
    finally:
        _KEYWORDS.reset(token)


@dataclasses.dataclass(frozen=True)
class _Model:
    """Keras would take variables in an attribute's list or dict for the optimizer's own."""

    variables: list[Any]

    @property
    def trained(self) -> dict[str, Any]:
        """The number keeps apart two that share a path. The saved order is that of these names."""
        numbered = enumerate(self.variables)
        return {f"{index}/{x.path}": x for index, x in numbered if not x.overwrite_with_gradient}

    def params(self) -> dict[str, jax.Array]:
        return {name: variable.value for name, variable in self.trained.items()}


@keras.saving.register_keras_serializable("optaxclip")
class Stabilized(keras.optimizers.Optimizer):
    """`stabilize` around one of Optax's optimizers, for `model.compile`.

    Keras's schedules and callbacks set its learning rate, constraints hold, and `save` and
    `save_weights` keep its state. Import this module before `load_model`. Keras tells an optimizer
    neither the loss nor the batch statistics, so also pass the model to `protect`.

    Args:
        learning_rate: A number, or a Keras `LearningRateSchedule`.
        optimizer: The name of one of Optax's, or a function from `learning_rate` to any optimizer.
        optimizer_args: Its other arguments, such as `{"weight_decay": 0.01}`. To be saved, a
            function here or as `optimizer` needs `keras.saving.register_keras_serializable`.
        name: The name that Keras knows it by.
        **options: Those of `stabilize`, such as `rewind=True`. There a variable is known by its
            number and path, as in `0/net/head/kernel`, so give `per` as `{name: patterns}`.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        *,
        optimizer: str | Factory = "adam",
        optimizer_args: Mapping[str, Any] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise RuntimeError(f"Keras runs on {backend}. Set KERAS_BACKEND=jax before its import.")
        for key in options.keys() - inspect.signature(stabilize).parameters.keys():
            advice = f" Use {_IN_PLACE_OF[key]}." if key in _IN_PLACE_OF else ""
            raise TypeError(f"`{key}` is no option of Stabilized, nor of oc.stabilize.{advice}")
        if hasattr(learning_rate, "apply_gradients") or hasattr(learning_rate, "init"):
            raise TypeError('The rate comes first, as in Stabilized(1e-3, optimizer="adamw").')
        super().__init__(learning_rate=learning_rate, name=name)
        make, arguments = _factory(optimizer), dict(optimizer_args or {})

        def step_at(rate: Any) -> optax.GradientTransformationExtraArgs:
            return stabilize(make(learning_rate=rate, **arguments), **options)

        def settings() -> dict[str, Any]:  # A closure, since Keras would wrap a dict or a list.
            known = getattr(make, "__name__", "")
            named = known if _in_optax(known) is make else make
            return {"optimizer": named, "optimizer_args": arguments, **options}

        step_at(1.0)  # So that a bad option raises here.
        self._step_at, self._settings = step_at, settings
        self._update = jax.jit(lambda rate, *args, **extra: step_at(rate).update(*args, **extra))

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._model = _Model(list(variables))
        state, trained = self._step_at(1.0).init(self._model.params()), self._model.trained
        # The names are no variable, so that a model whose layers are named otherwise can load this.
        self._names = np.asarray(state.stored_names)
        leaves, self._structure = jax.tree.flatten_with_path(state._replace(stored_names=None))
        weights = (trained.get(getattr(path[-1], "key", "")) for path, _ in leaves)
        self._slots = [self._add_slot(x, y) for (_, x), y in zip(leaves, weights, strict=True)]
        self._set_state(state)

    def _add_slot(self, leaf: jax.Array, weight: Any) -> Any:
        """A moment is spread over the devices as its weight is."""
        if weight is not None and (weight.shape, weight.dtype) == (leaf.shape, leaf.dtype.name):
            return self.add_variable_from_reference(weight)
        return self.add_variable(leaf.shape, dtype=leaf.dtype.name)

    def state(self) -> optax.OptState:
        """The state of `stabilize`, for `oc.report` and `oc.metrics`."""
        if not self.built:
            raise ValueError("This optimizer has no state yet. Train it, or call its `build`.")
        state = jax.tree.unflatten(self._structure, [slot.value for slot in self._slots])
        return state._replace(stored_names=self._names)

    def _set_state(self, state: optax.OptState) -> None:
        leaves = jax.tree.leaves(state._replace(stored_names=None))
        for slot, leaf in zip(self._slots, leaves, strict=True):
            slot.assign(jnp.copy(leaf))  # Keras donates each, and an `init` may repeat an array.

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None, **extra: Any) -> None:
        """As in Keras. Keywords such as `value=loss` go to the `update` of `stabilize`."""
        if trainable_variables is not None:
            self.build(trainable_variables)
        state, model = self.state(), self._model
        variables = model.variables if trainable_variables is None else trainable_variables
        given = {id(x): grad for x, grad in zip(variables, grads, strict=True) if grad is not None}
        if given.keys() != set(map(id, model.variables)):
            raise ValueError(
                "Stabilized needs a gradient for each variable that it was built on, and no other. "
                "After you change what is trainable, compile the model with a new optimizer."
            )
        rate, trained = keras.ops.convert_to_tensor(self.learning_rate), model.trained
        named = {name: given[id(x)] for name, x in trained.items()}
        extra = {**_KEYWORDS.get({}), **extra}
        if "value" not in extra and not {"brake", "typical_loss"} & self._settings().keys():
            warnings.warn(_UNPROTECTED, stacklevel=2)
        updates, state = self._update(rate, named, state, model.params(), **extra)
        self._set_state(state)

        # An FP8 layer's gradients are its next scales, which Keras assigns.
        scales = {id(x): x.value for x in model.variables if x.overwrite_with_gradient}
        changes = newest_sound(state, {key: given[key] for key in scales}, scales)
        changes |= {id(x): updates[name] for name, x in trained.items()}
        super().apply([changes[id(x)] for x in variables], variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """What `apply` passes on as a gradient is the finished update."""
        self.assign_add(variable, keras.ops.cast(gradient, variable.dtype))

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any, **extra: Any
    ) -> Any:
        """As in Keras, for a `train_step` of your own. It takes the keywords that `apply` does."""
        with telling(**extra):
            return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise TypeError(
            "The weight decay is Optax's, so give it a `mask`, such as "
            'optimizer_args={"mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params)}.'
        )

    def get_config(self) -> dict[str, Any]:
        own = {key: keras.saving.serialize_keras_object(x) for key, x in self._settings().items()}
        return {"name": self.name, "learning_rate": super().get_config()["learning_rate"], **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Stabilized:
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        if "rate" in config:  # Saved with 0.3.0.
            config["learning_rate"] = config.pop("rate")
        return cls(**config)

    def load_own_variables(self, store: Any) -> None:
        """The class in the manual of 0.3.0 saved a count and a rate of zero, and then its state.

        Any other state that does not fit is left to Keras, which warns and passes it over.
        """
        saved = [store[str(index)] for index in range(len(store.keys()))]
        fits = [x.shape for x in saved] == [tuple(x.shape) for x in self.variables]
        if not fits and len(saved) > 2 and not any(map(np.any, saved[:2])):
            with contextlib.suppress(ValueError):
                self._set_state(state := upgrade_state([x[...] for x in saved[2:]], self.state()))
                self.iterations.assign(int(state.guard_state.steps_seen))
                return
        super().load_own_variables(store)


# The name under which that class was saved, unless the program still defines it.
keras.saving.get_custom_objects().setdefault("Custom>Stabilized", Stabilized)


def _in_optax(name: str) -> Factory | None:
    found = getattr(optax, name, None) or getattr(optax.contrib, name, None)
    is_optimizer = callable(found) and "learning_rate" in inspect.signature(found).parameters
    return found if is_optimizer else None


def _factory(optimizer: Any) -> Factory:
    found = _in_optax(optimizer.lower()) if isinstance(optimizer, str) else optimizer
    if not callable(found):
        raise ValueError(
            '`optimizer` must name one of Optax\'s, such as "adamw", or be a function of '
            f"`learning_rate` that makes one, got {optimizer!r:.80}."
        )
    return found
