"""Fills the column cache, and serves the plan's batches from it."""

import dataclasses
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from rich.filesize import decimal

from keras_dsops.cache import store
from keras_dsops.cache.columns import Arrays, ColumnFormat
from keras_dsops.messages import progress
from keras_dsops.ops import stages
from keras_dsops.ops.python_calls import call_python
from keras_dsops.ops.rows import in_slices
from keras_dsops.pipeline.layout import Layout
from keras_dsops.pipeline.recipe import Recipe, digest
from keras_dsops.records import paths
from keras_dsops.schema.schema import canonical

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FACTS_OF_CONTENT = ("file_contents", "records", "validation_split", "subset")


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnCache:
    """Row `i` is the dataset's record `i` in file order."""

    format: ColumnFormat
    arrays: Arrays

    def row_numbers(self, recipe: Recipe, layout: Layout, key: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
        """The same chunks as the readers', as numbers."""
        firsts = np.cumsum(layout.blocks.records) - layout.blocks.records

        def windows(key: int, start: int) -> Iterator[np.ndarray]:
            for window in recipe.plan(layout).windows(recipe.order_key(key), start):
                counts = window.stops - window.starts
                shifts = np.repeat(firsts[window.blocks] + window.starts - (np.cumsum(counts) - counts), counts)
                order = window.order()
                order += shifts.take(order)
                yield order

        orders = stages.from_python(windows, [key, start], tf.TensorSpec([None], tf.int64)).prefetch(1)
        return stages.flat_map(orders, lambda order: in_slices(order, recipe.chunk_rows))

    def columns(self, rows: tf.Tensor) -> Any:
        gathered = call_python(lambda rows: self.format.gather(self.arrays, rows), [rows], self.format.gathered_dtypes)
        return self.format.rebuild(gathered)


def fill_cache(recipe: Recipe, columns: tf.data.Dataset, place: bool | paths.Path) -> ColumnCache:
    """`columns` gives every record once, in file order."""
    column_format, total = ColumnFormat(columns.element_spec), recipe.num_records or 0
    root = None if isinstance(place, bool) else paths.absolute(paths.normalise(place))

    def parts() -> store.Parts:
        split, rows, size = column_format.splitter(), 0, 0
        room = _memory_limit() if root is None else shutil.disk_usage(root).free
        with progress("Caching", total) as advance:
            for chunk in columns:
                pieces = list(split(chunk))
                count = tf.nest.flatten(chunk)[0].shape[0]
                rows, size = rows + count, size + sum(piece.nbytes for _, piece in pieces)
                if (estimate := size * total // rows) > room:
                    fix = "Pass a directory, as in `cache='cache/'`" if root is None else f"Free space in {root!r}"
                    limit = "half of this machine's memory" if root is None else "the free space"
                    raise ValueError(
                        f"The cache would take about {decimal(estimate)}, more than {limit} ({decimal(room)}). {fix}."
                    )
                yield from pieces
                advance(count)

    if root is None:
        return ColumnCache(column_format, store.in_memory(parts()))
    facts, parser = recipe.facts(), recipe.parser
    identity = digest(
        [[(source.path, str(source.rows)) for source in recipe.sources], sorted(parser.schema), facts["subset"]]
    )
    # The facts cover the sound records. Where others were lost decides which of them a split or a slice takes.
    gaps = [[(fault.record, fault.lost) for fault in source.damage] for source in recipe.sources]
    contents = digest([[facts[name] for name in _FACTS_OF_CONTENT], gaps, canonical(parser.schema), parser.augments])
    return ColumnCache(column_format, store.on_disk(root, identity, contents, parts))


def _memory_limit() -> int:
    """A container's limit can be far below the machine's memory."""
    limits = (path.read_text().strip() for path in map(pathlib.Path, _CONTAINER_LIMITS) if path.is_file())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))]) // 2
