"""Fills the cache of columns, and serves a plan's chunks from it.

Narrow dense columns of one dtype share a matrix, so that a row costs one memory access. A ragged or string
column is its values, with an array of offsets for each level of nesting.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops import threads
from keras_dsops.loader.cache import Parts
from keras_dsops.loader.cached_columns import CachedColumns
from keras_dsops.loader.description import FilesDescription
from keras_dsops.ops.python_calls import call_python
from keras_dsops.plan.stretches import START
from keras_dsops.plan.window import Epoch
from keras_dsops.storage.buffers import Buffers
from keras_dsops.structures import flatten_with_path
from keras_dsops.tfdata.decoding.parser import Columns, Parser
from keras_dsops.tfdata.iterator import PlainIterator
from keras_dsops.tfdata.passes import PassStart, passes
from keras_dsops.tfdata.sources import ChunkSource, ColumnSource

_WIDEST_SHARED = 16
_SPARE_CHUNKS = 8

Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Group:
    """The columns, by position in the flattened structure, that are stored together."""

    name: str
    members: list[int]
    dtype: tf.DType
    levels: int
    shape: list[int]
    is_shared: bool = False

    @property
    def offsets(self) -> list[str]:
        """A string's bytes are one more level."""
        return [f"{self.name}-offsets{level}" for level in range(self.levels + (self.dtype == tf.string))]


class ColumnFormat:
    def __init__(self, column_specs: Any) -> None:
        self._structure, self._specs = column_specs, tf.nest.flatten(column_specs)
        self._names = [name for (name, *_), _ in flatten_with_path(column_specs)]
        self._groups, shared = [], dict[tf.DType, list[int]]()
        for number, spec in enumerate(self._specs):
            levels = getattr(spec, "ragged_rank", 0)
            shape = spec.shape[1 + levels :]
            if not levels and spec.dtype != tf.string and shape.num_elements() <= _WIDEST_SHARED:
                shared.setdefault(spec.dtype, []).append(number)
            else:
                self._groups.append(_Group(f"column{number}", [number], spec.dtype, levels, shape.as_list()))
        for dtype, members in shared.items():
            self._groups.append(_Group(dtype.name, members, dtype, 0, [sum(self._widths(members))], True))
        self._buffers = {group.name: Buffers(_SPARE_CHUNKS) for group in self._groups}

    def _widths(self, members: list[int]) -> list[int]:
        return [self._specs[member].shape[1:].num_elements() for member in members]

    def splitter(self) -> Callable[[Any], Iterator[tuple[str, np.ndarray]]]:
        """A function from the next rows to what they add to each array. Values are bytes, so any dtype fits `.npy`."""
        ends: dict[str, int] = {}

        def split(columns: Any) -> Iterator[tuple[str, np.ndarray]]:
            flat = tf.nest.flatten(columns)
            for group in self._groups:
                parts = [flat[member] for member in group.members]
                lengths = [level.numpy() for level in parts[0].nested_row_lengths()] if group.levels else []
                if group.is_shared:
                    values = np.concatenate([part.numpy().reshape(len(part), -1) for part in parts], 1)
                else:
                    values = (parts[0].flat_values if group.levels else parts[0]).numpy()
                if group.dtype == tf.string:
                    lengths.append(np.array([len(value) for value in values.flat], np.int64))
                    yield group.name, np.frombuffer(b"".join(values.flat), np.uint8)
                else:
                    yield group.name, values.reshape(len(values), int(np.prod(group.shape))).view(np.uint8)
                for name, level in zip(group.offsets, lengths, strict=True):
                    offsets = ends.get(name, 0) + np.append(0, np.cumsum(level))
                    yield name, offsets[name in ends :]
                    ends[name] = int(offsets[-1])

        return split

    @property
    def gathered_dtypes(self) -> list[tf.DType]:
        return [dtype for group in self._groups for dtype in (*[tf.int64] * group.levels, group.dtype)]

    def gather(
        self, arrays: Arrays, widths: Mapping[str, int], rows: np.ndarray, *stretches: np.ndarray
    ) -> list[np.ndarray]:
        """For each group, its row splits and then its values.

        Under `Slide`, `widths` has the lists to cut, and `stretches` are the `starts` and `rests` of a `RowPlan`.
        """
        gathered = []
        for group in self._groups:
            chosen, values, width = rows, arrays[group.name], widths.get(self._names[group.members[0]])
            for name in group.offsets[: group.levels]:
                starts = arrays[name].take(chosen)
                lengths = arrays[name].take(chosen + 1) - starts
                if width and chosen is rows:
                    starts, lengths = starts + stretches[0], np.minimum(stretches[1], width)
                gathered.append(splits := np.append(0, np.cumsum(lengths)))
                chosen = np.repeat(starts - splits[:-1], lengths) + np.arange(splits[-1])
            if group.dtype == tf.string:
                size, offsets = int(np.prod(group.shape)), arrays[group.offsets[-1]]
                items = (chosen[:, None] * size + np.arange(size)).ravel()
                bounds = zip(offsets.take(items).tolist(), offsets.take(items + 1).tolist(), strict=True)
                gathered.append(np.array([values.data[start:stop].tobytes() for start, stop in bounds], object))
            else:
                room = self._buffers[group.name].lend(len(chosen) * values.shape[1])
                taken = values.take(chosen, 0, room.reshape(len(chosen), values.shape[1]), mode="clip")
                gathered.append(taken.view(group.dtype.as_numpy_dtype))
        return gathered

    def rebuild(self, *gathered: tf.Tensor) -> Any:
        """From what `gather` gave to the structure of columns, in the graph."""
        tensors, flat = iter(gathered), [None] * len(self._specs)
        for group in self._groups:
            splits = [tf.reshape(level, [-1]) for level in itertools.islice(tensors, group.levels)]
            parts = [tf.reshape(next(tensors), [-1, *group.shape])]
            if group.is_shared:
                widths = self._widths(group.members)
                parts = tf.unstack(tf.transpose(parts[0])) if set(widths) == {1} else tf.split(parts[0], widths, 1)
                shapes = (self._specs[member].shape[1:] for member in group.members)
                parts = [
                    p if p.shape[1:] == shape else tf.reshape(p, [-1, *shape])
                    for p, shape in zip(parts, shapes, strict=True)
                ]
            for member, part in zip(group.members, parts, strict=True):
                flat[member] = tf.RaggedTensor.from_nested_row_splits(part, splits, validate=False) if splits else part
        return tf.nest.pack_sequence_as(self._structure, flat)


class Cache(CachedColumns):
    """`files` parses and decodes the records."""

    def __init__(self, description: FilesDescription, files: ChunkSource) -> None:
        def one_pass(start: PassStart) -> tf.data.Dataset:
            return files.decoded(files.parts(files.chunks(start), None, {}), lambda columns, _: columns)

        columns = passes(lambda: (Epoch(0), 0), one_pass, None)
        self.format = ColumnFormat(columns.element_spec)

        def chunks() -> Iterator[tuple[int, Parts]]:
            split = self.format.splitter()
            return (
                (tf.nest.flatten(each)[0].shape[0], split(each)) for each in PlainIterator(columns, may_block=False)
            )

        super().__init__(description, chunks)


class CachedSource(ColumnSource):
    def __init__(self, description: FilesDescription, parser: Parser, filled: Cache) -> None:
        super().__init__(description, parser)
        self._cache = filled

    def chunks(self, start: PassStart) -> tf.data.Dataset:
        """Only the numbers of rows. They are gathered in the map that uses them, while they are in the CPU's cache."""
        return start.from_python(self._rows, tf.TensorSpec([None], tf.int64))

    def _rows(self, epoch: Epoch, first_step: int) -> Iterator[np.ndarray]:
        windows = self.description.windows(epoch, first_step)
        for window, rows in threads.one_ahead((each, self.description.record_numbers(each)) for each in windows):
            for begin, end in itertools.pairwise(window.chunk_starts(self.chunking.batches).tolist()):
                yield rows[begin:end]

    def columns(self, parts: dict[str, Any]) -> Columns:
        format, rows = self._cache.format, parts["rows"] if self.description.plan.sliding else None
        arguments = [parts["chunk"], *((rows.starts, rows.rests) if rows else ())]
        columns = format.rebuild(*call_python(self._gather, arguments, format.gathered_dtypes))
        return columns | {START: rows.starts} if rows else columns

    def _gather(self, *rows: np.ndarray) -> list[np.ndarray]:
        return self._cache.format.gather(self._cache.arrays, self.description.stretch_widths, *rows)
