"""Every name, argument, default and metric key of a release must stay."""

import inspect
import json

import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import DATA
from released import exports, metric_keys, shape_of

RELEASES = {path.stem: json.loads(path.read_text()) for path in DATA.glob("interface/*.json")}
CHANGED = {  # The changelog has each.
    ("stabilize", "max_change=0.005"): "max_change='auto'",
    ("stabilize", "brake=False"): "brake='auto'",
    ("clip_by_median", "recurring=None"): "recurring='auto'",
}


def each(section):
    return pytest.mark.parametrize(
        ("name", "released"),
        [
            pytest.param(name, released, id=f"{version}-{name}")
            for version in sorted(RELEASES)
            for name, released in RELEASES[version][section].items()
        ],
    )


@each("exports")
def test_an_export_takes_what_it_took(name, released):
    now = shape_of(exports()[name])
    for kind, old in released.items():
        old = [CHANGED.get((name, x), x) for x in old]
        assert set(old) <= set(now[kind])
        if kind == "positional":
            assert now[kind][: len(old)] == old
        if kind != "attributes":
            assert all("=" in added for added in set(now[kind]) - set(old))


@each("exports")
def test_a_new_argument_adds_nothing_to_an_injected_state(name, released):
    """`optax.inject_hyperparams` stores every numeric argument, defaults too."""
    if "positional" in released and callable(export := exports()[name]):
        old = {x.lstrip("*").partition("=")[0] for kind in released.values() for x in kind}
        new = {k: x for k, x in inspect.signature(export).parameters.items() if k not in old}

        def stand_in(**_):
            return optax.identity()

        stand_in.__signature__ = inspect.Signature(new.values())
        assert optax.inject_hyperparams(stand_in)().init(0.0).hyperparams == {}


@each("metrics")
def test_metric_keys_stay(name, released):
    assert set(released) <= set(metric_keys(name))


def test_the_injected_defaults_of_stabilize_keep_their_types():
    tx = optax.inject_hyperparams(oc.stabilize, static_args="accumulate")(optax.sgd(1.0))
    stored = tx.init(jnp.zeros(2, jnp.bfloat16)).hyperparams
    assert {key: x.dtype for key, x in stored.items()} == {"spike_ratio": jnp.bfloat16}
