"""What a release pins: a state of each kind, and the public interface.

`PYTHONPATH=tests python tests/release/released.py VERSION` saves whatever has no file yet. Never
rewrite a file that it has saved. For a new kind of state, add a line to `KINDS`.
"""

import dataclasses
import importlib
import inspect
import json
import os
import pickle
import sys

import jax
import jax.numpy as jnp
import optax

import optaxclip as oc
from helpers import DATA, run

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
    "rule": oc.clip_by_rule(oc.Rule(jnp.ones, lambda m, last: (last, m.norm)), per="*"),
    "skip": oc.skip_bad_steps(optax.trace(0.5), sigma=2.0, window=6),
    "step": oc.with_clipping(optax.trace(0.5), oc.clip_by_global_norm(1.0), skip_sigma=6.0),
    "accumulate": oc.with_clipping(optax.trace(0.5), oc.clip_by_global_norm(1.0), accumulate=3),
    "ratio": oc.with_clipping(optax.trace(0.5), 1.0, skip_ratio=3.0),
    "weighted": oc.with_clipping(optax.trace(0.5), 1.0, accumulate=3, weight_by="tokens"),
    "excluding": oc.with_clipping(optax.trace(0.5), 1.0, accumulate=3, exclude="stack"),
    "median": oc.clip_by_median(window=4, recurring=None, per="flows_*"),
    "update_ratio": oc.clip_by_update_ratio(0.5, allow_growth=True, per="flows_*"),
    "stabilize": oc.stabilize(optax.trace(0.5), brake=False, max_change=0.005),
    "monitor": oc.monitor(relative=True, stacked="stack"),
    "journal": oc.monitor(journal=True, stacked="stack"),
    "monitored": oc.with_clipping(optax.trace(0.5), 1.0, accumulate=3, monitor=oc.monitor()),
    "spam": oc.spam_clip(2.0, decay=0.9, warmup=2, reset_every=9, exclude="stack"),
    "spectral": oc.soft_spectral_clip(lambda step: 1.0 / (1.0 + step)),
    "stable_adamw": oc.skip_bad_steps(oc.stable_adamw(0.1)),
    "qk": oc.qk_clip(lambda step: 12.0 - step, query="flows_2", key="flows_10", head_axis=0),
    "nested": oc.clip_by_median(
        recurring=None, per={"corner": "0/1"}, stacked=["flows_10", "flows_10/*"]
    ),
    "braked": oc.with_clipping(optax.trace(0.5), 1.0, brake=True, accumulate=2),
    "stabilize_braked": oc.stabilize(optax.trace(0.5), brake=True, stacked="stack"),
    "rewinding": oc.with_clipping(optax.trace(0.5), 1.0, rewind=2, accumulate=2, exclude="stack"),
    "stabilize_rewinding": oc.stabilize(optax.trace(0.5), brake=True, rewind=2),
    "step_in_a_step": oc.with_clipping(oc.stabilize(optax.trace(0.5), brake=True), None, rewind=2),
    "logging": oc.with_logging(oc.clip_by_global_norm(1.0)),
    "median_auto": oc.clip_by_median(window=4, per="flows_*"),
    "stabilize_auto": oc.stabilize(optax.trace(0.5)),
    "brake_alone": oc.brake(optax.trace(0.5), typical_loss=0.5),
}
# The steps that also have a saved state of format 1, which needs `upgrade_state`.
MIGRATED = ["step", "accumulate", "ratio", "weighted", "excluding", "stabilize", "monitored"]
MIGRATED += ["braked", "stabilize_braked", "rewinding", "stabilize_rewinding", "step_in_a_step"]
# Their losses hover about zero, so the brake now lets go. trainers.py has a loss that it suits.
LET_GO = ["braked", "stabilize_braked", "stabilize_rewinding", "step_in_a_step"]
REPORTERS = KINDS | {
    "per_example": oc.clip_per_example(1.0, per="flows_*"),
    "shared_name": optax.chain(KINDS["step"], KINDS["step"]),
}


def file_of(kind, suffix):
    """Its state in today's format."""
    return DATA / "states" / ("format_2" if kind in MIGRATED else "") / f"{kind}.{suffix}"


def tree_at(t):
    wave = jnp.sin(t + jnp.arange(4.0) * t) * (9.0 if t == 8 else 1.0)
    bad = jnp.nan if t == 3 else 0.0
    return {"flows_2": wave[:2] + bad, "flows_10": wave.reshape(2, 2), "stack": wave[2:]}


def advance(tx, steps, state=None):
    trees, losses = [tree_at(t) for t in steps], jnp.cos(jnp.array(steps, float))
    extra = {"value": losses, "tokens": jnp.array(steps), "max_logits": 9 * losses[:, None]}
    return run(tx, trees, tree_at(1), state, **extra)


def exports():
    """With the methods of the trainers' classes."""
    found = {name: getattr(oc, name) for name in oc.__all__}
    for name in ("plot", "flax", "keras"):
        module = importlib.import_module(f"optaxclip.{name}")
        found |= {f"{name}.{x}": getattr(module, x) for x in module.__all__}
    for name in ("flax.TrainState.apply_gradients", "keras.Stabilized.__init__"):
        owner, _, method = name.rpartition(".")
        found[name] = getattr(found[owner], method)
    return found


def shape_of(export):
    """The arguments of a function, or the attributes of a class, as they would be written."""
    if inspect.isclass(export):
        fields = dataclasses.fields(export) if dataclasses.is_dataclass(export) else ()
        names = {*vars(export), *(field.name for field in fields)}
        return {"attributes": sorted(name for name in names if not name.startswith("_"))}
    found = {"positional": [], "keyword_only": []}
    for argument in inspect.signature(export).parameters.values() if callable(export) else ():
        kind = "keyword_only" if argument.kind is argument.KEYWORD_ONLY else "positional"
        found[kind].append(str(argument.replace(annotation=argument.empty)))
    return found


def metric_keys(kind):
    return list(oc.metrics(REPORTERS[kind].init(tree_at(1))))


def save(path, content):
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def main(version):
    os.environ["KERAS_BACKEND"] = "jax"
    import flax.serialization  # Not above, since the pickles are also tested without Flax.

    for kind, tx in KINDS.items():
        _, state = advance(tx, range(1, 6))
        updates, _ = advance(tx, range(6, 11), state)
        # As NumPy arrays: a pickled JAX array names JAX's private modules.
        record = {"state": state, "metrics": oc.metrics(state), "next_updates": updates}
        save(file_of(kind, "msgpack"), flax.serialization.to_bytes(record))
        save(file_of(kind, "pickle"), pickle.dumps(jax.device_get(record), 4))
    interface = {
        "exports": {name: shape_of(export) for name, export in exports().items()},
        "metrics": {kind: metric_keys(kind) for kind in REPORTERS},
    }
    save(DATA / f"interface/{version}.json", f"{json.dumps(interface, indent=1)}\n".encode())


if __name__ == "__main__":
    main(sys.argv[1])
