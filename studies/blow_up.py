"""Trains a deep flow at too high a learning rate, alone and under `oc.stabilize`.

Each run prints its report and saves a picture. docs/blow-up.md goes through them.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import optax

import optaxclip as oc
from examples.flow import bits_per_dim, make_step
from optaxclip import plot
from optaxclip.flax import TrainState
from studies import data
from studies.tasks import StackedFlow


def main(argv: list[str] | None = None) -> dict[str, tuple[float, oc.Report]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=16, help="number of coupling layers")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=3.0)
    parser.add_argument("--folder", type=pathlib.Path, default=".", help="for the pictures")
    args = parser.parse_args(argv)

    seen, _, test = data.digits()
    model = StackedFlow(args.depth)
    start = model.init(jax.random.key(0), seen.pixels[:1])["params"]
    sgd = optax.sgd(optax.linear_schedule(0, args.lr, args.steps // 3), momentum=0.9)
    monitor = oc.monitor("flows/*", stacked="flows", journal=True)
    choices = {
        "plain": optax.chain(monitor, sgd),
        "stabilized": oc.stabilize(sgd, rewind=True, monitor=monitor),
    }

    step, results = make_step(model, jnp.asarray(seen.pixels)), {}

    def record(run: TrainState, key: jax.Array) -> tuple:
        run, loss = step(run, key)
        return run, (oc.metrics(run), loss)

    for name, tx in choices.items():
        keys = jax.random.split(jax.random.key(1), args.steps)
        run = TrainState.create(apply_fn=model.apply, params=start, tx=tx)
        run, (records, loss) = jax.lax.scan(record, run, keys)
        bits = float(bits_per_dim(model, run.params, test.pixels, jax.random.key(0)))
        results[name] = bits, oc.report(run.opt_state)
        print(f"--- {name}: {bits:.2f} bits per dimension\n{results[name][1]}\n")
        figure = plot.history(records, loss=loss, report=results[name][1])
        figure.savefig(args.folder / f"{name}.png")
    return results


if __name__ == "__main__":
    main()
