"""A file of arrays that is memory-mapped. Columns and the cache are stored so.

It holds the arrays, a footer of JSON that says where they lie, the length of the footer, and its CRC.
"""

import itertools
import json
import math
import mmap
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_dsops.records import checksums, user_cache
from keras_dsops.storage.buffers import ALIGNMENT
from keras_dsops.storage.text import parse_json

VERSION = 4

_TRAILER = struct.Struct("<II")


class ArrayEntry(NamedTuple):
    offset: int
    dtype: str
    shape: Sequence[int]
    crc: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * np.dtype(self.dtype).itemsize


class ArrayWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, 0
        self._entries: list[ArrayEntry] = []

    def reserve(self, dtype: np.dtype, shape: Sequence[int], crc: int) -> int:
        """Returns the offset at which the caller is to write the next array."""
        entry = ArrayEntry(self._end + -self._end % ALIGNMENT, dtype.str, shape, crc)
        self._entries.append(entry)
        self._end = entry.end
        return entry.offset

    def add(self, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._file.seek(self.reserve(array.dtype, array.shape, checksums.crc(data)))
        self._file.write(data)

    def finish(self, about: Any) -> None:
        """`about` is any JSON that tells the reader what the arrays are."""
        footer = json.dumps([VERSION, self._end, about, self._entries]).encode()
        self._file.seek(self._end)
        self._file.write(footer + _TRAILER.pack(len(footer), checksums.crc(footer)))


def load(path: str, most_bytes_checked: float = math.inf) -> tuple[Any, list[np.ndarray]] | None:
    """`about` and the arrays, or `None` if the file is absent, damaged or of another version.

    Of a file that is larger than `most_bytes_checked`, only the footer and the size are checked.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        size, crc = _TRAILER.unpack(data[-_TRAILER.size :].tobytes())
        body, footer = data[: -_TRAILER.size - size], data[-_TRAILER.size - size : -_TRAILER.size]
        if checksums.crc(footer) != crc:
            return None
        version, body_bytes, about, entries = parse_json(footer.tobytes())
    except (OSError, ValueError, struct.error):
        return None
    if version != VERSION or len(body) != body_bytes:
        return None
    arrays = []
    for entry in itertools.starmap(ArrayEntry, entries):
        stored = body[entry.offset : entry.end]
        if len(data) <= most_bytes_checked and checksums.crc(stored) != entry.crc:
            return None
        arrays.append(stored.view(entry.dtype).reshape(entry.shape))
    user_cache.mark_as_used(path)
    return about, arrays
