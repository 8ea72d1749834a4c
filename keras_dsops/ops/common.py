"""Argument handling that the ops share, and small stages for the pipeline."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops import internals
from keras_dsops.messages import check_choice

variant_of = tf.data.experimental.to_variant


def check_dataset(dataset: object) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"`dataset` must be a `tf.data.Dataset`. Received: {type(dataset).__name__}")


def determinism(deterministic: bool | None) -> str:
    check_choice("deterministic", deterministic, (None, True, False))
    return "default" if deterministic is None else str(deterministic).lower()


def require(condition: tf.Tensor, message: str | tf.Tensor) -> Any:
    """A context whose ops run only if `condition` holds everywhere; else the graph fails with `message`."""
    return tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])])


def with_spec(dataset: tf.data.Dataset, element_spec: Any) -> tf.data.Dataset:
    """Declares shapes that TensorFlow cannot infer. Iterators check them."""
    return internals.VariantDataset(variant_of(dataset), element_spec, [dataset])


def map_on_one_thread(
    dataset: tf.data.Dataset, function: Callable[..., Any], calls: int, deterministic: bool = True
) -> tf.data.Dataset:
    """A parallel map in which each call runs on one thread: many small ops cost less than handing them out."""
    traced, spec = internals.trace(function, dataset.element_spec)
    variant = tf.raw_ops.ParallelMapDatasetV2(
        input_dataset=variant_of(dataset),
        other_arguments=traced.captured_inputs,
        num_parallel_calls=calls,
        f=traced,
        use_inter_op_parallelism=False,
        deterministic=determinism(deterministic),
        preserve_cardinality=True,
        **internals.output_signature(spec),
    )
    return internals.VariantDataset(variant, spec, [dataset], traced)


def with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Declares a cardinality that a pass may fall short of, as a resumed one does.

    The repeat of an empty dataset of unknown length counts as infinite, yet ends at once.
    """
    absent = tf.experimental.Optional.empty
    nothing = tf.data.Dataset.range(0).filter(lambda _: True).map(lambda _: absent(dataset.element_spec).get_value())
    return dataset.concatenate(nothing.repeat()).take(length)


def records_from(path: tf.Tensor, compression: tf.Tensor, offset: tf.Tensor) -> tf.data.Dataset:
    """A file's records from an uncompressed byte offset on. It works only inside a dataset's function."""
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=path, compression_type=compression, buffer_size=2**16, byte_offsets=offset
    )
    return internals.VariantDataset(variant, tf.TensorSpec([], tf.string))
