"""Reads the blocks of indexed files as bytes, each checked by one checksum."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_dsops import storage, threads
from keras_dsops.catalog.blocks import Layout, StoredBlock, explain_change
from keras_dsops.catalog.shards import Shard
from keras_dsops.loader.arguments import Arguments
from keras_dsops.loader.raw import LoadedWindow, RawRecords, RecordBuffers
from keras_dsops.options import window_bytes
from keras_dsops.plan.blocks import OPEN_FILES
from keras_dsops.plan.epoch import EpochPlan
from keras_dsops.plan.window import BatchSpec, Epoch, Share, Window, windows_for
from keras_dsops.records import checksums, framing
from keras_dsops.records.index import FileIndex

_PARTS_PER_WINDOW = 8
_MIN_PART_BYTES = 2**20
_MOST_INFLATERS = 4 * OPEN_FILES
_MIN_WINDOWS_ON_A_SERVICE = 16


class IndexedReader:
    """It takes any plan of windows, and so can also read one worker's share, or begin at any step."""

    def __init__(self, shards: Sequence[Shard], arguments: Arguments) -> None:
        self._window_bytes, self._open_files = window_bytes(arguments.tuning), OPEN_FILES
        if arguments.service:
            # A worker takes a whole window at a time, so even small data needs several. It unpacks a compressed file
            # from its start for every window, so a window takes few of them.
            sizes = [shard.counted_bytes for shard in shards]
            self._window_bytes = min(self._window_bytes, sum(sizes) // _MIN_WINDOWS_ON_A_SERVICE + 1)
            self._open_files = min(max(2 * self._window_bytes // max(sizes), 2), OPEN_FILES)
        self.shards, self.layout = shards, Layout.of(shards, self._window_bytes)
        self.is_remote = not all(storage.is_local(shard.path) for shard in shards)
        self.num_records: int | None = int(self.layout.blocks.records.sum())
        self.counted_records = self.num_records
        self._threads, self._buffers = arguments.tuning.cycle_length, RecordBuffers()

    def plan(self, batch_spec: BatchSpec) -> EpochPlan:
        return EpochPlan(self.layout.blocks, batch_spec, self._window_bytes, self._open_files)

    def windows(self, plan: Any, epoch: Epoch, first_step: int, share: Share) -> Iterator[LoadedWindow]:
        with contextlib.closing(_CompressedFiles(self._window_bytes // OPEN_FILES)) as compressed:
            for window in windows_for(plan, epoch, first_step, share):
                yield _WindowReader(self.layout, window, compressed, self._buffers).read(self._threads)
                compressed.close(all_but=_MOST_INFLATERS)


class _CompressedFile:
    """Reads forwards, and starts again if it must go back. It keeps its last block, which two windows may share."""

    def __init__(self, index: FileIndex, ahead: int) -> None:
        self._index, self._ahead = index, ahead
        self._open()

    def _open(self) -> None:
        index = self._index
        self._stream = storage.open_stream(index.path, index.compression, self._ahead, index.file_stat.size)
        self._offset, self._block = 0, b""

    def read_into(self, offset: int, room: np.ndarray) -> int:
        if offset < self._offset:
            self.close()
            self._open()
        if offset != self._offset or not self._block:
            for position in range(self._offset + len(self._block), offset, framing.RUN_BYTES):
                self._stream.read(min(framing.RUN_BYTES, offset - position))
            self._offset, self._block = offset, self._stream.read(len(room))
        room[: len(self._block)] = np.frombuffer(self._block, np.uint8)
        return len(self._block)

    @property
    def is_at_end(self) -> bool:
        return self._offset + len(self._block) == self._index.marks["offset"][-1]

    def close(self) -> None:
        self._stream.close()


class _CompressedFiles:
    """Those that one pass is in the middle of, the last used last. `ahead` is as for `open_stream`."""

    def __init__(self, ahead: int) -> None:
        self._files: dict[FileIndex, _CompressedFile] = {}
        self._ahead = ahead

    def fetch_early(self, index: FileIndex) -> None:
        if index not in self._files and len(self._files) < OPEN_FILES:
            self._files[index] = _CompressedFile(index, self._ahead)

    @contextlib.contextmanager
    def using(self, index: FileIndex, is_needed_again: bool) -> Iterator[_CompressedFile]:
        self._files[index] = file = self._files.pop(index, None) or _CompressedFile(index, self._ahead)
        try:
            yield file
        except storage.InflateError:
            explain_change(index)
        if file.is_at_end and not is_needed_again:
            self._files.pop(index).close()

    def close(self, all_but: int = 0) -> None:
        """A worker may never reach the end of a file, because its last blocks are in other workers' lanes."""
        for index in list(self._files)[: max(len(self._files) - all_but, 0)]:
            self._files.pop(index).close()


class _PlacedBlock(NamedTuple):
    """A block goes to `position` in the window's buffer, and its kept records are `records` of the window's."""

    block: StoredBlock
    position: int
    records: slice


class _WindowReader:
    """Each part is some of a window's blocks, in file order. A compressed file lies within one part."""

    def __init__(self, layout: Layout, window: Window, compressed: _CompressedFiles, buffers: RecordBuffers) -> None:
        self._indexes, self._window, self._compressed = layout.indexes, window, compressed
        self._blocks = blocks = list(layout.stored_blocks(window.blocks))
        bounds = [0, *np.cumsum(window.block_records).tolist()]
        positions = [0, *itertools.accumulate(block.size for block in blocks)]
        self._parts: list[list[_PlacedBlock]] = []
        part_bytes = max(positions[-1] // _PARTS_PER_WINDOW, _MIN_PART_BYTES)
        in_part, file = part_bytes, None
        for number in np.argsort(window.blocks).tolist():
            block = blocks[number]
            may_cut = block.file != file or not self._indexes[block.file].compression
            if may_cut and in_part >= part_bytes:
                self._parts.append([])
                in_part = 0
            self._parts[-1].append(_PlacedBlock(block, positions[number], slice(bounds[number], bounds[number + 1])))
            in_part, file = in_part + block.size, block.file
        self._data = buffers.lend(positions[-1])

    def read(self, thread_count: int) -> LoadedWindow:
        with contextlib.ExitStack() as stack:
            # A store is slow to answer, so all that the window needs from one is asked for at once.
            parts = [(part, stack.enter_context(contextlib.closing(self._request(part)))) for part in self._parts]
            threads.in_parallel(lambda each: self._read_part(*each), parts, thread_count, may_abandon=False)
        return LoadedWindow(self._records(), self._window.order, self._window.batch_starts, self._window)

    def _records(self) -> RawRecords:
        """The blocks lie end to end, and so do the frames in each."""
        stored = [self._indexes[block.file].lengths[block.first : block.stop] for block in self._blocks]
        lengths = np.concatenate(stored, dtype=np.int32, casting="unsafe")
        starts = framing.payload_starts(lengths)
        if any(block.is_kept is not None for block in self._blocks):
            flags = (np.ones(b.stop - b.first, bool) if b.is_kept is None else b.is_kept for b in self._blocks)
            kept = np.flatnonzero(np.concatenate(list(flags)))
            starts, lengths = starts.take(kept), lengths.take(kept)
        return RawRecords(self._data, starts, lengths)

    def _request(self, part: list[_PlacedBlock]) -> storage.Ranges:
        ranges = []
        for file, group in itertools.groupby(part, lambda placed: placed.block.file):
            if not storage.is_in_store((index := self._indexes[file]).path):
                continue
            if index.compression:
                self._compressed.fetch_early(index)
            else:
                ranges += [storage.Range(index.path, placed.block.offset, placed.block.size) for placed in group]
        return storage.Ranges(ranges)

    def _read_part(self, part: list[_PlacedBlock], ranges: storage.Ranges) -> None:
        for file, group in itertools.groupby(part, lambda placed: placed.block.file):
            index, placed = self._indexes[file], list(group)
            with self._opened(index, placed[-1].records, ranges) as read_into:
                for block, position, _ in placed:
                    room = self._data[position : position + block.size]
                    if (
                        read_into(block.offset, room) != block.size
                        or checksums.extend_crc(block.crc_before, room) != block.crc_after
                    ):
                        explain_change(index)

    @contextlib.contextmanager
    def _opened(
        self, index: FileIndex, last_records: slice, ranges: storage.Ranges
    ) -> Iterator[Callable[[int, np.ndarray], int]]:
        if index.compression:
            with self._compressed.using(index, not self._is_delivered[last_records].all()) as file:
                yield file.read_into
        elif storage.is_in_store(index.path):
            yield lambda _offset, room: ranges.readinto(room)
        else:
            with storage.open_file(index.path) as opened:
                yield functools.partial(storage.read_into, opened)

    @functools.cached_property
    def _is_delivered(self) -> np.ndarray:
        """If a block has records that this window does not deliver, the next one may want it too."""
        is_delivered = np.zeros(self._window.block_records.sum(), bool)
        is_delivered[self._window.order] = True
        return is_delivered
