"""LegacyParallelInterleaveDatasetV2."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.core.framework import dataset_metadata_pb2

from keras_dsops.messages import check_int
from keras_dsops.ops import stages
from keras_dsops.ops.stages import check_dataset
from keras_dsops.options import MAX_THREADS


def parallel_interleave(
    dataset: tf.data.Dataset,
    map_func: Callable[..., tf.data.Dataset],
    cycle_length: int,
    block_length: int = 1,
    *,
    buffer_output_elements: int | None = None,
    prefetch_input_elements: int | None = None,
    deterministic: bool | None = None,
    name: str | None = None,
) -> tf.data.Dataset:
    """Maps each element to a dataset, and interleaves those, each read by its own thread.

    Every error upstream or inside `map_func`'s datasets reaches the reader. The result's length is unknown.

    >>> files = tf.data.Dataset.from_tensor_slices(["a.tfrecord", "b.tfrecord"])
    >>> records = parallel_interleave(files, tf.data.TFRecordDataset, cycle_length=2)

    Args:
        dataset: The input.
        map_func: From an element to a dataset. It may capture tensors.
        cycle_length: How many datasets take turns.
        block_length: How many elements each gives in its turn. Above 1, timing can change the order among the last
            `cycle_length` datasets, if one of them ends within a block. That is so in TensorFlow's op.
        buffer_output_elements: How far each reads ahead. Default: twice `block_length`.
        prefetch_input_elements: How many are opened before their turn. Default: twice `cycle_length`.
        deterministic: `False` lets a ready dataset overtake. `None` follows `tf.data.Options`.
        name: A name for profiles.
    """
    check_dataset(dataset)
    cycle_length = _count("cycle_length", cycle_length, 1, MAX_THREADS)
    block_length = _count("block_length", block_length, 1, 2**30)
    buffered = 2 * block_length if buffer_output_elements is None else buffer_output_elements
    opened = min(2 * cycle_length, MAX_THREADS) if prefetch_input_elements is None else prefetch_input_elements
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"`name` must be a string. Received: name={name!r}")

    # The op drops an error that comes with the end of a sequence. A prefetch hands them over separately.
    def surfacing_errors(*element: object) -> tf.data.Dataset:
        inner = map_func(*element)
        if not isinstance(inner, tf.data.Dataset):
            raise TypeError(f"`map_func` must return a `tf.data.Dataset`. It returned: {type(inner).__name__}")
        return inner.prefetch(1)

    return stages.interleave(
        dataset.prefetch(1),
        surfacing_errors,
        deterministic,
        cycle_length=cycle_length,
        block_length=block_length,
        buffer_output_elements=_count("buffer_output_elements", buffered, 1, 2**31),
        prefetch_input_elements=_count("prefetch_input_elements", opened, 0, MAX_THREADS),
        metadata=dataset_metadata_pb2.Metadata(name=(name or "").encode()).SerializeToString(),
    )


def _count(name: str, value: int, low: int, high: int) -> int:
    if isinstance(value, int) and value == tf.data.AUTOTUNE:
        raise ValueError(f"This op cannot tune `{name}`. Pass a number in place of `tf.data.AUTOTUNE`.")
    return check_int(name, value, low, high)
