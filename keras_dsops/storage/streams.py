"""A file's bytes from front to back, plain or compressed."""

from typing import Any, Protocol

import numpy as np

from keras_dsops.storage.files import open_file, read_file, read_into
from keras_dsops.storage.paths import is_local

try:
    from isal import isal_zlib as inflating  # Twice as fast, but not built for every machine.
except ImportError:
    import zlib as inflating  # type: ignore[no-redef]

_COMPRESSED_READ_BYTES = 2**16
_DAMAGED: Any = inflating.error
_GZIP_OR_ZLIB = inflating.MAX_WBITS | 32


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def close(self) -> None: ...


class InflateError(Exception):
    """A compressed stream cannot be read further."""


class Inflater:
    """Reads any number of concatenated gzip or zlib streams, with bounded memory."""

    def __init__(self, file: Stream) -> None:
        self._file = file
        self._decoder = inflating.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""
        self.is_cut = False

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0:
            self._input = self._input or self._file.read(_COMPRESSED_READ_BYTES)
            if self._decoder.eof:
                if not self._input:
                    break
                self._decoder = inflating.decompressobj(_GZIP_OR_ZLIB)
            try:
                part = self._decoder.decompress(self._input, size)
            except _DAMAGED as error:
                raise InflateError(str(error)) from error
            if not (part or self._input or self._decoder.eof):
                self.is_cut = True
                break
            self._input = self._decoder.unused_data if self._decoder.eof else self._decoder.unconsumed_tail
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def close(self) -> None:
        self._file.close()


class _Reopened:
    """Open only during each read, so that any number of files can be read side by side."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0

    def read(self, size: int) -> bytes:
        data = read_file(self._path, self._offset, size)
        self._offset += len(data)
        return data

    def readinto(self, room: np.ndarray) -> int:
        with open_file(self._path) as file:
            size = read_into(file, self._offset, room)
        self._offset += size
        return size

    def close(self) -> None:
        """Nothing is open between reads."""


def open_stream(path: str, compression: str) -> Stream:
    """The uncompressed bytes of a file, front to back."""
    # A file in a bucket does not count towards the limit on open files, and would lose its buffer if it were closed.
    file = _Reopened(path) if is_local(path) or path.startswith("file://") else open_file(path)
    return Inflater(file) if compression else file
