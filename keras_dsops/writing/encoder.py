"""Turns dicts and columns into framed Examples, and notes the schema that restores them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.kernels.layouts import UNSET
from keras_dsops.messages import listing, warn
from keras_dsops.plan.blocks import starts_of
from keras_dsops.records import checksums
from keras_dsops.records.framing import MAX_RECORD_BYTES
from keras_dsops.schema.schema import Schema
from keras_dsops.writing.column import ColumnEncoder, EncodedValues
from keras_dsops.writing.frames import BYTES_AT_A_TIME, Frames, in_frames
from keras_dsops.writing.rows import Table, flattened

_MOST_OVERHEAD = 32  # The tags and lengths around one feature, or around one record.
_STRING_TYPES = {str, bytes, np.str_, type(None)}


class Encoder:
    def __init__(self, float_dtype: str | None = None) -> None:
        self._columns: dict[str, ColumnEncoder] = {}
        self._float_dtype = float_dtype
        self.records = 0

    def encode(self, data: Iterable[Any]) -> Iterator[Frames]:
        for are_tables, items in itertools.groupby(data, lambda item: type(item) is Table):
            if are_tables:
                yield from itertools.chain.from_iterable(map(self._encode_table, items))
            else:
                yield from in_frames(map(self._encode_row, items))

    def _encode_table(self, table: Table) -> Iterator[Frames]:
        from keras_dsops.kernels import writer

        names = sorted(table.columns)
        keys = [name.encode() for name in names]
        key_bytes, key_sizes = np.frombuffer(b"".join(keys), np.uint8), np.array(list(map(len, keys)), np.int64)
        done, count = 0, 1  # Until the size of a record is known.
        while count := min(count, table.length - done):
            columns = [self._encode_column(name, table.columns[name][done : done + count]) for name in names]
            lengths = np.array([len(column.values) for column in columns])
            room = lengths.sum() + count * (key_sizes.sum() + _MOST_OVERHEAD * (len(columns) + 1))
            out, ends = np.empty(room, np.uint8), np.empty(count, np.int64)
            writer.write_frames(
                *(key_bytes, np.append(0, np.cumsum(key_sizes)), np.array([column.kind for column in columns])),
                *(np.concatenate([column.values for column in columns]), starts_of(lengths)),
                *(np.stack([column.sizes for column in columns]), out, ends),
            )
            sizes = np.diff(ends, prepend=0) - checksums.FRAME_OVERHEAD
            _check_size(self.records + int(sizes.argmax()), int(sizes.max()))
            self.records, done = self.records + count, done + count
            yield Frames(out[: ends[-1]], ends)
            count = min(max(BYTES_AT_A_TIME * count // int(ends[-1]), 1), 16 * count)

    def _encode_column(self, name: str, values: Any) -> EncodedValues:
        column, record = self._columns.get(name) or ColumnEncoder(self._float_dtype), self.records
        try:
            if isinstance(values, np.ndarray) and values.dtype.kind not in "OSUT" and values.size:
                encoded = column.encode_numbers(values)
            elif set(map(type, values)) <= _STRING_TYPES:
                encoded = column.encode_strings(values)
            else:
                features = []
                for record, value in enumerate(values, self.records):  # noqa: B007
                    if value is not None:
                        column.write(value, feature := tf.train.Feature())
                    features.append(None if value is None else feature.SerializeToString())
                sizes = np.array([-1 if each is None else len(each) for each in features])
                encoded = EncodedValues(UNSET, np.frombuffer(b"".join(filter(None, features)), np.uint8), sizes)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"Record {record}, feature {name!r}: {error}") from error
        self._columns[name] = column
        return encoded

    def _encode_row(self, row: Any) -> bytes:
        is_example = isinstance(row, tf.train.Example | tf.train.SequenceExample)
        example = row if is_example else self._example_of(row)
        _check_size(self.records, example.ByteSize())
        self.records += 1
        return example.SerializeToString(deterministic=True)

    def _example_of(self, row: object) -> tf.train.Example:
        if not isinstance(row, Mapping):
            raise TypeError(
                f"Record {self.records} must be a dict from name to value, or an Example. "
                f"Received: {type(row).__name__}. For pairs, use `dataset.map(lambda x, y: {{'x': x, 'y': y}})`."
            )
        example = tf.train.Example()
        features, columns = example.features.feature, self._columns
        for name, value in flattened(row):
            try:
                column = columns.get(name) or columns.setdefault(name, ColumnEncoder(self._float_dtype))
                if value is not None:
                    column.write(value, features[name])
            except (ValueError, OverflowError) as error:
                raise ValueError(f"Record {self.records}, feature {name!r}: {error}") from error
        return example

    def finish(self) -> Schema:
        columns = self._columns.items()
        if rounded := [name for name, column in columns if column.is_rounded and self._float_dtype != "float32"]:
            warn(f"Values of {listing(rounded)} were rounded to fit their type. To keep them, give all as float64.")
        if self._float_dtype is None and (raw := [name for name, column in columns if str(column.dtype) == "float64"]):
            warn(
                f"{listing(raw)}: float64 is stored as raw bytes, which other readers and ordinary serving requests do "
                'not understand. Pass `float_dtype="float32"` for ordinary floats, or `float_dtype="float64"`.'
            )
        if cut := [name for name, column in columns if column.has_lost_nanoseconds]:
            warn(f"Times are stored in microseconds, so {listing(cut)} lost nanoseconds. To keep them, write integers.")
        if empty := sorted(name for name, column in columns if column.dtype is None):
            warn(f"No record has a value of {listing(empty)}, so the files will not show that feature.")
        typed = {name: column for name, column in sorted(self._columns.items()) if column.dtype is not None}
        return Schema({name: column.feature(column.count < self.records) for name, column in typed.items()})


def _check_size(record: int, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise ValueError(f"Record {record} has {size:,} bytes; the limit is {MAX_RECORD_BYTES:,}.")
