"""Reading Orbax's checkpoints and Flax's bytes with no model code. Nothing is ever unpickled.

Of an Orbax checkpoint, only our own figures stay in memory. Every other array is read on its own,
on the host, and leaves a stand-in that says whether it was finite. Flax's bytes are read whole.
"""

import math
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optaxclip._report.arrays import is_finite
from optaxclip._report.extras import require
from optaxclip._stored.kinds import FIELD_NAMES
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import flatten, natural_order

_BATCH = 2**24  # Bytes. Orbax reads smaller arrays together, since each call of it takes a while.
# Flax's bytes begin with msgpack's header of a map that is not empty.
_FLAX_STARTS = tuple(bytes([x]) for x in (*range(0x81, 0x90), 0xDE, 0xDF))
_OTHER_FORMATS = {b"\x93NUMP": "holds bare arrays", b"PK": "is a zip archive"}
_OTHER_FORMATS |= {bytes([0x80, protocol]): "is a pickle" for protocol in range(2, 6)}
_SELF = "Load it yourself, and pass the state to oc.report."


def find(path: pathlib.Path) -> list[pathlib.Path]:
    """That one checkpoint, or those in that folder with a step in their names, the latest first."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file() or _is_orbax(path):
        return [path]
    found = [x for x in path.iterdir() if _is_finished(x) and re.search("[0-9]", x.name)]
    if found := [x for x in found if _is_orbax(x) or _items(x) or _is_flax(x)]:
        return sorted(found, key=_step, reverse=True)
    if _items(path):
        return [path]
    raise ValueError(
        f"{path} holds no finished checkpoint of Orbax's, nor a file of Flax's bytes. Is it in "
        f"another format, such as Equinox's own? {_SELF}"
    )


def load(path: pathlib.Path, *, arrays: bool = True) -> Any:
    """The tree. Without `arrays`, any stand-ins in it count as finite."""
    if path.is_file() and not _is_flax(path):
        start = _first_bytes(path)
        what = next((x for magic, x in _OTHER_FORMATS.items() if start.startswith(magic)), None)
        raise ValueError(f"{path} {what or 'is not a file of Flax bytes'}. {_SELF}")
    # Both libraries raise errors of any type on a broken file.
    try:
        if path.is_file():
            return require("flax.serialization", "checkpoints").msgpack_restore(path.read_bytes())
        if (path / "_METADATA").exists():
            return _orbax(path, arrays)
        if not (items := _items(path)):
            raise FileNotFoundError("it has no tree with a _METADATA file")
        return {item.name: _orbax(item, arrays) for item in items}
    except ImportError:
        raise
    except Exception as error:
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise ValueError(f"{path} is broken or incomplete: {reason}") from error


def _step(path: pathlib.Path) -> tuple[int, Any]:
    return int(re.findall("[0-9]+", path.name)[-1]), natural_order(path.name)


def _is_finished(path: pathlib.Path) -> bool:
    return not re.search(r"[._-]tmp\b|^\.", path.name)


def _items(path: pathlib.Path) -> list[pathlib.Path]:
    """The trees that a `CheckpointManager` saved for one step."""
    return sorted(x.parent for x in path.glob("*/_METADATA") if _is_finished(x.parent))


def _is_orbax(path: pathlib.Path) -> bool:
    return any((path / mark).exists() for mark in ("_METADATA", "_CHECKPOINT_METADATA"))


def _first_bytes(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _is_flax(path: pathlib.Path) -> bool:
    return path.is_file() and _first_bytes(path).startswith(_FLAX_STARTS)


def _is_figure(path: tuple[str, ...]) -> bool:
    key = next((key for key in reversed(path) if key != "value"), "")
    return key in FIELD_NAMES and not key.endswith(("_state", "_grads"))


def _stand_in(array: Any) -> Any:
    if is_finite(array := np.asarray(array)):
        return jax.ShapeDtypeStruct(array.shape, array.dtype)
    return np.broadcast_to(np.float32(np.nan), array.shape)  # It takes no memory.


def _orbax(path: pathlib.Path, arrays: bool) -> Any:
    ocp, path = require("orbax.checkpoint", "checkpoints"), path.resolve()
    handler = ocp.PyTreeCheckpointHandler()
    stored, structure = jax.tree.flatten(tree := handler.metadata(path).tree)
    leaves: list[Any] = [""] * len(stored)
    wanted: dict[int, Callable[[Any], Any]] = {}  # By position, what is to be made of the array.
    batches, held = [set[int]()], 0
    for position, (where, x) in enumerate(flatten(tree, lambda _: False)):
        if getattr(x, "dtype", None) is None:
            continue
        leaves[position] = jax.ShapeDtypeStruct(x.shape, x.dtype)
        if _is_figure(where) or (arrays and is_inexact(x)):
            wanted[position] = np.asarray if _is_figure(where) else _stand_in
            if (held := held + (size := math.prod(x.shape) * x.dtype.itemsize)) > _BATCH:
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
