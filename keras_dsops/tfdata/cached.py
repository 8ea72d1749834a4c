"""Fills the cache of columns, and serves a plan's chunks from it."""

import dataclasses
import itertools
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from rich.filesize import decimal

from keras_dsops import storage, threads
from keras_dsops.catalog.shards import digest
from keras_dsops.loader import cache
from keras_dsops.loader.chunks import bulk_rows
from keras_dsops.loader.cursor import Cursor
from keras_dsops.loader.description import FilesDescription
from keras_dsops.messages import progress
from keras_dsops.plan.window import Epoch
from keras_dsops.schema.schema import canonical
from keras_dsops.tfdata.cache_columns import ColumnFormat
from keras_dsops.tfdata.decoding.parser import Columns, Parser
from keras_dsops.tfdata.iterator import PlainIterator
from keras_dsops.tfdata.passes import PassStart, passes
from keras_dsops.tfdata.sources import Source

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FACTS_OF_CONTENT = ("file_contents", "records", "validation_split", "subset", "chosen_records")


def for_filling(description: FilesDescription) -> FilesDescription:
    """Each record once, in file order, a chunk to a batch."""
    tuning = description.arguments.tuning
    tuning = dataclasses.replace(tuning, parser="compiled" if tuning.reader == "fast" else tuning.parser)
    plain = dataclasses.replace(description, sample=None).with_arguments(tuning=tuning, cache=False).in_order()
    return plain.rebatched(batch_size=bulk_rows(description.row_bytes), remainder="keep", shuffle=False)


class Cache:
    """Has `files` parse and decode every record once, unless the cache is a directory that has the result.

    Row `i` is the dataset's record `i` in file order.
    """

    def __init__(self, description: FilesDescription, files: Source) -> None:
        def one_pass(start: PassStart) -> tf.data.Dataset:
            return files.decoded(files.chunks(start), lambda columns, _: columns, {})

        columns, place = passes(Cursor(0, is_seeded=True), one_pass, None), description.arguments.cache
        self.format, self._total = ColumnFormat(columns.element_spec), description.reader.num_records or 0
        if isinstance(place, bool):
            self.arrays = cache.in_memory(self._parts(columns, None))
        else:
            root = storage.absolute(storage.normalise(place))
            self.arrays = cache.on_disk(root, _name(description, files.parser), lambda: self._parts(columns, root))

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def gather(self, rows: np.ndarray) -> list[np.ndarray]:
        return self.format.gather(self.arrays, rows)

    def _parts(self, columns: tf.data.Dataset, root: str | None) -> cache.Parts:
        split, rows, size = self.format.splitter(), 0, 0
        free = _memory_limit() if root is None else shutil.disk_usage(root).free
        with progress("Caching", self._total) as advance:
            for chunk in PlainIterator(columns, may_block=False):
                parts = list(split(chunk))
                count = tf.nest.flatten(chunk)[0].shape[0]
                rows, size = rows + count, size + sum(part.nbytes for _, part in parts)
                if (estimate := size * self._total // rows) > free:
                    fix = "Pass a directory, as in `cache='cache/'`" if root is None else f"Free space in {root!r}"
                    limit = "half of this machine's memory" if root is None else "the free space"
                    raise ValueError(
                        f"The cache would take about {decimal(estimate)}, more than {limit} ({decimal(free)}). {fix}."
                    )
                yield from parts
                advance(count)


class CachedSource(Source):
    def __init__(self, description: FilesDescription, parser: Parser, filled: Cache) -> None:
        super().__init__(description, parser)
        self._cache = filled

    def chunks(self, start: PassStart) -> tf.data.Dataset:
        format = self._cache.format
        return start.fetch(self._rows, self._cache.gather, format.gathered_dtypes, format.rebuild, self._calls)

    def _rows(self, epoch: Epoch, first_step: int) -> Iterator[np.ndarray]:
        description: Any = self.description
        firsts = description.reader.layout.blocks.first_records
        windows = description.windows(epoch, first_step)
        for window, rows in threads.one_ahead((each, each.renumbered(firsts[each.blocks])) for each in windows):
            for begin, end in itertools.pairwise(window.chunk_starts(self.chunking.batches).tolist()):
                yield rows[begin:end]

    def columns(self, chunk: Any) -> Columns:
        return chunk

    @property
    def encoded_features(self) -> list[Any]:
        kept_encoded = [name for group in self.parser.image_groups if group.stays_encoded for name in group.pictures]
        return [feature for feature in self.parser.features if feature.name in kept_encoded]

    def _strings(self, chunk: Any) -> list[Any]:
        return [chunk[feature.name] for feature in self.encoded_features]


def _name(description: FilesDescription, parser: Parser) -> cache.Name:
    facts, shards, arguments = description.facts(), description.reader.shards, description.arguments
    data = [[(shard.path, str(shard.rows)) for shard in shards], sorted(parser.schema)]
    # The facts cover the sound records. Where others were lost decides which of them a split or a slice takes.
    records = [[facts[name] for name in _FACTS_OF_CONTENT], [(shard.losses, shard.split_key) for shard in shards]]
    part = [repr(arguments.validation_split), arguments.subset]
    return cache.Name(
        *map(digest, (data, description.chosen, part, [records, canonical(parser.schema), parser.augments]))
    )


def _memory_limit() -> int:
    """A container's limit can be far below the machine's memory."""
    limits = (path.read_text().strip() for path in map(pathlib.Path, _CONTAINER_LIMITS) if path.is_file())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))]) // 2
