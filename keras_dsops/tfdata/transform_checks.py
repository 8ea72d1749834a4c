"""Layers that `transform` calls, and that would change a result in silence."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops.datasets.layer_checks import (
    ENCODING,
    check_encoding,
    check_normalization,
    has_unstated_padding,
    pools_padding,
    refuse_labels_left_behind,
)
from keras_dsops.internals.layers import LayerCall
from keras_dsops.ops.lineage import first_with_values_of, sources_of
from keras_dsops.reading.description import FilesDescription
from keras_dsops.schema.feature import Feature
from keras_dsops.tfdata.decoding.shaping import pad_value

ByTensor = dict[Any, Feature]


def check_layers(calls: Sequence[LayerCall], element: Sequence[Any], description: FilesDescription) -> None:
    """`calls` were made on the tensors of `element`, which is `[x, y, ...]`."""
    if description.arguments.is_training:
        refuse_labels_left_behind(calls, description)
    lists = list(_lists_in(element, description))
    varying = {tensor.ref(): feature for tensor, feature in lists if _is_list(tensor)}
    fixed = {tensor.ref(): feature for tensor, feature in lists if has_unstated_padding(feature, description)}
    _check_varying_widths(calls, varying, description)
    _check_fixed_widths(calls, fixed, description)


def _check_varying_widths(calls: Sequence[LayerCall], padded: ByTensor, description: FilesDescription) -> None:
    encoded = {call.output.ref() for call in calls if isinstance(call.layer, ENCODING) and _is_list(call.output)}
    for call in calls if padded else ():
        if not (isinstance(call.layer, (*ENCODING, keras.layers.Normalization)) and _is_list(call.input)):
            continue
        sources = sources_of(call.input)
        for feature in (feature for tensor, feature in padded.items() if tensor in sources):
            if isinstance(call.layer, ENCODING):
                _check_encoding(call, feature, not encoded.isdisjoint(sources), description)
            elif call.input.shape[-1] is None:
                check_normalization(call.layer, feature)


def _check_fixed_widths(calls: Sequence[LayerCall], padded: ByTensor, description: FilesDescription) -> None:
    for call in calls if padded else ():
        if not (pools_padding(call.layer) and isinstance(call.input, tf.Tensor)):
            continue
        feature = padded.get(first_with_values_of(call.input).ref())
        if feature and call.input.shape[1:].num_elements() != 1:
            _check_encoding(call, feature, False, description)


def _lists_in(element: Sequence[Any], description: FilesDescription) -> Iterator[tuple[tf.Tensor, Feature]]:
    features = description.delivered_by_name
    tensors: Any = dict(keras.tree.flatten_with_path(list(element)))
    for path, name in description.selectors.paths().items():
        if features[name].list_length and isinstance(tensor := tensors.get(path), tf.Tensor):
            yield tensor, features[name]


def _is_list(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and bool(tensor.shape.rank) and None in tensor.shape[1:].as_list()


def _check_encoding(call: LayerCall, feature: Feature, is_encoded: bool, description: FilesDescription) -> None:
    is_as_stored, keeps_steps = not is_encoded and call.input.dtype == tf.as_dtype(feature.dtype), _is_list(call.output)
    with tf.init_scope():
        dtype = call.input.dtype
        padding = np.array(pad_value(feature.padding if is_as_stored else None, dtype).numpy(), dtype.as_numpy_dtype)
        check_encoding(call.layer, feature, padding, keeps_steps, description)
