"""The step and its wrappers, on runs that go wrong in each way that they handle."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
from optaxclip._selfcheck.compare import REPEATED, SENSITIVE, Check, Pair
from optaxclip._selfcheck.device import draw, many_steps
from optaxclip._selfcheck.reference.arrays import Array, f64, norm64, soft64
from optaxclip._selfcheck.reference.step import Brake, Metrics, Model, Stabilized

CALLS, SIZE = 90, 5000


def momentum_sgd() -> optax.GradientTransformationExtraArgs:
    """The optimizer of `Stabilized`."""
    trace = optax.trace(0.5)

    def update(grads: Any, state: Any, params: Any = None, *, rate: Any, value: Any) -> Any:
        updates, state = trace.update(grads, state)
        return -rate * updates, state

    return optax.GradientTransformationExtraArgs(trace.init, update)


def _series(usual: Any, odd: dict[int, float] | None = None) -> Array:
    """A number for each call: the usual one, but at the calls in `odd`."""
    values = np.full(CALLS, usual, np.float32)
    for call, value in (odd or {}).items():
        values[call] = value
    return values


def _at(*calls: int) -> Array:
    return np.isin(np.arange(CALLS), calls)


def _calls(grads: Array, extra: dict[str, Array]) -> Iterator[tuple[Array, dict[str, Any]]]:
    for call, row in enumerate(grads):
        yield row, {key: values[call].item() for key, values in extra.items()}


def _rows(results: list[tuple[Array, Metrics]]) -> tuple[Array, dict[str, Array]]:
    """In the form that `many_steps` returns."""
    updates, metrics = zip(*results, strict=True)
    return np.array(updates), {key: f64([[x[key]] for x in metrics]) for key in metrics[0]}


def _guarded(
    tx: optax.GradientTransformation,
    model: Model,
    limit: float,
    grads: Array,
    extra: dict[str, Array],
    prepare: Callable[[Array], Array] = f64,
) -> Pair:
    """`tx` guards `prepare` and a momentum of 0.5, in which a bad step would leave a trace."""
    momentum, results = f64(0), []
    for row, told in _calls(grads, extra):
        handed, metrics = model.call(row, limit=limit, **told)
        if handed:
            momentum = 0.5 * momentum + prepare(handed[0])
        if model.accumulate == 1:
            metrics = {key: metrics[key] for key in ("skip/skipped", "skip/skipped_steps")}
        results.append((momentum if handed else np.zeros(SIZE), metrics))
    expected = _rows(results)
    return many_steps(tx, grads, draw((SIZE,)), expected[1], **extra), expected


def _rough() -> tuple[Array, dict[str, Array]]:
    """Norms of about 50, with a fault at every tenth call."""
    grads = draw((CALLS, SIZE), scale=_series(1, {0: 500, 10: 40, 20: 1e25, 30: 4})[:, None])
    grads[40, 4321], grads[50, 7] = np.nan, np.inf
    return grads, {"value": _series(2, {60: np.nan}), "skip": _at(70)}


def skip_bad_steps() -> Pair:
    tx = oc.skip_bad_steps(optax.trace(0.5), max_norm=1e4, ratio=10.0)
    return _guarded(tx, Model(skip_above=1e4, skip_ratio=10), np.inf, *_rough())


def with_clipping() -> Pair:
    return _guarded(oc.with_clipping(optax.trace(0.5), 100.0), Model(), 100, *_rough())


def costly_optimizer() -> Pair:
    """One with matrix products runs in a branch, and a cheap one does not."""
    tx = oc.with_clipping(optax.chain(oc.soft_spectral_clip(60.0), optax.trace(0.5)), 100.0)
    return _guarded(tx, Model(), 100, *_rough(), prepare=lambda grads: soft64(grads, 60))


def accumulation() -> Pair:
    scales = _series(np.resize([512, 1000], CALLS))
    sizes = scales * _series(1, {10: 4, 45: 60})
    grads = draw((CALLS, SIZE), scale=sizes[:, None], dtype=np.float16)
    grads[20, 4321], grads[30, 7], scales[55] = np.nan, np.inf, 0
    extra = {
        "value": _series(2, {60: np.inf}),
        "loss_scale": scales,
        "tokens": _series(np.resize([3, 5, 4, 7], CALLS), {65: 0, 75: -1}),
        "skip": _at(70),
        "flush": _at(7, 30, 80),
    }
    options: dict[str, Any] = {"accumulate": 3, "weight_by": "tokens", "skip_ratio": 5.0}
    tx = oc.with_clipping(optax.trace(0.5), 40.0, **options)
    return _guarded(tx, Model(**options), 40, grads, extra)


def brake() -> Pair:
    """A large layer's risk is summed by weight, and a small one's comes from its norms."""
    sizes = np.array([1, 1, 1, 1, 1, 1, 9, 1, 0.01, 3, 3, 3, 3, 3, 3, 1])[:, None, None]
    grads = draw({"large": (16, 512, 512), "small": (16, 300, 300)}, scale=sizes)
    losses, rate, model = np.linspace(4, 3, 16, dtype=np.float32), 1e-5, Brake()
    risks = [
        rate * (norm64(large, 1) + norm64(small) * small.size**0.5)
        for large, small in zip(grads["large"], grads["small"], strict=True)
    ]
    factors = f64(list(map(model.factor, risks, f64(losses))))[:, None, None]
    found, _ = many_steps(oc.brake(optax.sign_sgd(rate)), grads, value=losses)
    return found, {name: -rate * factors * np.sign(x) for name, x in grads.items()}


def _stabilized(**options: Any) -> Pair:
    """A wild first gradient, too high a rate, spikes, and a stretch of NaNs."""
    sizes = _series(0.1, {0: 100, 12: 5, 70: 5} | dict.fromkeys(range(30, 44), np.nan))
    grads, start = draw((CALLS, SIZE), scale=sizes[:, None]), draw((SIZE,), 1)
    rates = _series(np.resize([0.3, 1e-4, 0.03, 3], CALLS), {20: np.nan})
    extra = {"value": _series(60 * 0.99 ** np.arange(CALLS)), "rate": rates, "skip": _at(55)}
    if "rewind" in options:
        extra["rewind"] = _at(80)
    model, weights, results = Stabilized(**options), f64(start), []
    for row, told in _calls(grads, extra):
        results.append(model.call(row, weights, **told))
        weights = weights + results[-1][0]
    expected, tx = _rows(results), oc.stabilize(momentum_sgd(), **options)
    return many_steps(tx, grads, start, expected[1], **extra), expected


def healthy_run() -> Pair:
    """Only the NaN is acted on, so the other steps are Adam's own."""
    shapes = {"kernel": (12, 64, 32), "bias": (12, 32)}
    grads, good = draw(shapes, dtype=jnp.bfloat16), np.arange(12) != 7
    grads["bias"][7, 3], expected = np.nan, {x: np.zeros(shape) for x, shape in shapes.items()}
    for name, rows in grads.items():
        first, second = f64(0), f64(0)
        for count, call in enumerate(np.flatnonzero(good), 1):
            grad = f64(rows[call])
            first, second = (first + grad) / 2, 0.75 * second + grad**2 / 4
            mean, square = first / (1 - 0.5**count), second / (1 - 0.75**count)
            expected[name][call] = -1e-4 * mean / np.sqrt(square)
    tx = oc.stabilize(optax.adam(1e-4, 0.5, 0.75, 0.0))
    start = draw({name: shape[1:] for name, shape in shapes.items()}, 1)
    return many_steps(tx, grads, start, value=np.full(12, 9, np.float32))[0], expected


CHECKS = [
    Check("skip_bad_steps", "", skip_bad_steps),
    Check("brake", "", brake, REPEATED),
    Check("with_clipping", "", with_clipping),
    Check("with_clipping", "a costly optimizer", costly_optimizer, REPEATED),
    Check("with_clipping", "accumulation, loss scale", accumulation),
    Check("stabilize", "Adam, bfloat16", healthy_run, REPEATED),
    Check("stabilize", "cap", lambda: _stabilized(brake=False), SENSITIVE),
    Check("stabilize", "brake, cap, rewind", lambda: _stabilized(rewind=7), SENSITIVE),
]
