"""A step sums each leaf once. That is read off the program before XLA could merge equal sums."""

import re

import jax
import optax
import pytest

import optaxclip as oc
from helpers import close, norm64, once, random_like

SHAPES = {"dense": (80, 70), "stack": (2, 90, 50)}
STACKED = {"stacked": "stack"}


def guarded(clipper, **options):
    return oc.with_clipping(optax.identity(), clipper, **options)


def passes(tx, with_weights):
    """How many sums of a CPU read each leaf. Functions that are called twice count twice."""
    grads = random_like(SHAPES)
    weights = grads if with_weights else None
    traced = jax.jit(tx.update).trace(grads, tx.init(grads), weights, loss_scale=8.0)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    bodies = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)\n  }\n", text, re.DOTALL))

    def count(function, shape):
        own = re.findall(rf"stablehlo\.reduce.*\(tensor<{shape}x", bodies[function])
        called = re.findall(r"call @(\w+)", bodies[function])
        return len(own) + sum(count(name, shape) for name in called)

    return [count("main", "x".join(map(str, shape))) for shape in SHAPES.values()]


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (guarded(None), [1, 1]),
        (guarded(1.0, monitor=True), [1, 1]),
        (guarded(oc.zclip(per=oc.LEAF, **STACKED), monitor=oc.monitor(**STACKED)), [1, 1]),
        (guarded(oc.clip_by_leaf_norm(1.0, include="dense"), monitor=True), [1, 1]),
        # The monitor wants layers that the clipper took whole.
        (guarded(1.0, monitor=oc.monitor(**STACKED)), [1, 2]),
        # Two are of the weights. One of those serves only derivatives, and XLA removes it.
        # Each of the three has a twin in float64, in a branch that is seldom taken.
        # The last is the journal's, of the weights.
        (guarded(oc.adaptive_grad_clip(**STACKED), monitor=oc.monitor(**STACKED)), [7, 7]),
        # The micro-batch, and the window's mean.
        (guarded(1.0, accumulate=2, monitor=True), [2, 2]),
        # The gradients, the updates, and the weights for the cap and for the journal.
        (oc.stabilize(optax.identity(), **STACKED), [4, 4]),
    ],
)
def test_passes(tx, expected):
    assert passes(tx, with_weights=expected[0] > 3) == expected


@pytest.mark.parametrize(
    "clipper",
    [
        oc.clip_by_leaf_norm(1.0, exclude="stack/0", **STACKED),
        oc.adaptive_grad_clip(exclude="stack/0", **STACKED),
        oc.adaptive_grad_clip(**STACKED),
        oc.clip_by_global_norm(1.0, ord=1),
    ],
)
def test_others_get_the_right_norms_from_a_clippers_sums(clipper):
    grads, tx = random_like(SHAPES), guarded(clipper, monitor=oc.monitor(**STACKED))
    figures = oc.metrics(jax.jit(lambda x: once(tx, x, x, loss_scale=8.0)[1])(grads))
    parts = {"dense": grads["dense"], "stack/0": grads["stack"][0], "stack/1": grads["stack"][1]}
    close(figures["skip/norm"], norm64(grads) / 8)
    for name, part in parts.items():
        close(figures[f"monitor/norm/{name}"], norm64(part) / 8)
