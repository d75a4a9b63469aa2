"""The state of a clipper. Its fields are a stored format: see CONTRIBUTING.md."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxclip._tree.floats import cast_like, pack, unpack
from optaxclip._tree.grouping import GLOBAL, Options
from optaxclip._tree.limits import Limit
from optaxclip._tree.paths import abridge, natural_order
from optaxclip._tree.plan import LOOKAHEAD, WHOLE, Plan


class ClipState(NamedTuple):
    """Arrays have one row for each group, in natural order.

    Names are the keys of dicts without leaves, which pass through `jit` and checkpoints. Their
    slashes keep `optax.tree.get` from finding them.

    A step at which only some examples or units were zeroed counts as not finite, but the others
    still count in the clip rate. The format has no field for that. So from the first such step,
    `clipped_steps` is their number, packed with a flag, and `clipped_fraction` is the rate itself.
    """

    prefix: dict[str, tuple[()]]  # {"clip/": ()}
    groups: Any  # {"/flows_0": (), ...}; empty for the global group.
    signature: jax.Array  # A checksum of the names, for checkpoints that keep arrays only.
    norm_before: jax.Array
    norm_after: jax.Array
    limit: jax.Array | None
    finite_steps: jax.Array
    nonfinite_steps: jax.Array
    clipped_steps: jax.Array
    clipped_fraction: jax.Array  # Of a step: what is left over when units or examples are counted.
    rule_state: Any

    @property
    def calls(self) -> jax.Array:
        """What a schedule is given. It counts every step, as the learning rate's does."""
        return add_counts(self.finite_steps[0], self.nonfinite_steps[0])

    def partial_steps(self, xp: Any = jnp) -> Any:
        count, is_partial = unpack(self.clipped_steps)
        return xp.where(is_partial, count, 0)

    def clip_rate(self, xp: Any = jnp) -> Any:
        fraction, (whole, is_partial) = self.clipped_fraction, unpack(self.clipped_steps)
        steps = xp.maximum(self.finite_steps, 1).astype(fraction.dtype)
        return xp.where(is_partial, fraction, (whole.astype(fraction.dtype) + fraction) / steps)

    def rated_steps(self, xp: Any = jnp) -> Any:
        """Those of which `clip_rate` is a share."""
        return add_counts(self.finite_steps, self.partial_steps(xp), xp)

    def scale(self, xp: Any = jnp) -> Any:
        """It is 1 if nothing was cut, even from a norm of 0 or inf, and 0 if a NaN was zeroed."""
        before, after = self.norm_before, self.norm_after
        same = after == before
        return xp.where(same, 1, after) / xp.where(same | (after == 0), 1, before)

    def metrics(self, xp: Any) -> dict[str, Any]:
        return {
            "norm_before": self.norm_before,
            "norm_after": self.norm_after,
            **({} if self.limit is None else {"limit": self.limit}),
            "clip_rate": self.clip_rate(xp),
            "nonfinite_steps": self.nonfinite_steps,
            "scale": self.scale(xp),
        }


class Outcome(NamedTuple):
    """What one step did to each group."""

    norm_before: jax.Array
    norm_after: jax.Array
    limit: jax.Array | None
    finite: jax.Array
    clipped: jax.Array  # The share of the group that was scaled down.
    any_finite: jax.Array | None = None  # If given, the figures are of the finite pieces only.
    empty: jax.Array | None = None  # Whether there was only padding, which is no step at all.


def store_prefix(name: str) -> dict[str, tuple[()]]:
    return {f"{name}/": ()}


def stored_name(prefix: dict[str, tuple[()]]) -> str:
    return next(iter(prefix)).removesuffix("/")


def checksum(*names: str) -> int:
    return zlib.crc32("\n".join(names).encode())


def signature(*names: str) -> jax.Array:
    return jnp.asarray(checksum(*names), jnp.uint32)


def group_names(state: Any) -> list[str]:
    if not isinstance(state.groups, dict):
        return []
    return sorted((key[1:] for key in state.groups), key=natural_order) or [WHOLE]


def signed_names(state: Any) -> list[str]:
    """What its `signature` is the checksum of. A guard has no groups."""
    groups = (group_names(state) or [WHOLE]) if "groups" in state._fields else []
    return [stored_name(state.prefix), *groups]


def identity(options: Options, plan: Plan) -> dict[str, Any]:
    """The fields that say whose state it is, and which group each row belongs to."""
    # optax.tree_map_params takes the state of a leafless tree as a prefix of the real state. A
    # leaf is a prefix of any set of names.
    groups: Any = {f"/{group}": () for group in plan.names if group != WHOLE}
    if not groups and options.per is not GLOBAL:
        groups = jnp.zeros(len(plan.names), jnp.int32)
    return {
        "prefix": store_prefix(options.name),
        "groups": groups,
        "signature": signature(options.name, *plan.names),
    }


def initial(options: Options, plan: Plan, rule_state: Any, *, has_limit: bool) -> ClipState:
    def zeros(dtype: Any = float) -> jax.Array:
        return jnp.zeros(len(plan.names), dtype)

    return ClipState(
        **identity(options, plan),
        norm_before=zeros(),
        norm_after=zeros(),
        limit=zeros() if has_limit else None,
        finite_steps=zeros(jnp.int32),
        nonfinite_steps=zeros(jnp.int32),
        clipped_steps=zeros(jnp.int32),
        clipped_fraction=zeros(),
        rule_state=rule_state,
    )


def foreign_state(problem: str) -> ValueError:
    return ValueError(
        f"`state` belongs to another clipper or grouping: {problem}. Make it with this "
        "transformation's init(params), or carry a run over with "
        "oc.upgrade_state(state, tx.init(params))."
    )


def is_absent(state: Any) -> bool:
    """Optax's clippers have no state, so its users pass None or an `EmptyState`."""
    return state is None or (isinstance(state, tuple | list | dict) and not state)


def needs_state(reason: str = "this transformation remembers earlier steps") -> ValueError:
    return ValueError(
        f"`state` is empty, but {reason}. Pass what init(params) or the last update returned, or "
        "carry a run over with oc.upgrade_state."
    )


def require_no_schedule(limits: Iterable[Limit]) -> None:
    for limit in limits:
        if limit.is_scheduled:
            raise needs_state(f"`{limit.argument}` is a schedule, which needs a count of the steps")


def require_present(state: Any) -> None:
    if is_absent(state):
        raise needs_state()


def require_type(state: Any, kind: type) -> None:
    require_present(state)
    if not isinstance(state, kind):
        raise foreign_state(f"it is a {type(state).__name__}, not a {kind.__name__}")


def shapes(tree: Any) -> Any:
    """What must stay the same in a state from step to step, dtypes apart."""
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _in_lookahead(group: str) -> bool:
    return group.partition("/")[0] in optax.LookaheadParams._fields


def _is_of_lookahead(state: Any) -> bool:
    """Whether its groups lie in both copies of the weights, of which only one has gradients."""
    return len({name.partition("/")[0] for name in group_names(state) if _in_lookahead(name)}) == 2


def require_groups(state: Any, rows: jax.Array, plan: Plan) -> None:
    """`rows` is any of the state's arrays that has one entry for each group."""
    names = group_names(state) or [WHOLE]
    if names != list(plan.names) or rows.shape != (len(names),):
        if _is_of_lookahead(state) and not any(map(_in_lookahead, plan.names)):
            raise ValueError(LOOKAHEAD)
        held, wanted = (abridge([n or "global" for n in ns]) for ns in (names, plan.names))
        raise foreign_state(
            f"it has {rows.size} rows for the groups [{held}], but the gradients form [{wanted}]"
        )


def check(state: Any, plan: Plan, rule_state: Any, *, has_limit: bool) -> None:
    require_type(state, ClipState)
    require_groups(state, state.norm_before, plan)
    if shapes(state.rule_state) != shapes(rule_state) or (state.limit is None) == has_limit:
        raise foreign_state("its history is that of another method or window")


def count_if(counter: jax.Array, when: jax.Array) -> jax.Array:
    return jnp.where(when, optax.safe_increment(counter), counter)


def add_counts(first: Any, second: Any, xp: Any = jnp) -> Any:
    """Their sum, which stops at the largest int32 as each of them does."""
    return first + xp.minimum(second, 2**31 - 1 - first)


def record(state: ClipState, outcome: Outcome, rule_state: Any) -> ClipState:
    """The state after a step. A group that was not finite keeps its old `rule_state`."""
    # Whole steps are counted in an integer, because a float32 count stops at 2**24.
    share = jnp.where(outcome.finite, outcome.clipped.astype(state.clipped_fraction.dtype), 0)
    fraction = state.clipped_fraction + share
    figures: dict[str, Any] = {
        "norm_before": outcome.norm_before,
        "norm_after": outcome.norm_after,
        "limit": outcome.limit,
        "finite_steps": count_if(state.finite_steps, outcome.finite),
        "nonfinite_steps": count_if(state.nonfinite_steps, ~outcome.finite),
        "clipped_steps": count_if(state.clipped_steps, fraction >= 1),
        "clipped_fraction": jnp.where(fraction >= 1, fraction - 1, fraction),
    }
    if outcome.any_finite is not None:
        partial = count_if(state.partial_steps(), outcome.any_finite & ~outcome.finite)
        rate = state.clip_rate()
        steps = jnp.maximum(add_counts(figures["finite_steps"], partial), 1)
        change = (outcome.clipped.astype(rate.dtype) - rate) / steps.astype(rate.dtype)
        rate += jnp.where(outcome.any_finite, change, 0)
        is_partial = partial > 0
        count = jnp.where(is_partial, partial, figures["clipped_steps"])
        figures["clipped_steps"] = pack(count, is_partial)
        figures["clipped_fraction"] = jnp.where(is_partial, rate, figures["clipped_fraction"])
    if (empty := outcome.empty) is not None:
        figures = {key: jnp.where(empty, getattr(state, key), x) for key, x in figures.items()}
    history = keep_rows(outcome.finite, rule_state, state.rule_state)
    return cast_like(state._replace(rule_state=history, **lax.stop_gradient(figures)), state)


def keep_rows(advance: jax.Array, new: Any, old: Any) -> Any:
    """`new` in the groups where `advance` holds, and `old` in the others."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(lax.expand_dims(advance, range(1, old.ndim)), new, old)

    return jax.tree.map(choose, cast_like(new, old), old)
