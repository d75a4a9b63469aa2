"""A loss that is well above its best. That may be by design, unless it has run away."""

from collections.abc import Iterator

import numpy as np

from optaxclip._report.findings.note import ABSURD, GO_BACK, Harm, Note, number
from optaxclip._report.findings.run import Journal, Run, rolling

_CALLS = 32  # Over which the loss is smoothed.
# A rise counts above all of these: times one call's noise, a share of the best loss, and a share
# of what the run gained after the first twentieth of its way there.
_NOISE, _SIZE, _GAIN = 1.5, 0.1, 0.25
_ROUNDING = 1e-6  # Of a float32 sum whose terms are near 1.
_FURTHER = 10  # Times the rise with which it passed its start.
_MEANING = [
    "That is expected if the task or the loss changed there, or if it need not fall, as in RL.",
    "If not, the data or the learning rate went wrong there, and the weights were better before.",
]


def risen(run: Run) -> Iterator[Note]:
    if not (journal := run.journal) or len(journal.losses) < _CALLS:
        return
    calls, values, counts = journal.track("loss")
    length = max(_CALLS // journal.width, 3)
    if len(values) <= length:
        return
    levels = rolling(np.median, values, length)
    latest = journal.losses[: _CALLS if run.failing_since is None else 5]  # NaNs cut a rise short.
    at, now = int(levels.argmin()), min(latest.mean(), np.median(latest))
    best, near = levels[at], slice(max(at - _CALLS, 0), at + length)
    wobble = np.median(abs(np.diff(values[near])))  # About a bin's standard deviation.
    noise, gain = wobble * np.median(counts[near]) ** 0.5, levels[at // 20] - best
    rise = now - best
    # A policy gradient's loss vanishes once the policy is sure, or is rounding all along.
    is_zero = abs(now) < max(_SIZE * -best, _ROUNDING)
    if is_zero or not rise > max(_NOISE * noise, _SIZE * abs(best), _GAIN * gain):
        return
    (calm,) = np.nonzero(values <= best + max(3 * wobble, min(rise, gain) / 10))
    call = int(calls[calm[-1]])
    evidence = [
        f"Since about call {call}, the loss has risen from {number(best)} to {number(now)}.",
        *_beside(journal, call),
    ]
    fall = levels[0] - best
    start, is_late = max(fall, abs(levels[0])), fall > noise and call >= run.calls / 10
    if _ran_away(values[calm[-1] :] - best, rise, start, is_late):
        advice = "It has run away. Check the learning rate there, and if it is as meant, lower it."
        yield Note("loss", Harm.DAMAGE, evidence, [advice, GO_BACK], call)
    else:
        yield Note("loss", Harm.LASTING, evidence, _MEANING, call)


def _ran_away(course: np.ndarray, rise: float, start: float, is_late: bool) -> bool:
    """A new task makes the loss jump, and a critic's climbs from the first. Neither is damage.

    All three figures are heights above the best loss.
    """
    passing = course[course > start][:2].max(initial=start)  # One bin may hold half of a jump.
    return start > _ROUNDING and (rise > ABSURD * start or (is_late and rise > _FURTHER * passing))


def rose_fast(journal: Journal) -> bool:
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
