"""`Tuning(parser="compiled")`: numbers go straight from a window into columns, and the rest to TensorFlow's parser."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.loader.raw import PACKED_DTYPES, RawRecords, pack, unpack
from keras_dsops.ops.python_calls import call_python
from keras_dsops.records.columns import ColumnReader, ColumnSpec
from keras_dsops.schema.requirements import DTYPES, KINDS
from keras_dsops.tfdata.decoding.parser import Parser


def numeric_keys(parser: Parser) -> frozenset[str]:
    return frozenset(key for key, spec in parser.stored.context.items() if spec.dtype != tf.string)


class CompiledParser:
    def __init__(self, parser: Parser) -> None:
        self._keys = numeric_keys(parser)
        # The kernel's defaults cover empty lists too.
        self.parser = Parser(parser.schema, bool(parser.augments), parser.never_empty | self._keys, parser.is_cached)
        stored = self.parser.stored
        self.has_others = bool(len(stored.context) > len(self._keys) or stored.lists or parser.needs_whole_record)
        self._wanted = _grouped({key: spec for key, spec in stored.context.items() if key in self._keys})
        self._reader = ColumnReader(self._wanted)

    def parse(self, take: Callable[[int], RawRecords], chunk_id: tf.Tensor) -> dict[str, Any]:
        def read(chunk_id: np.ndarray) -> list[Any]:
            records = take(int(chunk_id))
            columns = tf.nest.flatten(self._reader.read(records))
            return [np.int32(len(records.starts)), *columns, *(pack(records) if self.has_others else ())]

        dtypes = [[tf.as_dtype(DTYPES[each.kind]), *[tf.int64] * (not each.size)] for each in self._wanted]
        count, *rest = call_python(
            read, [chunk_id], tf.nest.flatten([tf.int32, dtypes, PACKED_DTYPES * self.has_others])
        )
        count.set_shape([])
        tensors, parsed = iter(rest), dict[str, Any]()
        for each in self._wanted:
            if each.size:
                shape = [len(each.names), count, *[each.size] * (each.size > 1)]
                matrix = tf.reshape(tf.slice(next(tensors), [0, 0], [-1, count * each.size]), shape)
                parsed |= zip(each.names, tf.unstack(matrix), strict=True)
            else:
                values, splits = (tf.reshape(next(tensors), [-1]) for _ in range(2))
                parsed[each.names[0]] = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        if self.has_others:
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
