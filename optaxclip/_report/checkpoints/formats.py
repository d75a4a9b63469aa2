"""Reading Orbax's checkpoints and Flax's bytes with no model code. Nothing is ever unpickled.

Of an Orbax checkpoint, only our own figures stay in memory. The other arrays are read a few at a
time, on the host, and leave stand-ins that say if they were finite. Flax's bytes are read whole.
"""

import math
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optaxclip._report.arrays import is_sound
from optaxclip._report.extras import require
from optaxclip._stored.kinds import FIELD_NAMES
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import flatten

COUNTS = ("count", "step")  # What Optax and Flax call the number of steps.
# Each of Orbax's reads walks the whole tree. So one takes this many bytes, or this share of all.
_BATCH, _SHARE = 2**24, 1 / 32
# Flax's bytes begin with msgpack's header of a map that is not empty.
_FLAX_STARTS = tuple(bytes([x]) for x in (*range(0x81, 0x90), 0xDE, 0xDF))
_OTHER_FORMATS = {b"\x93NUMP": "holds bare arrays", b"PK": "is a zip archive"}
_OTHER_FORMATS |= {bytes([0x80, protocol]): "is a pickle" for protocol in range(2, 6)}
MARKS = ("_CHECKPOINT_METADATA", "commit_success.txt")  # Orbax puts them beside its items.
SELF = "Load it yourself, and pass the state to oc.report."


def is_tree(path: pathlib.Path) -> bool:
    """Whether it begins as Flax's bytes do, or is one of Orbax's trees."""
    if not path.is_file():  # What `ArraySave` wrote looks like a tree, but does not open as one.
        has_mark = any((path / mark).exists() for mark in ("_METADATA", "manifest.ocdbt"))
        return has_mark and not (path / "checkpoint").is_dir()
    start = _first_bytes(path)
    return start.startswith(_FLAX_STARTS) and not start.startswith((b"\x89PNG", b"\x89HDF"))


def is_marked(path: pathlib.Path) -> bool:
    """Whether Orbax saved it as one checkpoint."""
    return (path / MARKS[0]).exists()


def load(path: pathlib.Path, *, arrays: bool) -> Any:
    """One tree. Without `arrays`, any stand-ins in it count as finite."""
    if not path.exists():
        raise ValueError(f"{path} is a link to nothing.")
    if path.is_file() and not is_tree(path):
        if not (start := _first_bytes(path)):
            raise ValueError(f"{path} is empty.")
        what = next((x for magic, x in _OTHER_FORMATS.items() if start.startswith(magic)), None)
        raise ValueError(f"{path} {what or 'is not a file of Flax bytes'}. {SELF}")
    # Both libraries raise errors of any type on a broken file.
    try:
        if path.is_file():  # Orbax has Flax's decoder. To install Flax, pip would upgrade JAX.
            return _import_orbax().msgpack_utils.msgpack_restore(path.read_bytes())
        if not is_tree(path):
            raise FileNotFoundError("it has no tree with a _METADATA file")
        return _orbax(path, arrays)
    except ImportError:
        raise
    except Exception as error:
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise ValueError(f"{path} is broken or incomplete: {reason}") from error


def _import_orbax() -> Any:
    return require("orbax.checkpoint", "checkpoints")


def _first_bytes(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _is_figure(path: tuple[str, ...], leaf: Any) -> bool:
    key = next((key for key in reversed(path) if key != "value"), "")
    is_ours = key in FIELD_NAMES and not key.endswith(("_state", "_grads"))
    return is_ours or (key in COUNTS and not is_inexact(leaf))


def _stand_in(array: Any) -> Any:
    if is_sound(array := np.asarray(array)):
        return jax.ShapeDtypeStruct(array.shape, array.dtype)
    return np.broadcast_to(np.float32(np.nan), array.shape)  # It takes no memory.


def _orbax(path: pathlib.Path, arrays: bool) -> Any:
    ocp, path = _import_orbax(), path.resolve()
    handler = ocp.PyTreeCheckpointHandler()
    stored, structure = jax.tree.flatten(tree := handler.metadata(path).tree)
    leaves: list[Any] = [""] * len(stored)
    wanted: dict[int, Callable[[Any], Any]] = {}  # By position, what is to be made of the array.
    for position, (where, x) in enumerate(flatten(tree, lambda _: False)):
        if getattr(x, "dtype", None) is not None:
            leaves[position] = jax.ShapeDtypeStruct(x.shape, x.dtype)
            if (is_figure := _is_figure(where, x)) or (arrays and is_inexact(x)):
                wanted[position] = np.asarray if is_figure else _stand_in

    sizes = {i: math.prod(stored[i].shape) * stored[i].dtype.itemsize for i in wanted}
    batches, held, most = [set[int]()], 0, max(_BATCH, _SHARE * sum(sizes.values()))
    for position, size in sizes.items():
        if (held := held + size) > most:
            batches, held = [*batches, set()], size
        batches[-1].add(position)

    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)  # As NumPy's, they need no mesh.
    on_host = jax.tree.unflatten(structure, [as_numpy] * len(stored))

    def restore(batch: set[int]) -> None:
        item = jax.tree.unflatten(structure, [0 if i in batch else ... for i in range(len(stored))])
        args = ocp.args.PyTreeRestore(item, restore_args=on_host)
        values = jax.tree.leaves(handler.restore(path, args=args))
        for position in batch:
            leaves[position] = wanted[position](values[position])

    for batch in filter(None, batches):
        restore(batch)
    return jax.tree.unflatten(structure, leaves)
