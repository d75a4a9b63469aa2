"""Where gradients are measured. A step knows cheaper ways than to measure what it hands on."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxclip._arrays import xla
from optaxclip._arrays.norms import Norm
from optaxclip._arrays.routing import Reduction
from optaxclip._base import checks
from optaxclip._plan.plan import Plan


class Source(NamedTuple):
    """The gradients are `tree`, widened and divided by `scale`.

    To measure that quotient, XLA's CPU backend would have to store it.
    """

    tree: Any
    scale: jax.Array | None = None
    needed: jax.Array | None = None  # If false, the norms will be discarded, and may be anything.
    blank: Collection[int] = ()  # The positions of the leaves that are known to be zeros.

    def shrunk(self, plan: Plan, reductions: Sequence[Reduction]) -> "Source":
        """With one zero for each part of a blank leaf. XLA would store a whole leaf of them."""
        if not self.blank:
            return self
        leaves = [
            jnp.zeros_like(x.sum(over.axes, keepdims=True)) if position in self.blank else x
            for position, x, over in zip(plan.groups, plan.take(self.tree), reductions, strict=True)
        ]
        return self._replace(tree=plan.put(self.tree, leaves))

    def norms(self, plan: Plan, measure: Callable[[list[jax.Array]], list[Norm]]) -> list[Norm]:
        """What `measure` gives for the gradients that `plan` selects."""
        run = functools.partial(measure, plan.take(self.tree))
        needed: Any = self.needed
        norms = xla.only_when(needed, run) if checks.is_traced(needed) else run()
        return norms if self.scale is None else [_divide(norm, self.scale) for norm in norms]


def _divide(norm: Norm, scale: jax.Array) -> Norm:
    quotient = Norm(norm.mantissa / scale.astype(norm.mantissa.dtype), norm.magnitude)
    # A scale below 1 can take finite elements out of range.
    lost = (scale < 1) & (lax.stop_gradient(quotient.value) > jnp.finfo(jnp.float32).max)
    return quotient._replace(mantissa=jnp.where(lost, jnp.inf, quotient.mantissa))
