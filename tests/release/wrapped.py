"""States of 0.3.0 whose step is now built otherwise, because of its optimizer or a leaf's name.

With 0.3.0 installed, `PYTHONPATH=tests python tests/release/wrapped.py` saved them.
"""

import pickle

import jax
import optax

import optaxclip as oc
from helpers import DATA, f32, run

FILE = DATA / "states/wrapped_0.3.0.pickle"
PARAMS = {"hyperparams": f32(1, 2), "w": f32(3, 4, 5)}
SAM = optax.contrib.sam(optax.adam(0.1), optax.sgd(0.01))
FREE = optax.contrib.schedule_free_adamw(0.1)
# Each optimizer with the options that it had, and those that it can have now.
CASES = {
    "schedule_free": (FREE, {}, {}),
    "uncapped": (FREE, {"max_change": None, "accumulate": 2}, {"accumulate": 2}),
    "sam": (SAM, {"typical_loss": 9.0, "brake": True, "rewind": 2}, {}),
    "hyperparams": (optax.adam(0.1), {"rewind": 2}, {"rewind": 2}),
}


def saved(optimizer, options):
    state = run(oc.stabilize(optimizer, **options), [PARAMS] * 5, PARAMS)[1]
    return {"state": state, "metrics": oc.metrics(state)}


if __name__ == "__main__":
    states = {name: saved(*case[:2]) for name, case in CASES.items()}
    FILE.write_bytes(pickle.dumps(jax.device_get(states), 4))
