"""The caches in a directory that was given as `cache`: what they are called, and when they are removed.

MERGED: Where the cache's arrays live: in memory, or in a memory-mapped file that later runs reuse.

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
from typing import Any, NamedTuple

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums, user_cache
from keras_dsops.storage.text import parse_json

MANIFEST, ARRAYS = "manifest.json", "arrays.npy"
CHOICES_KEPT = 4
UNUSED_SECONDS = 30 * 24 * 3600

# Those two, and the file of each array of a `ColumnFormat`, as it is while the cache is filled and was in version 1.
_OWN_FILE = re.compile(r"manifest\.json|(arrays|column\d+(-offsets\d+)?|bool|(q?u?int|b?float|complex)\d+)\.npy")
_FINISHED = re.compile(r"columns(-[0-9a-f]{16}){2}((-[0-9a-f]{16}){2})?")  # Release 0.2.0 had two parts.
_PARTIAL = re.compile(rf"\.{_FINISHED.pattern}\.[0-9a-f]{{32}}")
_ABANDONED_SECONDS = 24 * 3600


class Name(NamedTuple):
    """Each part is a digest.

    Attributes:
        data: The files' paths and the features' names.
        choice: The records that `where` keeps.
        part: The validation split and the subset.
        contents: All that decides the values.
    """

    data: str
    choice: str
    part: str
    contents: str

    def __str__(self) -> str:
        return "-".join(["columns", *self])


def remove_outdated(root: pathlib.Path, current: Name) -> None:
    """Makes room for a new cache. The parts of one split, such as folds, never displace each other."""
    idle_seconds: dict[Name, float] = {}
    for directory in root.glob("*columns-*"):
        parts = directory.name.split("-")[1:]
        is_finished = _FINISHED.fullmatch(directory.name)
        if is_finished and len(parts) == len(current):
            idle_seconds[Name(*parts)] = _idle_seconds(directory)
        elif is_finished or (_PARTIAL.fullmatch(directory.name) and _idle_seconds(directory) > _ABANDONED_SECONDS):
            remove_own_files(directory)
    newest_first = sorted((name for name in idle_seconds if name.data == current.data), key=idle_seconds.__getitem__)
    choices = list(dict.fromkeys(name.choice for name in (current, *newest_first)))[:CHOICES_KEPT]
    for name, idle in idle_seconds.items():
        is_displaced = name.data == current.data and (name.choice not in choices or name[:3] == current[:3])
        if name != current and (is_displaced or idle > UNUSED_SECONDS):
            remove_own_files(root / str(name))


def _idle_seconds(directory: pathlib.Path) -> float:
    try:
        return time.time() - max(path.stat().st_mtime for path in (directory, *directory.iterdir()))
    except OSError:  # Its process has just finished.
        return 0


def remove_own_files(directory: pathlib.Path) -> None:
    """The directory goes too, unless somebody has put other files in it. A link is not followed."""
    if directory.is_symlink():
        return
    with contextlib.suppress(OSError):
        for path in list(directory.iterdir()):
            if _OWN_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        directory.rmdir()


VERSION = 3
MOST_BYTES_CHECKED = 2**30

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


def on_disk(root: str, name: Name, make_parts: Callable[[], Parts]) -> dict[str, np.ndarray]:
    """Only the user can read its files, which hold the data's values."""
    directory = pathlib.Path(root, str(name))
    was_finished = (directory / MANIFEST).exists()
    if (arrays := _load(directory)) is not None:
        user_cache.mark_as_used(str(directory))
        return arrays
    storage.check_writable(root)
    if was_finished:
        remove_own_files(directory)
    remove_outdated(directory.parent, name)
    partial = directory.with_name(f".{directory.name}.{uuid.uuid4().hex}")
    partial.mkdir(parents=True)
    try:
        _write(make_parts(), partial)
        # Processes that fill the same cache at once write the same bytes, so it does not matter whose stay.
        directory.mkdir(exist_ok=True)
        for file in (ARRAYS, MANIFEST):
            (partial / file).replace(directory / file)
    finally:
        remove_own_files(partial)
    if (arrays := _load(directory)) is None:
        raise OSError(f"The cache in {str(directory)!r} does not read back. Remove it, or choose another directory.")
    return arrays


def _write(parts: Parts, directory: pathlib.Path) -> None:
    def file_of(name: str) -> pathlib.Path:
        return directory / f"{name}.npy"

    def append_to(name: str, data: bytes) -> None:
        with storage.open_file(str(file_of(name)), "ab", access=storage.PRIVATE) as file:
            file.write(data)

    arrays, packed = _grow(parts, append_to), directory / ARRAYS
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
    with storage.open_file(str(directory / MANIFEST), "wb", access=storage.PRIVATE) as file:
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
        text = (directory / MANIFEST).read_bytes()
        entries = parse_json(text)["arrays"]
        if text != _manifest(entries):
            return None
        packed = np.asarray(np.memmap(directory / ARRAYS, np.uint8, "r"))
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
