"""TFDS's features, as a schema. Import it only where the `tfds` extra is known to be installed."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_datasets import features as theirs

from keras_dsops.schema.lists import Repeated
from keras_dsops.schema.pictures import Image, UnconvertedImage
from keras_dsops.schema.plain import Delegated
from keras_dsops.schema.schema import Schema
from keras_dsops.schema.tensor import Tensor

Wrap = Callable[[Any], Any]


def leaves(
    feature: Any, path: tuple[str, ...] = (), wrap: Wrap = lambda inner: inner
) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf's name, the leaf, and a feature tree that holds it alone. A nested Dataset counts as a Sequence."""
    if isinstance(feature, theirs.FeaturesDict):
        for key, child in feature.items():
            yield from leaves(child, (*path, key), lambda inner, key=key: wrap(theirs.FeaturesDict({key: inner})))  # type: ignore[misc]
    elif isinstance(feature, theirs.Sequence):
        length = _infos(feature.get_serialized_info())[0].shape[0]
        yield from leaves(feature.feature, path, lambda inner: wrap(theirs.Sequence(inner, length)))
    else:
        yield "/".join(path), feature, wrap(feature)


def schema_of(features: Any, wanted: Collection[str] | None = None) -> Schema:
    """Of the features that only TFDS can decode, it has those that are `wanted`, or within one that is."""
    specs: dict[str, Any] = {}
    for name, leaf, tree in leaves(features):
        infos = _infos(tree.get_serialized_info())
        if native := _native(leaf, infos[0]) if len(infos) == 1 and infos[0].sequence_rank <= 1 else None:
            specs[name] = native
        elif wanted is None or any(_overlap(name, other) for other in wanted):
            specs |= _delegated(name, leaf, tree)
    return Schema(specs)


def _overlap(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def _infos(info: Any) -> list[Any]:
    return [leaf for part in info.values() for leaf in _infos(part)] if isinstance(info, Mapping) else [info]


def _native(leaf: Any, stored: Any) -> Any:
    """Our own spec, where it gives the same values; it decodes a batch at a time."""
    shape, dtype = tuple(stored.shape), stored.tf_dtype
    if type(leaf) is theirs.Image and leaf.np_dtype in (np.uint8, np.uint16) and leaf.shape[2] in (None, 1, 3, 4):
        size = None if None in leaf.shape[:2] else leaf.shape[:2]
        kind = UnconvertedImage if leaf.shape[2] is None else Image
        image = kind(size, leaf.shape[2] or 3, leaf.tf_dtype, resize="none")
        return Repeated(image, shape[0]) if shape else image
    is_stored_as_is = type(leaf).decode_example is theirs.Tensor.decode_example and dtype == leaf.tf_dtype
    if not is_stored_as_is or None in shape[1:] or 0 in shape or stored.default_value is not None:
        return None
    if dtype not in (tf.int64, tf.float32, tf.string):
        return Tensor(dtype, shape, "float_list" if dtype.is_floating else "int64_list")
    if None in shape:
        return tf.io.FixedLenSequenceFeature(shape[1:], dtype, allow_missing=True)
    return tf.io.FixedLenFeature(shape, dtype)


def _delegated(leaf_name: str, leaf: Any, tree: Any) -> dict[str, Delegated]:
    stored, *others = _infos(tree.get_serialized_info())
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
