"""One pass of a loader. Threads take its chunks in turn, and each does all the work on a chunk that it takes."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_dsops import threads
from keras_dsops.arrays import elements
from keras_dsops.arrays.cached import ArrayCache
from keras_dsops.arrays.decoder import Decoder
from keras_dsops.arrays.functions import Functions
from keras_dsops.arrays.pictures import Columns
from keras_dsops.arrays.rows import RowPieces
from keras_dsops.arrays.stretches import cut
from keras_dsops.arrays.trial import Trial
from keras_dsops.catalog import undecodable
from keras_dsops.datasets.problems import CHANGED_ROWS
from keras_dsops.datasets.views import change_for
from keras_dsops.loader.cached_columns import for_filling
from keras_dsops.loader.chunks import chunking_of
from keras_dsops.loader.description import FilesDescription
from keras_dsops.loader.raw import LoadedWindow, RawRecords
from keras_dsops.loader.report import changes_in
from keras_dsops.loader.row_plans import RowPlan, row_plan, streamed_row_plan
from keras_dsops.options import parallel_calls
from keras_dsops.plan.window import Epoch
from keras_dsops.storage.buffers import reuse_temporaries
from keras_dsops.structures import flatten

_SPARE_CHUNKS = 2
_TEMPORARY_BYTES = 2**24  # Enough for those of shuffling a window.
_CHUNK_SECONDS = 0.02
_NO_RECORDS = RawRecords(np.zeros(0, np.uint8), np.zeros(0, np.int64), np.zeros(0, np.int64))


class _Task(NamedTuple):
    """A chunk: `batches` of a window, the first of which is `step`.

    `rows` is the plan of the whole window. Under `Slide`, `parsed` has the columns of its records.
    """

    window: LoadedWindow
    batches: range
    step: int
    rows: RowPlan = RowPlan()
    parsed: Columns | None = None

    @property
    def entries(self) -> slice:
        return slice(*self.window.batch_starts[[self.batches.start, self.batches.stop]])


class ArrayPipeline:
    """Turns a description into batches. `kin` is a pipeline of the same call, whose cache it takes if that fits."""

    def __init__(self, description: FilesDescription, kin: "ArrayPipeline | None" = None) -> None:
        self.description, is_cached = description, description.arguments.cache is not False
        self.decoder, self._chunking = Decoder(description, is_cached), chunking_of(description)
        self.functions = Functions(description) if description.arguments.changes_batches else None
        arranger = description.plan.arranger
        # Nothing says how long the user's functions take, so their chunks start small and are then sized by the clock.
        has_functions = bool(self.functions or description.record_transform)
        self._is_paced = has_functions and not (arranger and arranger.has_long_records)
        self._batches_a_chunk = 1 if self._is_paced else self._chunking.batches
        self.trial = Trial(self)
        self._cache: ArrayCache | None = kin._cache if kin and kin._cache and kin._cache.fits(description) else None
        if is_cached and self._cache is None:
            self._cache = ArrayCache(description, self.decoder.columns(_NO_RECORDS), self._all_columns)

    @property
    def members(self) -> Sequence["ArrayPipeline"]:
        """Those that read files for it, as in `Description`."""
        return [self]

    sources = members

    def like(self, description: FilesDescription) -> Self:
        """The pipeline of the same call in other batches, such as one worker's share."""
        return type(self)(description, self)

    def change_for(self, purpose: str) -> str | None:
        """Nothing shows whether Python follows `training`, so a transform is taken to."""
        arguments = self.description.arguments
        return change_for(
            self.description,
            purpose,
            any(each is not None for each in (arguments.transform, arguments.label_transform)),
        )

    def report(self) -> dict[str, str]:
        return changes_in(self.description, self._cache.size if self._cache else 0)

    @property
    def specs(self) -> Any:
        return self.trial.specs

    @property
    def has_random_transform(self) -> bool:
        return self.trial.is_random

    @property
    def has_state(self) -> bool:
        return self.has_random_transform or bool((each := self.description.record_transform) and each.has_state)

    def one_pass(self, epoch: Epoch, first_step: int, finish: Callable[[Any], Any] | None = None) -> Iterator[Any]:
        """Each batch also goes through `finish`, on the thread that has made it."""

        def batches_of(work: _Task) -> list[Any]:
            began, batches = time.perf_counter(), self._decoded(work, epoch)
            if self._needs_more:
                batches = [self._completed(batch, epoch, step) for step, batch in enumerate(batches, work.step)]
            if self._is_paced:
                fitting = _CHUNK_SECONDS * len(batches) / max(time.perf_counter() - began, 1e-6)
                self._batches_a_chunk = min(math.ceil(fitting), self._chunking.batches)
            if len(batches[0]) == 1:
                batches = [x for (x,) in batches]
            return list(map(finish, batches)) if finish else batches

        return self._chained(batches_of, self._chunks(epoch, first_step))

    def decoded_pass(self, epoch: Epoch) -> Iterator[tuple[Any, ...]]:
        """The batches as the user's functions get them."""
        for work in self._chunks(epoch, 0):
            yield from map(
                self._with_padding_rows, self._located(self._decoded, work, epoch), itertools.count(work.step)
            )

    def _chained(self, function: Callable[[_Task], list[Any]], chunks: Iterator[_Task]) -> Iterator[Any]:
        count = parallel_calls(self.description.tuning)
        reuse_temporaries(max(self._chunking.batches * self._chunking.batch_bytes, _TEMPORARY_BYTES))
        made = threads.in_order(functools.partial(self._located, function), chunks, count, count + _SPARE_CHUNKS)
        return itertools.chain.from_iterable(made)

    def _located(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with undecodable.naming_records(self.description.reader.shards):
            return function(*arguments)

    def _all_columns(self) -> Iterator[Columns]:
        files = for_filling(self.description)
        windows = threads.one_ahead(files.reader.windows(files.plan, Epoch(0), 0, files.share))
        chunks = (_Task(each, range(n, n + 1), 0) for each in windows for n in range(len(each.batch_starts) - 1))
        return self._chained(
            lambda work: [self.decoder.columns(work.window.records.take(work.window.order[work.entries]))], chunks
        )

    def _chunks(self, epoch: Epoch, step: int) -> Iterator[_Task]:
        description = self.description
        windows: Iterator[LoadedWindow]
        if self._cache:  # The order is then that of the cache's rows.
            planned = description.windows(epoch, step)
            windows = (LoadedWindow(_NO_RECORDS, description.record_numbers(w), w.batch_starts, w) for w in planned)
        else:
            windows = description.reader.windows(description.plan, epoch, step, description.share)
        prepared = map(functools.partial(self._located, self._prepared, epoch), windows)
        for window, rows, parsed in threads.one_ahead(prepared):
            first, count = 0, len(window.batch_starts) - 1
            while first < count:
                batches = range(first, min(first + self._batches_a_chunk, count))
                yield _Task(window, batches, step + first, rows, parsed)
                first = batches.stop
            step += count

    def _prepared(self, epoch: Epoch, window: LoadedWindow) -> tuple[LoadedWindow, RowPlan, Columns | None]:
        """What all chunks of a window share."""
        description, planned = self.description, window.planned
        if not (planned and description.has_row_plans):
            return window, RowPlan(), None
        rows = row_plan(description, epoch, planned)
        if self._cache or not description.plan.sliding:
            return window, rows, None
        parsed = self.decoder.columns(window.records.take(window.order))
        return LoadedWindow(_NO_RECORDS, planned.order, planned.batch_starts, planned), rows, parsed

    def _columns(self, work: _Task, epoch: Epoch) -> Columns:
        """Those that a chunk's batches are made of."""
        description, decoder, window = self.description, self.decoder, work.window
        order, rows = window.order[work.entries], work.rows.between(work.entries.start, work.entries.stop)
        if description.has_seeded_rows and window.planned is None:
            rows = streamed_row_plan(description, epoch, work.step).between(0, len(order))
        if self._cache:
            columns = self._cache.gather(order, rows, description.stretch_widths)
        elif work.parsed:
            columns = cut(work.parsed, rows, description.stretch_widths)
        else:
            columns = decoder.columns(window.records.take(order))
        if transform := description.record_transform:
            return transform(description, decoder.drawn(columns, rows.draws, transform.late_leaders), rows)
        return decoder.drawn(columns, rows.draws)

    def _decoded(self, work: _Task, epoch: Epoch) -> list[tuple[Any, ...]]:
        description, decoder, window, columns = self.description, self.decoder, work.window, self._columns(work, epoch)
        if description.checks_labels:
            decoder.check_labels(columns)
        starts = (window.batch_starts[work.batches.start : work.batches.stop + 1] - work.entries.start).tolist()
        if (arranger := description.plan.arranger) is None:
            if self._chunking.is_finished_whole:
                return elements.cut(decoder.padded(columns), starts)
            return list(map(decoder.padded, elements.cut(columns, starts)))
        arrangement = window.planned.arrangement  # type: ignore[union-attr]
        if arranger.packs_records:
            return [
                decoder.packed(columns, _pieces_of(arrangement, n, work.entries.start), description.limits)
                for n in work.batches
            ]
        widths = arrangement.batches[work.batches.start : work.batches.stop, 2].tolist()
        return list(map(decoder.padded, elements.cut(columns, starts), widths))

    @functools.cached_property
    def _needs_more(self) -> bool:
        description = self.description
        return bool(self.functions) or description.batch_spec.remainder == "pad" or not description.share.is_whole

    def _real_rows(self, batch: Any, step: int) -> int:
        """A worker that has no row of the short last batch has read one all the same."""
        description = self.description
        is_last = self._chunking.is_cut and step + 1 == description.plan.steps
        short_rows = description.short_rows if is_last and description.batch_spec.remainder != "drop" else 0
        return len(description.share.rows(short_rows)) if short_rows else elements.row_count(batch)

    def _with_padding_rows(self, batch: Any, step: int) -> Any:
        if self.description.batch_spec.remainder != "pad":
            return batch
        size = self._chunking.batch_rows if self._chunking.is_cut else 0
        return elements.filled_up(batch, size, self._real_rows(batch, step))

    def _completed(self, batch: Any, epoch: Epoch, step: int) -> Any:
        """Rows are taken out only after the user's functions, which may rely on a full batch."""
        real_rows, batch = self._real_rows(batch, step), self._with_padding_rows(batch, step)
        rows = elements.row_count(batch)
        batch = self.functions(batch, epoch, step) if self.functions else batch
        if real_rows == rows or self.description.is_padded:
            return batch
        if real_rows and any(len(part) != rows for part in flatten(batch)):
            raise ValueError(CHANGED_ROWS)
        return elements.rows_of(batch, slice(real_rows))


def _pieces_of(arrangement: Any, batch: int, first_entry: int) -> RowPieces:
    (_, first_row, width), (_, stop_row, _) = arrangement.batches[batch : batch + 2].tolist()
    starts = arrangement.row_starts[first_row : stop_row + 1].astype(np.int64)
    entries, *rest = arrangement.pieces[starts[0] : starts[-1]].astype(np.int64).T
    return RowPieces(starts - starts[0], width, entries - first_entry, *rest)
