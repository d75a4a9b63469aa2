"""Limits that bind too much: the brake or the cap on the update, or a clip on the gradient."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from optaxclip._methods.signal import FLOOR
from optaxclip._report.findings.note import ENOUGH, Harm, Note, number, within
from optaxclip._report.findings.run import Clipper, Journal, Run

# At a tuned rate too, the brake and the cap hold back the first steps. So a small factor counts
# once the optimizer has asked for as much as this many of the steps that it was allowed.
_SMALL, _LONG = 0.5, 1000
_UNDERSTATED = (
    "But the brake is too tight if `value` is a mean and the gradient is of a sum, or if the loss "
    "is near zero by design, as in RL. Then pass the sum, or brake=False."
)
_CLIPPED = 0.95  # A share of steps. AutoClip is meant to clip 90%.
_FAR = 1.5  # Times the limit. A gradient that stays closer loses little.
_REMOVED = 0.6  # A share of the gradient. With batches of one, a healthy run loses nearly half.
_SOME = 0.4  # A share of steps.
_HARD = 20  # Times the median.
_PULL = 0.1  # Times the median: a high norm, spread over the steps between two.
_PARTS = 8  # Of a run. Half must lose that share of the gradient, and a late one half as much.


def rate(run: Run) -> Iterator[Note]:
    """It names the rate at which the optimizer would ask for the steps that the run took."""
    has_course = run.journal and len(run.journal.track("factor").values)
    seen = _by_course(run, run.journal) if run.journal and has_course else _by_counts(run)
    for evidence, call, steps, factor in seen:
        if 0 < factor < _SMALL and steps >= max(ENOUGH, _LONG * factor):
            advice = [f"The learning rate is too high. Try {number(factor, 1)} times it."]
            advice += [_UNDERSTATED] * any(bool(x.metrics(np)["active"]) for x in run.brakes)
            yield Note("rate", Harm.LASTING, [evidence], advice, call)
            return


_Slowed = tuple[str, int | None, Any, float]  # The evidence, its first call, its steps, the factor.


def _by_course(run: Run, journal: Journal) -> Iterator[_Slowed]:
    """From where the slowed steps most outnumber the others, to the end."""
    calls, factors, counts = journal.track("factor")
    start = int(np.where(factors < _SMALL, counts, -counts)[::-1].cumsum()[::-1].argmax())
    steps, factor, call = counts[start:].sum(), float(np.median(factors[start:])), int(calls[start])
    who = "brake" if any(2 * x.slowed_steps >= steps for x in run.brakes) else "cap"
    when = f"From about call {call}" if call else "From the start"
    left = f"It left {number(factor, 2)} of a usual update."
    yield f"{when}, the {who} set the pace. {left}", call, steps, factor


def _by_counts(run: Run) -> Iterator[_Slowed]:
    """What a state with no journal shows: how many steps were slowed, and the latest factor."""
    seen: Any = [("brake", x.slowed_steps, x.brake_steps, x.last_factor) for x in run.brakes]
    for cap in (x.state for x in run.caps):
        steps = cap.rated_steps(np).max()
        seen.append(("cap", (cap.clip_rate(np).max() * steps).round(), steps, cap.scale(np).min()))
    for who, slowed, steps, latest in seen:
        share = f"On {slowed / max(steps, 1):.0%} of steps, the {who} shortened the update."
        yield f"{share} It left {number(latest, 2)} of the latest.", None, slowed, float(latest)


def limit(run: Run) -> Iterator[Note]:
    """The groups whose limit nearly always binds, the worst first."""
    for c in run.clippers:
        factors = np.nan_to_num(1 / c.state.scale(np), nan=1, posinf=np.inf)
        rates = shares = c.state.clip_rate(np)
        if c.state.limit is None:  # AGC clips biases and gains on every step by design.
            rates = np.minimum(rates, rates.mean())
        binds = (rates >= _CLIPPED) & (factors >= _FAR) & (c.state.rated_steps(np) >= ENOUGH)
        if hit := [c.groups[i] for i in np.argsort(-factors, kind="stable") if binds[i]]:
            share, factor = shares[c.groups.index(hit[0])], number(factors[binds].max())
            evidence = [
                f"On {share:.0%} of steps, `{c.name}` clipped the gradient{within(hit)}.",
                f"At the latest step it was {factor} times the limit.",
            ]
            advice = "So it rescales all steps, not just bad ones. Unless you mean that, raise it."
            yield Note("limit", Harm.LASTING, evidence, [advice], None, hit)


def recurring(run: Run) -> Iterator[Note]:
    """A clip that shortens most steps only rescales. One that shortens some weighs them less."""
    advice = [
        "If those batches are corrupt, the clip is doing its job.",
        "If they are real, as rare labels are, it biases the model. Then loosen it (in "
        "stabilize, with spike_ratio=None), and go on from the same state.",
    ]
    for c in run.clippers:
        share = float(c.state.clip_rate(np).max())
        is_selective = share < _SOME and share * c.state.rated_steps(np).max() >= ENOUGH
        if is_selective and run.journal and (removed := _removed(run.journal)) >= _REMOVED:
            evidence = f"`{c.name}` clipped {share:.1%} of steps, and so keeps removing about "
            evidence += f"{removed:.0%} of the gradient."
            yield Note("recurring", Harm.LASTING, [evidence], advice)
        elif groups := _cut_hard(c):
            evidence = (
                f"`{c.name}` keeps cutting norms of over {_HARD} times the usual{within(groups)}."
            )
            yield Note("recurring", Harm.LASTING, [evidence], advice, None, groups)


def _cut_hard(c: Clipper) -> list[str]:
    """The groups in which half of the latest high norms were far up, come often, and are cut."""
    if not (signal := c.signal_state):
        return []
    highs = signal.high_norms
    size = np.sort(highs.recent)[:, highs.recent.shape[1] // 2]
    pull = size * highs.filled / np.maximum(signal.high_ages.max(1), 1)
    is_cut = (signal.admitted_norm == 0) & (size > _FAR * np.asarray(c.state.limit))
    median = np.median(c.state.rule_state, axis=1)
    return c.where(is_cut & (size > _HARD * median) & (pull > _PULL * median))


def _removed(journal: Journal) -> float:
    """The share of the norms' sum. No one spike counts."""
    if not len((before := journal.track("clip_before")).values):
        return 0.0
    tracks, span = (before, journal.track("clip_after")), (before.calls[0], journal.calls)
    given, left = (np.histogram(x.calls, _PARTS, span, weights=x.values * x.counts) for x in tracks)
    shares = (given[0] - left[0]) / np.where(given[0], given[0], 1)
    return float(min(np.sort(shares)[_PARTS // 2], 2 * shares[-2:].max()))


def decisions(run: Run) -> Iterator[tuple[str, str]]:
    """Where a stage has given way. That is right for a healthy run, so it is no finding."""
    if any(x.has_let_go for x in run.brakes):
        yield (
            "The brake let go, since the loss was not clearly above zero, or has doubled.",
            "If that is not by design, pass typical_loss, with which it holds on.",
        )
    for c in run.clippers:
        if c.signal_state and (groups := c.where((sizes := c.signal_state.admitted_norm) > FLOOR)):
            yield (
                f"`{c.name}` takes recurring norms of about {number(float(sizes.max()), 2)}"
                f"{within(groups)} for a rare signal.",
                "If those batches are corrupt, add skip_ratio=10. If they are real, it clipped "
                "them at first, which a short run may not make up for: spike_ratio=None does not.",
            )
