"""Parameter trees with the shapes of real models. The transformer is the self-check's."""

import itertools

from optaxclip._selfcheck.transformer import Shapes as Shapes
from optaxclip._selfcheck.transformer import dense
from optaxclip._selfcheck.transformer import fill as fill
from optaxclip._selfcheck.transformer import outline as outline
from optaxclip._selfcheck.transformer import transformer as transformer


def resnet() -> Shapes:
    """The convolutions and head of ResNet-18: 11M parameters."""
    shapes: Shapes = {"stem": {"kernel": (7, 7, 3, 64), "bias": (64,)}, "head": dense(512, 1000)}
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        shapes[f"blocks_{i}"] = {
            "conv_0": {"kernel": (3, 3, before, after), "bias": (after,)},
            "conv_1": {"kernel": (3, 3, after, after), "bias": (after,)},
        }
    return shapes


def _coupling(*lead: int) -> Shapes:
    sizes = [(32, 128), (128, 128), (128, 64)]
    return {f"Dense_{i}": dense(*size, *lead) for i, size in enumerate(sizes)}


def listed_flows(count: int) -> Shapes:
    return {f"flows_{i}": _coupling() for i in range(count)}


def stacked_flows(count: int) -> Shapes:
    return {"flows": _coupling(count)}


def small_leaves(count: int) -> Shapes:
    return {f"leaf_{i}": (64,) if i % 2 else (16, 16) for i in range(count)}
