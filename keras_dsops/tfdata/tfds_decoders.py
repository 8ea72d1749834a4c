"""The features that only TFDS's own code can decode. Import it only where the `tfds` extra is installed."""

import functools
import math
from typing import Any

import keras
import tensorflow as tf
from tensorflow_datasets import features as theirs

from keras_dsops.schema.plain import Delegated
from keras_dsops.tfdata.placement import on_host


@on_host()
def delegated(leaf_name: str, leaf: Any, tree: Any, infos: list[Any]) -> dict[str, Delegated]:
    """`infos` describe the keys that the leaf is stored under."""
    stored, *others = infos
    # TFDS writes nested sequences as ragged parts, but looks for those only if two of their lengths vary.
    is_misread = not others and stored.sequence_rank > 1 and tuple(stored.shape).count(None) < 2

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def decode(record: tf.Tensor) -> dict[str, Any]:
        if is_misread:
            return {leaf_name: _from_ragged_parts(leaf_name, leaf, stored, record)}
        return {
            "/".join(map(str, path)): value
            for path, value in keras.tree.flatten_with_path(tree.deserialize_example(record))
        }

    def pick(name: str, record: tf.Tensor) -> Any:
        return decode(record)[name]

    outputs, counted_by = decode.get_concrete_function().structured_outputs, _counted_by(leaf_name, leaf, stored)
    return {
        name: Delegated(tf.type_spec_from_value(value), str(tree), functools.partial(pick, name), counted_by)
        for name, value in outputs.items()
    }


def _counted_by(name: str, leaf: Any, stored: Any) -> tuple[str, int] | None:
    """`stored` describes the first key that the leaf is stored under."""
    key = "/".join([name, *map(str, keras.tree.flatten_with_path(leaf.get_serialized_info())[0][0])])
    if stored.sequence_rank > 1:
        return f"{key}/ragged_row_lengths_0", 1
    is_plain_list = stored.shape[:1] == (None,) and isinstance(leaf, theirs.Tensor)
    return (key, math.prod(stored.shape[1:])) if stored.sequence_rank or is_plain_list else None


def _from_ragged_parts(name: str, leaf: Any, stored: Any, record: tf.Tensor) -> tf.Tensor:
    rank, dtype = stored.sequence_rank, stored.tf_dtype
    stored_dtype = tf.string if dtype == tf.string else tf.float32 if dtype.is_floating else tf.int64
    values, lengths = f"{name}/ragged_flat_values", [f"{name}/ragged_row_lengths_{level}" for level in range(rank - 1)]
    specs = dict.fromkeys(lengths, tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True))
    specs[values] = tf.io.FixedLenSequenceFeature(stored.shape[rank:], stored_dtype, allow_missing=True)
    parts = tf.io.parse_single_example(record, specs)
    items = leaf.decode_batch_example(tf.cast(parts[values], dtype))
    nested = tf.RaggedTensor.from_nested_row_lengths(items, [parts[key] for key in lengths])
    return nested.to_tensor(shape=[*stored.shape[:rank], *items.shape[1:]])
