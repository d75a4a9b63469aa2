"""Timing contenders against each other, interleaved in shuffled order."""

import gc
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

_LEAST_ROUNDS = 3
_LONG_STEP = 0.25  # Seconds. What ran before it does not show in its time.


def training_step(tx: optax.GradientTransformation, params: Any, state: Any, grads: Any) -> Any:
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


class Runner:
    """One contender's donated step, with its own weights and state."""

    def __init__(
        self, step: Callable[..., Any], tx: optax.GradientTransformation, params: Any, grads: Any
    ):
        own = jax.tree.map(jnp.copy, params)
        self._step, self._tx, self._carry, self._grads = step, tx, (own, tx.init(own)), grads
        self.compile_times: list[float] = []  # Seconds, tracing and lowering included.
        self.scratch: int | None = None  # Bytes, if the backend tells.

    def compile(self) -> None:
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        step = jax.jit(lambda *args: self._step(self._tx, *args), donate_argnums=(0, 1))
        self._compiled = step.lower(*self._carry, self._grads).compile()
        self.compile_times.append(time.perf_counter() - start)
        self.scratch = getattr(self._compiled.memory_analysis(), "temp_size_in_bytes", None)

    def __call__(self, count: int) -> None:
        """Dispatches so many steps, and waits for the last."""
        for _ in range(count):
            self._carry = self._compiled(*self._carry, self._grads)
        jax.block_until_ready(self._carry)


def shuffled(names: Iterable[str]) -> list[str]:
    order = list(names)
    random.shuffle(order)
    return order


def race(
    runners: Mapping[str, Callable[[int], object]],
    rounds: int,
    *,
    seconds: float = math.inf,
    calls: int = 1,
    run_ahead: float = 0,
) -> dict[str, list[float]]:
    """Each contender's seconds for one step, in each round.

    Args:
        runners: Each takes so many steps, and waits for them.
        rounds: The most to run.
        seconds: After the third, no round starts that would end later than this.
        calls: How many calls of a runner are timed together.
        run_ahead: Each call takes enough steps to last about so many seconds. The host then works
            while the device does, as in a training loop, and the wait at the end hardly counts.
    """

    def timed(name: str, count: int, calls: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            runners[name](count)
        return (time.perf_counter() - start) / (count * calls)

    deadline = time.perf_counter() + seconds
    for runner in runners.values():
        runner(1)  # A program's first run also loads it.
    quickest = min(timed(name, 1) for name in runners)
    count = max(math.ceil(run_ahead / quickest), 1)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for done in range(1, rounds + 1):
        start = time.perf_counter()
        for name in shuffled(runners):
            if quickest < _LONG_STEP:
                runners[name](1)  # So that none is timed in the wake of another's threads.
            times[name].append(timed(name, count, calls))
        now = time.perf_counter()
        if done >= _LEAST_ROUNDS and now + (now - start) > deadline:
            break
    return times


def ratio(top: Sequence[float], bottom: Sequence[float]) -> str:
    """The median of the rounds' ratios, and half their interquartile range."""
    low, middle, high = np.percentile(np.divide(top, bottom), [25, 50, 75])
    return f"{middle:.2f} ±{(high - low) / 2:.2f}"
