"""Checks on `tf.io` feature specs, some of which would abort the process if TensorFlow saw them."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

MAX_VALUES = 2**27

_DENSE = (tf.io.FixedLenFeature, tf.io.FixedLenSequenceFeature)
TF_SPECS = (*_DENSE, tf.io.VarLenFeature, tf.io.RaggedFeature, tf.io.SparseFeature)


def normalise(name: str, feature: Any) -> Any:
    """The spec in one comparable form: a `tf.DType`, lists for shapes, plain Python values for defaults."""
    if not isinstance(name, str):
        raise TypeError(f"Feature names must be strings. Received: {name!r}")
    if not isinstance(feature, TF_SPECS):
        raise TypeError(f"Feature {name!r} must be a spec such as `tf.io.FixedLenFeature`. Received: {feature!r}")
    dtype = tf.as_dtype(feature.dtype)
    if dtype not in (tf.int64, tf.float32, tf.string):
        raise ValueError(
            f"Feature {name!r} asks for {dtype.name}, but records store only int64, float32 and string. "
            f"Ask for one of those, or use `keras_dsops.Tensor({dtype.name!r}, shape)` to convert."
        )
    feature = feature._replace(dtype=dtype)
    if isinstance(feature, tf.io.SparseFeature):
        keys = [feature.index_key] if isinstance(feature.index_key, str) else list(feature.index_key)
        sizes = np.ravel(feature.size).tolist()
        if len(keys) != len(sizes):
            raise ValueError(f"Feature {name!r} needs one size for each index key. Received: {feature}")
        return feature._replace(index_key=keys, size=sizes)
    if not isinstance(feature, _DENSE):
        return feature
    shape = tf.TensorShape(feature.shape)
    if not shape.is_fully_defined():
        raise ValueError(
            f"Feature {name!r} has the unknown shape {shape}. "
            "For a varying length, use `tf.io.FixedLenSequenceFeature` with the shape of one step."
        )
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise ValueError(f"Feature {name!r} has shape {shape}, but must hold 1 to {MAX_VALUES:,} values.")
    feature = feature._replace(shape=shape.as_list())
    return feature if feature.default_value is None else feature._replace(default_value=_default(name, feature))


def _default(name: str, feature: Any) -> Any:
    shape = feature.shape if isinstance(feature, tf.io.FixedLenFeature) else []
    try:
        with tf.init_scope():
            value = tf.constant(np.asarray(feature.default_value, object).tolist(), feature.dtype, shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The default of feature {name!r} must be {feature.dtype.name} of shape {shape}. "
            f"Received: {feature.default_value!r}"
        ) from error
    return np.asarray(value.numpy(), object if feature.dtype == tf.string else None).tolist()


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
