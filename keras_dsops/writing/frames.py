"""Records in their stored form, many at a time. A spool holds, and shuffles, more of them than memory can."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from keras_dsops import storage
from keras_dsops.records import checksums

BYTES_AT_A_TIME = 2**21
MEMORY_BYTES = 2**25

_ROWS_AT_A_TIME = 1024
_SHUFFLED_ROWS_AT_A_TIME = 4096
_PILES = 128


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
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.records = 0

    def add(self, frames: Frames) -> int:
        """Returns what `read` takes."""
        offset = self._file.seek(0, os.SEEK_END)
        self._file.writelines([np.append(len(frames.ends), frames.ends).astype(np.int64).data, frames.data.data])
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
    with storage.scratch_file(directory) as file:
        yield Spool(file)


def shuffled(records: Iterable[Frames], random: np.random.Generator, target: str) -> Iterator[Frames]:
    """A uniform shuffle: the records are dealt into random piles, and each pile is shuffled.

    A pile that is still too large is dealt again, so each level serves `_PILES` times as much data.
    """
    loads = _loads(records)
    if (load := next(loads, None)) is None:
        return
    if len(load.data) < MEMORY_BYTES:  # It is the only one.
        yield from _in_order(load, random.permutation(len(load.ends)))
        return
    with spool_beside(target) as spool:
        piles: list[list[int]] = [[] for _ in range(_PILES)]
        while load is not None:
            drawn = random.integers(_PILES, size=len(load.ends), dtype=np.uint8)
            for number, pile in enumerate(piles):
                pile += map(spool.add, _in_order(load, np.flatnonzero(drawn == number)))
            load = next(loads, None)
        for pile in piles:
            parts = map(spool.read, pile)
            yield from parts if spool.records == 1 else shuffled(parts, random, target)


def _loads(records: Iterable[Frames]) -> Iterator[Frames]:
    """Each but the last has at least `MEMORY_BYTES`."""
    data, ends = bytearray(), []
    for frames in records:
        ends.append(frames.ends + len(data))
        data += frames.data.data
        if len(data) >= MEMORY_BYTES:
            yield Frames(np.frombuffer(data, np.uint8), np.concatenate(ends))
            data, ends = bytearray(), []
    if ends:
        yield Frames(np.frombuffer(data, np.uint8), np.concatenate(ends))


def _in_order(frames: Frames, rows: np.ndarray) -> Iterator[Frames]:
    count = min(BYTES_AT_A_TIME * len(frames.ends) // len(frames.data) + 1, _SHUFFLED_ROWS_AT_A_TIME)
    return (frames.gathered(rows[first : first + count]) for first in range(0, len(rows), count))
