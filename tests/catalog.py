"""Every transformation, for the suites that run over all of them. A new one needs one line."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import random_like

SHAPES = {
    "flows_0": {"kernel": (8, 16), "bias": (16,)},
    "flows_1": {"kernel": (16, 8), "bias": (8,)},
    "stack": {"kernel": (8, 8, 8), "bias": (8, 8)},
    "gain": (),
}
EXAMPLES = 4


@dataclasses.dataclass(eq=False)  # Hashed by identity, so that an entry can key a cache.
class Entry:
    factory: Callable
    arguments: dict
    static: tuple = ()  # What optax.inject_hyperparams must leave alone.
    per_example: bool = False
    widens: bool = False
    limits: bool = True  # Whether it changes large gradients.

    def build(self, **options):
        return self.factory(**self.arguments, **options)

    def grads(self, seed=1, scale=1.0, dtype=jnp.float32):
        lead = (EXAMPLES,) if self.per_example else ()
        shapes = jax.tree.map(lambda s: lead + s, SHAPES, is_leaf=lambda x: isinstance(x, tuple))
        return random_like(shapes, seed, scale, dtype)

    def steps(self, dtype=jnp.float32):
        """Enough to pass every warm-up, with a spike near the end."""
        scales = [1.0, 0.8, 1.1, 0.9, 1.0, 30.0, 0.7, 1.0]
        return [self.grads(seed, scale, dtype) for seed, scale in enumerate(scales, 1)]


def make_params(dtype=jnp.float32):
    return random_like(SHAPES, 0, 1.0, dtype)


def _twice_the_last(m, last):
    return jnp.where(m.step > 0, 2 * last, jnp.inf), m.norm


def _guarded(accumulate, specs=None):
    clipper = oc.clip_by_global_norm(1.0, specs=specs)
    return oc.with_clipping(optax.identity(), clipper, accumulate=accumulate, specs=specs)


def _configured(max_norm, specs=None):
    return oc.from_config({"algorithm": "leaf_norm", "max_norm": max_norm, "specs": specs})


LAYERS = {"per": ["flows_*", "stack/*"], "stacked": "stack"}
CATALOG = {
    "global": Entry(oc.clip_by_global_norm, {"max_norm": 1.0}),
    "global-inf": Entry(oc.clip_by_global_norm, {"max_norm": 1.0, "ord": "inf"}),
    "subtree": Entry(oc.clip_by_subtree_norm, {"max_norm": 1.0, **LAYERS}),
    "leaf-3": Entry(oc.clip_by_leaf_norm, {"max_norm": 1.0, "ord": 3}, ("ord",)),
    "block_rms": Entry(oc.clip_by_block_rms, {"threshold": 0.5, "stacked": "stack"}),
    "value": Entry(oc.clip_by_value, {"max_value": 0.5, "min_value": -0.25}),
    "clip": Entry(oc.clip, {"max_delta": {"stack/1": 0.1, "*": 0.5}, "stacked": "stack"}),
    "agc": Entry(oc.adaptive_grad_clip, {"clipping": 0.9, "stacked": "stack"}),
    "agc-groups": Entry(oc.adaptive_grad_clip, {"clipping": 0.5, "per": "*"}),
    "autoclip": Entry(oc.autoclip, {"window": 4, **LAYERS}, ("window",)),
    "zclip": Entry(oc.zclip, {"warmup": 3, "max_norm": 50.0, **LAYERS}),
    "adagc": Entry(oc.adagc, {"warmup": 2}),
    "rolling_std": Entry(oc.clip_by_rolling_std, {"window": 6}, ("window",)),
    "rule": Entry(oc.clip_by_rule, {"rule": oc.Rule(jnp.zeros, _twice_the_last), "per": "*"}),
    "per_example": Entry(oc.clip_per_example, {"max_norm": 1.0, **LAYERS}, per_example=True),
    "skip": Entry(
        functools.partial(oc.skip_bad_steps, optax.identity()),
        {"sigma": 4.0, "window": 8},
        ("window",),
    ),
    "unscale": Entry(lambda specs=None: oc.unscale(), {}, widens=True, limits=False),
    "with_clipping": Entry(_guarded, {"accumulate": 1}, ("accumulate",), widens=True),
    "accumulating": Entry(_guarded, {"accumulate": 2}, ("accumulate",), widens=True),
    "from_config": Entry(_configured, {"max_norm": 1.0}),
}


def each(*names, but=()):
    chosen = [name for name in names or CATALOG if name not in but]
    return pytest.mark.parametrize("entry", [CATALOG[name] for name in chosen], ids=chosen)
