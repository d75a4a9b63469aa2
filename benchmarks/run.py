"""Prints step times, compile times and scratch memory, for whichever device JAX uses by default.

python benchmarks/run.py [--only TEXT] [--rounds N] [--compiles N]

The rows of the manual's main table come from `python -m optaxclip.selfcheck`.
"""

import argparse
import dataclasses
import functools
import os
import platform
import timeit
from collections.abc import Iterator

import jax
import numpy as np
import optax

import optaxclip as oc
import trees
from optaxclip._selfcheck.speed import BRAKE, adamw, row
from optaxclip._selfcheck.timing import ratio
from timing import Result, race


@dataclasses.dataclass
class Case:
    title: str
    shapes: trees.Shapes
    peer: optax.GradientTransformation
    ours: dict[str, optax.GradientTransformation]
    dtype: str = "float32"
    alone: bool = False
    unclipped: optax.GradientTransformation = dataclasses.field(default_factory=adamw)
    calls: int = 1  # A whole window is timed, and the time is divided among its calls.


def cases() -> Iterator[Case]:
    peer = adamw(optax.clip_by_global_norm(1.0))
    norms = {
        "global": adamw(oc.clip_by_global_norm(1.0)),
        "subtree": adamw(oc.clip_by_subtree_norm(1.0, "blocks_*")),
    }
    rules = {
        rule.__name__: adamw(rule())
        for rule in (oc.autoclip, oc.zclip, oc.adagc, oc.clip_by_rolling_std)
    }
    big, resnet = trees.transformer(), trees.resnet()
    yield Case("transformer 35M", big, peer, {"subtree": norms["subtree"]} | rules)
    yield Case("transformer 35M, bfloat16", big, peer, norms, "bfloat16")
    yield Case("transformer 3.5M", trees.transformer(160), peer, norms)
    yield Case("2000 small leaves", trees.small_leaves(2000), peer, {"global": norms["global"]})
    yield Case("ResNet", resnet, peer, norms)
    yield Case("ResNet, bfloat16", resnet, peer, norms, "bfloat16")
    for dtype in ("float32", "bfloat16"):
        ours = {"global": oc.clip_by_global_norm(1.0)}
        yield Case(
            f"clipper alone, {dtype}", big, optax.clip_by_global_norm(1.0), ours, dtype, True
        )
    for title, shapes in (("transformer 35M", big), ("ResNet", resnet)):
        ours = {"unit-wise AGC": adamw(oc.adaptive_grad_clip(0.01))}
        yield Case(f"{title}, Optax's AGC", shapes, adamw(optax.adaptive_grad_clip(0.01)), ours)
    ours = {"value": adamw(oc.clip(0.01))}
    yield Case("transformer 35M, Optax's clip", big, adamw(optax.clip(0.01)), ours)
    yield from guarded_cases()
    yield from many_leaves()
    yield from rewinding_cases()
    for count in (13, 32, 128):
        shapes = trees.listed_flows(count)
        each = optax.partition(
            {name: optax.clip_by_global_norm(1.0) for name in shapes},
            {name: name for name in shapes},
        )
        ours = {"subtree": adamw(oc.clip_by_subtree_norm(1.0, "flows_*"))}
        yield Case(f"{count} listed flows, partition", shapes, adamw(each), ours)
    for count in (10, 100, 1000):
        ours = {"subtree": adamw(oc.clip_by_subtree_norm(1.0, "flows/*", stacked="flows"))}
        yield Case(f"{count} stacked flows", trees.stacked_flows(count), peer, ours)


def guarded_cases() -> Iterator[Case]:
    clip, muon = optax.clip_by_global_norm(1.0), optax.contrib.muon(1e-3)
    for title, shapes, optimizer in (
        ("guarded 35M", trees.transformer(), adamw()),
        ("guarded 3.5M, Muon", trees.transformer(160), muon),
    ):
        inner = optax.chain(clip, optimizer)
        for name, peer, calls in (
            ("apply_if_finite", optax.apply_if_finite(inner, 5), 1),
            ("MultiSteps", optax.MultiSteps(inner, 4).gradient_transformation(), 4),
        ):
            ours = {f"accumulate={calls}": oc.with_clipping(optimizer, 1.0, accumulate=calls)}
            if optimizer is not muon and calls == 1:
                ours = {"with_clipping, brake": oc.with_clipping(optimizer, 1.0, **BRAKE)}
            yield Case(f"{title}, {name}", shapes, peer, ours, unclipped=optimizer, calls=calls)


def many_leaves() -> Iterator[Case]:
    """For the compile time."""
    peer = optax.apply_if_finite(adamw(optax.clip_by_global_norm(1.0)), 5)
    ours = {
        "with_clipping": oc.with_clipping(adamw(), 1.0),
        "stabilize": oc.stabilize(adamw(), **BRAKE),
    }
    yield Case("300 leaves, apply_if_finite", trees.transformer(128, 23), peer, ours)


def rewinding_cases() -> Iterator[Case]:
    """The peer is the same step without `rewind`. Of the 50 timed calls, one takes a snapshot."""
    for name, step in (
        ("with_clipping", functools.partial(oc.with_clipping, adamw(), 1.0)),
        ("stabilize", functools.partial(oc.stabilize, adamw(), **BRAKE)),
    ):
        title = f"rewind 35M, {name} without it"
        yield Case(title, trees.transformer(), step(), {name: step(rewind=True)}, calls=50)


def report(case: Case, results: dict[str, Result]) -> None:
    peer = results["optax"]
    for name in case.ours:
        ours = results[name]
        others = [
            ratio(ours.step, results[x].step) if x in results else "" for x in ("none", "torch")
        ]
        row(
            case.title,
            name,
            f"{1e3 * np.median(ours.step):.1f}",
            ratio(ours.step, peer.step),
            *others,
            f"{np.median(ours.compile):.1f}",
            ratio(ours.compile, peer.compile),
            f"{ours.scratch / 1e6:.2f} / {peer.scratch / 1e6:.2f}",
            f"{ours.scratch / peer.scratch:.3f}" if peer.scratch else "",
            f"{ours.state / 1e6:.0f} / {peer.state / 1e6:.0f}",
        )


def grouping_table() -> None:
    """`init` is nearly all selection and grouping, which `update` repeats once for each trace."""
    row("Leaves and groups", "One glob, µs a leaf", "A pattern and a limit for each, µs a leaf")
    row(*["---"] * 3)
    for count in (100, 1000, 10_000):
        params = {f"flows_{i}": {"kernel": np.ones(2, np.float32)} for i in range(count)}
        cells = []
        for limit, per in ((1.0, "flows_*"), (dict.fromkeys(params, 1.0), list(params))):
            tx = oc.clip_by_subtree_norm(limit, per, exclude=oc.optional("bias"))
            times = timeit.repeat(functools.partial(tx.init, params), number=1, repeat=7)
            cells.append(f"{1e6 * np.median(times) / count:.0f}")
        row(f"{count:,}", *cells)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help='rows whose title has this text, or "grouping"')
    parser.add_argument(
        "--rounds", type=int, default=40, help="timed steps; fewer of the long ones"
    )
    parser.add_argument("--compiles", type=int, default=5, help="timed compilations of each")
    args = parser.parse_args(argv)

    print(
        f"{jax.devices()[0].device_kind} ({platform.machine()}, {os.cpu_count()} cores), Python "
        f"{platform.python_version()}, JAX {jax.__version__}, Optax {optax.__version__}\n"
    )
    header = ["Tree, peer", "Ours", "Step, ms", "÷ Optax", "÷ no clipping", "÷ PyTorch"]
    header += ["Compile, s", "÷ Optax", "Scratch MB, ours / Optax", "÷ Optax"]
    header += ["State MB, ours / Optax"]
    row(*header)
    row(*["---"] * len(header))
    for case in cases():
        if args.only in case.title:
            contenders = {"optax": case.peer, **case.ours} | (
                {} if case.alone else {"none": case.unclipped}
            )
            rounds = max(args.rounds // (1 + case.calls // 10), 1)
            options = {"alone": case.alone, "rounds": rounds, "compiles": args.compiles}
            report(case, race(contenders, case.shapes, case.dtype, calls=case.calls, **options))
    if args.only in "grouping":
        print()
        grouping_table()


if __name__ == "__main__":
    main()
