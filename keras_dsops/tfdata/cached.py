"""Fills the column cache, and serves the plan's batches from it."""

import dataclasses
import functools
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from rich.filesize import decimal

from keras_dsops import storage
from keras_dsops.catalog.shards import digest
from keras_dsops.loader import cache
from keras_dsops.loader.cache import Name
from keras_dsops.messages import progress
from keras_dsops.ops import internals, stages
from keras_dsops.ops.python_calls import FunctionOwner, call_python
from keras_dsops.options import Tuning
from keras_dsops.plan.window import WHOLE, BatchSpec, Epoch, WindowPlan, windows_for
from keras_dsops.schema.schema import canonical
from keras_dsops.tfdata.base import LocalSource, Reading, Selection
from keras_dsops.tfdata.cache_columns import ColumnFormat
from keras_dsops.tfdata.chunking import Chunking, bulk_rows
from keras_dsops.tfdata.chunks import Chunks, PassStart, Suspects
from keras_dsops.tfdata.decoding.parser import Columns, Parser
from keras_dsops.tfdata.seekable import SeekableSource

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FACTS_OF_CONTENT = ("file_contents", "records", "validation_split", "subset", "chosen_records")


class CachedSource(LocalSource[WindowPlan]):
    """Parses and decodes every record once, unless `place` is a directory that has the result.

    Row `i` of the cache is the dataset's record `i` in file order.
    """

    holds_windows = False

    def __init__(
        self, files: SeekableSource, parser: Parser, tuning: Tuning, place: bool | storage.Path, selection: Selection
    ) -> None:
        super().__init__(files.shards, files.num_records)
        self._files, self.may_block = files, False
        owner = FunctionOwner()
        with internals.tracing(own_code=True), owner.collecting():
            columns = self._columns_in_file_order(parser, tuning)
        self._format = ColumnFormat(columns.element_spec)
        if isinstance(place, bool):
            self._arrays = cache.in_memory(self._parts(columns, None))
        else:
            root = storage.absolute(storage.normalise(place))
            self._arrays = cache.on_disk(root, self._name(parser, selection), lambda: self._parts(columns, root))

    def plan(self, batching: BatchSpec) -> WindowPlan:
        return self._files.plan(batching)

    def direct(self) -> SeekableSource:
        return self._files

    def describe(self) -> dict[str, str]:
        return self._files.describe() | {"cache": decimal(sum(array.nbytes for array in self._arrays.values()))}

    def chunks(self, reading: Reading[WindowPlan], start: PassStart) -> Chunks:
        def rows_of_windows(epoch: Epoch, first_step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for window in windows_for(reading.plan, epoch, first_step, reading.share):
                rows = window.renumbered(self._files.layout.blocks.first_records[window.blocks])
                yield rows, window.chunk_starts(reading.chunking.batches)

        def rows_of_chunks(rows: tf.Tensor, starts: tf.Tensor) -> tf.data.Dataset:
            bounds = tf.data.Dataset.from_tensor_slices((starts[:-1], starts[1:]))
            return stages.apply(bounds, lambda begin, end: rows[begin:end])

        windows = start.from_python(rows_of_windows, (tf.TensorSpec([None], tf.int64),) * 2).prefetch(1)
        undecoded = [
            name
            for image_group in reading.parser.image_groups
            if image_group.stays_encoded
            for name in image_group.pictures
        ]
        features = [feature for feature in reading.parser.features if feature.name in undecoded]

        def strings(rows: tf.Tensor) -> list[Any]:
            columns = self._gather(rows)
            return [columns[feature.name] for feature in features]

        return Chunks(stages.flat_map(windows, rows_of_chunks), self._gather, suspects=Suspects(features, strings))

    def _gather(self, rows: tf.Tensor) -> Columns:
        gather = functools.partial(self._format.gather, self._arrays)
        return self._format.rebuild(call_python(gather, [rows], self._format.gathered_dtypes))

    def _columns_in_file_order(self, parser: Parser, tuning: Tuning) -> tf.data.Dataset:
        row_bytes, tuning = (
            self.record_bytes + parser.decoded_bytes,
            dataclasses.replace(tuning, deterministic=True, parser="compiled"),
        )
        plan = self._files.plan(BatchSpec(rows := bulk_rows(row_bytes), shuffle=False))
        zero = tf.constant(0, tf.int64)
        chunks = self._files.chunks(
            Reading(plan, WHOLE, parser, Chunking(rows, row_bytes), tuning), PassStart(zero, zero)
        )
        return stages.untuned(chunks.naming_records_of(self.shards).map(lambda columns: columns, parser, tuning))

    def _parts(self, columns: tf.data.Dataset, root: str | None) -> cache.Parts:
        split, rows, size, total = self._format.splitter(), 0, 0, self.num_records or 0
        room = _memory_limit() if root is None else shutil.disk_usage(root).free
        with progress("Caching", total) as advance:
            for chunk in columns:
                parts = list(split(chunk))
                count = tf.nest.flatten(chunk)[0].shape[0]
                rows, size = rows + count, size + sum(part.nbytes for _, part in parts)
                if (estimate := size * total // rows) > room:
                    fix = "Pass a directory, as in `cache='cache/'`" if root is None else f"Free space in {root!r}"
                    limit = "half of this machine's memory" if root is None else "the free space"
                    raise ValueError(
                        f"The cache would take about {decimal(estimate)}, more than {limit} ({decimal(room)}). {fix}."
                    )
                yield from parts
                advance(count)

    def _name(self, parser: Parser, selection: Selection) -> Name:
        facts = self.facts()
        data = [[(shard.path, str(shard.rows)) for shard in self.shards], sorted(parser.schema)]
        # The facts cover the sound records. Where others were lost decides which of them a split or a slice takes.
        records = [[facts[name] for name in _FACTS_OF_CONTENT], [(s.losses, s.split_key) for s in self.shards]]
        contents = [records, canonical(parser.schema), parser.augments]
        return Name(*map(digest, (data, selection.chosen, [selection.split, selection.subset], contents)))


def _memory_limit() -> int:
    """A container's limit can be far below the machine's memory."""
    limits = (path.read_text().strip() for path in map(pathlib.Path, _CONTAINER_LIMITS) if path.is_file())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))]) // 2
