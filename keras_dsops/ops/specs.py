"""`tf.io` feature specs, as the parse op takes them."""

from typing import Any

import tensorflow as tf

from keras_dsops.schema import plain


def normalise(name: str, feature: Any) -> Any:
    """The spec, checked, with a `tf.DType`, lists for shapes, and plain Python values for defaults."""
    if not isinstance(spec := plain.normalise(name, feature), plain.TF_IO_TYPES):
        raise TypeError(f"Feature {name!r} must be a spec such as `tf.io.FixedLenFeature`. Received: {feature!r}")
    return plain.for_users(spec)


def padding_value(feature: tf.io.FixedLenSequenceFeature) -> tf.Tensor:
    default = feature.default_value
    return tf.zeros([], feature.dtype) if default is None else tf.constant(default, feature.dtype)


def is_composite(feature: Any) -> bool:
    if isinstance(feature, tf.io.RaggedFeature):
        return bool(feature.partitions) or feature.value_key is not None
    return isinstance(feature, tf.io.SparseFeature)


def stored_parts(name: str, feature: Any) -> dict[str, Any]:
    """A simple spec for each key that a feature is made from."""
    if isinstance(feature, tf.io.SparseFeature):
        indices = dict.fromkeys(feature.index_key, tf.io.VarLenFeature(tf.int64))
        return {**indices, feature.value_key: tf.io.VarLenFeature(feature.dtype)}
    if isinstance(feature, tf.io.RaggedFeature):
        dtypes = {part.key: tf.int64 for part in feature.partitions if hasattr(part, "key")}
        dtypes[feature.value_key or name] = feature.dtype
        splits = feature.row_splits_dtype
        return {key: tf.io.RaggedFeature(dtype, row_splits_dtype=splits) for key, dtype in dtypes.items()}
    return {name: feature}
