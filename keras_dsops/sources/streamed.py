"""Reads files that have no index: front to back, many at a time, checking each record on the way."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.batches.assembly import PassStart
from keras_dsops.catalog import faults
from keras_dsops.catalog.shards import Shard
from keras_dsops.features.needs import Need, all_met
from keras_dsops.messages import DataError
from keras_dsops.options import Skip
from keras_dsops.plan.blocks import starts_of
from keras_dsops.plan.streaming import FileQueue, StreamPlan
from keras_dsops.plan.window import Batching
from keras_dsops.records import framing, wire
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.survey import Survey
from keras_dsops.records.watch import FileChanged
from keras_dsops.schema.assumptions import Assumptions
from keras_dsops.sources import window_graph
from keras_dsops.sources.base import Reading, RecordSource
from keras_dsops.sources.window_graph import LoadedWindow, WindowBuffers


class _Records(NamedTuple):
    data: bytes
    starts: np.ndarray
    lengths: np.ndarray


_NO_RECORDS = _Records(b"", np.zeros(0, np.int64), np.zeros(0, np.int64))


class StreamedSource(RecordSource[StreamPlan]):
    can_seek = False

    def __init__(
        self,
        shards: Sequence[Shard],
        window_bytes: int,
        needs: Sequence[Need],
        skip: Skip | None,
        assumptions: Assumptions,
    ) -> None:
        declared = [shard.kept_of(shard.declared_records) for shard in shards if shard.declared_records is not None]
        super().__init__(shards, sum(declared) if declared and skip is None else None)
        self._window_bytes, self._needs, self._skip, self._assumptions = window_bytes, needs, skip, assumptions
        self._fitting = {shard for shard in shards if shard.is_surveyed and not len(shard.excluded)}
        self._faults_reported = sum(len(shard.damage) + len(shard.excluded) for shard in shards)

    def plan(self, batching: Batching) -> StreamPlan:
        steps = None if self.num_records is None else batching.steps_for(self.num_records)
        sizes = np.array([shard.size for shard in self.shards])
        return StreamPlan(sizes, self.record_bytes, batching, self._window_bytes, steps)

    def describe(self) -> dict[str, str]:
        return {"files": f"{self._describe_files()}; streamed"}

    def records(self, reading: Reading[StreamPlan], start: PassStart) -> tf.data.Dataset:
        return window_graph.read_chunks(functools.partial(self._loaders, reading), start, reading.tuning.cycle_length)

    def _loaders(self, reading: Reading[StreamPlan], epoch_seed: int, first_step: int) -> Iterator["_Loader"]:
        plan, log = reading.plan, faults.FaultLog(self._skip)
        with contextlib.ExitStack() as stack:
            queues = [
                _OpenQueue(stack.enter_context(contextlib.closing(self._records(queue, log))), queue.quota)
                for queue in plan.queues(epoch_seed)
            ]
            # The buffers go with the pass: Keras keeps a dataset of unknown length in a reference cycle.
            stream = _Stream(queues, _NO_RECORDS, first_step * plan.batching.batch_size, WindowBuffers())
            seeds = plan.window_seeds(epoch_seed)
            while stream.queues:
                yield _Loader(stream, plan, next(seeds), reading.chunking.rows)
        self.counted_records = stream.delivered
        if len(log.faults) > self._faults_reported:
            self._faults_reported = len(log.faults)
            log.report()

    def _records(self, queue: FileQueue, log: faults.FaultLog) -> Generator[_Records, None, None]:
        for shard in (self.shards[file] for file in queue.files):
            fits, count = True, 0
            with contextlib.closing(_scan(shard, min(queue.quota, framing.RUN_BYTES))) as items:
                for item in items:
                    if isinstance(item, Damage):
                        log.add(item)
                        count += item.lost or 0
                        continue
                    misfits = [] if shard in self._fitting else self._check(shard.path, item, log)
                    fits, count = fits and not misfits, count + len(item.lengths)
                    kept = shard.keeps(item.first, len(item.lengths), item.lost)
                    kept = np.ones(len(item.lengths), bool) if kept is None else kept
                    kept[misfits] = False
                    if shard.declared_records is not None and count > shard.declared_records:
                        raise DataError(
                            f"{shard.path!r} has more records than the {shard.declared_records:,} in its metadata."
                        )
                    yield _Records(item.data, item.starts[kept], item.lengths[kept])
                    if shard.rows is not None and item.first + item.lost + len(kept) >= shard.rows.stop:
                        break
                else:
                    if shard.declared_records not in (None, count):
                        raise DataError(
                            f"{shard.path!r} has {count:,} records; its metadata says {shard.declared_records:,}."
                        )
            if fits:
                self._fitting.add(shard)

    def _check(self, path: str, run: Run, log: faults.FaultLog) -> list[int]:
        table = wire.tabulate(run.data, run.starts, run.lengths)
        survey, rows = Survey.of(table), []
        self._assumptions.check(survey, path)
        for row, fault in () if all_met(self._needs, survey) else faults.misfits_in_run(path, run, self._needs, table):
            log.add(fault)
            rows.append(row)
        return rows


def _scan(shard: Shard, run_bytes: int) -> Generator[Run | Damage, None, None]:
    """If the file has changed by being damaged, the error also says where."""
    try:
        yield from framing.scan(shard.path, run_bytes, shard.watch)
    except FileChanged as change:
        with contextlib.suppress(*storage.MISSING):
            for item in framing.scan(shard.path):
                if isinstance(item, Damage) and item not in shard.damage:
                    raise FileChanged(f"{item} {change}") from None
        raise


class _OpenQueue(NamedTuple):
    runs: Generator[_Records, None, None]
    quota: int


@dataclasses.dataclass
class _Stream:
    """What one window of a pass leaves to the next.

    Attributes:
        queues: Those that have more records.
        carried: The records that did not fill a batch.
        skipped: How many records the pass passes over, because it starts at a later step.
        delivered: How many records the windows so far held, with the skipped ones.
    """

    queues: list[_OpenQueue]
    carried: _Records
    skipped: int
    buffers: WindowBuffers
    delivered: int = 0


class _Loader:
    """One part for each queue."""

    def __init__(self, stream: _Stream, plan: StreamPlan, window_seed: int, chunk_rows: int) -> None:
        self._stream, self._plan, self._seed, self._chunk_rows = stream, plan, window_seed, chunk_rows
        self.parts = len(stream.queues)
        self._runs: list[list[_Records]] = [[] for _ in stream.queues]
        self._has_more = [False] * self.parts

    def read(self, part: int) -> None:
        runs, quota = self._stream.queues[part]
        for records in runs:
            self._runs[part].append(records)
            quota -= len(records.data)
            if quota < min(len(records.data), framing.RUN_BYTES) // 2:  # Another run would overshoot by more.
                self._has_more[part] = True
                return

    def finish(self) -> LoadedWindow:
        stream = self._stream
        stream.queues = list(itertools.compress(stream.queues, self._has_more))
        runs, self._runs = [stream.carried, *itertools.chain(*self._runs)], []
        *positions, size = itertools.accumulate((len(records.data) for records in runs), initial=0)
        data = stream.buffers.lend(size)
        np.concatenate([np.frombuffer(records.data, np.uint8) for records in runs], out=data[:size])
        starts = np.concatenate([records.starts + position for records, position in zip(runs, positions, strict=True)])
        lengths = np.concatenate([records.lengths for records in runs])
        order, left = self._plan.order(self._seed, len(starts), is_last=not stream.queues)
        bounds = zip(starts[left].tolist(), (starts[left] + lengths[left]).tolist(), strict=True)
        carried = b"".join(data.data[begin:end] for begin, end in bounds)
        stream.carried = _Records(carried, starts_of(lengths[left]), lengths[left])
        due = order[max(stream.skipped - stream.delivered, 0) :]
        stream.delivered += len(order)
        return LoadedWindow(data, starts, lengths, due, np.append(np.arange(0, len(due), self._chunk_rows), len(due)))
