"""A loss that is well above its best."""

from collections.abc import Iterator

import numpy as np

from optaxclip._report.findings.note import ENOUGH, GO_BACK, Harm, Note, number
from optaxclip._report.findings.run import Journal, Run, rolling

_CALLS = 32  # Over which the loss is smoothed.
# A rise counts above all of these: times one call's noise, a share of the best loss, and a share
# of what the run gained after the first twentieth of its way there.
_NOISE, _SIZE, _GAIN = 1.5, 0.1, 0.25


def risen(run: Run) -> Iterator[Note]:
    if not (journal := run.journal) or len(journal.losses) < _CALLS:
        return
    calls, values, counts = journal.track("loss")
    length = max(_CALLS // journal.width, 3)
    if len(values) <= length:
        return
    has_ended = calls[-1] + journal.width + ENOUGH <= run.calls  # In NaNs, soon after a rise?
    levels = rolling(np.median, values, length)
    latest = journal.losses[: 5 if has_ended else _CALLS]
    at, now = int(levels.argmin()), min(latest.mean(), np.median(latest))
    best, near = levels[at], slice(max(at - _CALLS, 0), at + length)
    wobble = np.median(abs(np.diff(values[near])))  # About a bin's standard deviation.
    noise, gain = wobble * np.median(counts[near]) ** 0.5, levels[at // 20] - best
    rise = now - best
    vanished = abs(now) < _SIZE * -best  # As a policy gradient's does, once the policy is sure.
    if vanished or not rise > max(_NOISE * noise, _SIZE * abs(best), _GAIN * gain):
        return
    (calm,) = np.nonzero(values <= best + max(3 * wobble, min(rise, gain) / 10))
    call = int(calls[calm[-1]])
    evidence = [
        f"Since about call {call}, the loss has risen from {number(best)} to {number(now)}."
    ]
    evidence += _beside(journal, call)
    advice = [
        "See what changed there, in the data or the learning rate. If nothing did, lower the rate.",
        GO_BACK,
    ]
    yield Note("loss", Harm.LOST, evidence, advice, call)


def ran_away(journal: Journal) -> bool:
    """Whether the last finite losses rose three times, each by over twice as much, and far."""
    if len(losses := journal.losses[:4][::-1]) < 4:
        return False
    a, b, c = np.diff(losses)
    return bool(0 < 4 * a < 2 * b < c and c > _SIZE * abs(losses[0]))


def _beside(journal: Journal, call: int) -> list[str]:
    """How the norms have changed since, which tells wrong steps from wrong data."""
    changes = []
    for track, name in (("gradient", "gradient"), ("step", "update"), ("weights", "weights")):
        calls, values, _ = journal.track(track)
        if len(before := values[calls <= call][-5:]) and len(after := values[calls > call]):
            changes.append(f"{number(np.median(after) / np.median(before), 2)} for the {name}")
    return [f"The norms changed by factors of {', '.join(changes)}."] if changes else []
