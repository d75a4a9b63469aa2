"""What becomes of each field of a wrapped optimizer's state, when the step takes it back.

Rewind takes its floats back to a snapshot, and the restart to those of `init`. Neither touches a
schedule or a random key: two steps that shared their noise would give away the difference of their
gradients, which differential privacy must hide.

A field is known by the type of its state. A name alone says nothing, since a model's leaves, and so
their moments, may have any.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

from optaxclip._step.accumulator import AccumulatorState
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import Path, children, flatten, records

INJECTORS = optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState
_LASTING = {
    INJECTORS: ("count", "hyperparams", "hyperparams_states"),
    optax.MultiStepsState: ("gradient_step",),
    # Its best loss goes back, or the run would seem to be on a plateau until it had caught up.
    contrib.ReduceLROnPlateauState: ("scale", "count", "avg_value", "cooldown_count"),
    contrib.SAMState: ("steps_since_sync", "cache"),  # It has an ascent to undo.
    # These drive their own schedules.
    contrib.ScheduleFreeState: ("step_count",),
    contrib.DAdaptAdamWState | contrib.ProdigyState | contrib.MadgradState: ("count",),
    contrib.MomoState | contrib.MomoAdamState: ("count",),
}
_WINDOWS = {
    optax.MultiStepsState: ("mini_step", "acc_grads"),
    optax.ApplyEvery: ("count", "grad_acc"),
    AccumulatorState: ("mini_step", "acc_weight"),
}


def lasting(opt_state: Any) -> set[Path]:
    """The nodes that never go back. Our own stages follow the run by themselves."""
    ours = (entry for entry in records(opt_state) if _package(entry[1]) == "optaxclip")
    stages = {(*at, x) for at, node in ours for x in {*node._fields} - {"opt_state", "inner_state"}}
    return _listed(opt_state, _LASTING) | stages | set(_beside_keys(opt_state))


def open_windows(opt_state: Any) -> set[Path]:
    """The nodes that hold micro-batches which are yet to be applied. They become zero."""
    return _listed(opt_state, _WINDOWS)


def injected(opt_state: Any) -> set[Path]:
    return _listed(opt_state, {INJECTORS: ("hyperparams",)})


def beside_moments(opt_state: Any) -> set[Path]:
    """The fields of Optax's states that have floats of their own, such as Adam's count.

    Those start afresh together. A count on its own drives a schedule, and one in another
    package's state may be a seed.
    """

    def has_moments(record: Any) -> bool:
        own = [x for field, x in record._asdict().items() if not field.endswith("_state")]
        return any(map(is_inexact, jax.tree.leaves(own)))

    found = [(path, record) for path, record in optax_records(opt_state) if has_moments(record)]
    return {(*path, field) for path, record in found for field in record._fields}


def optax_records(opt_state: Any) -> Iterator[tuple[Path, Any]]:
    return (entry for entry in records(opt_state) if _package(entry[1]) == "optax")


def _package(record: Any) -> str:
    return type(record).__module__.partition(".")[0]


def _listed(opt_state: Any, table: dict[Any, Any]) -> set[Path]:
    return {
        (*path, field)
        for path, record in records(opt_state)
        for kind, fields in table.items()
        if isinstance(record, kind)
        for field in fields
    }


def _beside_keys(node: Any, path: Path = ()) -> Iterator[Path]:
    """The scalars of any node that holds a random key, since they may be folded into it."""
    level = [(path + key, child) for key, child in children(node) if key]
    if any(hasattr(x, "dtype") and _is_key(x) for _, x in level):
        yield from (path + key for key, x in flatten(node) if not np.ndim(x) or _is_key(x))
    else:
        yield from (found for key, child in level for found in _beside_keys(child, key))


def _is_key(leaf: Any) -> bool:
    is_raw = leaf.dtype == jnp.uint32 and leaf.ndim > 0
    return is_raw or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
