"""The self-check's race, with repeated compilations, the clipper alone, and PyTorch."""

import dataclasses
import importlib.util
from collections.abc import Callable

import jax
import numpy as np
import optax

from optaxclip._selfcheck import timing
from trees import Shapes, fill


@dataclasses.dataclass
class Result:
    step: list[float]  # Seconds, one for each round.
    compile: list[float] = dataclasses.field(default_factory=list)  # Tracing and lowering included.
    scratch: int = 0  # Bytes.
    state: int = 0  # The same, of the optimizer's state.


def _clipper_alone(tx: optax.GradientTransformation, tree: dict, state: object, _: None) -> tuple:
    return tx.update(tree, state)


def _torch_runner(shapes: Shapes, dtype: str) -> Callable[[int], object] | None:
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
    return lambda count: [torch.nn.utils.clip_grad_norm_(params, 1.0).item() for _ in range(count)]


def race(
    contenders: dict[str, optax.GradientTransformation],
    shapes: Shapes,
    dtype: str,
    *,
    alone: bool,
    rounds: int,
    compiles: int,
    calls: int = 1,
) -> dict[str, Result]:
    """With `alone`, the step is just the transformation, and PyTorch joins if it is installed."""
    params = fill(shapes, dtype if alone else "float32")
    step, grads = (_clipper_alone, None) if alone else (timing.training_step, fill(shapes, dtype))
    runners = {name: timing.Runner(step, tx, params, grads) for name, tx in contenders.items()}
    for _ in range(compiles):
        for name in timing.shuffled(runners):
            runners[name].compile()
    torch_runner = alone and _torch_runner(shapes, dtype)
    everyone = runners | ({"torch": torch_runner} if torch_runner else {})
    results = {name: Result(x) for name, x in timing.race(everyone, rounds, calls=calls).items()}
    for name, runner in runners.items():
        state = jax.tree.leaves(jax.eval_shape(contenders[name].init, params))
        size = sum(x.size * x.dtype.itemsize for x in state)
        results[name] = Result(results[name].step, runner.compile_times, runner.scratch or 0, size)
    return results
