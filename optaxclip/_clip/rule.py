"""What a rule is, what it is shown, and the parts that several rules share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxclip._clip.clip_state import needs_state


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What a rule is shown. Each array has one entry for each group, in natural order.

    Only a clipper makes these. To test a rule, run it through `clip_by_rule`.

    Attributes:
        norm: The gradient's norm. It is always finite: a group that holds a NaN or Inf shows 0,
            and the rule's new state for that group is discarded.
        size: The number of elements, as a float.
        extra: The keyword arguments that `update` was given.
    """

    norm: jax.Array
    size: jax.Array
    extra: Mapping[str, Any]
    _step: jax.Array | None = dataclasses.field(repr=False)  # None if `update` was given no state.
    _measure_params: Callable[[], jax.Array] = dataclasses.field(repr=False)
    _last_norm: jax.Array = dataclasses.field(repr=False)  # By group, and perhaps not finite.
    _directions: Callable[[], jax.Array] = dataclasses.field(repr=False)  # By group.
    _loss: jax.Array | None = dataclasses.field(repr=False)

    @property
    def step(self) -> jax.Array:
        """The number of finite steps before this one, as an int32."""
        if self._step is None:
            raise needs_state("the rule reads `step`")
        return self._step

    @property
    def param_norm(self) -> jax.Array:
        """The parameters' norm. Reading it costs a pass over them, and needs `params`."""
        return self._measure_params()


class Rule(NamedTuple):
    """A way to choose limits that remembers earlier steps.

    Attributes:
        init: `init(num_groups) -> state`, a tree of arrays with the groups on axis 0.
        update: `update(measurement, state) -> (limits, state)`. `limits` is one number, or one
            for each group. Inf leaves a group alone, and a negative limit counts as zero.
    """

    init: Callable[[int], Any]
    update: Callable[Concatenate[Measurement, Any, ...], tuple[ArrayLike, Any]]


def stateless(choose: Callable[..., ArrayLike]) -> Rule:
    """The rule that calls `choose(measurement, **limits)`, and remembers nothing."""
    return Rule(lambda groups: (), lambda m, state, **limits: (choose(m, **limits), state))


FIXED = stateless(lambda m, max_norm: max_norm)


@jax.jit
def times(ratio: jax.Array, norm: jax.Array) -> jax.Array:
    """The limit `ratio * norm`. If either is inf there is none, even where the other is zero."""
    unlimited = jnp.isinf(ratio) | (jnp.isinf(norm) & ~jnp.isnan(ratio))
    product = jnp.where(unlimited, 1, ratio) * jnp.where(unlimited, 1, norm)
    return jnp.where(unlimited, jnp.inf, product)


def first_state(rule: Rule, groups: int) -> Any:
    def own_array(leaf: Any) -> jax.Array:
        if jnp.shape(leaf)[:1] != (groups,):
            raise ValueError(
                f"The `rule`'s state has an array of shape {jnp.shape(leaf)}. Put the {groups} "
                "groups on axis 0 of each, so that a non-finite group can keep its own rows."
            )
        # A copy, since one buffer cannot be donated twice; and not weakly typed, or jit retraces.
        return jnp.array(leaf, jax.typeof(leaf).dtype)

    return jax.tree.map(own_array, rule.init(groups))


def tiny_std(mean: jax.Array) -> jax.Array:
    """The published 1e-6, which shrinks with small norms so that it cannot hide their spikes."""
    return jnp.minimum(1e-6, 1e-5 * mean)
