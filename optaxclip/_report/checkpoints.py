"""Reading Orbax's checkpoints and Flax's bytes with no model code, in little memory.

Only our own figures stay in memory. Every other array is read on its own, on the host, and leaves
a stand-in that says whether it was finite. Nothing is ever unpickled.
"""

import importlib
import itertools
import math
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxclip._report.arrays import is_finite
from optaxclip._report.revival import FIELD_NAMES
from optaxclip._tree.floats import is_inexact
from optaxclip._tree.paths import flatten, natural_order

_BATCH = 2**24  # Bytes. Orbax reads smaller arrays together, since each call of it takes a while.
_FLAX_ARRAY, _FLAX_SCALAR = 1, 3  # Its codes among msgpack's extension types.
# Flax's bytes begin with msgpack's header of a map that is not empty.
_FLAX_STARTS = tuple(bytes([x]) for x in (*range(0x81, 0x90), 0xDE, 0xDF))
_CHUNKED = "__msgpack_chunked_array__"  # Flax's mark on an array of over a gigabyte.
_OTHER_FORMATS = {b"\x93NUMP": "holds bare arrays", b"PK": "is a zip archive"}
_OTHER_FORMATS |= {bytes([0x80, protocol]): "is a pickle" for protocol in range(2, 6)}
_SELF = "Load it yourself, and pass the state to oc.report."

# From the position of a leaf to what is to be made of its array.
_Wanted = dict[int, Callable[[Any], Any]]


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
    """The tree, with stand-ins. Without `arrays`, these all count as finite."""
    if path.is_file() and not _is_flax(path):
        start = _first_bytes(path)
        what = next((x for magic, x in _OTHER_FORMATS.items() if start.startswith(magic)), None)
        raise ValueError(f"{path} {what or 'is not a file of Flax bytes'}. {_SELF}")
    # Both libraries raise errors of any type on a broken file.
    try:
        if path.is_file():
            return jax.tree.map(_whole, _skim(*_flax(path), arrays), is_leaf=_is_chunked)
        if (path / "_METADATA").exists():
            return _skim(*_orbax(path), arrays)
        if not (items := _items(path)):
            raise FileNotFoundError("it has no tree with a _METADATA file")
        return {item.name: _skim(*_orbax(item), arrays) for item in items}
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


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Reading this checkpoint needs {module}: pip install 'optaxclip[checkpoints]'."
        ) from error


def _skim(outline: Any, fetch: Callable[[_Wanted], dict[int, Any]], arrays: bool) -> Any:
    leaves, structure = jax.tree.flatten(outline)
    wanted: _Wanted = {}
    for position, (path, leaf) in enumerate(flatten(outline, lambda _: False)):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            continue
        if _is_figure(path):
            wanted[position] = np.asarray
        elif arrays and is_inexact(leaf):
            wanted[position] = _stand_in
    for position, value in fetch(wanted).items():
        leaves[position] = value
    return jax.tree.unflatten(structure, leaves)


def _is_figure(path: tuple[str, ...]) -> bool:
    key = next((key for key in reversed(path) if key != "value"), "")
    return key in FIELD_NAMES and not key.endswith(("_state", "_grads"))


def _stand_in(array: Any) -> Any:
    array = np.asarray(array)
    return _standing_for(array.shape, array.dtype, is_finite(array))


def _standing_for(shape: Any, dtype: Any, finite: bool) -> Any:
    spoiled = np.broadcast_to(np.float32(np.nan), shape)  # It takes no memory.
    return jax.ShapeDtypeStruct(shape, dtype) if finite else spoiled


def _orbax(path: pathlib.Path) -> tuple[Any, Callable[[_Wanted], dict[int, Any]]]:
    ocp, path = _extra("orbax.checkpoint"), path.resolve()
    handler = ocp.PyTreeCheckpointHandler()
    stored, structure = jax.tree.flatten(handler.metadata(path).tree)
    leaves = [
        None if getattr(x, "dtype", None) is None else jax.ShapeDtypeStruct(x.shape, x.dtype)
        for x in stored
    ]
    # As NumPy's, they need no mesh.
    on_host = jax.tree.unflatten(
        structure, [ocp.RestoreArgs(restore_type=np.ndarray)] * len(leaves)
    )

    def restore(batch: set[int], wanted: _Wanted) -> dict[int, Any]:
        item = jax.tree.unflatten(structure, [0 if i in batch else ... for i in range(len(leaves))])
        args = ocp.args.PyTreeRestore(item, restore_args=on_host)
        values = jax.tree.leaves(handler.restore(path, args=args))
        return {position: wanted[position](values[position]) for position in batch}

    def fetch(wanted: _Wanted) -> dict[int, Any]:
        batches, held = [set[int]()], 0
        for position in wanted:
            size = math.prod(stored[position].shape) * stored[position].dtype.itemsize
            if (held := held + size) > _BATCH:
                batches, held = [*batches, set()], size
            batches[-1].add(position)
        return {i: x for batch in batches if batch for i, x in restore(batch, wanted).items()}

    return jax.tree.unflatten(structure, ["" if x is None else x for x in leaves]), fetch


def _flax(path: pathlib.Path) -> tuple[Any, Callable[[_Wanted], dict[int, Any]]]:
    msgpack = _extra("msgpack")

    def stream(convert: Callable[[int, np.ndarray], Any]) -> Any:
        """The tree, with each array converted as it passes. They are numbered in that order."""
        numbers = itertools.count()

        def decode(code: int, data: bytes) -> Any:
            if code not in (_FLAX_ARRAY, _FLAX_SCALAR):
                return None
            shape, dtype, buffer = msgpack.unpackb(data)
            return convert(next(numbers), np.frombuffer(buffer, jnp.dtype(dtype)).reshape(shape))

        with path.open("rb") as file:
            options = {"strict_map_key": False, "max_buffer_size": 0, "read_size": 2**20}
            return msgpack.Unpacker(file, ext_hook=decode, **options).unpack()

    outlines: dict[int, int] = {}

    def outline(number: int, array: np.ndarray) -> jax.ShapeDtypeStruct:
        outlines[id(leaf := jax.ShapeDtypeStruct(array.shape, array.dtype))] = number
        return leaf

    tree = stream(outline)
    positions = {outlines.get(id(x)): i for i, x in enumerate(jax.tree.leaves(tree))}

    def fetch(wanted: _Wanted) -> dict[int, Any]:
        found = {}

        def keep(number: int, array: np.ndarray) -> None:
            if (position := positions[number]) in wanted:
                found[position] = wanted[position](array)

        stream(keep)
        return found

    return tree, fetch


def _is_chunked(node: Any) -> bool:
    return isinstance(node, dict) and _CHUNKED in node


def _whole(node: Any) -> Any:
    """One stand-in for those of an array's chunks."""
    if not _is_chunked(node):
        return node
    chunks = list(node["chunks"].values())
    shape = [node["shape"][key] for key in sorted(node["shape"], key=natural_order)]
    return _standing_for(shape, chunks[0].dtype, all(map(is_finite, chunks)))
