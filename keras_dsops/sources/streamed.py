"""Reads files that have no index: front to back, many at a time."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from keras_dsops import threads
from keras_dsops.catalog import faults
from keras_dsops.catalog.shards import Shard
from keras_dsops.decode.parser import Parser
from keras_dsops.decode.raw import RawRecords, RecordBuffers, copy_records
from keras_dsops.options import Skip, Tuning
from keras_dsops.plan.blocks import OPEN_FILES
from keras_dsops.plan.streaming import FileQueue, StreamPlan
from keras_dsops.plan.window import Batching, Epoch
from keras_dsops.records import framing
from keras_dsops.schema.assumptions import Assumptions
from keras_dsops.sources.base import Reading
from keras_dsops.sources.streamed_file import FileStreamer
from keras_dsops.sources.window_graph import LoadedWindow, WindowLoader, WindowSource
from keras_dsops.storage.buffers import Buffers
from keras_dsops.threads import Helpers

_NO_RECORDS = RawRecords(np.zeros(0, np.uint8), np.zeros(0, np.int64), np.zeros(0, np.int64))

_Runs = Generator[tuple[int, Future[RawRecords]], None, None]


class StreamedSource(WindowSource[StreamPlan]):
    can_seek = False

    def __init__(
        self,
        shards: Sequence[Shard],
        window_bytes: int,
        parser: Parser,
        skip: Skip | None,
        assumptions: Assumptions,
        wants_index: bool,
    ) -> None:
        declared = [shard.kept_of(shard.declared_records) for shard in shards if shard.declared_records is not None]
        super().__init__(shards, sum(declared) if declared and skip is None else None)
        self._window_bytes, self._skip = window_bytes, skip
        self._streamer = FileStreamer(parser, assumptions, warns=wants_index)
        self._faults_reported = sum(len(shard.damage) + len(shard.excluded) for shard in shards)

    def plan(self, batching: Batching) -> StreamPlan:
        steps = None if self.num_records is None else batching.steps_for(self.num_records)
        sizes = np.array([shard.size for shard in self.shards])
        return StreamPlan(sizes, self.record_bytes, batching, self._window_bytes, steps)

    def describe(self) -> dict[str, str]:
        return {"files": f"{self._describe_files()}; streamed"}

    def reads_at_once(self, tuning: Tuning) -> int:
        """Opening a remote file takes a round trip, so all queues wait for theirs together."""
        return max(tuning.cycle_length, OPEN_FILES) if self.may_block else tuning.cycle_length

    def loaders(self, reading: Reading[StreamPlan]) -> Callable[[Epoch, int], Iterator[WindowLoader]]:
        return functools.partial(self._loaders, reading)

    def _loaders(self, reading: Reading[StreamPlan], epoch: Epoch, first_step: int) -> Iterator["_Loader"]:
        plan, log = reading.plan, faults.FaultLog(self._skip)
        queues = plan.queues(epoch.seed)
        # The buffers go with the pass: Keras keeps a dataset of unknown length in a reference cycle.
        room, run_buffers = _Room(), Buffers(spares=2 * threads.cores())
        with contextlib.ExitStack() as stack:
            helpers = stack.enter_context(
                contextlib.closing(Helpers(min(len(queues), self.reads_at_once(reading.tuning))))
            )

            def runs_of(queue: FileQueue) -> _Runs:
                for file in queue.files:
                    yield from self._streamer.runs(
                        self.shards[file], queue.quota, log, run_buffers, helpers, room.store
                    )

            opened = [_OpenQueue(stack.enter_context(contextlib.closing(runs_of(q))), q.quota) for q in queues]
            stream, seeds = _Stream(opened, room, first_step * plan.batching.batch_size), plan.window_seeds(epoch.seed)
            while stream.queues:
                yield _Loader(stream, plan, next(seeds), reading.chunking.rows)
        self.counted_records = stream.delivered
        if len(log.faults) > self._faults_reported:
            self._faults_reported = len(log.faults)
            log.report()


class _Room:
    """The buffer of the window that is being read. Each thread copies its runs in while they are in its cache."""

    def __init__(self) -> None:
        self._buffers, self._lock = RecordBuffers(), threading.Lock()
        self._data, self._size, self._used = _NO_RECORDS.data, 0, 0

    def open(self, size: int) -> None:
        self._data, self._size, self._used = self._buffers.lend(size), size, 0

    def store(self, records: RawRecords) -> RawRecords:
        """The same records. If they fit, their `data` is empty and their starts are in the window's buffer."""
        with self._lock:
            position = self._used
            if position + len(records.data) > self._size:
                return records
            self._used += len(records.data)
        self._data[position : position + len(records.data)] = records.data
        return RawRecords(_NO_RECORDS.data, records.starts + position, records.lengths)

    def close(self, runs: list[RawRecords]) -> tuple[np.ndarray, list[RawRecords]]:
        """The buffer and the runs, with those that did not fit moved in too."""
        if extra := sum(len(run.data) for run in runs):
            smaller, used = self._data, self._used
            self.open(used + extra)
            self._data[:used], self._used = smaller[:used], used
            runs = [self.store(run) if len(run.data) else run for run in runs]
        data, self._data = self._data, _NO_RECORDS.data
        return data, runs


class _OpenQueue(NamedTuple):
    runs: _Runs
    quota: int


@dataclasses.dataclass
class _Stream:
    """What one window of a pass leaves to the next.

    Attributes:
        queues: Those that have more records.
        skipped: How many records the pass passes over, because it starts at a later step.
        carried: The records that did not fill a batch.
        delivered: How many records the windows so far held, with the skipped ones.
    """

    queues: list[_OpenQueue]
    room: _Room
    skipped: int
    carried: RawRecords = _NO_RECORDS
    delivered: int = 0


class _Loader:
    """One part for each queue."""

    def __init__(self, stream: _Stream, plan: StreamPlan, window_seed: int, chunk_rows: int) -> None:
        self._stream, self._plan, self._seed, self._chunk_rows = stream, plan, window_seed, chunk_rows
        self.parts = len(stream.queues)
        self._runs: list[list[Future[RawRecords]]] = [[] for _ in stream.queues]
        self._has_more = [False] * self.parts
        # A queue overshoots its quota by up to half a run. Memory that is not written to costs nothing.
        most = sum(queue.quota + min(queue.quota, framing.RUN_BYTES) // 2 for queue in stream.queues)
        stream.room.open(len(stream.carried.data) + most)

    def read(self, part: int) -> None:
        runs, quota = self._stream.queues[part]
        for size, records in runs:
            self._runs[part].append(records)
            quota -= size
            if quota < min(size, framing.RUN_BYTES) // 2:  # Another run would overshoot by more.
                self._has_more[part] = True
                return

    def finish(self) -> LoadedWindow:
        stream = self._stream
        stream.queues = list(itertools.compress(stream.queues, self._has_more))
        runs, self._runs = [future.result() for future in itertools.chain(*self._runs)], []
        data, runs = stream.room.close([stream.room.store(stream.carried), *runs])
        starts = np.concatenate([run.starts for run in runs])
        lengths = np.concatenate([run.lengths for run in runs], dtype=np.int32)
        order, left = self._plan.order(self._seed, len(starts), is_last=not stream.queues)
        stream.carried = copy_records(RawRecords(data, starts[left], lengths[left].astype(np.int64)))
        due = order[max(stream.skipped - stream.delivered, 0) :]
        stream.delivered += len(order)
        return LoadedWindow(data, starts, lengths, due, np.append(np.arange(0, len(due), self._chunk_rows), len(due)))
