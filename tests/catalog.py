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
    """A transformation, and what it can do. The suites choose by these traits, never by name."""

    export: str
    arguments: dict
    via: Callable | None = None  # Calls the export, if that needs more than `arguments`.
    static: tuple = ()  # What optax.inject_hyperparams must leave alone.
    per_example: bool = False  # Its gradients have a leading axis of examples.
    accumulates: bool = False  # It holds gradients back, in a state as large as they are.
    widens: bool = False  # Its updates are at least float32.
    limits: bool = True  # It changes large gradients.
    stateful: bool = True
    measures: bool = True  # It takes norms, and so sees a NaN and needs `specs`.
    reports_norms: bool = True  # It has `norm_before` and `norm_after`.
    one_all_reduce: bool = True  # On a mesh, it talks no more than Optax's global clip.
    calls_host: bool = False
    ours: bool = True  # No part of its state is the user's.
    remembers: bool = False  # Its result depends on earlier steps, so it cannot do without a state.
    has_moments: bool = False  # It keeps arrays as large as the parameters.
    optimizes: bool = False  # It is Adam within.
    multiplies: bool = False  # It takes matrix products, of whole matrices.
    sharp: bool = True  # What is under its limit passes untouched.
    counts_nan: bool = True  # If it measures: it has metrics, and a bad step leaves no trace.
    only_a_rule: bool = False  # Its own code sees nothing but norms, which every device has whole.
    typical: bool = False  # The quick tests run it in the costly suites too.

    @property
    def factory(self):
        return self.via or getattr(oc, self.export)

    def atol(self, otherwise):
        """Between two programs. A matrix product errs by a share of its largest element, and how
        much depends on the kernel, which XLA picks by the CPU and the number of matrices."""
        return 1e-4 if self.multiplies else otherwise

    def build(self, **options):
        return self.factory(**self.arguments, **options)

    @functools.cached_property
    def tx(self):
        """One instance, so that the tests share its traces and compiled programs."""
        return self.build()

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
    return oc.with_clipping(optax.identity(), 1.0, accumulate=accumulate, specs=specs)


def _stabilized(max_change, specs=None):
    return oc.stabilize(optax.identity(), max_change=max_change, specs=specs, **LAYERS)


def _braked(brake, specs=None):
    return oc.stabilize(optax.identity(), brake=brake, typical_loss=50.0, specs=specs, **LAYERS)


def _braking(share, specs=None):
    return oc.brake(optax.identity(), share, typical_loss=50.0, stacked="stack", specs=specs)


def _rewinding(rewind, specs=None):
    return oc.with_clipping(optax.identity(), 1.0, rewind=rewind, specs=specs)


def _logged(max_norm, specs=None):
    return oc.with_logging(oc.clip_by_global_norm(max_norm, specs=specs), every=3)


def _configured(max_norm, specs=None):
    return oc.from_config({"algorithm": "leaf_norm", "max_norm": max_norm, "specs": specs})


def _skipping(sigma, window, specs=None):
    return oc.skip_bad_steps(optax.identity(), sigma=sigma, window=window, specs=specs)


def _with_logits(threshold, specs=None):
    """The two flows stand in for a query of four heads and a key of two."""
    tx = oc.qk_clip(threshold, query="flows_0", key="flows_1", head_axis=-1, specs=specs)

    def update(updates, state, params=None, **extra):
        logits = {"/": jnp.array([9.0, 4.0, -1.0, 2.0])}
        return tx.update(updates, state, params, max_logits=logits, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


RULE = {"only_a_rule": True, "remembers": True}
LAYERS = {"per": ["flows_*", "stack/*"], "stacked": "stack"}
ELEMENTWISE = {"measures": False, "reports_norms": False}
NO_METRICS = {"reports_norms": False, "counts_nan": False, "sharp": False, "one_all_reduce": False}
STEP = {"via": _guarded, "remembers": True, "static": ("accumulate",), "widens": True}
CATALOG = {
    "global": Entry("clip_by_global_norm", {"max_norm": 1.0}),
    "global-inf": Entry("clip_by_global_norm", {"max_norm": 1.0, "ord": "inf"}),
    "subtree": Entry("clip_by_subtree_norm", {"max_norm": 1.0, **LAYERS}),
    "leaf-3": Entry("clip_by_leaf_norm", {"max_norm": 1.0, "ord": 3}, static=("ord",)),
    "block_rms": Entry(
        "clip_by_block_rms", {"threshold": 0.5, "stacked": "stack"}, only_a_rule=True
    ),
    "value": Entry(
        "clip_by_value", {"max_value": 0.5, "min_value": -0.25}, **ELEMENTWISE, typical=True
    ),
    "clip": Entry(
        "clip", {"max_delta": {"stack/1": 0.1, "*": 0.5}, "stacked": "stack"}, **ELEMENTWISE
    ),
    "agc": Entry("adaptive_grad_clip", {"clipping": 0.9, "stacked": "stack"}, one_all_reduce=False),
    "agc-groups": Entry("adaptive_grad_clip", {"clipping": 0.5, "per": "*"}, only_a_rule=True),
    "autoclip": Entry("autoclip", {"window": 4, **LAYERS}, static=("window",), **RULE),
    "zclip": Entry(
        "zclip", {"warmup": 3, "max_norm": 50.0, **LAYERS}, typical=True, remembers=True
    ),
    "adagc": Entry("adagc", {"warmup": 2}, **RULE),
    "rolling_std": Entry("clip_by_rolling_std", {"window": 6}, static=("window",), **RULE),
    "median": Entry("clip_by_median", {"window": 4, **LAYERS}, static=("window",), **RULE),
    "update_ratio": Entry(
        "clip_by_update_ratio", {"max_ratio": 0.5, "allow_growth": True, **LAYERS}, remembers=True
    ),
    "rule": Entry(
        "clip_by_rule",
        {"rule": oc.Rule(jnp.zeros, _twice_the_last), "per": "*"},
        ours=False,
        **RULE,
    ),
    "per_example": Entry(
        "clip_per_example",
        {"max_norm": 1.0, **LAYERS},
        per_example=True,
        one_all_reduce=False,
        typical=True,
    ),
    "spam": Entry(
        "spam_clip",
        {"threshold": 900.0, "warmup": 2, "stacked": "stack", "exclude": "stack/1"},
        **ELEMENTWISE,
        remembers=True,
        has_moments=True,
    ),
    "spectral": Entry(
        "soft_spectral_clip",
        {"max_norm": {"stack/1": 1.0, "*": 4.0}, "stacked": "stack"},
        static=("steps",),
        **NO_METRICS,
        multiplies=True,
    ),
    "stable_adamw": Entry(
        "stable_adamw",
        {"learning_rate": 0.1, "stacked": "stack"},
        **NO_METRICS,
        widens=True,
        remembers=True,
        has_moments=True,
        optimizes=True,
    ),
    "qk": Entry(
        "qk_clip", {"threshold": 3.0}, _with_logits, **ELEMENTWISE, limits=False, sharp=False
    ),
    "skip": Entry(
        "skip_bad_steps",
        {"sigma": 4.0, "window": 8},
        _skipping,
        ("window",),
        reports_norms=False,
        remembers=True,
    ),
    "unscale": Entry(
        "unscale",
        {},
        lambda specs=None: oc.unscale(),
        widens=True,
        limits=False,
        stateful=False,
        **ELEMENTWISE,
    ),
    "with_clipping": Entry("with_clipping", {"accumulate": 1}, **STEP),
    "accumulating": Entry(
        "with_clipping",
        {"accumulate": 2},
        **STEP,
        accumulates=True,
        one_all_reduce=False,
        typical=True,
    ),
    "stabilize": Entry(
        "stabilize",
        {"max_change": 1.0},
        _stabilized,
        widens=True,
        reports_norms=False,  # Not of a first gradient whose square overflows, which it skips.
        one_all_reduce=False,
        remembers=True,
        typical=True,
    ),
    "brake": Entry(
        "stabilize",
        {"brake": 0.001},
        _braked,
        widens=True,
        reports_norms=False,
        one_all_reduce=False,
        remembers=True,
    ),
    "brake-wrapper": Entry(
        "brake",
        {"share": 0.001},
        _braking,
        reports_norms=False,
        counts_nan=False,
        one_all_reduce=False,
        remembers=True,
    ),
    "rewind": Entry(
        "with_clipping",
        {"rewind": 3},
        _rewinding,
        widens=True,
        one_all_reduce=False,
        remembers=True,
        has_moments=True,
    ),
    "monitor": Entry(
        "monitor",
        {"relative": True, "stacked": "stack"},
        limits=False,
        reports_norms=False,
        remembers=True,
    ),
    "journal": Entry(
        "monitor",
        {"journal": True, "stacked": "stack"},
        limits=False,
        reports_norms=False,
        remembers=True,
    ),
    "with_logging": Entry(
        "with_logging", {"max_norm": 1.0}, _logged, calls_host=True, remembers=True
    ),
    "from_config": Entry("from_config", {"max_norm": 1.0}, _configured, only_a_rule=True),
}


def each(*, costly=False, **traits):
    """Runs a test on each entry with these traits. If `costly`, all but the typical are slow."""
    entries = [
        pytest.param(entry, id=name, marks=pytest.mark.slow if costly and not entry.typical else ())
        for name, entry in CATALOG.items()
        if all(getattr(entry, trait) == wanted for trait, wanted in traits.items())
    ]
    assert entries
    return pytest.mark.parametrize("entry", entries)
