"""Reads one file that has no index, checks its records, and leaves its index behind."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_dsops import storage
from keras_dsops.catalog import faults, indexing
from keras_dsops.catalog.faults import FaultLog
from keras_dsops.catalog.shards import Shard
from keras_dsops.decode.parser import Parser
from keras_dsops.decode.raw import RawRecords
from keras_dsops.features.needs import Need, all_met
from keras_dsops.kernels.layouts import UNSET
from keras_dsops.messages import DataError
from keras_dsops.records import framing, wire
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.index import FileIndex, IndexBuilder
from keras_dsops.records.survey import Survey
from keras_dsops.records.watch import FileChanged
from keras_dsops.records.wire import SharedSurveyor
from keras_dsops.schema.assumptions import Assumptions
from keras_dsops.storage.buffers import Buffers
from keras_dsops.threads import Helpers


class FileStreamer:
    """What the passes over a dataset's files share. It `warns` if it cannot save an index."""

    def __init__(self, parser: Parser, assumptions: Assumptions, warns: bool) -> None:
        self._needs, self._assumptions, self._warns = parser.needs, assumptions, warns
        self._defaulted = {need.key for need in parser.needs if need.default is not None} & parser.never_empty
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
            None if shard in self._fitting else _FileCheck(path, self._needs, self._defaulted, self._assumptions, log)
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
            self._save(builder.finish(check.surveyor.survey().to_json()))

    def _index_builder(self, shard: Shard) -> IndexBuilder | None:
        if (path := shard.path) in self._indexed:
            return None
        if storage.is_in_store(path) and shard.watch:  # There, to look for an index would take longer than to build it.
            return IndexBuilder(path, shard.watch.stamp)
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
        self, path: str, needs: Sequence[Need], defaulted: set[str], assumptions: Assumptions, log: FaultLog
    ) -> None:
        self._path, self._needs, self._defaulted, self._assumptions, self._log = (
            path,
            needs,
            defaulted,
            assumptions,
            log,
        )
        self.surveyor, self.is_clean = SharedSurveyor(), True

    def misfits(self, run: Run) -> tuple[list[int], Run]:
        """The records that do not fit, and the run in a form that the parse op takes."""
        with self.surveyor.borrow() as surveyor:
            surveyor.add(run)
            if surveyor.has_news():
                self._assumptions.check(survey := surveyor.survey(), self._path)
                if not all_met(self._needs, survey) or self._with_empty_lists(survey):
                    self.is_clean = False
        if self.is_clean:
            return [], run
        table, rows = wire.tabulate(run), []
        for row, fault in faults.misfits_in_run(self._path, run, self._needs, table):
            self._log.add(fault)
            rows.append(row)
        return rows, _without_empty_lists(run, table, self._with_empty_lists(table.survey))

    def _with_empty_lists(self, survey: Survey) -> set[str]:
        return {key for key in self._defaulted - survey.never_empty() if (key, False) in survey.features}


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
