"""A table of what a grouping does to a tree."""

from __future__ import annotations

import math
from typing import Any

from optaxclip._report.text import printable
from optaxclip._tree.grouping import GLOBAL, LEAF, UNIT, Options, Per, Selector, Stacked
from optaxclip._tree.paths import flatten, is_hole, natural_order, show
from optaxclip._tree.plan import LEFT_OUT


def describe(
    params: Any,
    *,
    per: Per = GLOBAL,
    stacked: Stacked = None,
    include: Selector = None,
    exclude: Selector = None,
) -> str:
    """A table of each group with its size and leaves, and of the leaves that are left out.

    `oc.UNIT` is shown by leaf, as its metrics are.

    Args:
        params: The weights, or their shapes from `jax.eval_shape`.

    Examples:
        >>> layer = {"w": jnp.ones((2, 3)), "b": jnp.ones(3)}
        >>> params = {"flows_0": layer, "prior": jnp.ones(2), "head": jnp.ones(4)}
        >>> print(oc.describe(params, per="flows_*", exclude="head"))
        group       size  leaves
        flows_0        9  flows_0/b (3,)
                          flows_0/w (2, 3)
        _rest          2  prior (2,)
        (left out)     4  head (4,)
    """
    plan = Options(LEAF if per is UNIT else per, None, stacked, include, exclude).plan(params)
    members: list[list[str]] = [[] for _ in range(len(plan.names) + 1)]
    left_out = 0
    for position, (leaf, (_, value)) in enumerate(zip(plan.leaves, flatten(params), strict=True)):
        if leaf.dtype is not None:
            groups = plan.groups.get(position, [LEFT_OUT] * len(leaf.layers))
            for path, group in zip(leaf.layers, groups, strict=True):
                members[group].append(f"{show(path)} {leaf.layer_shape}")
            left_out += math.prod(leaf.layer_shape) * groups.count(LEFT_OUT)
        elif not is_hole(value):
            members[LEFT_OUT].append(f"{show(leaf.path)} (not a float)")
            left_out += math.prod(getattr(value, "shape", ()))

    rows = [("group", "size", "leaves")]
    names = [name or "(global)" for name in plan.names] + ["(left out)"]
    for name, size, leaves in zip(names, [*plan.sizes(), left_out], members, strict=True):
        for line, text in enumerate(sorted(leaves, key=natural_order)):
            rows.append(("", "", text) if line else (name, f"{size:,}", text))
    rows = [(printable(name), size, printable(text)) for name, size, text in rows]
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{name:<{first}}  {size:>{second}}  {text}" for name, size, text in rows)
