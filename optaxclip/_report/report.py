"""A page that says what was stopped, when, and in which layer."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from optaxclip._report.findings import Finding, Part, blind_spot, find, slowed_share
from optaxclip._report.readings import read, revive
from optaxclip._tree.paths import abridge

_MOST_FINDINGS = 6  # On the page.
_NOTHING = "This state holds no clipper, guard or monitor that keeps figures."

Run = tuple[int, ...]  # Its index on the leading axes that `vmap` or `pmap` gave the state.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report` found. It prints as a page of plain text, whose wording may change.

    Attributes:
        findings: What is wrong, the gravest first, each with its evidence and what to try. A
            healthy run has none.
        suspects: The groups at fault, the likeliest first.
    """

    findings: tuple[str, ...]
    suspects: tuple[str, ...]
    _page: str
    _events: frozenset[Any]

    def __repr__(self) -> str:
        return self._page


def report(opt_state: Any) -> Report:
    """Says what went wrong in a run, from its optimizer state alone. Call it outside `jit`.

    It finds NaNs, spikes, skipped steps, dead groups, and limits that nearly always bind. To name
    the layer and the call it needs a `monitor`, as `stabilize` has. Calls count from 0.

    Args:
        opt_state: Any tree that holds the state, live or restored. Under `vmap`, each finding
            names its run.

    Examples:
        >>> params = {"a": jnp.ones(2), "b": jnp.ones(2)}
        >>> tx = oc.stabilize(optax.adam(1e-3))
        >>> state = tx.init(params)
        >>> for bad in (1.0, 1.0, jnp.nan, 1.0):
        ...     updates, state = tx.update(params | {"b": jnp.full(2, bad)}, state, params)
        >>> print(oc.report(state).findings[0].splitlines()[0])
        At call 2, the gradient had its first NaN or Inf in b.
    """
    runs = _runs(revive(opt_state))
    # Runs that agree, as the replicas under pmap do, share a finding.
    shared: dict[str, tuple[Finding, list[Run]]] = {}
    for run, parts in runs.items():
        for finding in find(parts):
            shared.setdefault("\n".join(finding.lines), (finding, []))[1].append(run)
    ranked = sorted(shared.items(), key=lambda item: item[1][0].rank)
    findings = tuple(_whose(own, len(runs)) + text for text, (_, own) in ranked)
    events = frozenset((run, finding.event) for _, (finding, own) in ranked for run in own)
    sure_first = sorted((finding for _, (finding, _) in ranked), key=lambda x: x.vague)
    suspects = tuple(dict.fromkeys(x for finding in sure_first for x in finding.suspects if x))

    blocks = [_counts(list(runs.values())), *findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        blocks.append(f"{len(findings) - _MOST_FINDINGS} more are in `findings`.")
    if suspects:
        blocks.append(f"Suspects: {abridge(suspects, 3)}")
    if not findings:
        blocks.append("No findings.")
    if unknown := next(filter(None, map(blind_spot, runs.values())), None):
        blocks.append(unknown)
    return Report(findings, suspects, "\n\n".join(blocks), events)


def _runs(opt_state: Any) -> dict[Run, list[Part]]:
    readings = [reading for reading in read(opt_state) if reading.groups]
    figures = [reading.fields | reading.details for reading in readings]
    if not all(isinstance(x, np.ndarray) for x in jax.tree.leaves(figures)):
        raise TypeError(
            "`opt_state` is traced, or partly on other hosts. Call report outside jit, on a state "
            "that this host holds whole, or wrap the optimizer in oc.with_logging."
        )
    lead = np.broadcast_shapes(*(x.shape[:-1] for x in jax.tree.leaves(figures)))
    figures = jax.tree.map(lambda x: np.broadcast_to(x, lead + x.shape[-1:]), figures)
    return {
        run: [
            Part(reading, {key: x[run] for key, x in own.items()})
            for reading, own in zip(readings, figures, strict=True)
        ]
        for run in np.ndindex(lead)
    }


def _whose(runs: list[Run], total: int) -> str:
    if runs == [()]:
        return ""
    if len(runs) == total > 1:
        return "All runs: "
    names = [str(run[0] if len(run) == 1 else run) for run in runs]
    return f"Run{'s' * (len(runs) > 1)} {abridge(names)}: "


def _counts(runs: list[list[Part]]) -> str:
    """One line. With several runs, each figure is their range."""

    def span(values: list[Any], style: str = ",") -> str:
        return " to ".join(dict.fromkeys(f"{x:{style}}" for x in (min(values), max(values))))

    said = []
    alike = list(zip(*runs, strict=True))
    guarded = any(parts[0].role == "guard" for parts in alike)
    for parts in alike:
        role, name = parts[0].role, parts[0].name
        if role == "guard":
            keys = ("calls", "steps", "skipped_steps")
            calls, steps, skipped = (span([x[key][0] for x in parts]) for key in keys)
            said.append(f"{calls} calls, {steps} steps, {skipped} skipped")
        elif role == "clipper":
            share = span([x["clip_rate"].mean() for x in parts], ".0%")
            steps = span([x["steps"][0] for x in parts])
            said.append(f"`{name}` cut {share} of {'' if guarded else f'{steps} '}steps")
        elif role == "brake":
            said.append(f"`{name}` slowed {span([slowed_share(x) for x in parts], '.0%')} of steps")
        elif role == "rewind":
            said.append(f"rewinds: {span([x['count'][0] for x in parts])}")
        elif not guarded:
            said.append(f"{span([x['calls'][0] for x in parts])} calls")
    return f"{len(runs)} runs: " * (len(runs) > 1) + "; ".join(said) + "." if said else _NOTHING
