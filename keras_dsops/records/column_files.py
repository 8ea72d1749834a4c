"""One feature of one indexed file, kept in the cache directory and memory-mapped.

The file is each part's arrays, a line of JSON that says where they lie, the length of that line, and a CRC of it all.
"""

import contextlib
import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_dsops.records import checksums, user_cache
from keras_dsops.records.columns import Strings, Values
from keras_dsops.records.extraction import ColumnKey
from keras_dsops.records.index import FileIndex
from keras_dsops.storage.text import parse_json

VERSION = 2

_WORD = struct.Struct("<I")
_ALIGNMENT = 8

Parts = dict[range, Values]  # By the numbers of their records.


def location(index: FileIndex, key: ColumnKey) -> str:
    """The marks hold checksums of all of the file's records."""
    contents, column = (
        hashlib.sha256(data).hexdigest()[:16] for data in (index.marks.tobytes(), json.dumps(key).encode())
    )
    return user_cache.location(user_cache.COLUMNS, index.path, f"-{contents}-{column}.column")


def load(index: FileIndex, key: ColumnKey) -> Parts | None:
    """`None` if it is absent, damaged or of another version."""
    try:
        data = np.asarray(np.memmap(path := location(index, key), np.uint8, "r"))
    except (OSError, ValueError):
        return None
    end = len(data) - 2 * _WORD.size
    if end < 0 or data[-_WORD.size :].tobytes() != _WORD.pack(checksums.crc(data[: -_WORD.size])):
        return None
    version, *parts = parse_json(data[end - _WORD.unpack_from(data.data, end)[0] : end].tobytes())
    if version != VERSION:
        return None
    user_cache.mark_as_used(path)

    def values(is_text: bool, places: list[Any]) -> Values:
        counts, items, *strings = (data[begin:end].view(dtype) for begin, end, dtype in places)
        return Values(counts, items, Strings(strings[0], strings[1], is_text) if strings else None)

    return {range(first, stop): values(is_text, places) for first, stop, is_text, places in parts}


@contextlib.contextmanager
def writing(index: FileIndex, key: ColumnKey) -> Iterator[Callable[[range, Values], None]]:
    """Yields a function that adds a part. The file appears only when it is whole."""
    footer, size, crc = list[Any]([VERSION]), 0, 0
    with user_cache.writing(location(index, key), index.path) as file:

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
