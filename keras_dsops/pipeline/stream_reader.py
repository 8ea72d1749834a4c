"""Reads files that have no index: front to back, many at a time, checking each record on the way."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dsops.catalog import faults
from keras_dsops.catalog.sources import Source, record_bytes
from keras_dsops.messages import DataError, listing, warn
from keras_dsops.options import Skip
from keras_dsops.pipeline.window_graph import Loaded, WindowBuffers
from keras_dsops.plan import blocks, hashing
from keras_dsops.records import framing, storage
from keras_dsops.records.framing import Damage, Run
from keras_dsops.records.watch import FileChanged
from keras_dsops.schema import wire
from keras_dsops.schema.needs import Need, all_met
from keras_dsops.schema.survey import Survey


class _Records(NamedTuple):
    data: bytes
    starts: np.ndarray
    lengths: np.ndarray


_NO_RECORDS = _Records(b"", np.zeros(0, np.int64), np.zeros(0, np.int64))


class Surprises:
    """Warns, once each, of what a schema inferred from a sample did not foresee."""

    def __init__(self, assumed_present: set[str], known: set[str] | None) -> None:
        self._assumed_present = assumed_present
        self._known = known

    def notice(self, survey: Survey, path: str) -> None:
        if missing := {n for n in self._assumed_present.copy() if survey.missing(n)}:
            self._assumed_present -= missing
            warn(
                f"{listing(sorted(missing))} missing from some records of {path!r} "
                f"({max(map(survey.missing, missing)):,} so far), and filled with 0, 0.0 or b''."
            )
        if self._known is not None and (new := set(survey.names) - self._known):
            self._known |= new
            warn(f"{path!r} has {listing(sorted(new))}, not in the sample and so not read. Pass `index=True`.")


class StreamReader:
    def __init__(
        self, sources: Sequence[Source], needs: Sequence[Need], skip: Skip | None, surprises: Surprises
    ) -> None:
        self._sources = sources
        self._needs = needs
        self._skip = skip
        self._surprises = surprises
        self._fitting = {source for source in sources if source.is_surveyed and not source.excluded}
        self._faults_reported = sum(len(source.damage) + len(source.excluded) for source in sources)
        self.records_per_epoch: int | None = None

    def jobs(
        self, key: int | None, start: int, batch_size: int, window_bytes: int, drop: bool, buffers: WindowBuffers
    ) -> Iterator["_Job"]:
        sizes = np.array([source.size for source in self._sources])
        hands = [list(range(len(sizes)))] if key is None else blocks.deal_files(sizes, blocks.OPEN_FILES, key)
        typical = record_bytes(self._sources)
        window_bytes = min(window_bytes * typical // (typical + blocks.RECORD_OVERHEAD), 2**31)
        # Each hand's quota follows its size, so that all of them last through the epoch.
        quotas = [int(window_bytes * (sizes[hand].sum() / max(sizes.sum(), 1))) + 1 for hand in hands]
        tally = faults.Tally(self._skip)
        with contextlib.ExitStack() as stack:
            streams = [
                (stack.enter_context(contextlib.closing(self._records(hand, quota, tally))), quota)
                for hand, quota in zip(hands, quotas, strict=True)
            ]
            job, to_skip, total = None, start * batch_size, 0
            while job is None or job.streams:
                key = None if key is None else hashing.derive(key, "next window")
                job = _Job(
                    job.streams if job else streams,
                    job.carry if job else _NO_RECORDS,
                    key,
                    batch_size,
                    to_skip,
                    drop,
                    buffers,
                )
                yield job
                to_skip, total = max(to_skip - job.count, 0), total + job.count
        self.records_per_epoch = total
        if len(tally.faults) > self._faults_reported:
            self._faults_reported = len(tally.faults)
            tally.report()

    def _records(self, hand: list[int], quota: int, tally: faults.Tally) -> Generator[_Records, None, None]:
        for source in (self._sources[file] for file in hand):
            fits, count = True, 0
            with contextlib.closing(_scan(source, min(quota, framing.RUN_BYTES))) as items:
                for item in items:
                    if isinstance(item, Damage):
                        tally.add(item)
                        count += item.lost or 0
                        continue
                    misfits = [] if source in self._fitting else self._check(source.path, item, tally)
                    fits, count = fits and not misfits, count + len(item.lengths)
                    kept = source.keeps(item.first, len(item.lengths), item.lost)
                    kept = np.ones(len(item.lengths), bool) if kept is None else kept
                    kept[misfits] = False
                    if source.promised is not None and count > source.promised:
                        raise DataError(
                            f"{source.path!r} has more records than the {source.promised:,} in its metadata."
                        )
                    yield _Records(item.data, item.starts[kept], item.lengths[kept])
                    if source.rows is not None and item.first + item.lost + len(kept) >= source.rows.stop:
                        break
                else:
                    if source.promised not in (None, count):
                        raise DataError(
                            f"{source.path!r} has {count:,} records; its metadata says {source.promised:,}."
                        )
            if fits:
                self._fitting.add(source)

    def _check(self, path: str, run: Run, tally: faults.Tally) -> list[int]:
        table = wire.tabulate(run.data, run.starts, run.lengths)
        survey, rows = Survey.of(table), []
        self._surprises.notice(survey, path)
        for row, fault in () if all_met(self._needs, survey) else faults.misfits_in_run(path, run, self._needs, table):
            tally.add(fault)
            rows.append(row)
        return rows


def _scan(source: Source, run_bytes: int) -> Generator[Run | Damage, None, None]:
    """If the file has changed by being damaged, the error also says where."""
    try:
        yield from framing.scan(source.path, run_bytes, source.watch)
    except FileChanged as change:
        with contextlib.suppress(*storage.MISSING):
            for item in framing.scan(source.path):
                if isinstance(item, Damage) and item not in source.damage:
                    raise FileChanged(f"{item} {change}") from None
        raise


class _Job:
    """One part for each stream. `carry` is the records that did not fill a batch in the window before."""

    def __init__(
        self,
        streams: list[tuple[Generator[_Records, None, None], int]],
        carry: _Records,
        key: int | None,
        batch_size: int,
        to_skip: int,
        drop: bool,
        buffers: WindowBuffers,
    ) -> None:
        self._buffers = buffers
        self.streams, self.carry, self.count = streams, carry, 0
        self.parts = len(streams)
        self._key, self._batch_size, self._to_skip, self._drop = key, batch_size, to_skip, drop
        self._runs: list[list[_Records]] = [[] for _ in streams]
        self._has_more = [False] * len(streams)

    def read(self, part: int) -> None:
        stream, quota = self.streams[part]
        for records in stream:
            self._runs[part].append(records)
            quota -= len(records.data)
            if quota < min(len(records.data), framing.RUN_BYTES) // 2:
                self._has_more[part] = True
                return

    def finish(self) -> Loaded:
        self.streams = [stream for stream, has_more in zip(self.streams, self._has_more, strict=True) if has_more]
        runs, self._runs = [self.carry, *itertools.chain(*self._runs)], []
        *positions, size = itertools.accumulate((len(records.data) for records in runs), initial=0)
        data = self._buffers.lend(size)
        np.concatenate([np.frombuffer(records.data, np.uint8) for records in runs], out=data[:size])
        starts = np.concatenate([records.starts + position for records, position in zip(runs, positions, strict=True)])
        lengths = np.concatenate([records.lengths for records in runs])
        order = np.arange(len(starts)) if self._key is None else hashing.permutation(self._key, len(starts))
        self.count = len(order) - (len(order) % self._batch_size if self.streams or self._drop else 0)
        starts_left, lengths_left = starts[order[self.count :]], lengths[order[self.count :]]
        left = b"".join(data.data[start : start + size] for start, size in zip(starts_left, lengths_left, strict=True))
        self.carry = _Records(left, np.cumsum(lengths_left) - lengths_left, lengths_left)
        return Loaded(data, starts, lengths, order[self._to_skip : self.count])
