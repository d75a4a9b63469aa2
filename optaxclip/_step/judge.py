"""What a guard decides from a norm and a loss, and what it remembers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._base import checks
from optaxclip._base.dtypes import as_float, cast_like
from optaxclip._engine import clip_state, windows
from optaxclip._engine.windows import Window
from optaxclip._plan.limits import Limit, OneLimit
from optaxclip._plan.plan import Plan

_NORMS_FOR_A_MEDIAN = 5


class SkipState(NamedTuple):
    prefix: dict[str, tuple[()]]
    signature: jax.Array
    last_norm: jax.Array  # Finite if and only if the gradient was.
    steps_seen: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    history: Window | None  # Row 0 holds norms and row 1 losses. None without `sigma` or `ratio`.
    inner_state: Any


class Judge:
    """`spelling` gives the names under which the user passed `max_norm`, `sigma` and `ratio`."""

    def __init__(
        self,
        name: str,
        max_norm: OneLimit = None,
        sigma: ArrayLike | None = None,
        ratio: ArrayLike | None = None,
        window: int = 128,
        spelling: tuple[str, str, str] = ("max_norm", "sigma", "ratio"),
    ):
        checks.metric_name(name)
        self._limit = Limit(max_norm, spelling[0])
        self._limit.require_single("a step is skipped as a whole")
        checks.step_count(window, "window", 2)
        if sigma is not None:
            checks.in_range(sigma, spelling[1], 0)
        if ratio is not None:
            checks.in_range(ratio, spelling[2], 1)
        self._name, self._sigma, self._ratio = name, sigma, ratio
        self._window = 0
        if sigma is not None or ratio is not None:
            least = 2 if ratio is None else _NORMS_FOR_A_MEDIAN
            self._window = checks.integer(window, "window", least)

    def _first_history(self) -> Window | None:
        return windows.empty(2, self._window) if self._window else None

    def init(self, inner_state: Any) -> SkipState:
        return SkipState(
            prefix=clip_state.store_prefix(self._name),
            signature=clip_state.signature(self._name),
            last_norm=jnp.zeros((), float),
            steps_seen=jnp.zeros((), jnp.int32),
            skipped_steps=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            history=self._first_history(),
            inner_state=inner_state,
        )

    def check(self, state: Any) -> None:
        clip_state.require_type(state, SkipState)
        expected = jax.eval_shape(self._first_history)
        if clip_state.outline(state.history) != clip_state.outline(expected):
            raise clip_state.foreign_state("it was made with another `sigma`, `ratio` or `window`")

    def decide(
        self,
        state: SkipState,
        plan: Plan,
        norm: jax.Array,
        loss: jax.Array | None,
        void: jax.Array,
        unsafe: Any = False,
    ) -> tuple[jax.Array, SkipState]:
        """Whether to step, and the new state, with `inner_state` left empty.

        A call that is `void` or `unsafe` is skipped. A void one is also kept out of the history.
        """
        norm = lax.stop_gradient(as_float(norm))
        values = jnp.stack([norm, lax.stop_gradient(as_float(0 if loss is None else loss))])
        finite = jnp.isfinite(values)
        allowed = norm <= self._limit.per_group(plan, state.steps_seen)[0]
        skip = void | unsafe | ~finite.all() | ~allowed
        history = state.history
        if history is not None:
            watched = jnp.array([True, loss is not None])
            skip |= (watched & self._outliers(values, history)).any()
            # A run of empty steps would make the next real one look like a spike.
            history = windows.push(history, values, watched & finite & ~void & (norm != 0))
        return ~skip, state._replace(
            last_norm=cast_like(norm, state.last_norm),
            steps_seen=optax.safe_increment(state.steps_seen),
            skipped_steps=clip_state.count_if(state.skipped_steps, skip),
            consecutive_skips=jnp.where(skip, optax.safe_increment(state.consecutive_skips), 0),
            history=history,
            inner_state=None,
        )

    def _outliers(self, values: jax.Array, history: Window) -> jax.Array:
        """For the norm and the loss."""
        found = jnp.zeros(2, bool)
        if self._sigma is not None:
            mean, std = windows.mean_and_std(history, ddof=1)
            ready = history.filled >= max(2, self._window // 2) - 1
            found |= ready & (values > mean + as_float(self._sigma) * std)
        if self._ratio is not None:
            ready = jnp.array([True, False]) & (history.filled >= _NORMS_FOR_A_MEDIAN)
            found |= ready & ~(values <= as_float(self._ratio) * windows.lower_median(history))
        return found
