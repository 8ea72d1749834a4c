"""TFDS's features, as a schema. Import it only where the `tfds` extra is known to be installed."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_datasets import features as theirs

from keras_dsops.features.base import Repeated
from keras_dsops.features.delegated import Delegated
from keras_dsops.features.image import Image, UnconvertedImage
from keras_dsops.features.tensor import Tensor
from keras_dsops.schema.schema import Schema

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


def schema_of(features: Any) -> Schema:
    specs: dict[str, Any] = {}
    for name, leaf, tree in leaves(features):
        infos = _infos(tree.get_serialized_info())
        native = _native(leaf, infos[0]) if len(infos) == 1 and infos[0].sequence_rank <= 1 else None
        specs |= {name: native} if native else _delegated(tree)
    return Schema(specs)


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


def _delegated(tree: Any) -> dict[str, Delegated]:
    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def decode(record: tf.Tensor) -> dict[str, Any]:
        return {
            "/".join(map(str, path)): value
            for path, value in keras.tree.flatten_with_path(tree.deserialize_example(record))
        }

    def pick(name: str, record: tf.Tensor) -> Any:
        return decode(record)[name]

    outputs = decode.get_concrete_function().structured_outputs
    return {
        name: Delegated(tf.type_spec_from_value(value), str(tree), functools.partial(pick, name))
        for name, value in outputs.items()
    }
