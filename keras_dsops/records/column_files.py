"""One feature of one indexed file, kept in the cache directory and memory-mapped.

The file is each part's arrays, a line of JSON that says where they lie, the length of that line, and a CRC of it all.
"""

import contextlib
import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums, index_store
from keras_dsops.records.extraction import ColumnKey
from keras_dsops.records.index import FileIndex
from keras_dsops.records.values import Strings, Values

VERSION = 1

_WORD = struct.Struct("<I")
_ALIGNMENT = 8

Parts = dict[range, Values]  # By the numbers of their records.


def default_directory() -> str:
    return os.path.join(index_store.cache_directory(), "columns")


def _location(directory: str, index: FileIndex, key: ColumnKey) -> str:
    return os.path.join(directory, hashlib.sha256(json.dumps([index.path, key]).encode()).hexdigest()[:40] + ".column")


def _identity(index: FileIndex) -> list[Any]:
    """The marks hold checksums of all of the file's records."""
    return [VERSION, hashlib.sha256(index.marks.tobytes()).hexdigest()]


def load(directory: str, index: FileIndex, key: ColumnKey) -> Parts | None:
    """`None` if it is absent, damaged, or of other records or another version."""
    try:
        data = np.asarray(np.memmap(_location(directory, index, key), np.uint8, "r"))
    except (OSError, ValueError):
        return None
    end = len(data) - 2 * _WORD.size
    if end < 0 or data[-_WORD.size :].tobytes() != _WORD.pack(checksums.crc(data[: -_WORD.size])):
        return None
    identity, *parts = json.loads(data[end - _WORD.unpack_from(data.data, end)[0] : end].tobytes())
    if identity != _identity(index):
        return None

    def values(is_text: bool, places: list[Any]) -> Values:
        counts, items, *strings = (data[begin:end].view(dtype) for begin, end, dtype in places)
        return Values(counts, items, Strings(strings[0], strings[1], is_text) if strings else None)

    return {range(first, stop): values(is_text, places) for first, stop, is_text, places in parts}


@contextlib.contextmanager
def writing(directory: str, index: FileIndex, key: ColumnKey) -> Iterator[Callable[[range, Values], None]]:
    """Yields a function that adds a part. The file appears only when it is whole."""
    footer, size, crc = [_identity(index)], 0, 0
    with storage.replacing(_location(directory, index, key)) as file:

        def write(data: bytes) -> None:
            nonlocal size, crc
            file.write(data)
            size, crc = size + len(data), checksums.extend_crc(crc, data)

        def add(records: range, values: Values) -> None:
            places, strings = [], values.strings
            for array in (values.counts, values.items, *((strings.data, strings.ends) if strings else ())):
                places.append((size, size + array.nbytes, array.dtype.str))
                write(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))
            footer.append([records.start, records.stop, bool(strings and strings.is_text), places])

        yield add
        write(line := json.dumps(footer).encode())
        write(_WORD.pack(len(line)))
        write(_WORD.pack(crc))
