"""The guard: skipping a step whose gradient or loss is not to be trusted."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optaxclip._clip import clip_state, windows
from optaxclip._clip.clip_state import ClipState
from optaxclip._clip.elementwise import ClipByValueState
from optaxclip._clip.measured import Measured
from optaxclip._clip.windows import Window
from optaxclip._compat.stored import pickled_in
from optaxclip._step.conditional import tentatively, update_if
from optaxclip._step.journal import Taken
from optaxclip._step.keywords import Call, spell_checker
from optaxclip._tree import checks, mesh
from optaxclip._tree.floats import as_float, cast_like, is_inexact, widen, widest_real
from optaxclip._tree.grouping import Options, Ord
from optaxclip._tree.limits import Limit, OneLimit
from optaxclip._tree.paths import flatten, show
from optaxclip._tree.plan import Plan
from optaxclip._tree.selection import Selector

_NORMS_FOR_A_MEDIAN = 5


@pickled_in("_skip")
class SkipState(NamedTuple):
    prefix: dict[str, tuple[()]]
    signature: jax.Array
    last_norm: jax.Array  # Finite if and only if the gradient was.
    steps_seen: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    history: Window | None  # Row 0 holds norms and row 1 losses. None without `sigma` or `ratio`.
    inner_state: Any


def skip_bad_steps(
    inner: optax.GradientTransformation,
    *,
    max_norm: OneLimit = None,
    ratio: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    window: int = 128,
    ord: Ord = None,
    include: Selector = None,
    exclude: Selector = None,
    specs: Any = None,
    name: str = "skip",
) -> optax.GradientTransformationExtraArgs:
    """On a bad step, returns zero updates and leaves the state of `inner` untouched.

    A non-finite gradient is always bad, however many come in a row. So is a call that `update` is
    told to `skip=True`, or whose loss, given as `value=`, is not finite. A gradient whose square
    overflows is bad unless `inner` holds one of this package's clippers. This guard cannot see what
    that clipper makes of it, whereas `with_clipping` does.

    Args:
        inner: The transformation to protect, usually the clipper and the optimizer.
        max_norm: Also skip when the global norm is above this.
        ratio: Also skip when the norm is above this many times its recent median, once five norms
            are known.
        sigma: Also skip when the norm or the loss lies more than this many sample standard
            deviations above its recent mean, as MaxText does, once `max(2, window // 2) - 1` are
            known. One spike hides smaller ones until it leaves the window; `ratio` sees them.
        window: How many values to keep. Finite ones that were skipped are kept too, so a lasting
            shift is soon accepted. Steps with a zero gradient or with `skip=True` are not.
        exclude: Leaves that are not watched. A NaN in one of them does reach `inner`.

    Examples:
        >>> tx = oc.skip_bad_steps(optax.adam(0.1))
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
        >>> print(updates, oc.metrics(state)["skip/skipped_steps"])
        [0. 0.] 1
    """
    checks.transformation(inner, "inner")
    wrapped = optax.with_extra_args_support(inner)
    guard = Guard(name, max_norm, sigma, ratio, window)
    options = Options(ord=ord, include=include, exclude=exclude, specs=specs)
    check_spelling = spell_checker(["value", "skip"], inner)

    def init(params: Any) -> SkipState:
        options.plan(params)
        return guard.init(checked_moments(wrapped.init(params)))

    def update(
        updates: Any, state: SkipState, params: Any = None, **extra: Any
    ) -> tuple[Any, SkipState]:
        guard.check(state)
        check_spelling(extra)
        plan, grads = options.plan(updates), Measured(updates)
        call = Call(plan, grads)
        loss, void = call.loss(extra.get("value")), call.flag(extra.pop("skip", None), "skip")
        clips = any(map(is_clipper_state, jax.tree.leaves(state.inner_state, is_clipper_state)))
        unsafe = False if clips else norm_overflows(grads.norm(plan), plan.chosen)

        def optimize(_: None) -> Moved:
            return Moved(*wrapped.update(updates, state.inner_state, params, **extra))

        sighting = Sighting(plan, grads.norm(plan, options.p), loss, void)
        return guard.step(state, sighting, lambda: (None, unsafe), optimize)[:2]

    return optax.GradientTransformationExtraArgs(init, update)


class Sighting(NamedTuple):
    """What a guard is shown of one call."""

    plan: Plan
    norm: jax.Array
    loss: jax.Array | None
    void: jax.Array  # Whether to skip it whatever its norm, and keep it out of the history.


class Moved(NamedTuple):
    """What an optimizer made of a step that the guard let through."""

    updates: Any
    state: Any
    lost: jax.Array | None = None  # Whether the updates were not finite, and so were zeroed.
    taken: Taken | None = None  # Only for a journal.


class Guard:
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
            self._window = checks.count(window, "window", least, checks.LONGEST_WINDOW)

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

    def step(
        self,
        state: SkipState,
        seen: Sighting,
        prepare: Callable[[], tuple[Any, Any]],
        optimize: Callable[[Any], Moved],
    ) -> Moved:
        """A step that is taken or skipped, with the guard's own new state.

        `prepare()` gives what to hand to `optimize`, and whether that is unsafe. A step whose
        updates are lost counts as skipped, though the inner state has advanced.
        """

        def attempt() -> tuple[jax.Array, Any]:
            handed, unsafe = prepare()
            go, judged = self.decide(state, seen, unsafe)
            return go, (handed, judged)

        def run() -> tuple[Any, Any]:
            moved = optimize(handed)
            return moved._replace(state=None), moved.state

        go, (handed, judged) = tentatively(attempt)
        moved, inner_state = update_if(go, run, state.inner_state)
        counts = {} if moved.lost is None else _counts(state, ~go | moved.lost)
        return moved._replace(state=judged._replace(inner_state=inner_state, **counts))

    def decide(
        self, state: SkipState, seen: Sighting, unsafe: Any = False
    ) -> tuple[jax.Array, SkipState]:
        """Whether to step, and the new state, with `inner_state` left empty."""
        plan, norm, loss, void = seen._replace(norm=as_float(seen.norm))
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
            history=history,
            inner_state=None,
            **_counts(state, skip),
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


def _counts(state: SkipState, skip: jax.Array) -> dict[str, Any]:
    return {
        "skipped_steps": clip_state.count_if(state.skipped_steps, skip),
        "consecutive_skips": jnp.where(skip, optax.safe_increment(state.consecutive_skips), 0),
    }


def is_clipper_state(state: Any) -> bool:
    return isinstance(state, ClipState | ClipByValueState)


def checked_moments(state: Any) -> Any:
    """Warns of an optimizer's state that is too narrow, since a guard keeps it in its dtypes.

    A first moment in bfloat16 is a common and sound way to save memory.
    """
    for path, leaf in flatten(state):
        dtype = jnp.result_type(leaf) if is_inexact(leaf) else None
        if dtype == jnp.float16 or (dtype == jnp.bfloat16 and "nu" in path):
            warnings.warn(
                f"The optimizer keeps {show(path)} in {dtype}, in which a moment overflows, "
                "vanishes or stops moving. Keep the weights in float32, or make the state with "
                "tx.init(optax.tree.cast(params, jnp.float32)).",
                stacklevel=3,
            )
            break
    return state


def norm_overflows(norm: jax.Array, leaves: list[Any]) -> jax.Array:
    """Whether an optimizer cannot square `leaves`, from their L2 `norm`. True for NaN as well.

    Adam never recovers from an infinite square.
    """
    largest = min((float(jnp.finfo(widest_real([x])).max) for x in leaves), default=math.inf)
    return ~(norm <= math.sqrt(largest))


def tree_overflows(tree: Any, split_over: mesh.Axes) -> jax.Array:
    """The same, at the cost of a pass over `tree`."""
    leaves = [lax.stop_gradient(widen(x)) for x in jax.tree.leaves(tree) if is_inexact(x)]
    dtype = widest_real(leaves)
    squares = [jnp.sum((x * x.conj()).real).astype(dtype) for x in leaves]
    total = mesh.psum(jnp.array(squares, dtype).sum(), split_over)
    return norm_overflows(jnp.sqrt(total), leaves)
