"""From parsed lists to rows of a given shape, and what can be derived from those rows."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops.stages import require
from keras_dsops.schema.feature import Feature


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


def longest_of(lists: tf.RaggedTensor) -> tf.Tensor:
    """At least 1, so that no batch is without width."""
    return tf.reduce_max(tf.concat([lists.row_lengths(), [1]], 0))


class PaddedRows:
    """Lists that have a row each. `values` is their padded tensor, in which a list may have been cut short.

    Under `Slide`, `starts` has the place of each row in its record, and `column` any value that follows the stretch.
    """

    def __init__(self, values: tf.Tensor, column: Any, feature: Feature, starts: tf.Tensor | None) -> None:
        self._values, self._column, self._feature = values, column, feature
        self._starts = starts if feature.is_slid else None

    @functools.cached_property
    def _places(self) -> tf.Tensor:
        width = self._values.shape[1]
        return tf.range(tf.shape(self._values)[1] if width is None else width)

    @functools.cached_property
    def _lengths(self) -> tf.Tensor:
        width = tf.size(self._places)
        if not isinstance(self._column, tf.RaggedTensor):
            return tf.fill(tf.shape(self._column)[:1], tf.minimum(tf.shape(self._column)[1], width))
        return tf.minimum(tf.cast(self._column.row_lengths(), tf.int32), width)

    def _is_before(self, ends: tf.Tensor) -> tf.Tensor:
        return self._places < tf.expand_dims(ends, 1)

    def length(self) -> tf.Tensor:
        return self._lengths

    def mask(self) -> tf.Tensor:
        if not self._feature.has_steps_that_vary:
            return self._is_before(self._lengths)
        ones = tf.ones_like(self._column, tf.bool)
        return tf.ensure_shape(ones.to_tensor(shape=tf.shape(self._values, ones.row_splits.dtype)), self._values.shape)

    def segments(self) -> tf.Tensor:
        return tf.cast(self._is_before(self._lengths), tf.int32)

    def positions(self) -> tf.Tensor:
        firsts = 0 if self._starts is None else tf.cast(self._starts, tf.int32)[:, None]
        return (self._places + firsts) * self.segments()

    def has_next(self) -> tf.Tensor:
        lengths = self._lengths if self._starts is None else tf.cast(self._column.row_lengths(), tf.int32)
        return tf.cast(self._is_before(lengths - 1), tf.float32)

    def next(self) -> tf.Tensor:
        """What follows a list's last value is padding already."""
        values = self._values
        if self._starts is not None:
            shape = tf.concat([[-1, values.shape[1] + 1], tf.shape(values, tf.int64)[2:]], 0)
            longer = self._column.to_tensor(pad_value(self._feature.padding, values.dtype), shape=shape)
            return tf.ensure_shape(longer[:, 1:], values.shape)
        last = tf.fill(tf.shape(values[:, :1]), pad_value(self._feature.padding, values.dtype))
        return tf.ensure_shape(tf.concat([values[:, 1:], last], 1), values.shape)
