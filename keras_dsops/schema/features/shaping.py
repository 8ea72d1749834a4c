"""From parsed lists to rows of a given shape."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops.common import require


def shaped(values: tf.Tensor, shape: Any) -> tf.Tensor:
    return values if values.shape[1:].as_list() == list(shape) else tf.reshape(values, [-1, *shape])


def in_steps(name: str, stored: tf.RaggedTensor, shape: list[int], fill: Any) -> tf.RaggedTensor:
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


def as_ragged(column: Any) -> tf.RaggedTensor:
    return column if isinstance(column, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(column)


def pad_value(padding: Any, dtype: tf.DType) -> tf.Tensor:
    """A `padding` of `None` is 0 or an empty string."""
    return tf.zeros([], dtype) if padding is None else tf.constant(np.array(padding, dtype.as_numpy_dtype))


def padded_to(lists: tf.RaggedTensor, width: int | tf.Tensor, padding: Any) -> tf.Tensor:
    """A longer list is cut."""
    step_shape = lists.shape[2:].as_list()
    sizes = [-1, width, *(-1 if size is None else size for size in step_shape)]
    shape = tf.convert_to_tensor(sizes, lists.row_splits.dtype)
    dense = lists.to_tensor(pad_value(padding, lists.dtype), shape=shape)
    dense.set_shape([None, width if isinstance(width, int) else None, *step_shape])
    return dense
