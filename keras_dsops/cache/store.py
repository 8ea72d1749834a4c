"""Where the cache's arrays live: in memory, or in a memory-mapped file that later runs reuse.

On disk, `.npy` arrays lie one after another in a single file, because each mapped file stays open and a process
may open only so many. The manifest says where each starts. It is written last, and has a checksum of its own.
"""

import contextlib
import functools
import io
import json
import math
import os
import pathlib
import re
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums

VERSION = 3
MOST_BYTES_CHECKED = 2**30

_MANIFEST = "manifest.json"
_ARRAYS = "arrays.npy"
# Those two, and the file of each array of a `ColumnFormat`, as it is while the cache is filled and was in version 1.
_OWN_FILE = re.compile(r"manifest\.json|(arrays|column\d+(-offsets\d+)?|bool|(q?u?int|b?float|complex)\d+)\.npy")
_ABANDONED_SECONDS = 24 * 3600
_ALIGNMENT = 64
_MOVE_BYTES = 2**22

Parts = Iterable[tuple[str, np.ndarray]]


def _npy_header(dtype: str, shape: Iterable[int]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": tuple(shape)})
    return header.getvalue()


class _GrowingArray:
    """NumPy leaves room in a header for the first size to grow, so it can be written again at the end."""

    def __init__(self, write: Callable[[bytes], object], first: np.ndarray) -> None:
        self._write, self.dtype, self.shape, self.crc = write, first.dtype, (0, *first.shape[1:]), 0
        write(self.header)

    @property
    def header(self) -> bytes:
        return _npy_header(self.dtype.str, self.shape)

    def append(self, rows: np.ndarray) -> None:
        self._write(data := rows.tobytes())
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])
        self.crc = checksums.extend_crc(self.crc, data)


def _grow(parts: Parts, append_to: Callable[[str, bytes], object]) -> dict[str, _GrowingArray]:
    arrays: dict[str, _GrowingArray] = {}
    for name, rows in parts:
        if name not in arrays:
            arrays[name] = _GrowingArray(functools.partial(append_to, name), rows)
        arrays[name].append(rows)
    return arrays


def in_memory(parts: Parts) -> dict[str, np.ndarray]:
    buffers: dict[str, io.BytesIO] = {}
    arrays = _grow(parts, lambda name, data: buffers.setdefault(name, io.BytesIO()).write(data))
    return {
        name: np.frombuffer(buffers[name].getbuffer()[len(array.header) :], array.dtype).reshape(array.shape)
        for name, array in arrays.items()
    }


def on_disk(root: str, identity: str, contents: str, make_parts: Callable[[], Parts]) -> dict[str, np.ndarray]:
    """`identity` says which dataset this is; a cache of it with other `contents` is stale, and is removed."""
    directory = pathlib.Path(root, f"columns-{identity}-{contents}")
    was_finished = (directory / _MANIFEST).exists()
    if (arrays := _load(directory)) is not None:
        return arrays
    if was_finished:
        _remove_own_files(directory)
    _remove_outdated(directory, identity)
    partial = directory.with_name(f".{directory.name}.{uuid.uuid4().hex}")
    partial.mkdir(parents=True)
    try:
        _write(make_parts(), partial)
        # Processes that fill the same cache at once write the same bytes, so it does not matter whose stay.
        directory.mkdir(exist_ok=True)
        for name in (_ARRAYS, _MANIFEST):
            (partial / name).replace(directory / name)
    finally:
        _remove_own_files(partial)
    if (arrays := _load(directory)) is None:
        raise OSError(f"The cache in {str(directory)!r} does not read back. Remove it, or choose another directory.")
    return arrays


def _write(parts: Parts, directory: pathlib.Path) -> None:
    def file_of(name: str) -> pathlib.Path:
        return directory / f"{name}.npy"

    def append_to(name: str, data: bytes) -> None:
        with storage.open_file(str(file_of(name)), "ab") as file:
            file.write(data)

    arrays, packed = _grow(parts, append_to), directory / _ARRAYS
    largest, *others = sorted(arrays, key=lambda name: -file_of(name).stat().st_size)
    file_of(largest).rename(packed)
    offsets = {largest: 0} | {name: _move_to_end(file_of(name), packed) for name in others}
    with storage.open_file(str(packed), "r+b") as file:
        for name, array in arrays.items():
            file.seek(offsets[name])
            file.write(array.header)
        storage.sync(file, str(packed))
    entries = {
        name: {"offset": offsets[name], "dtype": array.dtype.str, "shape": array.shape, "crc": array.crc}
        for name, array in arrays.items()
    }
    with storage.open_file(str(directory / _MANIFEST), "wb") as file:
        file.write(_manifest(entries))


def _move_to_end(source: pathlib.Path, target: pathlib.Path) -> int:
    """Returns where its bytes start. They move back to front, so that the disk never holds them twice."""
    offset = math.ceil(target.stat().st_size / _ALIGNMENT) * _ALIGNMENT
    with storage.open_file(str(target), "r+b") as file:
        for start in reversed(range(0, source.stat().st_size, _MOVE_BYTES)):
            file.seek(offset + start)
            file.write(storage.read_file(str(source), start))
            os.truncate(source, start)
    source.unlink()
    return offset


def _manifest(entries: dict[str, Any]) -> bytes:
    crc = checksums.crc(json.dumps(entries).encode())
    return json.dumps({"version": VERSION, "arrays": entries, "crc": crc}).encode()


def _load(directory: pathlib.Path) -> dict[str, np.ndarray] | None:
    """`None` if the cache is absent, damaged or of another version. Headers are compared, and never parsed."""
    try:
        text = (directory / _MANIFEST).read_bytes()
        entries = json.loads(text)["arrays"]
        if text != _manifest(entries):
            return None
        packed = np.asarray(np.memmap(directory / _ARRAYS, np.uint8, "r"))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    arrays = {}
    for name, entry in entries.items():
        header = _npy_header(entry["dtype"], entry["shape"])
        start = entry["offset"] + len(header)
        stop = start + math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
        if stop > len(packed) or packed[entry["offset"] : start].tobytes() != header:
            return None
        if len(packed) <= MOST_BYTES_CHECKED and checksums.crc(packed[start:stop]) != entry["crc"]:
            return None
        arrays[name] = packed[start:stop].view(entry["dtype"]).reshape(entry["shape"])
    return arrays


def _remove_outdated(current: pathlib.Path, identity: str) -> None:
    """Removes this dataset's caches of other contents, and what killed processes left long ago."""
    finished = rf"columns-{identity}-[0-9a-f]{{16}}"
    for other in current.parent.glob(f"*columns-{identity}-*"):
        is_stale = re.fullmatch(finished, other.name) and other != current
        if is_stale or (re.fullmatch(rf"\.{finished}\.[0-9a-f]{{32}}", other.name) and _is_abandoned(other)):
            _remove_own_files(other)


def _is_abandoned(partial: pathlib.Path) -> bool:
    try:
        last_written = max(path.stat().st_mtime for path in (partial, *partial.iterdir()))
    except OSError:  # Its process has just finished.
        return False
    return time.time() - last_written > _ABANDONED_SECONDS


def _remove_own_files(directory: pathlib.Path) -> None:
    """The directory goes too, unless somebody has put other files in it. A link is not followed."""
    if directory.is_symlink():
        return
    with contextlib.suppress(OSError):
        for path in list(directory.iterdir()):
            if _OWN_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        directory.rmdir()
