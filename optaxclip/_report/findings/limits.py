"""Limits that bind too much: the brake or the cap on the update, or a clip on the gradient."""

from collections.abc import Iterator

import numpy as np

from optaxclip._report.findings.run import ENOUGH, Harm, Journal, Note, Part, Run, number, within

# At a tuned rate too, the brake and the cap hold back the first steps. So a factor on the update
# counts if it is tiny, or if it is small for long.
_TINY, _SMALL, _LONG = 0.1, 0.5, 200
_MOSTLY = {"brake": 0.75, "cap": 0.9}  # Shares of steps, where there is no journal to go by.
_SLACK = 3  # The brake allows steps about this many times as long as a good rate's.
_CLIPPED = 0.95  # A share of steps. AutoClip is meant to clip 90%.
_FAR = 1.5  # Times the limit. A gradient that stays closer loses little.
_REMOVED = 0.6  # A share of the gradient. With batches of one, a healthy run loses nearly half.
_SOME = 0.4  # A share of steps.
_PARTS = 8  # Of a run. Half must lose that share of the gradient, and a late one half as much.


def rate(run: Run) -> Iterator[Note]:
    if run.journal and len(run.journal.track("factor").values):
        found = [_by_course(run, run.journal)]
    else:
        found = [_of_brake(run, x) for x in run.each("brake")] + [_of_cap(run, x) for x in run.caps]
    yield from [note for note in found if note][:1]


def _too_high(run: Run, evidence: list[str], call: int | None, factor: float, still: bool) -> Note:
    advice = f"The learning rate {'is' if still else 'was'} too high."
    if 0 < factor < 1:
        better = number(factor / (_SLACK if run.each("brake") else 1), 1)
        advice += f" Try {better} times {'it' if still else 'that rate'}."
    else:
        advice += " Without a journal, this state cannot tell by how much."
    return Note("rate", Harm.LASTING, evidence, [advice], call)


def _by_course(run: Run, journal: Journal) -> Note | None:
    """Of the stretch in which the slowed steps most outnumber the others."""
    calls, factors, counts = journal.track("factor")
    lead = np.r_[0, np.cumsum(np.where(factors < _SMALL, counts, -counts))]
    end = int((lead - np.minimum.accumulate(lead)).argmax())
    start = end - int(lead[end::-1].argmin())
    if (steps := counts[start:end].sum()) < ENOUGH:
        return None
    factor, still = float(np.median(factors[start:end])), end == len(factors)
    is_most, is_late = 2 * steps >= counts.sum(), counts[:start].sum() > counts.sum() / 10
    if not ((factor < _TINY and (still or is_late)) or (steps >= _LONG and (is_most or still))):
        return None
    braked = any(2 * x.count("slowed_steps") >= steps for x in run.each("brake"))
    who, call = "brake" if braked else "cap", int(calls[start])
    when = f"From about call {call}" if call else "From the start"
    when += "" if still else f" to call {calls[end]}"
    evidence = f"{when}, the {who} set the pace. It left {number(factor, 2)} of a usual update."
    return _too_high(run, [evidence], call, factor, still)


def _of_brake(run: Run, b: Part) -> Note | None:
    steps = b.count("steps")
    return _by_counts(run, "brake", b.count("slowed_steps"), steps, steps, b["factor"][0])


def _of_cap(run: Run, c: Part) -> Note | None:
    """`optax.MultiSteps` hands it zeros between its steps."""
    worst = int(np.lexsort((c["scale"], -c["clip_rate"].round(2)))[0])
    seen = int(c["rated_steps"][worst])
    steps = min([seen, *(x.count("steps") for x in run.each("accumulator"))])
    cut = min(round(c["clip_rate"][worst] * seen), steps)
    latest = c["scale"][worst] if c["norm_before"][worst] or steps == seen else 0
    note = _by_counts(run, "cap", cut, steps, seen, latest)
    return note and note._replace(groups=[c.groups[worst]])


def _by_counts(run: Run, who: str, cut: int, steps: int, seen: int, latest: float) -> Note | None:
    """`latest` is the factor on the latest update, or zero if that is not known."""
    least = ENOUGH if latest < _TINY else _LONG if latest < _SMALL else 2 * _LONG
    if cut < least or not (0 < latest < _TINY or cut >= _MOSTLY[who] * steps):
        return None
    evidence = [f"On {cut / steps:.0%} of steps, the {who} shortened the optimizer's update."]
    call = None
    if 0 < latest < 1:
        evidence.append(f"The latest was {number(1 / latest)} times too long.")
        idle = max((guard.count("consecutive") for guard in run.guards), default=0)
        call = max(run.calls - idle - round(cut * seen / steps * run.calls_per_step()), 0)
        if call >= ENOUGH:
            evidence.append(f"That began at call {call}, or earlier.")
    return _too_high(run, evidence, call, latest, latest < 1)


def limit(run: Run) -> Iterator[Note]:
    """The groups whose limit nearly always binds, the worst first."""
    for c in run.clippers:
        factors = np.nan_to_num(1 / c["scale"], nan=1, posinf=np.inf)
        rates = c["clip_rate"]
        if "limit" not in c.figures:  # AGC clips biases and gains on every step by design.
            rates = np.minimum(rates, rates.mean())
        binds = (rates >= _CLIPPED) & (factors >= _FAR) & (c["rated_steps"] >= ENOUGH)
        if hit := [c.groups[i] for i in np.argsort(-factors, kind="stable") if binds[i]]:
            share, factor = c.of(hit[0], "clip_rate"), number(factors[binds].max())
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
        "stabilize, with spike_ratio=None), and resume from the same state.",
    ]
    for c in run.clippers:
        share = float(c["clip_rate"].max())
        is_selective = share < _SOME and share * c["rated_steps"].max() >= ENOUGH
        if is_selective and (removed := _removed(run, c)) >= _REMOVED:
            evidence = f"`{c.name}` clipped {share:.1%} of steps, and so keeps removing about "
            yield Note(
                "recurring", Harm.LASTING, [f"{evidence}{removed:.0%} of the gradient."], advice
            )


def _removed(run: Run, c: Part) -> float:
    """The share of the norms' sum, by the journal or the clipper's window. No one spike counts."""
    if run.journal and len((before := run.journal.track("clip_before")).values):
        tracks, span = (before, run.journal.track("clip_after")), (before.calls[0], run.calls)
        given, left = (
            np.histogram(x.calls, _PARTS, span, weights=x.values * x.counts) for x in tracks
        )
        shares = (given[0] - left[0]) / np.where(given[0], given[0], 1)
        return float(min(np.sort(shares)[_PARTS // 2], 2 * shares[-2:].max()))
    if "recent" not in c.figures:
        return 0.0
    norms = c["recent"].reshape(len(c.groups), -1).astype(float)
    excess = np.maximum(norms - c["limit"][:, None], 0)
    spikes = (m["spike_call"][m["spike_factor"].argmax()] for m in run.monitors)
    has_earlier = any(run.calls - call > norms.shape[1] * run.calls_per_step() for call in spikes)
    if not excess.any() or not (has_earlier or np.sum(excess >= excess.max() / 4) > 1):
        return 0.0
    return float(excess.sum() / norms.sum())
