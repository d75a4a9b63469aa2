"""The fixed norm clips, and the sums beneath them, which take another path on an accelerator."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optaxclip as oc
from optaxclip._selfcheck import device
from optaxclip._selfcheck.compare import FLOAT32, SENSITIVE, Check, Pair
from optaxclip._selfcheck.device import draw, first_step
from optaxclip._selfcheck.reference.arrays import clip64, norm64

# Small leaves are summed together, and large ones apart.
SHAPES = {"flows_0": {"kernel": (96, 80), "bias": (7,)}, "flows_1": {"bias": (7,)}, "gain": ()}


def _global_norm(p: float, cases: list[tuple[Any, float]]) -> Pair:
    """For each gradient and limit: the updates, and the norm that is reported if it fits."""

    def step(grads: Any, limit: jax.Array) -> Any:
        tx = oc.clip_by_global_norm(limit, ord=p)
        updates, state = tx.update(grads, tx.init(grads))
        return updates, oc.metrics(state)["clip/norm_before"]

    found, expected = [], []
    for grads, limit in cases:
        updates, norm = device.run(step, grads, np.float32(limit))
        if jax.tree.map(np.result_type, updates) != jax.tree.map(np.result_type, grads):
            raise TypeError("A leaf has changed its dtype.")
        found.append(updates)
        expected.append(clip64(grads, limit, p))
        if (exact := norm64(grads, p)) < 1e38:
            found.append(norm)
            expected.append(exact)
    return found, expected


def magnitudes(p: float) -> Pair:
    trees = [draw(SHAPES, scale=10.0**exponent) for exponent in range(-28, 29, 4)]
    return _global_norm(p, [(x, share * norm64(x, p)) for x in trees for share in (0.3, 3)])


def out_of_range() -> Pair:
    """No float32 holds the first norm, nor the second ratio of limit to norm."""
    return _global_norm(2, [(draw(SHAPES, scale=2e38), 1), (draw(SHAPES, scale=1e30), 1e-20)])


def half_precision(dtype: Any, scales: tuple[float, ...]) -> Pair:
    """The squares are outside the range of `dtype`, and the clipped elements inside it."""
    trees = [draw(SHAPES, scale=scale, dtype=dtype) for scale in scales]
    return _global_norm(2, [(x, 0.3 * norm64(x)) for x in trees])


def large_leaf() -> Pair:
    """A GPU sums it in many blocks, the last of which is not full."""
    return _global_norm(2, [(draw((2049, 2047), scale=x), 100 * x) for x in (1, 1e25)])


def nonfinite(p: float, zero: bool = False) -> Pair:
    grads = draw(dict.fromkeys(("finite", "inf", "nan"), (300, 301)))
    grads["inf"][7, 7], grads["nan"][200, 150] = -np.inf, np.nan
    tx = oc.clip_by_leaf_norm(0.5, ord=p, nonfinite="zero" if zero else "propagate")
    spoiled = np.full((300, 301), 0 if zero else np.nan)
    expected = {"finite": clip64(grads["finite"], 0.5, p), "inf": spoiled, "nan": spoiled}
    return first_step(tx, grads), expected


def subtrees() -> Pair:
    grads = draw(SHAPES)
    tx = oc.clip_by_subtree_norm({"flows_0": 9.0, "flows_1": 0.5}, "flows_*", exclude="gain")
    clipped = {"flows_0": clip64(grads["flows_0"], 9), "flows_1": clip64(grads["flows_1"], 0.5)}
    return first_step(tx, grads), grads | clipped


def _by_row(tree: Any, limit: float) -> Any:
    """Each slice along axis 0, clipped on its own."""
    count = len(jax.tree.leaves(tree)[0])
    rows = [clip64(jax.tree.map(lambda x, i=i: x[i], tree), limit) for i in range(count)]
    return jax.tree.map(lambda *xs: np.stack(xs), *rows)


def stacked() -> Pair:
    layers = draw(
        {"kernel": (5, 70, 64), "bias": (5, 1, 64)}, scale=np.logspace(-8, 24, 5)[:, None, None]
    )
    tx = oc.clip_by_subtree_norm(2.0, "flows/*", stacked="flows")
    return first_step(tx, {"flows": layers}), {"flows": _by_row(layers, 2)}


def per_example() -> Pair:
    grads = draw(
        {"kernel": (6, 70, 64), "bias": (6, 1, 64)}, scale=np.logspace(-2, 23, 6)[:, None, None]
    )
    found = first_step(oc.clip_per_example(2.0), grads, jax.tree.map(lambda x: x[0], grads))
    return found, jax.tree.map(lambda x: x.mean(0), _by_row(grads, 2))


def leaves() -> Pair:
    grads = draw(SHAPES)
    return first_step(oc.clip_by_leaf_norm(1.2), grads), jax.tree.map(
        lambda x: clip64(x, 1.2), grads
    )


def block_rms() -> Pair:
    grads = draw(SHAPES)
    expected = jax.tree.map(lambda x: clip64(x, 0.5 * x.size**0.5), grads)
    return first_step(oc.clip_by_block_rms(0.5), grads), expected


def tree_norm() -> Pair:
    tree = draw(SHAPES) | {"huge": draw((9,), scale=1e30), "tiny": draw((9,), scale=1e-30)}
    found = device.run(lambda x: oc.tree_norm(x, per="*"), tree)
    return found, {name: norm64(group) for name, group in tree.items()}


def clip_grad_norm() -> Pair:
    grads = draw(SHAPES)
    return device.run(lambda x: oc.clip_grad_norm(x, 2.0), grads), (clip64(grads, 2), norm64(grads))


def clip_backward() -> Pair:
    def pull_back(x: Any, cotangent: Any) -> Any:
        return jax.vjp(lambda x: oc.clip_backward(x, 2.0), x)[1](cotangent)[0]

    cotangent = draw(SHAPES, 1)
    return device.run(pull_back, draw(SHAPES), cotangent), clip64(cotangent, 2)


def _tolerance(p: float) -> float:
    return FLOAT32 if p in (1, 2, np.inf) else SENSITIVE


def _half(dtype: Any, *scales: float) -> Check:
    """The result is rounded to `dtype` once, by up to half the tolerance."""
    run = partial(half_precision, dtype, scales)
    return Check("clip_by_global_norm", np.dtype(dtype).name, run, float(jnp.finfo(dtype).eps))


CHECKS = [
    *(
        Check(
            "clip_by_global_norm", f"ord={p}, 1e-28 to 1e28", partial(magnitudes, p), _tolerance(p)
        )
        for p in (2, 1, np.inf, 0.5, 1.5, 3, 20)
    ),
    Check("clip_by_global_norm", "beyond float32", out_of_range),
    _half(jnp.float16, 2e-3, 6e4),
    _half(jnp.bfloat16, 1e-30, 1, 1e30),
    Check("clip_by_global_norm", "a leaf of 4M", large_leaf),
    Check("clip_by_subtree_norm", "", subtrees),
    Check("clip_by_subtree_norm", "stacked", stacked),
    Check("clip_by_leaf_norm", "", leaves),
    *(
        Check("clip_by_leaf_norm", f"ord={p}, NaN and Inf", partial(nonfinite, p), _tolerance(p))
        for p in (2, np.inf, 3)
    ),
    Check("clip_by_leaf_norm", "NaN and Inf zeroed", partial(nonfinite, 2, zero=True)),
    Check("clip_by_block_rms", "", block_rms),
    Check("clip_per_example", "", per_example),
    Check("tree_norm", "", tree_norm),
    Check("clip_grad_norm", "", clip_grad_norm),
    Check("clip_backward", "", clip_backward),
]
