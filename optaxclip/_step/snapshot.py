"""Rewind's state, and its snapshot: a copy of the weights, and one of the optimizer's floats."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optaxclip._clip import clip_state
from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.windows import Window
from optaxclip._compat import versions, xla
from optaxclip._step import fields
from optaxclip._step.batch import StepInfo
from optaxclip._step.conditional import run_if
from optaxclip._step.journal import JournalState
from optaxclip._step.monitor import MonitorState
from optaxclip._tree import mesh
from optaxclip._tree.floats import cast_like, is_inexact, widen
from optaxclip._tree.paths import Path, flatten, is_hole, is_within, map_nodes, show
from optaxclip._tree.plan import Plan

_NEAR = 1e-6  # A leaf has arrived if it is off by this share of the snapshot's, in the 1-norm.
_OURS = ClipState | JournalState | MonitorState | StepInfo | Window
PATIENCE = 10  # Bad calls in a row. Stray NaNs in a tenth of the batches would soon make five.
_MARGIN = 3  # The patience is this much more than the longest stretch that the run has survived.


class Snapshot(NamedTuple):
    """Both are shaped like their originals, so `optax.tree_map_params` can shard them."""

    kept_weights: Any
    kept_state: Any  # The optimizer's floats, without names that `optax.tree.get` would find twice.


class RewindState(NamedTuple):
    """Every field starts at zero."""

    rewinds: jax.Array  # One that proves to have missed is taken off again.
    drag: jax.Array  # The pace is 1 / (1 + drag).
    watched_calls: jax.Array
    left_call: jax.Array  # The latest rewind went back from this call,
    resumed_call: jax.Array  # to the weights of this one.
    bad_calls: jax.Array  # In a row.
    longest_stretch: jax.Array  # Of bad calls that the run came through.
    moved: jax.Array  # Whether there is a snapshot, and a step has been taken from it.
    on_trial: jax.Array  # Whether it went back, and the next call will show who was to blame.
    tried_twice: jax.Array  # Whether the latest rewind took a second update.
    snapshots: jax.Array  # How many have been taken.
    kept_call: jax.Array  # This and the next two are of the present snapshot.
    kept_age: jax.Array  # In good calls.
    kept_norm: jax.Array  # The gradient's.
    largest_loss: jax.Array  # In size, at any snapshot.
    snapshot: Any  # A `Snapshot`.
    missed: Any = None  # Whether the weights did not arrive even so. A pickle of format 1 lacks it.

    @property
    def pace(self) -> jax.Array:
        return 1 / (1 + self.drag)

    def patience(self, xp: Any = jnp) -> Any:
        return xp.maximum(self.longest_stretch + _MARGIN, PATIENCE)

    def is_stuck(self, xp: Any = jnp) -> Any:
        """Whether going back was due, and did not help or could not be done."""
        return self.bad_calls > self.patience(xp)

    def metrics(self, xp: Any) -> dict[str, Any]:
        stuck, missed = self.is_stuck(xp).astype(xp.int32), self.missed.astype(xp.int32)
        return {"count": self.rewinds, "pace": self.pace, "stuck": stuck, "missed": missed}


def blank(params: Any, opt_state: Any) -> Snapshot:
    floats = {i: jnp.zeros_like(mesh.not_reduced(x)) for i, _, x in _floats(opt_state)}
    leaves, structure = jax.tree.flatten(opt_state, _is_opaque)
    copies = [x if is_hole(x) else floats.get(position) for position, x in enumerate(leaves)]
    kept_state = _nameless(jax.tree.unflatten(structure, copies))
    return Snapshot(mesh.map_floats(jnp.zeros_like, params), kept_state)


def _is_opaque(node: Any) -> bool:
    """Our own floats make sense only beside their counters, and follow the run by themselves."""
    return is_hole(node) or isinstance(node, _OURS)


def _floats(opt_state: Any) -> list[tuple[int, Path, Any]]:
    """What is copied, with its position and path. Injected hyperparameters are the user's."""
    entries, injected = enumerate(flatten(opt_state, _is_opaque)), fields.injected(opt_state)
    return [(i, at, x) for i, (at, x) in entries if is_inexact(x) and not is_within(at, injected)]


def _nameless(tree: Any) -> Any:
    def is_state(node: Any) -> bool:
        return hasattr(node, "_asdict") and type(node).__name__.endswith("State")

    def strip(node: Any) -> Any:
        left_out = "hyperparams" if isinstance(node, fields.INJECTORS) else None
        return _nameless(tuple(x for name, x in node._asdict().items() if name != left_out))

    return map_nodes(strip, tree, is_state)


def weights(snapshot: Snapshot, plan: Plan) -> list[jax.Array]:
    """Those of the plan's leaves."""
    kept = dict(flatten(snapshot.kept_weights))
    for leaf in plan.chosen:
        if is_hole(kept.get(leaf.path)):
            raise clip_state.foreign_state(f"its snapshot lacks {show(leaf.path)}")
    return [kept[leaf.path] for leaf in plan.chosen]


def taken(
    snapshot: Snapshot, plan: Plan, params: list[jax.Array], opt_state: Any, when: jax.Array
) -> Snapshot:
    """`snapshot`, overwritten if `when`. `params` holds the plan's leaves.

    In one move, the weights would wait for the new moments, and XLA would copy the old ones.
    """
    given = {leaf.path: x for leaf, x in zip(plan.chosen, params, strict=True)}
    leaves = [given.get(at, old) for at, old in flatten(snapshot.kept_weights) if not is_hole(old)]
    return Snapshot(
        _overwritten(snapshot.kept_weights, leaves, when),
        _overwritten(snapshot.kept_state, [x for _, _, x in _floats(opt_state)], when),
    )


def restored(snapshot: Snapshot, opt_state: Any, when: jax.Array) -> Any:
    """`opt_state`, with the snapshot's moments and no open window if `when`."""
    floats = _floats(opt_state)
    now, kept = [jnp.asarray(x) for _, _, x in floats], jax.tree.leaves(snapshot.kept_state)
    if clip_state.shapes(now) != clip_state.shapes(kept):
        raise clip_state.foreign_state("its snapshot is that of another optimizer")
    leaves, structure = jax.tree.flatten(opt_state, _is_opaque)
    lasting, pending = fields.lasting(opt_state), fields.open_windows(opt_state)
    for (position, path, _), x in zip(floats, _overwritten(now, kept, when), strict=True):
        leaves[position] = leaves[position] if is_within(path, lasting) else x
    for position, (path, x) in enumerate(flatten(opt_state, _is_opaque)):
        if is_within(path, pending) and not is_hole(x):
            leaves[position] = jnp.where(when, 0, x)
    return jax.tree.unflatten(structure, leaves)


def _overwritten(tree: Any, leaves: list[Any], when: jax.Array) -> Any:
    """It keeps its dtypes and shardings."""

    def like(new: Any, old: Any) -> Any:
        new, old = mesh.not_reduced(jnp.asarray(cast_like(new, old))), jnp.asarray(old)
        return mesh.reduced_like(mesh.sharded_like(new, mesh.not_reduced(old)), old)

    olds, structure = jax.tree.flatten(tree)
    news = list(map(like, leaves, olds))
    # Inside shard_map, a blank snapshot does not vary between the devices yet.
    olds = list(map(versions.varying_like, olds, news))
    news = list(map(versions.varying_like, news, olds))
    return jax.tree.unflatten(structure, xla.overwrite(when, news, olds))


def check(
    snapshot: Snapshot, plan: Plan, params: list[jax.Array], opt_state: Any, when: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """On this device, whether a moment is not finite, and a weight is away. False unless `when`."""

    def look() -> tuple[jax.Array, jax.Array]:
        nonfinite = _has_nonfinite_moments(plan, opt_state)
        return xla.kept_in_branch(nonfinite), _is_away(weights(snapshot, plan), params)

    return run_if(when, lambda: (look(), ()), (), branch=True)[0]


def _has_nonfinite_moments(plan: Plan, opt_state: Any) -> jax.Array:
    """A moment has a weight's path. Other floats, such as a best loss, may be inf."""
    paths = {leaf.path for leaf in plan.chosen}

    def is_moment(path: Path, x: Any) -> bool:
        named = any(path[start:] in paths for start in range(len(path)))
        return named or (() in paths and jnp.ndim(x) > 0)

    moments = (mesh.not_reduced(x) for _, path, x in _floats(opt_state) if is_moment(path, x))
    return jnp.array([~jnp.isfinite(widen(x).sum()) for x in moments], bool).any()


def _is_away(kept: list[jax.Array], params: list[jax.Array]) -> jax.Array:
    """Whether any leaf differs from its snapshot. A mask of -inf cannot be compared."""

    def is_away(goal: jax.Array, x: jax.Array) -> jax.Array:
        gap, size = abs(x.astype(goal.dtype) - goal).sum(), abs(goal).sum()
        return jnp.isfinite(size) & ~(gap <= _NEAR * size)

    pairs = zip(map(widen, kept), params, strict=True)
    return jnp.array([is_away(*pair) for pair in pairs], bool).any()
