"""The methods that Optax has too take its arguments and give its results."""

import optax
import pytest

import optaxclip as oc
from helpers import RANKS, close, once, random_like


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip", {"max_delta": 0.5}),
        ("clip_by_global_norm", {"max_norm": 2.0}),
        ("clip_by_block_rms", {"threshold": 0.7}),
        ("adaptive_grad_clip", {"clipping": 0.9, "eps": 0.5, "axis": None}),
    ],
)
def test_drop_in_for_optax(name, options):
    grads, params = random_like(RANKS, 1), random_like(RANKS, 2)
    expected, _ = once(getattr(optax, name)(**options), grads, params)
    close(once(getattr(oc, name)(**options), grads, params)[0], expected)
    close(once(getattr(oc, name)(*options.values()), grads, params)[0], expected)
