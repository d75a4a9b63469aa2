"""Prints what `monitor`, `with_logging` and `metrics` cost.

python benchmarks/seeing.py [--rounds N] [--groups N ...]
"""

import argparse
import contextlib
import functools
import time
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxclip as oc
import trees
from optaxclip._selfcheck.speed import row
from optaxclip._selfcheck.timing import ratio
from timing import race

PERIOD = 100  # The default `every` of `with_logging`.


def step_table(rounds: int) -> None:
    """Each step against the same one without the addition. Its twin shows the noise."""
    adamw = optax.adamw(1e-3)
    guarded, bare = oc.with_clipping(adamw, 1.0), oc.stabilize(adamw, monitor=None)
    watched = oc.with_clipping(adamw, 1.0, monitor=True)
    contests = {
        "with_clipping": {"base": guarded, "nothing": guarded, "monitor": watched},
        "stabilize": {"base": bare, "monitor": oc.stabilize(adamw)},
    }
    row("Step", "Added", "Step, ms", "÷ without", "Compile ÷ without", "Scratch MB, with / without")
    row(*["---"] * 6)
    for title, contenders in contests.items():
        options = {"alone": False, "rounds": rounds, "compiles": 3}
        results = race(contenders, trees.transformer(), "float32", **options)
        base = results.pop("base")
        for name, ours in results.items():
            ratios = ratio(ours.step, base.step), ratio(ours.compile, base.compile)
            scratch = f"{ours.scratch / 1e6:.2f} / {base.scratch / 1e6:.2f}"
            row(title, name, f"{1e3 * np.median(ours.step):.1f}", *ratios, scratch)


def training_loop(
    tx: optax.GradientTransformation, per_call: int, waits: bool
) -> Callable[[], None]:
    """Trains for one period of the log, with `per_call` steps in each call of a jitted function."""
    params, grads = (trees.fill(trees.transformer(), "float32") for _ in range(2))
    carry = [(params, tx.init(params))]

    @functools.partial(jax.jit, donate_argnums=0)
    def some_steps(carry, grads):
        def step(carry, _):
            params, state = carry
            fresh, _ = jax.lax.optimization_barrier((grads, state))  # Or XLA measures them once.
            updates, state = tx.update(fresh, state, params)
            return (optax.apply_updates(params, updates), state), None

        return (
            step(carry, None)[0] if per_call == 1 else jax.lax.scan(step, carry, length=per_call)[0]
        )

    def train() -> None:
        for _ in range(PERIOD // per_call):
            carry[0] = some_steps(carry[0], grads)
            if waits:
                jax.block_until_ready(carry)
        jax.block_until_ready(carry)

    return train


def logging_table(rounds: int) -> None:
    """Whole periods are timed, so that each holds one report."""
    guarded = oc.with_clipping(optax.adamw(1e-3), 1.0)
    row("Loop", "Step with `with_logging`, ms", "Added, ms", "÷ without")
    row(*["---"] * 4)
    styles = {
        "Python, waiting for each step": (1, True),
        "Python, running ahead": (1, False),
        "`lax.scan`": (PERIOD, False),
    }
    for title, style in styles.items():
        loops = [training_loop(tx, *style) for tx in (oc.with_logging(guarded), guarded)]
        with contextlib.redirect_stdout(None):
            times = [[timeit.timeit(loop, number=1) for loop in loops] for _ in range(rounds + 1)]
        logged, base = 1e3 * np.transpose(times[1:]) / PERIOD  # The first round compiles.
        added = np.median(logged - base)
        row(title, f"{np.median(logged):.1f}", f"{added:.1f}", ratio(logged, base))


def compile_time(function: Callable, *args: object) -> str:
    start = time.perf_counter()
    jax.jit(function).lower(*args).compile()
    return f"{time.perf_counter() - start:.1f}"


def metrics_table(counts: list[int]) -> None:
    """The floor is a program that computes nothing, and returns as many constants."""
    row("Groups", "Fields", "Keys", "On the host, ms", "Compile, s", "Floor, s")
    row(*["---"] * 6)
    for count in counts:
        state = oc.clip_by_leaf_norm(1.0, stacked="flows").init({"flows": jnp.ones(count)})
        for fields in ("norm_before", None):
            read = functools.partial(oc.metrics, state, fields=fields)
            keys, times = len(read()), timeit.repeat(read, number=1, repeat=7)
            traced = compile_time(functools.partial(oc.metrics, fields=fields), state)
            floor = compile_time(lambda keys=keys: list(np.arange(keys, dtype=np.float32)))
            host = f"{1e3 * np.median(times):.0f}"
            row(f"{count:,}", fields or "all", f"{keys:,}", host, traced, floor)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100, help="timed steps for each contender")
    parser.add_argument("--groups", type=int, nargs="+", default=[200, 1000])
    args = parser.parse_args(argv)
    step_table(args.rounds)
    print()
    logging_table(max(1, args.rounds // 10))
    print()
    metrics_table(args.groups)


if __name__ == "__main__":
    main()
