"""Reading what the clippers did out of an optimizer state."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optaxclip._base.paths import flatten
from optaxclip._engine.clip_state import ClipState, group_names
from optaxclip._step.accumulate import AccumulateState
from optaxclip._step.guard import SkipState

Fields = dict[str, jax.Array]


def metrics(opt_state: Any) -> dict[str, jax.Array]:
    """Finds every clipper in an optimizer state and reports on it, inside or outside `jit`.

    Returns:
        Scalars under `<name>/<field>` for the global group and `<name>/<field>/<group>` for other
        groups. Clippers that share a name get `_1`, `_2` after the first. A state with leading
        axes from `vmap` or `pmap` gives arrays with those axes.

    Examples:
        >>> tx = optax.chain(oc.clip_by_global_norm(1.0), optax.adam(1e-3))
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> print(oc.metrics(state)["clip/norm_before"])
        5.0
    """
    found = list(_find(opt_state))
    taken, seen = {name for name, _ in found}, set()
    result: Fields = {}
    for name, fields in found:
        unique, copies = name, 0
        while unique in seen or (copies and unique in taken):
            copies += 1
            unique = f"{name}_{copies}"
        seen.add(unique)
        result |= {f"{unique}/{key}": value for key, value in fields.items()}
    return result


def _find(tree: Any) -> Iterator[tuple[str, Fields]]:
    for path, node in flatten(tree, lambda x: isinstance(x, ClipState | SkipState)):
        if isinstance(node, ClipState):
            yield _name(node), _clip_fields(node)
        elif isinstance(node, SkipState):
            guards = [node]
            if isinstance(node.inner_state, AccumulateState):
                guards.append(node.inner_state.inner_opt_state)
            yield _name(guards[-1]), _skip_fields(guards)
            yield from _find(guards[-1].inner_state)
        elif path[-1:] == ("clipped_fraction",):
            raise TypeError(
                "`opt_state` holds a clipper's arrays without its names. Pass the state itself "
                "(optimizer.opt_state in NNX), and restore checkpoints into tx.init(params)."
            )


def _name(state: ClipState | SkipState) -> str:
    return next(iter(state.prefix)).removesuffix("/")


def _read(field: Any) -> jax.Array:
    """A copy, which outlives a donated state, of an array that NNX may have boxed."""
    return jnp.array(jax.tree.leaves(field)[0])


def _clip_fields(state: ClipState) -> Fields:
    fraction = _read(state.clipped_fraction)
    clipped = _read(state.clipped_steps).astype(fraction.dtype) + fraction
    columns = {
        "norm_before": _read(state.norm_before),
        "norm_after": _read(state.norm_after),
        **({} if state.limit is None else {"limit": _read(state.limit)}),
        "clip_rate": clipped / jnp.maximum(_read(state.finite_steps), 1).astype(fraction.dtype),
        "nonfinite_steps": _read(state.nonfinite_steps),
    }
    names = group_names(state)
    return {
        f"{field}/{group}" if group else field: value
        for field, column in (columns.items() if names else ())
        for group, value in zip(names, jnp.unstack(column, axis=-1), strict=True)
    }


def _skip_fields(guards: list[SkipState]) -> Fields:
    """With accumulation, the guard on micro-batches and the guard on steps report as one."""
    outer, inner = guards[0], guards[-1]
    streaks = jnp.stack([_read(guard.consecutive_skips) for guard in guards])
    totals = jnp.stack([_read(guard.skipped_steps) for guard in guards])
    return {
        "norm": jnp.where(streaks[0] > 0, _read(outer.last_norm), _read(inner.last_norm)),
        "skipped": (streaks > 0).any(0).astype(jnp.int32),
        "skipped_steps": totals.sum(0, jnp.int32),
        "consecutive": streaks.sum(0, jnp.int32),
    }
