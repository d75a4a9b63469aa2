"""StableAdamW."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state
from optaxclip._clip.driver import View
from optaxclip._clip.measured import Measured
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, cast_like, widen
from optaxclip._tree.grouping import LEAF, Options, Stacked
from optaxclip._tree.paths import flatten

_EPS_ROOT = 1e-30  # Far below any eps. It keeps derivatives finite where a moment is zero.


def stable_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    eps: ArrayLike = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.01,
    mask: Any = None,
    *,
    stacked: Stacked = None,
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW that shortens a leaf's step while its second moment lags behind its gradient.

    From Wortsman et al. 2023, arXiv 2304.13013. The learning rate of each leaf or layer is divided
    by the root mean square of `gradient / sqrt(second moment)`, where that is above 1.

    It can take over the state of `optax.adamw`. Moments and updates are at least float32. `update`
    needs `params`. Like AdamW it never recovers from a NaN, so put it in `with_clipping`. It has no
    metrics.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        weight_decay: A number or a schedule, which the learning rate multiplies.
        mask: The leaves that decay, as in `optax.adamw`.

    Examples:
        >>> params, tx = jnp.zeros(1), oc.stable_adamw(1.0, b1=0.0, weight_decay=0.0)
        >>> state = tx.init(params)
        >>> for size in [0.01] * 20 + [100.0]:
        ...     updates, state = tx.update(jnp.full(1, size), state, params)
        >>> print(f"{updates[0]:.2f}")  # AdamW takes 4.36.
        -1.00
    """
    for argument, value, most in (("b1", b1, 1), ("b2", b2, 1), ("eps", eps, jnp.inf)):
        checks.in_range(value, argument, 0, most)
        if most == 1 and not checks.is_traced(value) and value == 1:
            raise ValueError(f"`{argument}` must be below 1, or its moment never leaves zero.")
    for argument, value in (("learning_rate", learning_rate), ("weight_decay", weight_decay)):
        if not callable(value):
            checks.in_range(value, argument, 0)
    options = Options(LEAF, stacked=stacked, specs=specs)
    adamw = optax.adamw(learning_rate, b1, b2, eps, _EPS_ROOT, None, weight_decay, mask)

    def init(params: Any) -> Any:
        options.plan(params)
        return adamw.init(mesh.map_floats(widen, params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        clip_state.require_type(state, tuple)
        clip_state.require_type(state[0], optax.ScaleByAdamState)
        plan = options.plan(updates)
        grads = plan.take(updates)
        weights = mesh.map_floats(widen, plan.put(updates, plan.take_params(params, grads)))
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes its count with floats.
            steps, new = adamw.update(mesh.map_floats(widen, updates), state, weights)
            moments = dict(flatten(optax.tree.bias_correction(new[0].nu, b2, new[0].count)))
            ratios = [
                jnp.abs(widen(grad))
                / jnp.maximum(jnp.sqrt(moments[leaf.path].real + _EPS_ROOT), eps)
                for leaf, grad in zip(plan.chosen, grads, strict=True)
            ]
        view = View(options, plan, Measured(plan.put(updates, ratios)))
        shortened, _ = view.clip(
            lambda *_: jnp.sqrt(as_float(plan.sizes())), jax.tree.leaves(steps)
        )
        return plan.put(updates, shortened), cast_like(new, state)

    return optax.GradientTransformationExtraArgs(init, update)
