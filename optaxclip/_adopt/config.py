"""Reading a trainer's config."""

from typing import Any

import optax

from optaxclip._methods import by_name


def from_config(config: Any) -> optax.GradientTransformationExtraArgs:
    """Builds a clipper from a config value.

    Args:
        config: One of these. Letter case is ignored, except in patterns and `name`, and numbers
            may be strings.

            - None, False, `"off"` or 0: no clipping, and no metrics.
            - A number: that limit on the global norm.
            - A mapping with `algorithm` (`"global_norm"` by default) and that method's
              arguments. The algorithms are `none`, `global_norm`, `subtree_norm`, `leaf_norm`,
              `block_rms`, `value`, `clip`, `agc`, `autoclip`, `zclip`, `adagc`, `rolling_std`,
              `median`, `update_ratio` and `per_example`; so are a function's full name, a name
              less its `_norm`, and `norm` for `global_norm`. As `per`, the words `"global"`,
              `"leaf"` and `"unit"` mean `oc.GLOBAL`, `oc.LEAF` and `oc.UNIT`.
            - An algorithm's name alone, if it needs no arguments.
            - A mapping with Lightning's `gradient_clip_val`, where None or 0 is off, and
              `gradient_clip_algorithm`, `"norm"` or `"value"`.

    Examples:
        >>> tx = oc.from_config({"algorithm": "ZClip", "warmup": "50", "max_norm": "inf"})
        >>> tx = oc.from_config({"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"})
    """
    return by_name.build(config, "config")
