"""Where the plan's blocks lie in indexed files."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dsops.catalog.sources import Source
from keras_dsops.pipeline.fingerprints import Fingerprints
from keras_dsops.plan import blocks as planning
from keras_dsops.plan.epoch import Window
from keras_dsops.records.index import FileIndex


class Piece(NamedTuple):
    """A block, and the records that a window takes from it, counted from the block's first."""

    file: int
    first: int
    stop: int
    offset: int
    size: int
    crc_before: int
    crc_after: int
    rows: slice | np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Block `i` runs from mark `begin[i]` to mark `end[i]` of its file."""

    sources: Sequence[Source]
    indexes: Sequence[FileIndex]
    blocks: planning.Blocks
    begin: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, sources: Sequence[Source], window_bytes: int) -> "Layout":
        indexes = [source.index for source in sources if source.index]
        size = planning.block_bytes(window_bytes, sum(source.surveyed_bytes for source in sources))
        columns = []
        for file, (source, index) in enumerate(zip(sources, indexes, strict=True)):
            marks = index.marks[planning.cut_at_marks(index.marks["record"], index.marks["offset"], size)]
            kept = source.keeps(0, len(index.lengths))
            counts = np.diff(marks["record"] if kept is None else np.append(0, np.cumsum(kept))[marks["record"]])
            used = counts > 0
            columns.append((np.full(used.sum(), file), counts[used], marks[:-1][used], marks[1:][used]))
        files, counts, begin, end = map(np.concatenate, zip(*columns, strict=True))
        sizes = end["offset"] - begin["offset"] + counts * planning.RECORD_OVERHEAD
        sequential = np.array([bool(index.compression) for index in indexes])[files]
        return cls(sources, indexes, planning.Blocks(files, counts, sizes, sequential), begin, end)

    @property
    def num_records(self) -> int:
        return int(self.blocks.records.sum())

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        """For the portable reader. They are kept from one epoch to the next."""
        return Fingerprints(self.indexes)

    def pieces(self, window: Window) -> Iterator[Piece]:
        ids = window.blocks
        columns = (self.blocks.file[ids], self.begin[ids], self.end[ids], window.starts, window.stops)
        for file, (first, offset, crc_before), (stop, end, crc_after), low, high in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            kept = self.sources[file].keeps(first, stop - first)
            rows = slice(low, high) if kept is None else np.flatnonzero(kept)[low:high]
            yield Piece(file, first, stop, offset, end - offset, crc_before, crc_after, rows)
