"""Reads a TF Metadata schema, as TFX and TensorFlow Data Validation write them."""

from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from keras_dsops.messages import listing, warn
from keras_dsops.schema.features import LIST_ENCODING_OF, Tensor

_DTYPES = {schema_pb2.INT: tf.int64, schema_pb2.FLOAT: tf.float32, schema_pb2.BYTES: tf.string}
_FEATURE_LISTS = "##SEQUENCE##"
_UNUSED_STAGES = (
    schema_pb2.DEPRECATED,
    schema_pb2.PLANNED,
    schema_pb2.ALPHA,
    schema_pb2.DEBUG_ONLY,
    schema_pb2.DISABLED,
)


def read_metadata(data: bytes, is_text: bool) -> tuple[dict[str, Any], list[str]]:
    """The features, and the names of those that are feature lists."""
    proto = schema_pb2.Schema()
    try:
        if is_text:
            text_format.Parse(data.decode("utf-8-sig"), proto, allow_unknown_field=True)
        else:
            proto.ParseFromString(data)
    except (text_format.ParseError, message.DecodeError) as error:
        raise ValueError(f"it is not a TF Metadata schema ({error}).") from error
    used = [feature for feature in proto.feature if feature.lifecycle_stage not in _UNUSED_STAGES]
    steps = [step for feature in used if feature.name == _FEATURE_LISTS for step in feature.struct_domain.feature]
    features = {feature.name: _spec(feature) for feature in used if feature.type in _DTYPES}
    lists = {feature.name: _list_spec(feature) for feature in steps if feature.type in _DTYPES}
    if untyped := [f.name for f in (*used, *steps) if f.type not in _DTYPES and f.name != _FEATURE_LISTS]:
        warn(f"The schema gives no int, float or bytes type for {listing(untyped)}. Left out.")
    if not (features or lists):
        raise ValueError("it describes no features.")
    return features | lists, list(lists)


def _spec(feature: Any) -> Any:
    dtype, count = _DTYPES[feature.type], feature.value_count
    shape = [dimension.size for dimension in feature.shape.dim] if feature.HasField("shape") else None
    if shape is None and count.max and count.max in (1, count.min):
        shape = [count.max]
    is_everywhere = feature.presence.min_fraction >= 1 and (feature.HasField("shape") or count.min > 0)
    shape = [] if shape == [1] else shape
    if shape is not None and all(size > 0 for size in shape) and (is_everywhere or not shape):
        return tf.io.FixedLenFeature(shape, dtype, None if is_everywhere else b"" if dtype == tf.string else 0)
    return tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)


def _list_spec(feature: Any) -> Any:
    dtype, counts = _DTYPES[feature.type], feature.value_counts.value_count
    if len(counts) == 2 and 0 < counts[1].min == counts[1].max:
        return tf.io.FixedLenSequenceFeature([counts[1].max] if counts[1].max > 1 else [], dtype, allow_missing=True)
    return Tensor(dtype, (None, None), LIST_ENCODING_OF[dtype])
