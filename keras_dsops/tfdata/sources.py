"""From the loader's chunks of records to columns, in the graph."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.catalog import undecodable
from keras_dsops.loader.chunks import Chunk, chunking_of, read_chunks
from keras_dsops.loader.description import FilesDescription
from keras_dsops.loader.raw import pack
from keras_dsops.loader.row_plans import RowPlan
from keras_dsops.ops import internals, stages
from keras_dsops.ops.python_calls import call_python
from keras_dsops.options import parallel_calls
from keras_dsops.plan.window import Epoch
from keras_dsops.records.columns import ColumnReader, ColumnSpec
from keras_dsops.schema.requirements import DTYPES, KINDS
from keras_dsops.storage.buffers import reuse_temporaries
from keras_dsops.tfdata.decoding.image_groups import values_and_records
from keras_dsops.tfdata.decoding.kinds import strings_of
from keras_dsops.tfdata.decoding.parser import Columns, Parser
from keras_dsops.tfdata.passes import PassStart

_PACKED_DTYPES = [tf.uint8, tf.int32, tf.int32, tf.string]
_COPIES_OF_A_CHUNK = 3
_MOST_ROWS_REUSED = 2**14  # For tiny records, more would gain no speed, and each thread's heap would keep it.


class ColumnSource:
    """Gives the columns of chunks that have been parsed before. Only their pictures may still be encoded."""

    def __init__(self, description: FilesDescription, parser: Parser) -> None:
        self.description, self.parser = description, parser
        self.chunking, self._calls = chunking_of(description), parallel_calls(description.tuning)

    def parts(self, chunks: tf.data.Dataset, row_plans: Any, beside: dict[str, tf.data.Dataset]) -> tf.data.Dataset:
        """A dict for each chunk: itself, its `"rows"` if there are `row_plans`, and an element of each `beside`."""
        rows = {} if row_plans is None else {"rows": stages.flat_map(row_plans, in_chunks)}
        return tf.data.Dataset.zip({"chunk": chunks, **rows, **beside})

    def columns(self, parts: dict[str, Any]) -> Columns:
        raise NotImplementedError

    @property
    def encoded_features(self) -> list[Any]:
        """Those of a chunk that may fail to decode."""
        kept_encoded = [name for group in self.parser.image_groups if group.stays_encoded for name in group.pictures]
        return [feature for feature in self.parser.features if feature.name in kept_encoded]

    def _strings(self, parts: dict[str, Any]) -> list[Any]:
        columns = self.columns(parts)
        return [columns[feature.name] for feature in self.encoded_features]

    def decoded(self, parts: tf.data.Dataset, finish: Callable[[Columns, Any], Any]) -> tf.data.Dataset:
        """One parallel map, which gives `finish` each chunk's columns and its `parts`."""

        def decode(own: dict[str, Any]) -> Any:
            return finish(self.columns(own), own)

        def explain(own: dict[str, Any]) -> tf.Tensor:
            flat = tf.nest.flatten(list(map(values_and_records, self._strings(own))))
            return call_python(self._raise_if_undecodable, flat, tf.bool)

        options = self._calls, self.description.tuning.deterministic, not self.parser.decodes_one_by_one
        if self.encoded_features and not self.description.arguments.service:
            return stages.apply_or_explain(parts, decode, explain, *options)
        return stages.apply(parts, decode, *options)

    def _raise_if_undecodable(self, *flat: np.ndarray) -> bool:
        """Looks for the value in the files, so that the error can name its record."""
        features = self.encoded_features
        encoded = {each.name: (flat[2 * number], flat[2 * number + 1]) for number, each in enumerate(features)}
        with undecodable.naming_records(self.description.reader.shards):
            undecodable.check_values(features, flat[::2])
            for group in (group for group in self.parser.image_groups if group.leader in encoded):
                group.check_proportions(encoded)
        return False


def in_chunks(chunk_starts: tf.Tensor, rows: RowPlan) -> tf.data.Dataset:
    """From the plan of a window's rows to that of each of its chunks."""
    return stages.apply(tf.data.Dataset.from_tensor_slices((chunk_starts[:-1], chunk_starts[1:])), rows.between)


class ChunkSource(ColumnSource):
    """Fetches chunks of records through the parallel interleave, and parses them with the parse op.

    Each subclass gets the same columns in another way.
    """

    def __init__(self, description: FilesDescription, parser: Parser) -> None:
        super().__init__(description, parser)
        if description.plan.sliding:  # Its chunks are then whole windows.
            self._calls = 1

    def records(self, start: PassStart) -> tf.data.Dataset:
        """Chunks of serialized records."""
        rows = min(self.chunking.batches * self.chunking.batch_rows, _MOST_ROWS_REUSED)
        reuse_temporaries(_COPIES_OF_A_CHUNK * rows * self.chunking.row_bytes)
        return start.fetch(self._read, lambda chunk: pack(chunk.records()), _PACKED_DTYPES, unpack, self._calls)

    def _read(self, epoch: Epoch, first_step: int) -> Iterator[Chunk]:
        return read_chunks(self.description, epoch, first_step)

    def parsed(self, records: tf.data.Dataset) -> tf.data.Dataset:
        return self.parser.parse_dataset(records, self._calls, self.description.tuning.deterministic)

    def chunks(self, start: PassStart) -> tf.data.Dataset:
        """What `columns` takes. Each is a whole number of batches."""
        return self.parsed(self.records(start))

    def columns(self, parts: dict[str, Any]) -> Columns:
        return self.parser.columns(parts["chunk"])

    @property
    def encoded_features(self) -> list[Any]:
        later = super().encoded_features if self.description.plan.sliding else ()  # Once the stretches have been cut.
        return [feature for feature in self.parser.encoded_features if feature not in later]

    def _strings(self, parts: dict[str, Any]) -> list[Any]:
        filled = self.parser.stored.with_defaults(parts["chunk"])
        return [strings_of(feature, filled) for feature in self.encoded_features]


def unpack(*packed: tf.Tensor) -> tf.Tensor:
    """A vector of records, from what `pack` gives."""
    specs = tuple(tf.TensorSpec(None, dtype) for dtype in _PACKED_DTYPES)
    ways = [internals.trace_once(way, specs)[0] for way in (_cut_apart, _as_given)]
    records = stages.switch_traced(tf.minimum(tf.size(packed[-1]), 1), ways, packed, tf.string)
    records.set_shape([None])
    return records


def _cut_apart(packed: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    """No op turns bytes into a string, but a serialized tensor is a string that ends in them."""
    whole = tf.io.serialize_tensor(packed)
    header = tf.strings.length(whole) - tf.size(packed)
    return tf.strings.substr(whole, starts + header, lengths)


def _as_given(*packed: tf.Tensor) -> tf.Tensor:
    return packed[-1]


def numeric_keys(parser: Parser) -> frozenset[str]:
    return frozenset(key for key, spec in parser.stored.context.items() if spec.dtype != tf.string)


class CompiledSource(ChunkSource):
    """`Tuning(parser="compiled")`: a kernel takes numbers straight from a window, and TensorFlow parses the rest."""

    def __init__(self, description: FilesDescription, parser: Parser) -> None:
        self._keys = numeric_keys(parser)
        # The kernel's defaults cover empty lists too.
        parser = Parser(parser.schema, parser.is_training, parser.never_empty | self._keys, parser.is_cached)
        super().__init__(description, parser)
        stored = parser.stored
        self._has_others = bool(len(stored.context) > len(self._keys) or stored.lists or parser.needs_whole_record)
        self._specs = _grouped({key: spec for key, spec in stored.context.items() if key in self._keys})
        self._reader = ColumnReader(self._specs)

    def chunks(self, start: PassStart) -> tf.data.Dataset:
        of_columns = [[DTYPES[each.kind]] if each.size else [DTYPES[each.kind], tf.int64] for each in self._specs]
        dtypes = tf.nest.flatten([tf.int32, of_columns, _PACKED_DTYPES * self._has_others])
        return start.fetch(self._read, self._load, list(map(tf.as_dtype, dtypes)), self._as_parsed, self._calls)

    def _load(self, chunk: Chunk) -> list[Any]:
        records = chunk.records()
        columns = tf.nest.flatten(self._reader.read(records))
        return [np.int32(len(records.starts)), *columns, *(pack(records) if self._has_others else ())]

    def _as_parsed(self, count: tf.Tensor, *loaded: tf.Tensor) -> dict[str, Any]:
        count.set_shape([])
        tensors, parsed = iter(loaded), dict[str, Any]()
        for each in self._specs:
            if each.size:
                shape = [len(each.names), count, *[each.size] * (each.size > 1)]
                matrix = tf.reshape(tf.slice(next(tensors), [0, 0], [-1, count * each.size]), shape)
                parsed |= zip(each.names, tf.unstack(matrix), strict=True)
            else:
                values, splits = (tf.reshape(next(tensors), [-1]) for _ in range(2))
                parsed[each.names[0]] = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        if self._has_others:
            parsed |= self.parser.parse(unpack(*tensors), but=self._keys)
        return parsed


def _grouped(specs: dict[str, Any]) -> list[ColumnSpec]:
    """Each array that goes from Python to the graph costs as much as hundreds of numbers, so there are few."""
    fixed = {key: spec for key, spec in specs.items() if isinstance(spec, tf.io.FixedLenFeature)}
    defaults = {
        key: np.array(spec.default_value, object).ravel().tolist()
        for key, spec in fixed.items()
        if spec.default_value is not None
    }
    groups = collections.defaultdict(list)
    for key, spec in fixed.items():
        groups[KINDS[spec.dtype.name], math.prod(spec.shape)].append(key)
    lists = [ColumnSpec([key], KINDS[spec.dtype.name]) for key, spec in specs.items() if key not in fixed]
    return [ColumnSpec(keys, kind, size, defaults) for (kind, size), keys in groups.items()] + lists
