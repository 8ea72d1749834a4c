"""Where the plan's blocks lie in indexed files."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dsops.catalog.shards import Shard
from keras_dsops.plan.blocks import RECORD_OVERHEAD, Blocks, block_bytes, cut_at_marks
from keras_dsops.records.index import FileIndex


class StoredBlock(NamedTuple):
    """Records `first` to `stop - 1` of a file, in `size` bytes from `offset`.

    The file's running checksum goes from `crc_before` to `crc_after` over them. `kept` picks those that belong to the
    dataset, counted from the block's first.
    """

    file: int
    first: int
    stop: int
    offset: int
    size: int
    crc_before: int
    crc_after: int
    kept: slice | np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Block `i` runs from mark `begin[i]` to mark `end[i]` of its file. A block with no kept record is left out."""

    shards: Sequence[Shard]
    indexes: Sequence[FileIndex]
    blocks: Blocks
    begin: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, shards: Sequence[Shard], window_bytes: int) -> "Layout":
        indexes = [shard.index for shard in shards if shard.index]
        size = block_bytes(window_bytes, sum(shard.surveyed_bytes for shard in shards))
        columns = []
        for file, (shard, index) in enumerate(zip(shards, indexes, strict=True)):
            marks = index.marks[cut_at_marks(index.marks["record"], index.marks["offset"], size)]
            kept = shard.keeps(0, len(index.lengths))
            counts = np.diff(marks["record"] if kept is None else np.append(0, np.cumsum(kept))[marks["record"]])
            used = counts > 0
            columns.append((np.full(used.sum(), file), counts[used], marks[:-1][used], marks[1:][used]))
        files, counts, begin, end = map(np.concatenate, zip(*columns, strict=True))
        sizes = end["offset"] - begin["offset"] + counts * RECORD_OVERHEAD
        sequential = np.array([bool(index.compression) for index in indexes])[files]
        return cls(shards, indexes, Blocks(files, counts, sizes, sequential), begin, end)

    def stored_blocks(self, ids: np.ndarray) -> Iterator[StoredBlock]:
        columns = (self.blocks.file[ids].tolist(), self.begin[ids].tolist(), self.end[ids].tolist())
        for file, (first, offset, crc_before), (stop, end, crc_after) in zip(*columns, strict=True):
            is_kept = self.shards[file].keeps(first, stop - first)
            kept = slice(None) if is_kept is None else np.flatnonzero(is_kept)
            yield StoredBlock(file, first, stop, offset, end - offset, crc_before, crc_after, kept)
