"""Fine-tunes Pythia-14M at 100 times its best learning rate, under a global limit and `stabilize`.

The first run downloads the model from Hugging Face.
"""

import argparse

import jax
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import optaxclip as oc
from studies import pretrained, tasks

TUNED_RATE = 3e-5  # The best under a global limit of 1, in results/study.md.


def fine_tune(task: tasks.Task, tx: optax.GradientTransformation, title: str) -> tuple:
    """The held-out loss after some of the steps, each step's metrics, and the last state."""
    step, score = jax.jit(tasks.make_step(task, tx)), jax.jit(task.held_out)
    params, keys = tasks.start(task, 0)
    state, losses, records = tx.init(params), {0: float(score(params))}, []
    for count, key in enumerate(bar := tqdm(keys, desc=title), 1):
        (params, state), _ = step((params, state), key)
        records.append(oc.metrics(state))
        if count % 10 == 0 or count == task.steps:
            losses[count] = float(score(params))
            bar.set_postfix(held_out=f"{losses[count]:.2f}")
    return losses, records, state


def picture(curves: dict[str, dict], factors: list) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    tuned = {"color": "black", "linestyle": "", "marker": "o", "markersize": 4, "zorder": 3}
    styles = [tuned, {"color": "#D55E00"}, {"color": "#0072B2"}]
    for (title, losses), style in zip(curves.items(), styles, strict=True):
        left.plot(list(losses), list(losses.values()), label=title, linewidth=2, **style)
    left.set(xlabel="step", ylabel="held-out loss, nats a token", title="Fine-tuning Pythia-14M")
    left.legend(frameon=False)
    right.semilogy(range(1, len(factors) + 1), factors, color="#0072B2", linewidth=2)
    right.set(xlabel="step", ylabel="brake/factor", title="What the brake kept of each step")
    return figure


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--times", type=float, default=100, help="the multiple of the tuned rate")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", default="finetune.png")
    args = parser.parse_args(argv)
    if args.steps < 2 or not args.times > 0:
        parser.error("--steps must be at least 2, and --times above 0")

    task = pretrained.pythia()._replace(steps=args.steps)
    tuned, high = (tasks.optimizer("AdamW", x * TUNED_RATE, task.steps) for x in (1, args.times))
    runs = {
        "tuned rate, global limit of 1": oc.with_clipping(tuned, 1.0),
        f"{args.times:g} times that, global limit of 1": oc.with_clipping(high, 1.0),
        f"{args.times:g} times that, stabilize": oc.stabilize(high),
    }
    curves = {}
    for title, tx in runs.items():
        curves[title], records, state = fine_tune(task, tx, title)
    for title, losses in curves.items():
        print(f"{title}: the held-out loss went from {losses[0]:.2f} to {losses[task.steps]:.2f}")
    print(f"\nThe report of the last run:\n{oc.report(state)}")
    picture(curves, [record["brake/factor"] for record in records]).savefig(args.plot)
    return [losses[task.steps] for losses in curves.values()]


if __name__ == "__main__":
    main()
