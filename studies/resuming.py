"""Follows the report to its last good checkpoint, with real files, and trains on from there."""

import pathlib
import tempfile

import flax.serialization
import jax
import numpy as np

import optaxclip as oc
from studies import faults
from studies.faults import STEPS, Plant

# After how many skips in a row each loop stops, and saves.
LOOPS = {"runs to its end": STEPS, "stops at the first NaN": 1, "stops at the tenth": 10}
WELL = 0.05  # Of what the healthy twin gained. A run that gives up no more has ended well.


def by_call(run: faults.Trained) -> dict[int, dict]:
    """A loop that has stopped saves no more."""
    saved = jax.device_get(run.checkpoints)
    return {int(x["opt_state"].monitor_state.calls_seen): x for x in saved}


def named(saved: dict[int, dict]) -> int | None:
    """The call of the checkpoint that the report on a folder of these names."""
    with tempfile.TemporaryDirectory() as folder:
        for call, tree in saved.items():
            pathlib.Path(folder, str(call)).write_bytes(flax.serialization.to_bytes(tree))
        good = oc.report(folder).last_good_checkpoint
    return good and int(good.name)


def _is_sound(saved: dict) -> bool:
    """Whether it was saved after a call that was not skipped, with finite weights and moments."""
    arrays = jax.tree.leaves((saved["params"], saved["opt_state"].opt_state))
    return not faults.skips(saved["opt_state"]) and all(np.isfinite(x).all() for x in arrays)


def follow(model: str, step: str, fault: str, seed: int) -> dict:
    """For each loop, whether the run then ends well, and how many good checkpoints it has lost.

    A checkpoint is good if it is sound, and the run ends well from it. With none named, the run
    starts anew. A loop that would stop, but never does, is left out.
    """
    train = faults.trainer(model, step)
    twin = train(seed, Plant())

    def outcome(run: faults.Trained) -> dict:
        def ends_well(call: int) -> bool:
            end = run if call == STEPS else train(seed, Plant(), (call, saved[call]))
            return bool(end.held_out - twin.held_out <= WELL * (twin.untrained - twin.held_out))

        call = named(saved := by_call(run))
        later = [x for x in saved if x > (call or 0) and _is_sound(saved[x])]
        return {"well": call is None or ends_well(call), "lost": sum(map(ends_well, later))}

    plant = faults.plant_of(fault, seed)
    runs = {loop: train(seed, plant._replace(patience=x)) for loop, x in LOOPS.items()}
    return {
        x: outcome(run) for x, run in runs.items() if LOOPS[x] == STEPS or STEPS not in by_call(run)
    }


def is_safe(outcome: dict) -> bool:
    return outcome["well"] and outcome["lost"] <= 1
