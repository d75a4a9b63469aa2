"""Timing contenders against each other, interleaved in shuffled order."""

import dataclasses
import gc
import importlib.util
import random
import time
from collections.abc import Callable

import jax
import numpy as np
import optax

from trees import Shapes, fill, outline


@dataclasses.dataclass
class Result:
    step: list[float] = dataclasses.field(default_factory=list)  # Seconds, one for each round.
    compile: list[float] = dataclasses.field(default_factory=list)  # Tracing and lowering included.
    scratch: int = 0  # Bytes.
    state: int = 0  # The same, of the optimizer's state.


def _shuffled(names: list[str]) -> list[str]:
    return random.sample(names, len(names))


def _runner(
    tx: optax.GradientTransformation, shapes: Shapes, dtype: str, alone: bool, loss: Callable | None
) -> tuple[Callable[[], jax.stages.Compiled], Callable[[jax.stages.Compiled], None]]:
    """How to compile the donated step of `tx`, and how to run it once."""
    params = fill(shapes, dtype if alone else "float32")
    grads = None if alone or loss else fill(shapes, dtype)
    carry = [params, tx.init(params)]

    def step(tree, state, grads):
        if alone:
            return tx.update(tree, state)
        updates, state = tx.update(jax.grad(loss)(tree) if loss else grads, state, tree)
        return optax.apply_updates(tree, updates), state

    def build() -> jax.stages.Compiled:
        return jax.jit(step, donate_argnums=(0, 1)).lower(*carry, grads).compile()

    def run(compiled: jax.stages.Compiled) -> None:
        carry[:] = jax.block_until_ready(compiled(*carry, grads))

    return build, run


def _torch_runner(shapes: Shapes, dtype: str) -> Callable[[], None] | None:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    params = []
    for leaf in jax.tree.leaves(fill(shapes, "float32")):
        grad = torch.tensor(np.asarray(leaf), dtype=getattr(torch, dtype), device=device)
        params.append(torch.empty_like(grad, requires_grad=True))
        params[-1].grad = grad
    return lambda: torch.nn.utils.clip_grad_norm_(params, 1.0).item()


def race(
    contenders: dict[str, optax.GradientTransformation],
    shapes: Shapes,
    dtype: str,
    *,
    alone: bool,
    rounds: int,
    compiles: int,
    calls: int = 1,
    loss: Callable | None = None,
) -> dict[str, Result]:
    """With `alone`, the step is just the transformation, and PyTorch joins if it is installed.

    With `loss`, the step also takes its gradient.
    """
    runners = {name: _runner(tx, shapes, dtype, alone, loss) for name, tx in contenders.items()}
    results = {name: Result() for name in contenders}
    for name, tx in contenders.items():
        state = jax.eval_shape(tx.init, outline(shapes))
        results[name].state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    steps: dict[str, Callable[[], None]] = {}
    for _ in range(compiles):
        for name in _shuffled(list(runners)):
            build, run = runners[name]
            jax.clear_caches()
            gc.collect()
            start = time.perf_counter()
            compiled = build()
            results[name].compile.append(time.perf_counter() - start)
            results[name].scratch = compiled.memory_analysis().temp_size_in_bytes
            steps[name] = lambda run=run, compiled=compiled: run(compiled)
    if alone and (torch_step := _torch_runner(shapes, dtype)):
        steps["torch"], results["torch"] = torch_step, Result()

    for _ in range(rounds):
        for name in _shuffled(list(steps)):
            # An untimed step first, so that none is timed in the wake of another's threads.
            steps[name]()
            start = time.perf_counter()
            for _ in range(calls):
                steps[name]()
            results[name].step.append((time.perf_counter() - start) / calls)
    return results
