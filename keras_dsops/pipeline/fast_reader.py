"""Reads the blocks of indexed files as bytes, each checked by one checksum."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import BinaryIO, NoReturn

import numpy as np

from keras_dsops.messages import DataError
from keras_dsops.pipeline.layout import Layout, Piece
from keras_dsops.plan.epoch import Plan, Window
from keras_dsops.records import checksums, framing, index_store, storage
from keras_dsops.records.index import FileIndex

_PARTS_PER_WINDOW = 16
_MIN_PART_BYTES = 2**20


def indexed_jobs(layout: Layout, plan: Plan, key: int | None, start: int) -> Iterator["_Job"]:
    streams: dict[int, _Sequential] = {}
    try:
        for window in plan.windows(key, start):
            yield _Job(layout, window, streams)
    finally:
        for stream in list(streams.values()):
            stream.close()


class _Sequential:
    """A compressed file, read forwards. It keeps its last block, which two windows may share."""

    def __init__(self, index: FileIndex) -> None:
        self._stream = storage.open_stream(index.path, index.compression)
        self._offset, self._block = 0, b""
        self.close = self._stream.close

    def read(self, offset: int, size: int) -> bytes:
        if offset != self._offset or not self._block:
            for position in range(self._offset + len(self._block), offset, framing.RUN_BYTES):
                self._stream.read(min(framing.RUN_BYTES, offset - position))
            self._offset, self._block = offset, self._stream.read(size)
        return self._block


class _Job:
    def __init__(self, layout: Layout, window: Window, streams: dict[int, _Sequential]) -> None:
        self._indexes = layout.indexes
        self._window = window
        self._streams = streams
        self._pieces = list(layout.pieces(window))
        self._groups: list[list[Piece]] = []
        self._positions: dict[tuple[int, int], int] = {}
        part_bytes = max(sum(piece.size for piece in self._pieces) // _PARTS_PER_WINDOW, _MIN_PART_BYTES)
        position, part_start, file = 0, -part_bytes, None
        for piece in sorted(self._pieces, key=lambda piece: (piece.file, piece.offset)):
            may_cut = piece.file != file or not self._indexes[piece.file].compression
            if may_cut and position - part_start >= part_bytes:
                self._groups.append([])
                part_start = position
            self._groups[-1].append(piece)
            self._positions[piece.file, piece.offset] = position
            position, file = position + piece.size, piece.file
        self.parts = len(self._groups)

    def read(self, part: int) -> bytes:
        blocks: list[bytes] = []
        for file, pieces in itertools.groupby(self._groups[part], lambda piece: piece.file):
            try:
                blocks += self._read_file(file, list(pieces))
            except storage.InflateError:
                _explain_change(self._indexes[file])
        return b"".join(blocks)

    def _read_file(self, file: int, pieces: list[Piece]) -> list[bytes]:
        index = self._indexes[file]
        if index.compression:
            if file not in self._streams:
                self._streams[file] = _Sequential(index)
            blocks = [self._streams[file].read(piece.offset, piece.size) for piece in pieces]
            if file in self._window.finished_files:
                self._streams.pop(file).close()
        else:
            with storage.open_file(index.path) as opened:
                blocks = [_read_range(opened, piece) for piece in pieces]
        for piece, block in zip(pieces, blocks, strict=True):
            if len(block) != piece.size or checksums.extend_crc(piece.crc_before, block) != piece.crc_after:
                _explain_change(index)
        return blocks

    def arrange(self) -> tuple[np.ndarray, np.ndarray]:
        for file in self._window.finished_files & self._streams.keys():
            self._streams.pop(file).close()
        starts, lengths = [], []
        for piece in self._pieces:
            in_block = self._indexes[piece.file].lengths[piece.first : piece.stop]
            starts.append(framing.payload_starts(in_block)[piece.rows] + self._positions[piece.file, piece.offset])
            lengths.append(in_block[piece.rows])
        order = self._window.order()
        return np.concatenate(starts).take(order), np.concatenate(lengths).take(order).astype(np.int64)


def _read_range(file: BinaryIO, piece: Piece) -> bytes:
    file.seek(piece.offset)
    return file.read(piece.size)


def _explain_change(index: FileIndex) -> NoReturn:
    with contextlib.suppress(*index_store.FILE_ERRORS):
        storage.remove(index_store.location(index.path, beside=False))
    for item in framing.scan(index.path):
        if isinstance(item, framing.Damage):
            raise DataError(f"{item} It was sound when it was indexed.")
    raise DataError(
        f"{index.path!r} has changed since it was indexed. Build the dataset again; if its index is kept beside "
        "it, first call `build_index(files, beside=True)`."
    )
