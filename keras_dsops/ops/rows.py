"""The rows of a batch, whatever its structure: dense, ragged and sparse parts alike."""

from typing import Any

import tensorflow as tf

from keras_dsops.ops import stages


def row_count(batch: Any) -> tf.Tensor:
    first = next(part for part in tf.nest.flatten(batch) if part is not None)
    return first.nrows(tf.int64) if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]


def rows_of(batch: Any, start: Any, stop: Any) -> Any:
    """Rows `start` to `stop - 1` of every part."""

    def sliced(value: Any) -> Any:
        if isinstance(value, tf.RaggedTensor) and value.uniform_row_length is None:
            return _ragged_rows(value, start, stop)
        if not isinstance(value, tf.SparseTensor):
            return None if value is None else value[start:stop]
        corner = tf.one_hot(0, value.shape.rank, dtype=tf.int64) * tf.cast(start, tf.int64)
        part = tf.sparse.slice(value, corner, tf.concat([[tf.cast(stop - start, tf.int64)], value.dense_shape[1:]], 0))
        part.set_shape([None, *value.shape[1:]])
        return part

    return tf.nest.map_structure(sliced, batch)


def _ragged_rows(value: tf.RaggedTensor, start: Any, stop: Any) -> tf.RaggedTensor:
    """Slicing it takes several times as many ops, to allow for negative bounds."""
    splits = value.row_splits[start : stop + 1]
    first = splits[0]
    return tf.RaggedTensor.from_row_splits(rows_of(value.values, first, splits[-1]), splits - first, validate=False)


def in_slices(batch: Any, size: int) -> tf.data.Dataset:
    """The batch, `size` rows at a time. Dense parts are not copied."""
    firsts = tf.data.Dataset.range(0, row_count(batch), size)
    return stages.apply(firsts, lambda first: rows_of(batch, first, first + size))
