"""Seeded inputs, and running them on the default device under `jit`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

import optaxclip as oc


def draw(shapes: Any, seed: int = 0, scale: Any = 1.0, dtype: Any = np.float32) -> Any:
    """Elements of either sign, from a quarter of `scale` to all of it, so none is near zero."""
    rng = np.random.default_rng(seed)

    def leaf(shape: tuple[int, ...]) -> Any:
        return np.asarray(scale * rng.uniform(0.25, 1, shape) * rng.choice([-1, 1], shape), dtype)

    return jax.tree.map(leaf, shapes, is_leaf=lambda node: isinstance(node, tuple))


def run(function: Callable[..., Any], *args: Any) -> Any:
    """The inputs are arguments, so the compiler cannot work the result out on the host."""
    return jax.device_get(jax.jit(function)(*args))


def first_step(
    tx: optax.GradientTransformation, grads: Any, params: Any = None, **extra: Any
) -> Any:
    def step(grads: Any, params: Any, extra: dict[str, Any]) -> Any:
        return tx.update(grads, tx.init(grads if params is None else params), params, **extra)[0]

    return run(step, grads, params, extra)


def many_steps(
    tx: optax.GradientTransformation,
    grads: Any,
    params: Any = None,
    metrics: Iterable[str] = (),
    **extra: Any,
) -> tuple[Any, dict[str, Any]]:
    """The updates, which `params` follow, and those `metrics`, each with a row for each call.

    `grads` and `extra` have such rows too.
    """

    def step(carry: Any, inputs: Any) -> Any:
        params, state = carry
        updates, state = tx.update(inputs[0], state, params, **inputs[1])
        seen = oc.metrics(state) if metrics else {}
        moved = None if params is None else optax.apply_updates(params, updates)
        return (moved, state), (updates, {key: seen[key][None] for key in metrics})

    def loop(grads: Any, params: Any, extra: dict[str, Any]) -> Any:
        state = tx.init(jax.tree.map(lambda x: x[0], grads) if params is None else params)
        return jax.lax.scan(step, (params, state), (grads, extra))[1]

    return run(loop, grads, params, extra)
