"""What the gradient's norms show: spikes, a lasting shift, and dead groups."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from optaxclip._report.findings.blame import likeliest_first, source_of_spike
from optaxclip._report.findings.note import (
    ABSURD,
    ENOUGH,
    GO_BACK,
    MOST,
    Harm,
    Note,
    counted,
    number,
    within,
)
from optaxclip._report.findings.run import Journal, Monitor, Run, rolling
from optaxclip._step.journal import EVENTS, SPIKE, Event, spike_bar
from optaxclip._tree.paths import abridge

_ROUNDING = 1e-7  # Of the largest usual norm. A gradient that is zero in theory stays below it.
_JUMP, _GROWN = 10, 1000  # Times the norms before: at once, and by any path.
_STAYED = 20  # Calls.
_LONG = 100  # Calls with a zero gradient, after which a group that once had one is dead.
_LOWER = ["Lower the learning rate.", GO_BACK]


def _bars(m: Monitor) -> np.ndarray:
    """For each group. The high norms that a journal has counted raise it."""
    bars = spike_bar(m.journal.state.high_calls, m.calls, np) if m.journal else SPIKE
    return np.where(_is_real(m), bars, np.inf)


def _is_real(m: Monitor) -> Any:
    return m.state.usual_norm > _ROUNDING * m.state.usual_norm.max()


def _stayed(m: Monitor) -> Any:
    """By group: whether its worst rise has become the usual, and so was no spike."""
    factors = m.state.spike_factor
    then = m.state.spike_norm / np.maximum(factors, 1)
    old = m.calls - m.state.spike_call >= _STAYED
    is_usual = m.state.usual_norm >= then * np.maximum(_JUMP, factors / _JUMP)
    return old & (factors >= _JUMP) & is_usual


def spikes(run: Run) -> Iterator[Note]:
    """The largest first. One must also stand out for most of the groups that it hit."""
    for m in run.monitors:
        bars, told = _bars(m), list[int]()
        found = _rises(m, bars)
        for call in sorted(found, key=lambda call: -found[call].max()):
            stands_out = found[call].max() >= np.median(bars[found[call] >= SPIKE])
            if stands_out and call + 1 not in told and call - 1 not in told:
                yield _spike(run, m, call, found[call], np.isfinite(bars))
                if len(told := [*told, call]) == MOST:
                    break


def _rises(m: Monitor, bars: np.ndarray) -> dict[int, np.ndarray]:
    """By call, each group's factor. Of all but a group's worst, only the size is known."""
    factors, calls = m.state.spike_factor, m.state.spike_call
    real, stayed = np.isfinite(bars), _stayed(m)
    order = np.argsort(-factors, kind="stable")
    worst = list(dict.fromkeys(calls[order][((factors >= bars) & ~stayed)[order]].tolist()))
    found = {call: (calls == call) * factors * real for call in worst[:EVENTS]}
    for event in m.journal.of(Event.SPIKE) if m.journal else ():
        hit = event.hit & real
        is_known = any(event.call <= call < event.call + event.length for call in worst)
        if hit.any() and not (is_known or (hit & stayed & (event.call < calls + _LONG)).any()):
            found[event.call] = event.size * hit
    return found


def _spike(run: Run, m: Monitor, call: int, factors: np.ndarray, real: np.ndarray) -> Note:
    hit, has_source = source_of_spike(list(m.groups), factors, real & (m.state.usual_calls > 0))
    if has_source:
        factor = number(factors[m.groups.index(hit[0])])
        evidence = [
            f"At call {call}, the gradient spiked{within(hit[:1])}: its norm was {factor} times "
            "the usual."
        ]
        if len(hit) > 1:
            evidence.append(f"It was also in {abridge(hit[1:], 2)}, as a spike spreads backward.")
    else:
        hit, factor = [], number(np.median(factors[factors > 0]))
        evidence = [
            f"At call {call}, the gradient spiked in all layers, to {factor} times the usual."
        ]
    advice = ["Inspect that batch."]
    if not (run.clippers or any(guard.refused for guard in run.guards)):
        advice.append(
            "Unless something else clips, wrap the optimizer in oc.stabilize, and take its state "
            "along with oc.upgrade_state."
        )
    return Note("spike", Harm.PASSED, evidence, advice, call, hit)


def rose_before(run: Run, m: Monitor, call: int) -> bool:
    """Whether a spike came just before that call or wrecked the run, or the norms have grown."""
    lead = call - m.state.spike_call
    spiked = (m.state.spike_factor >= SPIKE) & (lead > 0) & (lead <= ENOUGH)
    return bool(spiked.any()) or any(x < call for x in wrecks(run)) or _has_grown(m)


def wrecks(run: Run) -> Iterator[int]:
    """The calls of absurd spikes that nothing held back. The weights may fail only much later."""
    for m in () if run.guards or run.clippers else run.monitors:
        is_vast = (m.state.spike_norm > ABSURD) & (m.state.spike_factor > ABSURD)
        yield from m.state.spike_call[is_vast].tolist()


def _has_grown(m: Monitor) -> bool:
    return bool(m.state.usual_norm.max() > _GROWN * m.state.calmest_norm > 0)


def diverged(run: Run) -> Iterator[Note]:
    """A spike that goes on growing; or, where no loss tells, norms that no task would give."""
    if not (journal := run.journal) or not len(norms := journal.norms):
        return
    calls, values, _ = journal.track("gradient")
    spike = next(filter(journal.goes_on, journal.of(Event.SPIKE)), None)
    if spike and spike.length > 2 and norms[0] > _JUMP * (then := norms[: spike.length][-1]):
        call = spike.call
    elif not len(journal.losses) and _is_absurd(np.median(norms[:3]), then := values[:3].max()):
        call = int(calls[values <= then][-1])
    else:
        return
    course = f"from {number(then)} to {number(norms[0])}"
    evidence = f"Since call {call}, the gradient's norm has run {course}."
    yield Note("shift", Harm.DAMAGE, [evidence], _LOWER, call)


def _is_absurd(norm: Any, earlier: Any) -> bool:
    """A gradient that was tiny may only have woken up, as at a first reward."""
    return bool(norm > ABSURD * max(earlier, 1))


def shifts(run: Run) -> Iterator[Note]:
    for m in run.monitors:
        if not (rise := _shift_in_course(m.journal) if m.journal else _shift_in_groups(m)):
            continue
        call, before, now = rise
        groups = [m.groups[m.state.usual_norm.argmax()]]
        if call is not None:
            rose = (m.state.spike_factor >= _JUMP) & (abs(m.state.spike_call - call) <= _STAYED)
            calm = m.where(_is_real(m) & (m.state.spike_factor < _JUMP))
            groups = likeliest_first(m.where(rose), calm) if calm else []
        when = "has grown" if call is None else f"rose at about call {call}, and has stayed"
        evidence = f"The usual norm{within(groups)} {when}: from {number(before)} to {number(now)}."
        advice = "See what changed there: the data, the weight of a loss, or a loss scale."
        if call is None:
            advice = "If the loss has risen too, lower the learning rate."
        if not m.journal and call is None and _is_absurd(now, before):
            yield Note("shift", Harm.DAMAGE, [evidence], _LOWER, None, groups)
        else:
            yield Note("shift", Harm.LASTING, [evidence], [advice], call, groups)


_Rise = tuple[int | None, Any, Any] | None  # The call of a jump, and the norms then and now.


def _shift_in_groups(m: Monitor) -> _Rise:
    """What a monitor shows by itself. Norms that start near zero may settle far higher at first."""
    state, top = m.state, m.state.usual_norm.argmax()
    now, call, peak = state.usual_norm[top], int(state.spike_call[top]), state.spike_norm[top]
    if _stayed(m)[top] and now < _JUMP * peak:
        return (call, peak / state.spike_factor[top], now) if call >= _STAYED else None
    return (None, state.calmest_norm, now) if _has_grown(m) else None


def _shift_in_course(journal: Journal) -> _Rise:
    """From a mean, which counts rare high norms, to a median, which does not count a spike.

    Norms that only come back to where they were have not shifted.
    """
    (calls, values, _), length = journal.track("gradient"), max(_STAYED // journal.width, 3)
    if len(values) <= 2 * length:
        return None
    means, medians = (rolling(average, values, length) for average in (np.mean, np.median))
    jumps, now = medians[length:] / means[:-length], np.median(journal.norms[:_STAYED])
    at = int(jumps.argmax())
    before, after = means[at], np.median(values[at + length :])
    is_new = medians[at + length] > medians[: at + 1].max()
    if jumps[at] >= _JUMP and is_new and min(now, after) >= 3 * before:
        (low,) = np.nonzero(values[: at + 2 * length] <= before * jumps[at] ** 0.5)
        return int(calls[low[-1]]), before, medians[at + length]
    calmest = int(means.argmin())
    if now >= max(_GROWN * means[calmest], _JUMP * medians[: calmest + 1].max()):
        return None, means[calmest], now
    return None


def dead(run: Run) -> Iterator[Note]:
    advice = [
        "If it is unused or frozen by design, `exclude` it, and go on with oc.upgrade_state.",
        "If not, it does not learn. Look for dead units or a stray stop_gradient.",
    ]
    for m in run.monitors:
        calls = m.calls
        silent = calls - (m.state.last_nonzero.astype(np.int64) + 1)
        if (is_dead := silent >= max(ENOUGH, min(calls / 2, _LONG))).any():
            hit = likeliest_first(m.where(is_dead), m.where(~is_dead), wholly=True)
            start = int(m.state.last_nonzero[m.groups.index(hit[0])]) + 1
            when = f"since call {start}" if start else f"at all {counted(calls, 'call')}"
            evidence = [f"The gradient has been zero {when}{within(hit)}."]
            yield Note("dead", Harm.LASTING, evidence, advice, start, hit)
