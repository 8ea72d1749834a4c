"""From parsed lists to rows of a given shape."""

import math
from typing import Any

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
