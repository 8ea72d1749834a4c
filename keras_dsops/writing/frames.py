"""Records in their stored form, many at a time, and a temporary file that holds those that memory cannot."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums

BYTES_AT_A_TIME = 2**21

_ROWS_AT_A_TIME = 1024


class Frames(NamedTuple):
    """Whole frames, and where each ends."""

    data: np.ndarray
    ends: np.ndarray

    def gathered(self, rows: np.ndarray) -> "Frames":
        ends, data = self.ends[rows], self.data.data
        begins = np.where(rows > 0, self.ends[rows - 1], 0)
        parts = [data[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]
        return Frames(np.frombuffer(b"".join(parts), np.uint8), np.cumsum(ends - begins))


def in_frames(payloads: Iterable[bytes]) -> Iterator[Frames]:
    frames, size = [], 0
    for payload in payloads:
        frames.append(checksums.frame(payload))
        if (size := size + len(frames[-1])) >= BYTES_AT_A_TIME or len(frames) == _ROWS_AT_A_TIME:
            yield _joined(frames)
            frames, size = [], 0
    if frames:
        yield _joined(frames)


def _joined(frames: list[bytes]) -> Frames:
    return Frames(np.frombuffer(b"".join(frames), np.uint8), np.cumsum(list(map(len, frames))))


class Spool:
    def __init__(self, file: BinaryIO, directory: str) -> None:
        self._file, self._directory = file, directory
        self.records = 0

    def add(self, frames: Frames) -> int:
        """Returns what `read` takes."""
        offset = self._file.seek(0, os.SEEK_END)
        with storage.naming_errors(self._directory):
            self._file.writelines([np.append(len(frames.ends), frames.ends).astype(np.int64).data, frames.data.data])
            self._file.flush()
        self.records += len(frames.ends)
        return offset

    def read(self, offset: int) -> Frames:
        self._file.seek(offset)
        [count] = np.frombuffer(self._file.read(8), np.int64)
        ends = np.frombuffer(self._file.read(8 * count), np.int64)
        return Frames(np.frombuffer(self._file.read(ends[-1]), np.uint8), ends)


@contextlib.contextmanager
def spool_beside(target: str) -> Iterator[Spool]:
    """The target's disk must have room for such data, and the system's temporary directory may be in memory."""
    directory = storage.parent(target) if storage.is_local(target) else tempfile.gettempdir()
    with tempfile.TemporaryFile(dir=directory) as file:
        yield Spool(file, directory)
