"""States saved by a release must open, whole, in every later one.

Never rewrite a file in data/states. For a new kind of state, add it to `KINDS` and run this file
as a script, which saves only the kinds that have no file yet.
"""

import pathlib

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest

import optaxclip as oc
from helpers import close, run, same_bits

FOLDER = pathlib.Path(__file__).parent / "data/states"
KINDS = {
    "global": oc.clip_by_global_norm(1.0),
    "groups": oc.clip_by_subtree_norm(1.0, ["flows_*", "stack/*"], stacked="stack", name="own"),
    "no_groups": oc.clip_by_leaf_norm(1.0, exclude="*"),
    "value": oc.clip(lambda step: 1.0 / (1.0 + step)),
    "agc": oc.adaptive_grad_clip(0.9),
    "autoclip": oc.autoclip(window=6, per="flows_*"),
    "zclip": oc.zclip(warmup=3, max_norm=None, per="flows_*"),
    "adagc": oc.adagc(warmup=2),
    "rolling_std": oc.clip_by_rolling_std(1.0, window=4),
    "skip": oc.skip_bad_steps(optax.trace(0.5), sigma=2.0, window=6),
    "accumulate": oc.with_clipping(optax.trace(0.5), oc.clip_by_global_norm(1.0), accumulate=3),
}


def tree_at(t):
    wave = jnp.sin(t + jnp.arange(4.0) * t) * (9.0 if t == 8 else 1.0)
    bad = jnp.nan if t == 3 else 0.0
    return {"flows_2": wave[:2] + bad, "flows_10": wave.reshape(2, 2), "stack": wave[2:]}


def advance(tx, steps, state=None):
    trees, losses = [tree_at(t) for t in steps], jnp.cos(jnp.array(steps, float))
    return run(tx, trees, tree_at(1), state, value=losses)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_state_opens_and_resumes(kind):
    tx = KINDS[kind]
    saved = flax.serialization.msgpack_restore((FOLDER / f"{kind}.msgpack").read_bytes())
    fresh = tx.init(tree_at(1))
    state = flax.serialization.from_state_dict(fresh, saved["state"])
    same_bits(flax.serialization.to_state_dict(state), saved["state"])
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)
    same_bits(oc.upgrade_state(saved["state"], fresh), state)
    close(oc.metrics(state), saved["metrics"])
    close(advance(tx, range(6, 11), state)[0], saved["next_updates"], atol=1e-5)


if __name__ == "__main__":
    for kind, tx in KINDS.items():
        if not (path := FOLDER / f"{kind}.msgpack").exists():
            _, state = advance(tx, range(1, 6))
            updates, _ = advance(tx, range(6, 11), state)
            record = {"state": state, "metrics": oc.metrics(state), "next_updates": updates}
            path.write_bytes(flax.serialization.to_bytes(record))
