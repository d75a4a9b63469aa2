"""What is wrong with a run, and which groups are to blame."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optaxclip._report.readings import Reading, Role
from optaxclip._tree.paths import abridge

SPIKE = 25  # Times the usual norm.
_GROWN = 1000  # Times the calmest usual norm.
_ENOUGH = 10  # Calls, before a share of them or a run of them means anything.
_LONG = 100  # Calls with a zero gradient, after which a group that once had one is dead.
_CAPPED, _CLIPPED = 0.9, 0.95  # Shares of steps. AutoClip is meant to clip 90%.
_SLOWED = 0.75  # The same, for the brake.
_FAR = 1.5  # Times the limit. A gradient that stays closer loses little.


class Finding(NamedTuple):
    event: tuple[Any, ...]  # What stays the same while the counts in the text go up.
    lines: Sequence[str]
    suspects: Sequence[str] = ()
    vague: bool = False  # Whether the suspects are a mere guess, and go after all others.
    rank: int = 0  # Lower is graver.


class Part:
    """One run's figures of a reading: arrays by group, under the names of its fields."""

    def __init__(self, reading: Reading, figures: dict[str, np.ndarray]):
        self.role, self.name, self.figures = reading.role, reading.name, figures
        self.groups, self.is_cap = reading.groups, reading.is_cap

    def __getitem__(self, field: str) -> np.ndarray:
        return self.figures[field]

    def where(self, mask: np.ndarray) -> list[str]:
        return [self.groups[index] for index in np.flatnonzero(mask)]

    def of(self, group: str, field: str) -> Any:
        return self[field][self.groups.index(group)].item()

    @property
    def sees(self) -> str:
        return "optimizer's update" if self.is_cap else "gradient"


def find(parts: list[Part]) -> list[Finding]:
    """The gravest first, and causes before their effects."""

    def each(role: Role) -> list[Part]:
        return [part for part in parts if part.role == role]

    monitors, clippers = each("monitor"), each("clipper")
    spoiled = max((int(monitor["spoiled"][0]) for monitor in monitors), default=0)
    explained = None if blind_spot(parts) else spoiled
    # Skips that have findings of their own.
    told = sum(int(clipper["nonfinite_steps"].max()) for clipper in clippers if clipper.is_cap)
    told += sum(int(rewind["count"][0]) for rewind in each("rewind"))
    checks = [
        map(_nonfinite, monitors),
        (_met_nonfinite(clipper) for clipper in clippers if clipper.is_cap or not spoiled),
        (_skips(guard, explained, told) for guard in each("guard")),
        map(_went_back, each("rewind")),
        map(_braking, each("brake")),
        (_binding(clipper) for clipper in clippers if clipper.is_cap),
        map(_spike, monitors),
        map(_growth, monitors),
        map(_dead, monitors),
        (_binding(clipper) for clipper in clippers if not clipper.is_cap),
    ]
    return [x._replace(rank=rank) for rank, check in enumerate(checks) for x in check if x]


def blind_spot(parts: list[Part]) -> str | None:
    """What this state cannot tell, and how to find out."""
    watched, guarded = (
        max((int(part["calls"][0]) for part in parts if part.role == role), default=-1)
        for role in ("monitor", "guard")
    )
    if watched < 0:
        return (
            "Without a monitor, this state cannot tell in which layer or at which call a fault "
            "began.\nUse oc.stabilize, pass monitor=True to with_clipping, or put oc.monitor() "
            "first in the chain."
        )
    if watched < guarded:
        return (
            f"The monitor saw only {watched:,} of {guarded:,} calls, and numbers only those.\n"
            "It joined late, or it sits behind the guard and should go in front."
        )
    return None


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def _in(groups: Sequence[str]) -> str:
    return f" in {abridge(groups, 3)}" if any(groups) else ""


def _spread(hit: list[str], sound: list[str], fault: str) -> list[str]:
    """What the number of groups that were hit says about the cause."""
    if len(hit) == 1:
        return []
    if not sound:
        return [f"It was in all {len(hit)} live groups, so it may belong to no one layer."]
    return [
        f"It was also in {abridge(hit[1:], 2)}.",
        f"{fault} spreads to earlier layers, so start with the last of them in the forward pass.",
    ]


def _nonfinite(m: Part) -> Finding | None:
    first = m["first_nonfinite"]
    if not (ever := first >= 0).any():
        return None
    call, calls = int(first[ever].min()), int(m["calls"][0])
    sound = m.where((first != call) & (m["last_nonzero"] >= 0))
    hit = likeliest_first(m.where(first == call), sound)
    later = sorted(m.where(first > call), key=lambda group: m.of(group, "first_nonfinite"))
    vague = len(hit) > 1 and not sound
    lines = [
        f"At call {call}, the gradient had its first NaN or Inf{'' if vague else _in(hit[:1])}.",
        *_spread(hit, sound, "A NaN"),
    ]
    if later:
        lines.append(f"From call {m.of(later[0], 'first_nonfinite')}, one came{_in(later)}.")
    still = "" if np.isfinite(m["latest_norm"]).all() else ", the latest among them"
    lines.append(f"In all, a NaN or Inf came in {m['spoiled'][0]:,} of {calls:,} calls{still}.")
    lead = call - m["spike_call"][m["spike_factor"] >= SPIKE]
    if still and (((lead > 0) & (lead <= _ENOUGH)).any() or _growth(m)):
        lines.append("The norms rose before it, so the run diverged. Lower the learning rate.")
    else:
        lines.append("Look for a log, root, division or exp, or replay it under jax_debug_nans.")
    return Finding((m.name, "nonfinite", call), lines, hit + later, vague)


def _met_nonfinite(c: Part) -> Finding | None:
    counts = c["nonfinite_steps"]
    if not counts.any():
        return None
    most = int(counts.max())
    hit = likeliest_first(c.where(counts == most), c.where(counts < most))
    hit += c.where((counts > 0) & (counts < most))
    advice = "Unless nonfinite='zero' stopped it, it reached the weights: use oc.stabilize."
    if c.is_cap:
        advice = "Check the learning rate's schedule. If the count rises, go back to a checkpoint."
    evidence = (
        f"On {most:,} of {c['steps'][0]:,} steps, `{c.name}` met a NaN or Inf in the {c.sees}"
    )
    return Finding((c.name, "nonfinite"), [f"{evidence}{_in(hit)}.", advice], hit)


def _skips(g: Part, explained: int | None, told: int) -> Finding | None:
    calls, dropped, skipped, steps, streak = (
        int(g[key][0]) for key in ("calls", "dropped", "skipped_steps", "steps", "consecutive")
    )
    refused = skipped - dropped
    most = 2 * dropped > calls or refused > steps
    stuck = streak >= _ENOUGH
    if not (most or stuck or skipped > (explained or 0) + told):
        return None
    counts = []
    if refused:
        counts.append(f"{refused:,} of {refused + steps:,} steps")
    if dropped:
        counts.append(f"{dropped:,} of {calls:,} micro-batches")
    lines = [f"The guard `{g.name}` skipped {' and '.join(counts)}."]
    if most or stuck:
        row = f"The last {streak:,} were skipped in a row" if stuck else "That is most of them"
        lines.append(f"{row}, so the run is not training as it should.")
    if g["skipped"][0]:
        norm = g["norm"][0]
        size = f"had a norm of {number(norm)}" if np.isfinite(norm) else "held a NaN or Inf"
        lines.append(f"The latest gradient {size}.")
    causes = "its limits (skip_above), the loss, the loss scale, the update and skip="
    if explained is None:
        lines.append(f"Look for a NaN gradient, and check {causes}.")
    elif skipped > explained:
        lines.append(f"{skipped - explained:,} had a finite gradient: check {causes}.")
    else:
        lines.append("All had a gradient that was not finite. In float16, lower the loss scale.")
    return Finding((g.name, "skips", most, stuck), lines)


def _went_back(r: Part) -> Finding | None:
    count, stuck, left, resumed = (
        int(r[key][0]) for key in ("count", "stuck", "left_call", "resumed_call")
    )
    if not (count or stuck):
        return None
    lines = ["The run has not gone back, since no call was good enough to keep."]
    if count:
        times = "once," if count == 1 else f"{count:,} times, last"
        lines = [f"The run went back {times} from call {left} to the weights of call {resumed}."]
    if stuck:
        lines.append("It is stuck, and going back cannot help. Check the data and the weights.")
    elif (pace := r["pace"][0]) < 1:
        lines.append(f"Its pace is {number(pace)}. Scale the learning rate by that, or lower.")
    return Finding((r.name, "rewind", count, stuck), lines)


def _spike(m: Part) -> Finding | None:
    factors, calls = m["spike_factor"], m["spike_call"]
    if factors.max() < SPIKE:
        return None
    call, order = int(calls[factors.argmax()]), np.argsort(-factors, kind="stable")
    spiked = [m.groups[index] for index in order if factors[index] >= SPIKE]
    hit, sound = source_of_spike(m.groups, (calls == call) * factors, m["usual_calls"] > 0)
    norm, factor = (number(m.of(hit[0], key)) for key in ("spike_norm", "spike_factor"))
    lines = [
        f"At call {call}, the gradient spiked{_in(hit[:1])}: its norm of {norm} was {factor} "
        "times the usual.",
        *_spread(hit, sound, "A spike"),
    ]
    if others := sorted({int(x) for x in calls[factors >= SPIKE]} - {call}):
        lines.append(f"Other groups spiked at call {abridge(list(map(str, others)), 4)}.")
    lines.append("Inspect that batch. If spikes recur, lower the learning rate or set skip_ratio.")
    return Finding((m.name, "spike", call), lines, hit + spiked)


def _growth(m: Part) -> Finding | None:
    """A rise that is too slow to be a spike."""
    group, calmest = m.groups[m["usual_norm"].argmax()], m["calmest"].item()
    usual = m.of(group, "usual_norm")
    if not usual > _GROWN * calmest > 0:
        return None
    lines = [
        f"The usual norm has grown to {number(usual)}{_in([group])}.",
        f"At the run's calmest, no group's was above {number(calmest)}.",
        "The run is diverging. Lower the learning rate, or use oc.stabilize.",
    ]
    return Finding((m.name, "growth"), lines, [group])


def _dead(m: Part) -> Finding | None:
    calls = int(m["calls"][0])
    since = m["last_nonzero"].astype(np.int64) + 1
    dead = calls - since >= max(_ENOUGH, min(calls / 2, _LONG))
    if not dead.any():
        return None
    hit = likeliest_first(m.where(dead), m.where(~dead), wholly=True)
    start = m.of(hit[0], "last_nonzero") + 1
    when = f"since call {start}" if start else f"at all {calls:,} calls"
    lines = [
        f"The gradient has been zero {when}{_in(hit)}.",
        "Look for dead units, a stop_gradient or an unused layer. If it is frozen, `exclude` it.",
    ]
    return Finding((m.name, "dead", hit[0]), lines, hit)


def _binding(c: Part) -> Finding | None:
    """The groups whose limit nearly always binds, the worst first."""
    with np.errstate(all="ignore"):
        factors = np.nan_to_num(1 / c["scale"], nan=1, posinf=np.inf)
    rates = c["clip_rate"]
    if "limit" not in c.figures:  # AGC clips biases and gains on every step by design.
        rates = np.minimum(rates, rates.mean())
    binds = rates >= _CAPPED if c.is_cap else (rates >= _CLIPPED) & (factors >= _FAR)
    binds &= c["rated_steps"] >= _ENOUGH
    hit = [c.groups[index] for index in np.argsort(-factors, kind="stable") if binds[index]]
    if not hit:
        return None
    lines = [f"On {c.of(hit[0], 'clip_rate'):.0%} of steps, `{c.name}` cut the {c.sees}{_in(hit)}."]
    if (factor := factors[binds].max()) > 1:
        lines.append(f"At the latest step it was {number(factor)} times the limit.")
    if c.is_cap:
        lines.append("The learning rate is too high, and the cap sets the pace in its place.")
        lines.append("Lower the rate, or tune the cap (max_change) instead.")
    else:
        lines.append("So it rescales all steps, not just bad ones. Raise it, or use oc.stabilize.")
    return Finding((c.name, "binds"), lines, hit)


def slowed_share(brake: Part) -> float:
    return float(brake["slowed_steps"][0] / max(brake["steps"][0], 1))


def _braking(b: Part) -> Finding | None:
    """At a tuned rate, the brake can bind for a while. The rate's decay frees the last steps."""
    if b["steps"][0] < _ENOUGH or slowed_share(b) < _SLOWED:
        return None
    lines = [
        f"On {slowed_share(b):.0%} of steps, `{b.name}` shortened the optimizer's update.",
        f"At the latest step its factor was {number(b['factor'][0])}.",
        "The learning rate is too high, or the loss is too near zero to go by (typical_loss).",
    ]
    return Finding((b.name, "binds"), lines)


_Layer = tuple[str, int]  # What stands before a number in a name, and the number.


def _layers(name: str) -> list[_Layer]:
    return [(name[: number.start()], int(number[0])) for number in re.finditer("[0-9]+", name)]


def likeliest_first(
    affected: Sequence[str], sound: Iterable[str], *, wholly: bool = False
) -> list[str]:
    """Sorts `affected`. Where no sound layer tells, higher numbers come first and no number last.

    With `wholly`, a layer counts as sound if any of its groups is, and otherwise only if all are.
    """
    clear = {layer for name in sound for layer in _layers(name)}
    if not wholly:
        clear -= {layer for name in affected for layer in _layers(name)}
    numbers: dict[str, list[int]] = {}
    for family, number in clear:
        numbers.setdefault(family, []).append(number)

    def distance(family: str, number: int) -> float:
        nearest = min((abs(number - x) for x in numbers.get(family, ())), default=math.inf)
        return nearest or 1.5  # A layer that is partly sound comes after its neighbours.

    def rank(name: str) -> list[tuple[float, int]]:
        return [(distance(*layer), -layer[1]) for layer in _layers(name)] + [(math.inf, 1)]

    return sorted(affected, key=rank)


def source_of_spike(
    groups: list[str], factors: np.ndarray, alive: np.ndarray
) -> tuple[list[str], list[str]]:
    """The groups that spiked at one call, the likeliest source first; and those that did not."""
    order = np.argsort(-factors, kind="stable")
    alike = factors >= factors.max() / 4
    rose = alike | (factors >= SPIKE)
    worst, lesser = ([groups[i] for i in order if mask[i]] for mask in (alike, rose & ~alike))
    sound = [groups[index] for index in np.flatnonzero(~rose & alive)]
    return (likeliest_first(worst, sound) if sound else worst) + lesser, sound
