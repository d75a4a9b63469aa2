"""The guard: deciding whether a step's gradient and loss are to be trusted."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state, windows
from optaxclip._clip.windows import Window
from optaxclip._step.batch import Batch, StepInfo
from optaxclip._tree import checks
from optaxclip._tree.floats import as_float, cast_like, widest_real, zeros
from optaxclip._tree.limits import Limit, OneLimit

_NORMS_FOR_A_MEDIAN = 5


class GuardState(NamedTuple):
    """With accumulation, the guard sees one step for each window."""

    prefix: dict[str, tuple[()]]  # This and the next hold its name, as in `ClipState`.
    signature: jax.Array
    last_norm: jax.Array  # Finite if and only if the gradient was.
    steps_seen: jax.Array  # Taken or skipped.
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    history: Window | None  # Row 0 holds norms and row 1 losses. None without `sigma` or `ratio`.

    def metrics(self, xp: Any, last: StepInfo | None, window: Any) -> dict[str, Any]:
        """In a step, it reports as one with any accumulator, whose state `window` is."""
        skips, streak = self.skipped_steps, self.consecutive_skips
        stepped = last.stepped if last else (streak == 0) & (self.steps_seen > 0)
        latest = last.grad_norm if last else self.last_norm
        if window:
            skips = clip_state.add_counts(window.dropped_batches, skips, xp)
            streak = clip_state.add_counts(window.consecutive_drops, streak, xp)
        return {
            "norm": xp.where(last.dropped, latest, self.last_norm) if last else latest,
            "skipped": (streak > 0).astype(xp.int32),
            "skipped_steps": skips,
            "consecutive": streak,
            "nonfinite": (~xp.isfinite(latest)).astype(xp.int32),
            "stepped": stepped.astype(xp.int32),
            "steps": self.steps_seen - self.skipped_steps,
            "micro_step": window.mini_step if window else xp.zeros_like(skips),
        }


class SkipState(NamedTuple):
    """That of `skip_bad_steps`: a guard's fields, and the state of what it protects."""

    prefix: dict[str, tuple[()]]
    signature: jax.Array
    last_norm: jax.Array
    steps_seen: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    history: Window | None
    inner_state: Any

    @property
    def guard_state(self) -> GuardState:
        return GuardState(*self[:-1])


@dataclasses.dataclass(frozen=True)
class Guard:
    name: str
    limit: Limit
    sigma: ArrayLike | None
    ratio: ArrayLike | None
    window: int  # Zero if it needs no history.

    def _first_history(self) -> Window | None:
        return windows.empty(2, self.window) if self.window else None

    def init(self) -> GuardState:
        return GuardState(
            prefix=clip_state.store_prefix(self.name),
            signature=clip_state.signature(self.name),
            **zeros(float, "last_norm"),
            **zeros(jnp.int32, "steps_seen", "skipped_steps", "consecutive_skips"),
            history=self._first_history(),
        )

    def allows(self, state: GuardState, batch: Batch, norm: jax.Array) -> jax.Array:
        expected = jax.eval_shape(self._first_history)
        if clip_state.shapes(state.history) != clip_state.shapes(expected):
            raise clip_state.foreign_state("it was made with another `sigma`, `ratio` or `window`")
        values, known = _norm_and_loss(batch, norm)
        within = values[0] <= self.limit.per_group(batch.plan, state.steps_seen)[0]
        go = ~_is_withdrawn(batch) & jnp.isfinite(values).all() & within
        if state.history is None:
            return go
        return go & ~(known & self._outliers(values, state.history)).any()

    def record(
        self, state: GuardState, batch: Batch, norm: jax.Array, skipped: jax.Array
    ) -> GuardState:
        if state.history is not None:
            values, known = _norm_and_loss(batch, norm)
            # A run of empty steps would make the next real one look like a spike.
            counts = known & jnp.isfinite(values) & ~_is_withdrawn(batch) & (norm != 0)
            state = state._replace(history=windows.push(state.history, values, counts))
        return state._replace(
            last_norm=cast_like(norm, state.last_norm),
            steps_seen=optax.safe_increment(state.steps_seen),
            skipped_steps=clip_state.count_if(state.skipped_steps, skipped),
            consecutive_skips=jnp.where(skipped, optax.safe_increment(state.consecutive_skips), 0),
        )

    def _outliers(self, values: jax.Array, history: Window) -> jax.Array:
        """For the norm and the loss."""
        found = jnp.zeros(2, bool)
        if self.sigma is not None:
            mean, std = windows.mean_and_std(history, ddof=1)
            ready = history.filled >= max(2, self.window // 2) - 1
            found |= ready & (values > mean + as_float(self.sigma) * std)
        if self.ratio is not None:
            ready = jnp.array([True, False]) & (history.filled >= _NORMS_FOR_A_MEDIAN)
            found |= ready & ~(values <= as_float(self.ratio) * windows.lower_median(history))
        return found


def choose_guard(
    name: str,
    max_norm: OneLimit,
    sigma: ArrayLike | None,
    ratio: ArrayLike | None,
    window: int = 128,
    spelling: tuple[str, str, str] = ("skip_above", "skip_sigma", "skip_ratio"),
) -> Guard:
    """`spelling` gives the names under which the user passed `max_norm`, `sigma` and `ratio`."""
    checks.metric_name(name)
    limit = Limit(max_norm, spelling[0])
    limit.require_single("a step is skipped as a whole")
    checks.step_count(window, "window", 2)
    if sigma is not None:
        checks.in_range(sigma, spelling[1], 0)
    if ratio is not None:
        checks.in_range(ratio, spelling[2], 1)
    if sigma is None and ratio is None:
        return Guard(name, limit, None, None, 0)
    least = 2 if ratio is None else _NORMS_FOR_A_MEDIAN
    length = checks.count(window, "window", least, checks.LONGEST_WINDOW)
    return Guard(name, limit, sigma, ratio, length)


def _norm_and_loss(batch: Batch, norm: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both in one vector, and whether each is known."""
    known = jnp.array([True, batch.loss is not None])
    return jnp.stack([as_float(norm), batch.loss_or_zero()]), known


def _is_withdrawn(batch: Batch) -> jax.Array:
    return jnp.logical_or(batch.force_skip, batch.weight == 0)


def square_overflows(norm: jax.Array, leaves: list[Any]) -> jax.Array:
    """Whether an optimizer cannot square `leaves`, from their L2 `norm`. True for NaN as well.

    Adam never recovers from an infinite square.
    """
    largest = min((float(jnp.finfo(widest_real([x])).max) for x in leaves), default=math.inf)
    return ~(norm <= math.sqrt(largest))
