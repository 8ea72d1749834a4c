"""Bytes in files, local or behind `tf.io.gfile`, plain or compressed."""

import contextlib
import errno
import io
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_dsops.records import checksums

MISSING = (FileNotFoundError, tf.errors.NotFoundError)

_COMPRESSED_READ_BYTES = 2**16
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Stamp(NamedTuple):
    """Changes whenever the file does."""

    size: int
    modified: int
    changed: int


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def close(self) -> None: ...


class InflateError(Exception):
    """A compressed stream cannot be read further."""


def is_local(path: str) -> bool:
    return "://" not in path


def stamp(path: str) -> Stamp:
    if is_local(path):
        status = os.stat(path)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    remote = tf.io.gfile.stat(path)
    return Stamp(remote.length, remote.mtime_nsec, 0)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Adds the path to the system's errors. Those about a file that is already open have none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        advice = " (free some space, or choose another directory)" * (error.errno in (errno.ENOSPC, errno.EDQUOT))
        raise OSError(error.errno, f"{error.strerror}{advice}", path) from None


class _NamedOutput(io.FileIO):
    """Lies under a buffer, so it sees each failure to write, and no error of the code that makes the data."""

    def __init__(self, path: str, mode: str, known_as: str) -> None:
        self._known_as = known_as
        with naming(known_as):
            super().__init__(path, mode)

    def write(self, data: Any, /) -> int:
        with naming(self._known_as):
            return super().write(data)

    def close(self) -> None:
        with naming(self._known_as):
            super().close()


def open_file(path: str, mode: str = "rb", known_as: str | None = None) -> BinaryIO:
    """A failure to write names the file. For a temporary one, `known_as` is the name that the user knows."""
    if not is_local(path):
        return tf.io.gfile.GFile(path, mode)  # Its errors name the file already.
    if mode == "rb":
        return open(path, "rb", io.DEFAULT_BUFFER_SIZE)  # A given size saves asking whether it is a terminal.
    return io.BufferedWriter(_NamedOutput(path, mode, known_as or path))


def sync(file: BinaryIO, known_as: str) -> None:
    """Waits until a local file is on the disk. Some file systems report only now that they are full."""
    file.flush()
    with naming(known_as):
        os.fsync(file.fileno())


def read_file(path: str, offset: int = 0, size: int = -1) -> bytes:
    with open_file(path) as file:
        file.seek(offset)
        return file.read(size)


def read_into(file: Any, offset: int, room: np.ndarray) -> int:
    """Returns how many bytes there were."""
    file.seek(offset)
    if hasattr(file, "readinto"):
        return file.readinto(room)
    data = file.read(len(room))
    room.data[: len(data)] = data
    return len(data)


def temporary_name(path: str) -> str:
    """A hidden sibling, which no directory or glob of ours picks up."""
    return os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.partial")


def is_temporary(name: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.partial", name))


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        tf.io.gfile.remove(path)


@contextlib.contextmanager
def replacing(path: str, durable: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole."""
    tf.io.gfile.makedirs(os.path.dirname(path))
    partial = temporary_name(path)
    try:
        with open_file(partial, "wb", known_as=path) as file:
            yield file
            if durable and is_local(path):
                sync(file, path)
        tf.io.gfile.rename(partial, path, overwrite=True)
    finally:
        remove(partial)


def detect_compression(path: str) -> str:
    """Returns "", "GZIP" or "ZLIB". The header's checksum comes first: a plain file can start like gzip."""
    head = read_file(path, size=checksums.HEADER_BYTES)
    if checksums.is_header(head):
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    if len(head) >= 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        # A zero second half means a record length, whose checksum is damaged.
        return "" if head[4:8] == bytes(4) else "ZLIB"
    return ""


class Inflater:
    """Reads any number of concatenated gzip or zlib streams, with bounded memory."""

    def __init__(self, file: Stream) -> None:
        self._file = file
        self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""
        self.is_cut = False

    def read(self, size: int) -> bytes:
        pieces = []
        while size > 0:
            self._input = self._input or self._file.read(_COMPRESSED_READ_BYTES)
            if self._decoder.eof:
                if not self._input:
                    break
                self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._decoder.decompress(self._input, size)
            except zlib.error as error:
                raise InflateError(str(error)) from error
            if not (piece or self._input or self._decoder.eof):
                self.is_cut = True
                break
            self._input = self._decoder.unused_data if self._decoder.eof else self._decoder.unconsumed_tail
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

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

    def close(self) -> None:
        """Nothing is open between reads."""


def open_stream(path: str, compression: str) -> Stream:
    """The uncompressed bytes of a file, front to back."""
    # A file in a bucket does not count towards the limit on open files, and would lose its buffer if it were closed.
    file = _Reopened(path) if is_local(path) or path.startswith("file://") else open_file(path)
    return Inflater(file) if compression else file
