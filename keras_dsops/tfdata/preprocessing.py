"""Keras inputs and preprocessing layers that match a dataset."""

import collections
import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops.catalog.tallies import Moments
from keras_dsops.messages import listing

_MOST_CATEGORIES = 32
_MOST_TOKENS = 1000


def keras_tensor_arguments(spec: Any) -> dict[str, Any]:
    is_sparse, is_ragged = isinstance(spec, tf.SparseTensorSpec), isinstance(spec, tf.RaggedTensorSpec)
    return {"dtype": spec.dtype.name, "sparse": is_sparse, "ragged": is_ragged}


def keras_inputs(x_spec: Any) -> Any:
    inputs, uses = [], collections.Counter[str]()
    for path, spec in keras.tree.flatten_with_path(x_spec):
        # A layer's name cannot hold a slash, and must be unique. The dict's keys stay as they are.
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", "_".join(map(str, path))) or "x"
        uses[name] += 1
        name += f"__{uses[name]}" * (uses[name] > 1)
        inputs.append(keras.Input(tuple(spec.shape[1:]), name=name, **keras_tensor_arguments(spec)))
    return keras.tree.pack_sequence_as(x_spec, inputs)


def adapt(layer: Any, x: tf.data.Dataset) -> None:
    if isinstance(x.element_spec, dict) != isinstance(layer, keras.utils.FeatureSpace):
        wanted = "one tensor" if isinstance(x.element_spec, dict) else "a dict of features"
        raise ValueError(f"{type(layer).__name__} adapts on {wanted}. Choose that with `adapt(layer, inputs=...)`.")
    if isinstance(layer, keras.utils.FeatureSpace):
        layer.adapt(x, verbose=0)
    elif isinstance(layer, keras.layers.Normalization):
        # Keras takes a dataset of vectors to be unbatched, and would keep statistics for each row of a batch.
        layer.adapt(x.map(lambda values: tf.cast(values[:, None] if values.shape.rank == 1 else values, tf.float32)))
    else:
        layer.adapt(x)


def adapt_on_real_values(layer: Any, lists: tf.data.Dataset) -> None:
    """`lists` has padded `values` and their `mask`."""
    if getattr(layer, "output_mode", None) == "tf_idf":  # It counts the rows that a token is in.
        adapt(layer, lists.map(lambda batch: tf.ragged.boolean_mask(batch["values"], batch["mask"])))
    else:
        adapt(layer, lists.map(lambda batch: tf.boolean_mask(batch["values"], batch["mask"])[:, None]))


def feature_space(x: tf.data.Dataset) -> keras.utils.FeatureSpace:
    specs, space = x.element_spec, keras.utils.FeatureSpace
    if not isinstance(specs, dict):
        raise ValueError("A FeatureSpace needs `x` to be a dict. Leave `inputs` out, or pass a dict.")
    if unfit := [
        n for n, s in specs.items() if "/" in n or not isinstance(s, tf.TensorSpec) or s.shape[1:].num_elements() != 1
    ]:
        raise ValueError(
            f"A FeatureSpace takes one value a feature, under a name without '/'. That rules out {listing(unfit)}. "
            "Choose or rename features with `inputs={new_name: name}`."
        )
    # The statistics of all numeric columns come from one pass; `FeatureSpace.adapt` would make one for each.
    numbers = {name: Moments() for name, spec in specs.items() if spec.dtype != tf.string}
    distinct = collections.defaultdict[str, set[float]](set)
    for batch in x.as_numpy_iterator():
        for name, moments in numbers.items():
            if not np.isfinite(batch[name]).all():
                raise ValueError(
                    f"Feature {name!r} holds NaN or infinity. Leave it out with `inputs`, or mend the records."
                )
            moments.add(values := batch[name].ravel())
            if len(distinct[name]) <= _MOST_CATEGORIES:
                distinct[name].update(values.tolist())
    features = {}
    for name, spec in specs.items():
        if spec.dtype == tf.string:
            features[name] = space.string_categorical(max_tokens=_MOST_TOKENS)
        elif spec.dtype.is_integer and len(distinct[name]) <= _MOST_CATEGORIES:
            features[name] = space.feature("int64", keras.layers.IntegerLookup(), "one_hot")
        else:
            scaling = keras.layers.Normalization(
                axis=None, mean=numbers[name].mean, variance=numbers[name].variance or 1.0
            )
            features[name] = space.feature("float32", scaling, "float")
    adapted = space(features)
    adapt(adapted, x)
    return adapted
