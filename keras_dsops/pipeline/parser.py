"""From serialized records to features: the one piece of code behind the pipeline, the layer and serving.

A column is a feature with its rows still apart: dense, or ragged where lengths vary. Columns can be cached
and gathered. `finish` then does what depends on the batch, such as padding.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops import internals, ops
from keras_dsops.ops import stages
from keras_dsops.ops.common import require
from keras_dsops.pipeline.images import decode_images, scope_for
from keras_dsops.schema import specs
from keras_dsops.schema.features import LIST_ENCODINGS, Delegated, Image, Repeated, Tensor, item_of
from keras_dsops.schema.needs import Need, has_default, record_needs, schema_needs
from keras_dsops.schema.schema import Schema

Columns = dict[str, Any]
_WHOLE_RECORD = "\0record"


class Parser:
    def __init__(self, schema: Schema, augment: bool = False) -> None:
        self.schema = schema
        # These stay encoded in their columns, since each epoch decodes another part of them.
        self.augments = [name for name, feature in schema.items() if augment and _is_random(feature)]
        self.needs = record_needs(schema)
        self._context: dict[str, Any] = {}
        self._lists: dict[str, Any] = {}
        self._delegates = any(isinstance(feature, Delegated) for feature in schema.values())
        for need in schema_needs(schema):
            spec = _stored_spec(need)
            if (self._lists if need.is_list else self._context).setdefault(need.key, spec) != spec:
                raise ValueError(f"`features` reads the key {need.key!r} in two ways. Keep one of them.")

    def parse(self, records: tf.Tensor) -> dict[str, Any]:
        parsed = {_WHOLE_RECORD: records} if self._delegates else {}
        if not self._lists:
            return parsed | (tf.io.parse_example(records, self._context) if self._context else {})
        context, lists, _ = tf.io.parse_sequence_example(records, self._context, self._lists)
        return parsed | context | lists

    def parse_dataset(self, chunks: tf.data.Dataset, calls: int, deterministic: bool) -> tf.data.Dataset:
        if self._lists or self._delegates:
            return stages.apply(chunks, self.parse, calls, deterministic)
        # Every record has been surveyed, so the op's own check would be wasted.
        return ops.parse_example(
            chunks, self._context, num_parallel_calls=calls, deterministic=deterministic, check_records=False
        )

    def columns(self, parsed: dict[str, Any]) -> Columns:
        return {
            name: parsed[name] if name in self.augments else _column(name, feature, parsed)
            for name, feature in self.schema.items()
        }

    def finish(self, columns: Columns, key: tf.Tensor | None = None) -> dict[str, Any]:
        columns = columns | {name: _column(name, self.schema[name], columns, key) for name in self.augments}
        return {name: _finish(name, feature, columns[name]) for name, feature in self.schema.items()}

    @functools.cached_property
    def function(self) -> Any:
        """All three steps as a `tf.function`, from a vector of records to features."""

        def features(records: tf.Tensor) -> dict[str, Any]:
            with internals.tracing(own_code=True):
                return self.finish(self.columns(self.parse(records)))

        return tf.function(features, [tf.TensorSpec([None], tf.string)], autograph=False)

    @property
    def is_dense(self) -> bool:
        """Whether every row of a batch is the same whatever the other rows are."""
        return all(
            isinstance(feature, tf.io.FixedLenFeature | Image)
            or (isinstance(feature, Tensor) and not feature.varies)
            or (isinstance(feature, Repeated) and feature.length and not getattr(feature.feature, "varies", False))
            for feature in self.schema.values()
        )

    @property
    def decodes_one_by_one(self) -> bool:
        items = map(item_of, self.schema.values())
        return any(
            isinstance(item, Image | Delegated) or getattr(item, "encoding", None) == "serialized" for item in items
        )

    @property
    def decoded_bytes(self) -> int:
        """The bytes that a record's images and fixed-length numbers take, once they are parsed and decoded."""
        total = sum((need.size or 1) * need.dtype.size for need in self.needs if need.dtype != tf.string)
        for feature in self.schema.values():
            if isinstance(item := item_of(feature), Image):
                count = getattr(feature, "length", None) or 1
                total += count * math.prod(item.size) * item.channels * tf.as_dtype(item.dtype).size
        return total


def _is_random(feature: Any) -> bool:
    return isinstance(item := item_of(feature), Image) and bool(item.random_crop or item.random_flip)


def _stored_spec(need: Need) -> Any:
    """Whatever may be missing is parsed as ragged, since a default does not cover an empty list."""
    if need.optional:
        return tf.io.RaggedFeature(need.dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature([] if need.size == 1 else [need.size], need.dtype)


def _column(name: str, feature: Any, parsed: dict[str, Any], key: tf.Tensor | None = None) -> Any:
    if isinstance(feature, tf.io.RaggedFeature | tf.io.SparseFeature | tf.io.VarLenFeature):
        return {part: parsed[part] for part in specs.stored_parts(name, feature)}
    if isinstance(feature, Delegated):
        return _delegate(feature, parsed[_WHOLE_RECORD])
    stored = parsed[name]
    fill = _stored_default(item_of(feature))
    if fill is not None and (whole := _whole_default(feature, fill)):
        stored = _with_default(name, whole, stored)
    match feature:
        case tf.io.FixedLenFeature(default_value=None):
            return _shaped(stored, feature.shape)
        case tf.io.FixedLenFeature():
            return _with_default(name, feature, stored)
        case tf.io.FixedLenSequenceFeature():
            return _steps(name, stored, feature.shape, specs.padding_value(feature))
        case Tensor(encoding=encoding) if encoding in LIST_ENCODINGS:
            if feature.shape != (None, None):
                shape = feature.step_shape
                stored = _steps(name, stored, shape, fill) if feature.varies else _shaped(stored, shape)
            return tf.ragged.map_flat_values(lambda values: _cast(name, values, tf.as_dtype(feature.dtype)), stored)
        case Repeated(length=None):
            items = _steps(name, stored, [], fill)
            return items.with_values(_decode(name, feature.feature, items.values, key))
        case Repeated():
            items = _decode(name, feature.feature, tf.reshape(stored, [-1]), key)
            if isinstance(items, tf.RaggedTensor):
                return tf.RaggedTensor.from_row_lengths(
                    items, tf.fill(tf.shape(stored)[:1], tf.cast(feature.length, tf.int64))
                )
            return _shaped(items, [feature.length, *items.shape[1:]])
    return _decode(name, feature, stored, key)


def _finish(name: str, feature: Any, column: Any) -> Any:
    match feature:
        case tf.io.VarLenFeature():
            return column[name].to_sparse()
        case tf.io.SparseFeature():
            return internals.compose_features({name: feature}, {k: v.to_sparse() for k, v in column.items()})[name]
        case tf.io.RaggedFeature():
            parts = {key: part.with_row_splits_dtype(feature.row_splits_dtype) for key, part in column.items()}
            return internals.compose_features({name: feature}, parts)[name]
        case tf.io.FixedLenSequenceFeature():
            return column.to_tensor(specs.padding_value(feature))
    return _padded(item_of(feature), column) if isinstance(column, tf.RaggedTensor) else column


def _padded(item: Any, column: tf.RaggedTensor) -> tf.Tensor:
    """A `Tensor`'s default pads it, so a record that lacks it is all default, like one of a fixed shape."""
    if not (isinstance(item, Tensor) and item.default_value):
        return column.to_tensor()
    # If no record of the batch has values, one step is kept for the default to show in.
    shape = column.bounding_shape()
    dense = column.to_tensor(_filled(item, []), shape=tf.concat([shape[:1], tf.maximum(shape[1:], 1)], 0))
    return tf.ensure_shape(dense, column.shape)


def _delegate(feature: Delegated, records: tf.Tensor) -> Any:
    """Every dimension up to the last that varies is made ragged, so that records can be stacked."""
    spec = feature.spec
    varying = [axis for axis, size in enumerate(spec.shape) if size is None]
    if not varying:
        return tf.map_fn(feature.decode, records, fn_output_signature=spec)

    def decode(record: tf.Tensor) -> Any:
        value = feature.decode(record)
        if isinstance(value, tf.RaggedTensor):
            value = value.to_tensor(shape=spec.shape)
        return tf.RaggedTensor.from_tensor(value, ragged_rank=varying[-1]) if varying[-1] else value

    return tf.map_fn(decode, records, fn_output_signature=tf.RaggedTensorSpec(spec.shape, spec.dtype, varying[-1]))


def _shaped(values: tf.Tensor, shape: Any) -> tf.Tensor:
    return values if values.shape[1:].as_list() == list(shape) else tf.reshape(values, [-1, *shape])


def _filled(feature: Tensor, shape: list[int]) -> np.ndarray:
    return np.full(shape, feature.default_value, tf.as_dtype(feature.dtype).as_numpy_dtype)


def _stored_default(item: Any) -> Any:
    """A `Tensor`'s default as a record would store it: one number of a list, or the bytes of the whole tensor."""
    if not (isinstance(item, Tensor) and has_default(item)):
        return None
    if dtype := LIST_ENCODINGS.get(str(item.encoding)):
        return _filled(item, []).astype(dtype.as_numpy_dtype)
    filled = _filled(item, [size or 0 for size in item.shape])
    return filled.tobytes() if item.encoding == "raw" else tf.make_tensor_proto(filled).SerializeToString()


def _whole_default(feature: Tensor | Repeated, fill: Any) -> tf.io.FixedLenFeature | None:
    """What stands in for the feature where a record lacks it. `None` if no values will do, as padding fills it."""
    if isinstance(feature, Repeated):
        return tf.io.FixedLenFeature([feature.length], tf.string, [fill] * feature.length) if feature.length else None
    if feature.encoding not in LIST_ENCODINGS:
        return tf.io.FixedLenFeature([], tf.string, fill)
    if feature.varies:
        return None
    return tf.io.FixedLenFeature(feature.shape, LIST_ENCODINGS[feature.encoding], np.full(feature.shape, fill).tolist())


def _with_default(name: str, feature: tf.io.FixedLenFeature, stored: tf.RaggedTensor) -> tf.Tensor:
    lengths, size = stored.row_lengths(), math.prod(feature.shape)
    present = tf.minimum(lengths, 1)
    with require(lengths == present * size, f"Feature {name!r} must hold {size} value(s), or none."):
        values = tf.reshape(stored.values, [-1, *feature.shape])
    choices = tf.concat([tf.constant([feature.default_value], feature.dtype), values], 0)
    return tf.gather(choices, tf.cumsum(present) * present)


def _steps(name: str, stored: tf.RaggedTensor, shape: list[int], fill: Any) -> tf.RaggedTensor:
    """Groups a flat list, or a feature list, into `[batch, (steps), *shape]`."""
    size = math.prod(shape)
    if stored.ragged_rank == 2:
        lengths = stored.values.row_lengths()
        with require((lengths == size) | (lengths == 0), f"Each step of feature {name!r} must hold {size} value(s)."):
            dense = stored.values.to_tensor(fill, shape=[None, size])
        return stored.with_values(tf.reshape(dense, [-1, *shape]))
    if not shape:
        return stored
    with require(stored.row_splits % size == 0, f"Feature {name!r} must hold a multiple of {size} values."):
        values = tf.reshape(stored.values, [-1, *shape])
    return tf.RaggedTensor.from_row_splits(values, stored.row_splits // size, validate=False)


def _cast(name: str, values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    converted = values if values.dtype == dtype else tf.cast(values, dtype)
    if values.dtype == dtype or not (dtype.is_integer or dtype.is_bool):
        return converted
    message = f"Feature {name!r} holds a value that {dtype.name} cannot represent. Choose a wider dtype."
    with require(tf.cast(converted, values.dtype) == values, message):
        return tf.identity(converted)


def _decode(name: str, feature: Image | Tensor, encoded: tf.Tensor, key: tf.Tensor | None) -> Any:
    if isinstance(feature, Image):
        return decode_images(name, feature, encoded, key)
    dtype = tf.as_dtype(feature.dtype)
    if feature.encoding == "serialized":
        spec = tf.RaggedTensorSpec(feature.shape, dtype, 0) if feature.varies else tf.TensorSpec(feature.shape, dtype)
        with scope_for(name, "must_have_the_dtype_and_shape_given_to_Tensor"):
            return tf.map_fn(
                lambda one: tf.ensure_shape(tf.io.parse_tensor(one, dtype), feature.shape),
                encoded,
                fn_output_signature=spec,
            )
    lengths, size = tf.cast(tf.strings.length(encoded), tf.int64), feature.step_size * dtype.size
    expected = f"{'a multiple of ' * feature.varies}{size} bytes, for {feature.dtype} of shape {feature.shape}"
    fits = lengths % size == 0 if feature.varies else lengths == size
    found = tf.as_string(tf.reduce_max(tf.where(fits, tf.zeros_like(lengths), lengths)))
    with require(fits, f"Feature {name!r} must hold {expected}, but a record has ", found):
        data = tf.io.decode_raw(tf.strings.reduce_join(encoded), tf.uint8)
    data = tf.reshape(data, [-1, *feature.step_shape, *[dtype.size] * (dtype.size > 1)])
    values = tf.cast(data, dtype) if dtype.is_bool else tf.bitcast(data, dtype)
    return tf.RaggedTensor.from_row_lengths(values, lengths // size, validate=False) if feature.varies else values
