"""Adapts Keras's preprocessing layers on the real values of a `tf.data.Dataset`."""

import collections
import contextlib
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops.catalog.tallies import Moments
from keras_dsops.datasets.preprocessing import adapt_normalization, check_adaptable
from keras_dsops.internals.private import overriding
from keras_dsops.messages import listing
from keras_dsops.tfdata.elements import specs_in

_MOST_CATEGORIES = 32
_MOST_TOKENS = 1000
_ADAPTING_METHODS = ("adapt", "reset_state", "update_state", "finalize_state")


def real_in(values: Any, marks: tf.Tensor | None) -> Any:
    """In the shape of `values`. Ragged and sparse values are all real, and stand for themselves."""
    if not isinstance(values, tf.Tensor):
        return values
    if marks is None:
        return tf.ones_like(values, tf.bool)
    marks = tf.cast(marks, tf.bool)[(..., *[None] * (values.shape.rank - marks.shape.rank))]
    return tf.ensure_shape(tf.broadcast_to(marks, tf.shape(values)), values.shape)


def adapt(layer: Any, pairs: tf.data.Dataset) -> None:
    """`pairs` has values, and which of them are real."""
    spec = pairs.element_spec[0]
    check_adaptable(layer, isinstance(spec, dict))
    if isinstance(layer, keras.utils.FeatureSpace):
        _adapt_space(layer, pairs)
    elif not isinstance(spec, tf.TensorSpec):
        layer.adapt(pairs.map(lambda values, _: values))
    elif isinstance(layer, keras.layers.Normalization):
        adapt_normalization(layer, specs_in(spec), pairs.as_numpy_iterator())
    elif getattr(layer, "output_mode", None) == "tf_idf" and spec.shape.rank > 1:  # It counts the rows with a token.
        layer.adapt(pairs.map(tf.ragged.boolean_mask))
    else:
        layer.adapt(pairs.map(lambda values, real: tf.boolean_mask(values, real)[:, None]))


def _adapt_space(space: keras.utils.FeatureSpace, pairs: tf.data.Dataset) -> None:
    """Keras would adapt each feature's layer on all rows, so those with gaps are adapted here."""
    with_gaps = set[str]()
    for _, real in pairs:
        with_gaps |= {name for name, each in real.items() if isinstance(each, tf.Tensor) and not np.all(each)}
    with contextlib.ExitStack() as changes:
        for name in with_gaps & space.features.keys():
            if hasattr(layer := space.preprocessors[name], "adapt") and getattr(layer, "input_mean", None) is None:
                adapt(layer, pairs.map(lambda values, real, name=name: (values[name], real[name])))
                methods = [each for each in _ADAPTING_METHODS if hasattr(layer, each)]
                changes.enter_context(overriding(layer, **dict.fromkeys(methods, lambda *_, **__: None)))
        space.adapt(pairs.map(lambda values, _: values), **_quietly(space.adapt))


def _quietly(method: Any) -> dict[str, int]:
    return {"verbose": 0} if "verbose" in inspect.signature(method).parameters else {}


def feature_space(pairs: tf.data.Dataset) -> keras.utils.FeatureSpace:
    specs, space = pairs.element_spec[0], keras.utils.FeatureSpace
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
    for batch, real in pairs.as_numpy_iterator():
        for name, moments in numbers.items():
            if not np.isfinite(batch[name]).all():
                raise ValueError(
                    f"Feature {name!r} holds NaN or infinity. Leave it out with `inputs`, or mend the records."
                )
            moments.add(values := batch[name][real[name]])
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
    adapt(adapted, pairs)
    return adapted
