"""The tables and the picture of the study, from its results."""

import itertools

import numpy as np
from matplotlib.figure import Figure

from sweep import table

OURS, USUAL = "stabilize", "global 1"


class Results:
    """A case is a task and an optimizer. Losses are arrays of rates by seeds, inf if not finite."""

    def __init__(self, rows: list[dict]):
        self.tasks, self.optimizers, self.methods = (
            list(dict.fromkeys(row[key] for row in rows)) for key in ("task", "optimizer", "method")
        )
        self.cases = list(itertools.product(self.tasks, self.optimizers))
        self.rivals = [method for method in self.methods if not method.startswith(OURS)]
        self._rows = {((r["task"], r["optimizer"]), r["method"], r["scale"]): r for r in rows}

    def rates(self, case: tuple) -> list[float]:
        return self._rows[case, OURS, 1]["rates"]

    def losses(self, case: tuple, method: str, scale: float = 1) -> np.ndarray:
        losses = np.array(self._rows[case, method, scale]["losses"], float)
        return np.where(np.isnan(losses), np.inf, losses)

    def span(self, case: tuple) -> tuple[float, float]:
        """The loss of the best run of any method, and that of the untrained model."""
        best = min(self.losses(case, method).min() for method in self.methods)
        return best, self._rows[case, OURS, 1]["untrained"]

    def regret(self, case: tuple, method: str) -> np.ndarray:
        """For each rate: 0 for the best run, and 1 for no progress or worse."""
        best, untrained = self.span(case)
        return np.minimum((self.losses(case, method) - best) / (untrained - best), 1).mean(1)

    def lost(self, method: str) -> int:
        """How many runs ended no better than the untrained model."""
        return sum((self.losses(case, method) >= self.span(case)[1]).sum() for case in self.cases)

    def tuned(self, case: tuple, method: str) -> tuple[float, np.ndarray]:
        """The best rate, and each seed's loss there."""
        losses = self.losses(case, method)
        best = losses.mean(1).argmin()
        return self.rates(case)[best], losses[best]


def tables(results: Results) -> list[str]:
    scaled = [_scales(results)] if "AdamW" in results.optimizers else []
    return [_regrets(results), _tuned(results), *scaled]


def _regrets(results: Results) -> str:
    def row(method: str, regret: np.ndarray) -> list[str]:
        by_task = regret.reshape(len(results.tasks), -1).mean(1)
        means = (f"{x:.3f}" for x in (*by_task, regret.mean(), regret.min(1).mean()))
        return [method, *means, str(results.lost(method)) if method in results.methods else "-"]

    found = {m: np.array([results.regret(c, m) for c in results.cases]) for m in results.methods}
    found["best method at each rate"] = np.min(list(found.values()), 0)
    header = ["Mean regret", *results.tasks, "All", "All, at the best rate", "Runs lost"]
    return table(header, itertools.starmap(row, found.items()))


def _tuned(results: Results) -> str:
    def shown(rate: float, losses: np.ndarray) -> str:
        return f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f} at {rate:g}"

    def row(case: tuple) -> list[str]:
        rival = min(results.rivals, key=lambda method: results.tuned(case, method)[1].mean())
        cells = [results.tuned(case, method) for method in (OURS, USUAL, rival)]
        ours, theirs = cells[0][1], cells[-1][1]
        noise = 2 * np.sqrt((ours.var(ddof=1) + theirs.var(ddof=1)) / len(ours))
        gap = ours.mean() - theirs.mean()
        verdict = "level" if abs(gap) <= noise else "behind" if gap > 0 else "ahead"
        return [*case, *itertools.starmap(shown, cells), rival, verdict]

    header = ["Task", "Optimizer", OURS, USUAL, "Best rival", "Which", f"{OURS} is"]
    return table(header, map(row, results.cases))


def _scales(results: Results) -> str:
    def row(task: str) -> list[str]:
        case = (task, "AdamW")
        plain = results.losses(case, OURS)
        moved = [abs(results.losses(case, OURS, scale) - plain) for scale in (1000, 0.001)]
        seeds = abs(plain - np.roll(plain, 1, axis=1))
        return [task, *(f"{np.median(x):.4f}, {x.max():.4f}" for x in (*moved, seeds))]

    header = ["Change in loss: median, largest", "Loss times 1000", "Times 0.001", "Another seed"]
    return table(header, map(row, results.tasks))


def picture(results: Results) -> Figure:
    """Each seed is cut off at the untrained loss, so a line on a panel's ceiling has diverged."""
    styles = {
        "other rivals": {"color": "0.75", "linewidth": 0.9},
        "none": {"color": "0.15", "linewidth": 1.3, "linestyle": ":"},
        USUAL: {"color": "#D55E00", "linewidth": 1.8},
        OURS: {"color": "#0072B2", "linewidth": 2.8, "marker": "o", "markersize": 4},
    }
    rows, columns = len(results.optimizers), len(results.tasks)
    figure = Figure(figsize=(max(7.5, 2.1 * columns), 2.5 * rows + 0.8), layout="constrained")
    panels, lines = figure.subplots(rows, columns, squeeze=False), {}
    for case, axes in zip(results.cases, panels.T.flat, strict=True):
        best, untrained = results.span(case)
        for method in [*results.rivals, OURS]:
            label = method if method in styles else "other rivals"
            losses = np.minimum(results.losses(case, method), untrained).mean(1)
            order = 2 + list(styles).index(label)
            (lines[label],) = axes.plot(results.rates(case), losses, zorder=order, **styles[label])
        axes.set(xscale="log", yscale="log", title=", ".join(case), ylim=(0.96 * best, None))
        ticks = [float(f"{x:.2g}") for x in np.geomspace(best, untrained, 4)]
        axes.set_yticks(ticks, [f"{x:g}" for x in ticks])
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}")
    figure.supxlabel("peak learning rate")
    figure.supylabel("held-out loss")
    labels = [label for label in reversed(styles) if label in lines]
    names = [{"none": "no clipping", USUAL: "global limit 1"}.get(x, x) for x in labels]
    handles = [lines[label] for label in labels]
    figure.legend(handles, names, loc="outside upper center", ncols=4, frameon=False, fontsize=12)
    return figure
