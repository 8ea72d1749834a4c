"""A uniform shuffle of more records than memory holds: deal them into random piles, and shuffle each pile."""

from collections.abc import Iterable, Iterator

import numpy as np

from keras_dsops.writing.frames import BYTES_AT_A_TIME, Frames, spool_beside

MEMORY_BYTES = 2**25

_PILES = 128
_ROWS_AT_A_TIME = 4096


def shuffled(records: Iterable[Frames], random: np.random.Generator, target: str) -> Iterator[Frames]:
    """A pile that is still too large is dealt again, so each level serves `_PILES` times as much data."""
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
    count = min(BYTES_AT_A_TIME * len(frames.ends) // len(frames.data) + 1, _ROWS_AT_A_TIME)
    return (frames.gathered(rows[first : first + count]) for first in range(0, len(rows), count))
