"""Where the cache's arrays live: in memory, or as memory-mapped `.npy` files that later runs reuse."""

import contextlib
import io
import json
import os
import pathlib
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np

from keras_dsops.records import checksums

VERSION = 1
MOST_BYTES_CHECKED = 2**30

_MANIFEST = "manifest.json"
_ABANDONED_SECONDS = 24 * 3600

Parts = Iterable[tuple[str, np.ndarray]]


class _GrowingArray:
    """NumPy leaves room in a header for the first size to grow, so it can be written again at the end."""

    def __init__(self, file: BinaryIO, first: np.ndarray) -> None:
        self.file, self.dtype, self.shape, self.crc = file, first.dtype, (0, *first.shape[1:]), 0
        self.write_header()

    def write_header(self) -> None:
        self.file.seek(0)
        np.lib.format.write_array_header_1_0(
            self.file, {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        )
        self.header_bytes = self.file.tell()

    def append(self, rows: np.ndarray) -> None:
        self.file.write(data := rows.tobytes())
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])
        self.crc = checksums.extend_crc(self.crc, data)


def _write(parts: Parts, open_file: Callable[[str], BinaryIO]) -> dict[str, _GrowingArray]:
    arrays: dict[str, _GrowingArray] = {}
    for name, rows in parts:
        if name not in arrays:
            arrays[name] = _GrowingArray(open_file(name), rows)
        arrays[name].append(rows)
    return arrays


def in_memory(parts: Parts) -> dict[str, np.ndarray]:
    buffers: dict[str, io.BytesIO] = {}
    arrays = _write(parts, lambda name: buffers.setdefault(name, io.BytesIO()))
    return {
        n: np.frombuffer(buffers[n].getbuffer()[a.header_bytes :], a.dtype).reshape(a.shape) for n, a in arrays.items()
    }


def on_disk(root: str, identity: str, contents: str, make_parts: Callable[[], Parts]) -> dict[str, np.ndarray]:
    """`identity` says which dataset this is; a cache of it with other `contents` is stale, and is removed."""
    directory = pathlib.Path(root, f"columns-{identity}-{contents}")
    if (arrays := _load(directory)) is not None:
        return arrays
    for other in pathlib.Path(root).glob(f"*columns-{identity}-*"):
        with contextlib.suppress(FileNotFoundError):
            is_partial = other.name.startswith(".")
            last_written = max(path.stat().st_mtime for path in (other, *other.iterdir()))
            if (
                time.time() - last_written > _ABANDONED_SECONDS
                if is_partial
                else other != directory or _load(other) is None
            ):
                shutil.rmtree(other, ignore_errors=True)
    partial = directory.with_name(f".{directory.name}.{uuid.uuid4().hex}")
    partial.mkdir(parents=True)
    try:
        with contextlib.ExitStack() as stack:
            written = _write(make_parts(), lambda name: stack.enter_context(open(partial / f"{name}.npy", "wb")))
            for array in written.values():
                array.write_header()
                array.file.flush()
                os.fsync(array.file.fileno())
        manifest = {"version": VERSION, "arrays": {name: [array.shape, array.crc] for name, array in written.items()}}
        (partial / _MANIFEST).write_text(json.dumps(manifest))
        with contextlib.suppress(OSError):  # Another process may have finished the same cache first.
            partial.rename(directory)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if (arrays := _load(directory)) is None:
        raise OSError(f"The cache in {str(directory)!r} does not read back. Remove it, or choose another directory.")
    return arrays


def _load(directory: pathlib.Path) -> dict[str, np.ndarray] | None:
    try:
        manifest = json.loads((directory / _MANIFEST).read_bytes())
        if manifest["version"] != VERSION:
            return None
        arrays = {name: np.asarray(np.load(directory / f"{name}.npy", "r")) for name in manifest["arrays"]}
    except (OSError, ValueError, EOFError):
        return None
    is_small = sum(array.nbytes for array in arrays.values()) <= MOST_BYTES_CHECKED
    for name, (shape, crc) in manifest["arrays"].items():
        if list(arrays[name].shape) != shape or (is_small and checksums.crc(arrays[name]) != crc):
            return None
    return arrays
