"""A file's bytes from front to back, plain or compressed."""

import contextlib
from typing import Any, Protocol

import numpy as np

from keras_dsops.storage import listings
from keras_dsops.storage.drivers import is_in_store
from keras_dsops.storage.files import file_stat, fill, open_file, read_file, read_into
from keras_dsops.storage.transfers import Download

try:
    from isal import isal_zlib as inflating  # Twice as fast, but not built for every machine.
except ImportError:
    import zlib as inflating  # type: ignore[no-redef]

EDGE_BYTES = 4096

_COMPRESSED_READ_BYTES = 2**16
_MAX_DOCUMENT_BYTES = 2**28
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


class Edges:
    """A stream that keeps its first and last bytes, so that they need no reads of their own."""

    def __init__(self) -> None:
        self.head, self.tail, self.size = b"", b"", 0

    def of(self, file: Stream) -> "Edges":
        self._file = file
        self._unread = self.head = file.read(EDGE_BYTES)
        self._note(self.head)
        return self

    def _note(self, data: Any) -> None:
        self.tail, self.size = (self.tail + bytes(data[-EDGE_BYTES:]))[-EDGE_BYTES:], self.size + len(data)

    def read(self, size: int) -> bytes:
        early, self._unread = self._unread[:size], self._unread[size:]
        self._note(late := self._file.read(size - len(early)) if size > len(early) else b"")
        return early + late

    def readinto(self, room: np.ndarray) -> int:
        early, self._unread = self._unread[: len(room)], self._unread[len(room) :]
        room[: len(early)], rest = np.frombuffer(early, np.uint8), room[len(early) :]
        self._note(late := rest[: fill(self._file, rest) if len(rest) else 0])
        return len(early) + len(late)

    def close(self) -> None:
        self._file.close()


def open_stream(path: str, compression: str, ahead: int = 0, size: int | None = None) -> Stream:
    """The uncompressed bytes of a file, front to back.

    From a store, up to `ahead` bytes are fetched early, and a `size` that is known saves a request.
    """
    file: Stream
    if is_in_store(path):
        file = Download(path, 0, file_stat(path).size if size is None else size, max(ahead, _COMPRESSED_READ_BYTES))
    else:
        file = _Reopened(path)
    return Inflater(file) if compression else file


def read_document(path: str) -> bytes:
    """All of a small file, such as a schema. If it was compressed on its way into a store, it is unpacked."""
    if not (is_in_store(path) and listings.entry_at(path).is_gzip_encoded):
        return read_file(path)
    with contextlib.closing(open_stream(path, "GZIP")) as stream:
        try:
            return stream.read(_MAX_DOCUMENT_BYTES)
        except InflateError as error:
            raise OSError(f"{path!r} is marked as gzip, but cannot be unpacked ({error}). Upload it again.") from None
