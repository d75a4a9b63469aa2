"""The tables and the picture of the study, from its results."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from studies.sweep import table

USUAL, OURS = "global 1", "stabilize"
MULTIPLES = np.array([0.3, 1, 3, 10, 30, 100])  # Of the tuned rate.
TUNED, HIGH = 1, [3, 5]  # Places in that sweep.
STYLES = {
    USUAL: {"label": "global limit of 1", "color": "#D55E00"},
    "no loss": {"label": "stabilize without the loss", "color": "0.45", "linestyle": "--"},
    OURS: {"label": "stabilize", "color": "#0072B2", "linewidth": 2.8},
}

Case = tuple[str, str]  # A task and an optimizer.


class Results:
    """A run that ends no better than the untrained model counts as that model."""

    def __init__(self, rows: list[dict], held_out: Sequence[str], pretrained: Sequence[str]):
        self.held_out, self.pretrained = held_out, pretrained
        self.untrained = {(row["task"], row["optimizer"]): row["untrained"] for row in rows}
        self.cases = list(self.untrained)
        self.methods = list(dict.fromkeys(row["method"] for row in rows))
        self.sweeps: dict[tuple[Case, str], dict[float, float]] = collections.defaultdict(dict)
        for row in rows:
            losses = np.fmin(np.array(row["losses"], float), row["untrained"])
            self.sweeps[(row["task"], row["optimizer"]), row["method"]][row["rate"]] = losses.mean()

    def has(self, case: Case, method: str) -> bool:
        return (case, method) in self.sweeps

    def losses(self, case: Case, method: str) -> np.ndarray:
        """The mean of the seeds at each rate. A method with no rate has its one result at each."""
        found = np.array(list(self.sweeps[case, method].values()))
        return found.repeat(len(MULTIPLES)) if len(found) == 1 else found

    def regret(self, case: Case, method: str) -> np.ndarray:
        """0 for a tuned global limit or better, and 1 for no progress."""
        tuned = self.losses(case, USUAL).min()
        return np.maximum((self.losses(case, method) - tuned) / (self.untrained[case] - tuned), 0)

    def sensitivity(self, case: Case, method: str) -> float:
        """Of Wortsman et al. 2023: the mean loss over the rates, less the method's own best."""
        return self.losses(case, method).mean() - self.losses(case, method).min()

    def swept(self, cases: list[Case]) -> list[str]:
        """The methods that have a result at every rate of all these cases."""
        return [
            method
            for method in self.methods
            if all(self.has(x, method) and len(self.losses(x, method)) > 2 for x in cases)
        ]


def tables(results: Results) -> list[str]:
    return [make(results) for make in (_summary, _by_case, _sensitivities)]


def _summary(results: Results) -> str:
    def rows(title: str, cases: list[Case]) -> list[list[str]]:
        found = []
        for method in results.swept(cases) if cases else []:
            regret = np.array([results.regret(case, method) for case in cases])
            tuning = regret[[task in results.pretrained for task, _ in cases]]
            worst = tuning[:, HIGH].max() if len(tuning) else math.nan
            figures = regret[:, TUNED].max(), regret[:, HIGH].mean(), worst, regret.mean()
            found.append([f"{len(cases)} {title}", method, *(f"{x:.3f}" for x in figures)])
        return found

    header = ["Cases", "Method", "Tuned rate, worst", "10 and 100 times, mean"]
    header += ["The same, worst pretrained", "All rates, mean"]
    return table(
        header,
        [
            *rows("in all", results.cases),
            *rows("held out", [x for x in results.cases if x[0] in results.held_out]),
            *rows("with AdamW", [x for x in results.cases if x[1] == "AdamW"]),
        ],
    )


def _by_case(results: Results) -> str:
    methods = results.swept(results.cases)

    def row(case: Case) -> list[str]:
        rate, loss = min(results.sweeps[case, USUAL].items(), key=lambda pair: pair[1])
        regrets = (results.regret(case, method)[[TUNED, *HIGH]] for method in methods)
        return [
            f"{case[0]}{' (held out)' * (case[0] in results.held_out)}",
            f"{case[1]} {rate:g}",
            f"{results.untrained[case]:.2f} to {loss:.2f}",
            *(", ".join(f"{x:.2f}" for x in each) for each in regrets),
        ]

    return table(["Task", "Tuned rate", "Its loss", *methods], map(row, results.cases))


def _sensitivities(results: Results) -> str:
    cases = [case for case in results.cases if case[1] == "AdamW"]
    methods = [method for method in results.swept(cases) if method != "prodigy"]
    rows = ([x[0], *(f"{results.sensitivity(x, m):.3f}" for m in methods)] for x in cases)
    return table(["Sensitivity", *methods], rows)


def picture(results: Results) -> Figure:
    """The pretrained models come first. A line on a panel's ceiling has learned nothing."""
    cases = sorted(results.cases, key=lambda case: case[0] not in results.pretrained)
    rows = math.ceil(len(cases) / 6)
    figure = Figure(figsize=(12.5, 1.9 * rows + 0.9), layout="constrained")
    for index, case in enumerate(cases):
        axes = figure.add_subplot(rows, 6, index + 1)
        for method, style in STYLES.items():
            if results.has(case, method):
                axes.plot(MULTIPLES, results.losses(case, method), **style)
        axes.set(xscale="log", xticks=[1, 10, 100], xticklabels=["1", "10", "100"])
        bold = "bold" if case[0] in results.pretrained else "normal"
        axes.set_title(", ".join(case), fontsize=10, fontweight=bold)
        axes.minorticks_off()
    figure.supxlabel("learning rate, as a multiple of the tuned one (pretrained models in bold)")
    figure.supylabel("held-out loss")
    figure.legend(handles=axes.lines, loc="outside upper center", ncols=3, frameon=False)
    return figure
