"""Reads files that have no index: front to back, many at a time.

MERGED: Reads one file that has no index, checks its records, and leaves its index behind.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_dsops import storage, threads
from keras_dsops.catalog import faults, indexing
from keras_dsops.catalog.faults import FaultLog
from keras_dsops.catalog.shards import Shard
from keras_dsops.loader.raw import RawRecords, RecordBuffers, copy_records
from keras_dsops.messages import DataError
from keras_dsops.options import Skip, Tuning
from keras_dsops.plan.blocks import OPEN_FILES
from keras_dsops.plan.streaming import FileQueue, StreamPlan
from keras_dsops.plan.window import BatchSpec, Epoch
from keras_dsops.records import framing, wire
from keras_dsops.records.feature_counts import FeatureCounts
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.index import FileIndex, IndexBuilder
from keras_dsops.records.kernels.layouts import UNSET
from keras_dsops.records.watch import FileChanged
from keras_dsops.records.wire import SharedFeatureCounter
from keras_dsops.schema.inference import Assumptions
from keras_dsops.schema.requirements import Requirement, all_met
from keras_dsops.storage.buffers import Buffers
from keras_dsops.tfdata.base import Reading
from keras_dsops.tfdata.decoding.parser import Parser
from keras_dsops.tfdata.window_graph import LoadedWindow, WindowLoader, WindowSource
from keras_dsops.threads import Helpers


class FileStreamer:
    """What the passes over a dataset's files share. It `warns` if it cannot save an index."""

    def __init__(self, parser: Parser, assumptions: Assumptions, warns: bool) -> None:
        self._requirements, self._assumptions, self._warns = parser.requirements, assumptions, warns
        self._defaulted = {
            requirement.key for requirement in parser.requirements if requirement.default is not None
        } & parser.never_empty
        self._fitting: set[Shard] = set()  # A whole pass has shown that these need no more checks.
        self._indexed: set[str] = set()

    def runs(
        self,
        shard: Shard,
        quota: int,
        log: FaultLog,
        buffers: Buffers,
        helpers: Helpers,
        store: Callable[[RawRecords], RawRecords],
    ) -> Generator[tuple[int, Future[RawRecords]], None, None]:
        """The size of each run, and its records once they have been checked and given to `store`.

        Each window takes `quota` bytes of the file.
        """
        path, declared = shard.path, shard.declared_records
        check = (
            None
            if shard in self._fitting
            else _FileCheck(path, self._requirements, self._defaulted, self._assumptions, log)
        )
        builder, count, checking = self._index_builder(shard) if check else None, 0, list[Future[RawRecords]]()
        with contextlib.closing(_scan(shard, quota, buffers, builder.edges if builder else None)) as items:
            for item in items:
                if isinstance(item, Damage):
                    log.add(item)
                    builder, count = None, count + (item.lost or 0)
                    continue
                size, count = len(item.data), count + len(item.lengths)
                if declared is not None and count > declared:
                    raise DataError(f"{path!r} has more records than the {declared:,} in its metadata.")
                if builder:
                    builder.add_smaller(item)
                checking = [future for future in checking if not future.done() or future.exception()]
                checking.append(helpers.submit(lambda run: store(_kept(shard, run, check)), item))
                del item  # A waiting queue must keep no buffer in use.
                yield size, checking[-1]
                if shard.rows is not None and count >= shard.rows.stop:
                    builder = None
                    break
            else:
                if declared not in (None, count):
                    raise DataError(f"{path!r} has {count:,} records; its metadata says {declared:,}.")
        for future in checking:
            future.result()
        if check and check.is_clean:
            self._fitting.add(shard)
        if check and builder:
            self._save(builder.finish(check.feature_counter.feature_counts().to_json()))

    def _index_builder(self, shard: Shard) -> IndexBuilder | None:
        if (path := shard.path) in self._indexed:
            return None
        if storage.is_in_store(path) and shard.watch:  # There, to look for an index would take longer than to build it.
            return IndexBuilder(path, shard.watch.file_stat)
        with contextlib.suppress(FileNotFoundError):  # The scan reports that.
            if not indexing.fresh_index(path):
                return IndexBuilder(path)
        return None

    def _save(self, index: FileIndex) -> None:
        failures: list[Exception] = []
        self._indexed.add(index.path)
        indexing.keep(index, failures)
        if failures and self._warns:
            self._warns = False
            indexing.warn_of_unsaved_index(failures[0])


def _kept(shard: Shard, run: Run, check: "_FileCheck | None") -> RawRecords:
    misfits, run = check.misfits(run) if check else ([], run)
    is_kept = shard.keeps(run.first, len(run.lengths), run.lost)
    if is_kept is None and not misfits:
        return RawRecords(run.data, run.starts, run.lengths)
    is_kept = np.ones(len(run.lengths), bool) if is_kept is None else is_kept
    is_kept[misfits] = False
    return RawRecords(run.data, run.starts[is_kept], run.lengths[is_kept])


class _FileCheck:
    """`defaulted` are the keys whose default is left to the parse op, since the sample had no empty list for them."""

    def __init__(
        self,
        path: str,
        requirements: Sequence[Requirement],
        defaulted: set[str],
        assumptions: Assumptions,
        log: FaultLog,
    ) -> None:
        self._path, self._requirements, self._defaulted, self._assumptions, self._log = (
            path,
            requirements,
            defaulted,
            assumptions,
            log,
        )
        self.feature_counter, self.is_clean = SharedFeatureCounter(), True

    def misfits(self, run: Run) -> tuple[list[int], Run]:
        """The records that do not fit, and the run in a form that the parse op takes."""
        with self.feature_counter.borrow() as feature_counter:
            feature_counter.add(run)
            if feature_counter.has_news():
                self._assumptions.check(feature_counts := feature_counter.feature_counts(), self._path)
                if not all_met(self._requirements, feature_counts) or self._with_empty_lists(feature_counts):
                    self.is_clean = False
        if self.is_clean:
            return [], run
        table, rows = wire.tabulate(run), []
        for row, fault in faults.misfits_in_run(self._path, run, self._requirements, table):
            self._log.add(fault)
            rows.append(row)
        return rows, _without_empty_lists(run, table, self._with_empty_lists(table.feature_counts))

    def _with_empty_lists(self, feature_counts: FeatureCounts) -> set[str]:
        return {
            key for key in self._defaulted - feature_counts.never_empty() if (key, False) in feature_counts.features
        }


def _without_empty_lists(run: Run, table: wire.Table, keys: set[str]) -> Run:
    """Writes each record that has an empty list for one of `keys` again, in its place, without that list."""
    columns = [table.columns[key, False] for key in keys]
    is_empty = np.isin(table.column, columns) & (table.most == 0) & (table.kind != UNSET)
    lengths = run.lengths.copy()
    for record in np.unique(table.record[is_empty]).tolist():
        room = run.data[run.starts[record] :][: lengths[record]]
        with contextlib.suppress(DecodeError):
            example = tf.train.SequenceExample.FromString(room.tobytes())
            features = example.context.feature
            for key in [key for key in keys if key in features and not _has_values(features[key])]:
                del features[key]
            if len(shorter := example.SerializeToString()) <= len(room):
                room[: len(shorter)], lengths[record] = np.frombuffer(shorter, np.uint8), len(shorter)
    return dataclasses.replace(run, lengths=lengths)


def _has_values(feature: tf.train.Feature) -> bool:
    return bool(feature.bytes_list.value or feature.float_list.value or feature.int64_list.value)


def _scan(
    shard: Shard, quota: int, buffers: Buffers, edges: storage.Edges | None
) -> Generator[Run | Damage, None, None]:
    """If the file has changed by being damaged, the error also says where."""
    try:
        yield from framing.scan(shard.path, min(quota, framing.RUN_BYTES), shard.watch, buffers, edges, ahead=quota)
    except FileChanged as change:
        with contextlib.suppress(FileNotFoundError):
            for item in framing.scan(shard.path):
                if isinstance(item, Damage) and item not in shard.damage:
                    raise FileChanged(f"{item} {change}") from None
        raise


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

    def plan(self, batching: BatchSpec) -> StreamPlan:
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
            stream, seeds = (
                _Stream(opened, room, first_step * plan.batch_spec.batch_size),
                plan.window_seeds(epoch.seed),
            )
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
