"""Reads the blocks of indexed files as bytes, each checked by one checksum."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from keras_dsops.catalog.changes import explain_change
from keras_dsops.pipeline.layout import Layout, Piece
from keras_dsops.pipeline.window_graph import Loaded, WindowBuffers
from keras_dsops.plan.epoch import Plan, Window
from keras_dsops.records import checksums, framing, storage
from keras_dsops.records.index import FileIndex

_PARTS_PER_WINDOW = 8
_MIN_PART_BYTES = 2**20


def indexed_jobs(layout: Layout, plan: Plan, buffers: WindowBuffers, key: int | None, start: int) -> Iterator["_Job"]:
    streams: dict[int, _Sequential] = {}
    try:
        for window in plan.windows(key, start):
            yield _Job(layout, window, streams, buffers)
    finally:
        for stream in list(streams.values()):
            stream.close()


class _Sequential:
    """A compressed file, read forwards. It keeps its last block, which two windows may share."""

    def __init__(self, index: FileIndex) -> None:
        self._stream = storage.open_stream(index.path, index.compression)
        self._offset, self._block = 0, b""
        self.close = self._stream.close

    def read_into(self, offset: int, room: np.ndarray) -> int:
        if offset != self._offset or not self._block:
            for position in range(self._offset + len(self._block), offset, framing.RUN_BYTES):
                self._stream.read(min(framing.RUN_BYTES, offset - position))
            self._offset, self._block = offset, self._stream.read(len(room))
        room.data[: len(self._block)] = self._block
        return len(self._block)


class _Job:
    """Part 0 works out the order; each other part reads some blocks, in file order, into the buffer."""

    def __init__(self, layout: Layout, window: Window, streams: dict[int, _Sequential], buffers: WindowBuffers) -> None:
        self._indexes = layout.indexes
        self._window = window
        self._streams = streams
        pieces = list(layout.pieces(window))
        rows = np.append(0, np.cumsum(window.stops - window.starts)).tolist()
        self._groups: list[list[tuple[Piece, int, slice]]] = []
        part_bytes = max(sum(piece.size for piece in pieces) // _PARTS_PER_WINDOW, _MIN_PART_BYTES)
        position, part_start, file = 0, -part_bytes, None
        for number, piece in sorted(enumerate(pieces), key=lambda item: (item[1].file, item[1].offset)):
            may_cut = piece.file != file or not self._indexes[piece.file].compression
            if may_cut and position - part_start >= part_bytes:
                self._groups.append([])
                part_start = position
            self._groups[-1].append((piece, position, slice(rows[number], rows[number + 1])))
            position, file = position + piece.size, piece.file
        self.parts = len(self._groups) + 1
        self._data = buffers.lend(position)
        self._starts, self._lengths = np.empty(rows[-1], np.int64), np.empty(rows[-1], np.int32)

    def read(self, part: int) -> None:
        if part == 0:
            self._order = self._window.order()
            return
        for file, placed in itertools.groupby(self._groups[part - 1], lambda item: item[0].file):
            index = self._indexes[file]
            with self._opened(file) as read_into:
                for piece, position, rows in placed:
                    block = self._data[position : position + piece.size]
                    if (
                        read_into(piece.offset, block) != piece.size
                        or checksums.extend_crc(piece.crc_before, block) != piece.crc_after
                    ):
                        explain_change(index)
                    lengths = index.lengths[piece.first : piece.stop]
                    self._starts[rows] = framing.payload_starts(lengths)[piece.rows] + position
                    self._lengths[rows] = lengths[piece.rows]

    @contextlib.contextmanager
    def _opened(self, file: int) -> Iterator[Callable[[int, np.ndarray], int]]:
        index = self._indexes[file]
        if not index.compression:
            with storage.open_file(index.path) as opened:
                yield functools.partial(storage.read_into, opened)
            return
        if file not in self._streams:
            self._streams[file] = _Sequential(index)
        try:
            yield self._streams[file].read_into
        except storage.InflateError:
            explain_change(index)
        if file in self._window.finished_files:
            self._streams.pop(file).close()

    def finish(self) -> Loaded:
        for file in self._window.finished_files & self._streams.keys():
            self._streams.pop(file).close()
        return Loaded(self._data, self._starts, self._lengths, self._order)
