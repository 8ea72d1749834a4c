"""Keras's layers that would change a result in silence: by leaving the labels behind, or by encoding padding."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_dsops.datasets.problems import short_vector_error
from keras_dsops.internals.layers import LayerCall
from keras_dsops.reading.arguments import names_in
from keras_dsops.reading.description import FilesDescription
from keras_dsops.schema.belongings import fix_for, refuse_left_behind
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.lists import Padded, item_of
from keras_dsops.schema.pictures import Mask, leaders_in
from keras_dsops.schema.returned import Returned

MOSAIC = (keras.layers.Mosaic,) if hasattr(keras.layers, "Mosaic") else ()  # It came with Keras 3.16.
MIXING: tuple[type, ...] = (keras.layers.MixUp, keras.layers.CutMix, *MOSAIC)
MOVING: tuple[type, ...] = tuple(
    getattr(keras.layers, f"Random{name}")
    for name in ("Flip", "Crop", "Rotation", "Translation", "Zoom", "Shear", "Perspective", "ElasticTransform")
)
# They give each value a place of its own, and the padding too unless they are told of it.
ENCODING = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.Hashing, keras.layers.CategoryEncoding)
_POOLING_MODES = ("multi_hot", "count", "tf_idf")


def refuse_labels_left_behind(calls: Sequence[LayerCall], description: FilesDescription) -> None:
    """`calls` are those of `transform`, which gets only `x`, so an image layer there cannot change `y` to match."""
    names, features = description.arguments.targets, description.delivered
    targets = [each for each in features if each.name in names]
    overlays = filter(_lies_over, features)
    has_overlays = any(each.name in names or (each.leader and each.leader.name in names) for each in overlays)
    made_images = [each for each in features if isinstance(each.spec, Returned) and len(each.shape) == 3]
    images = [each for each in leaders_in(features) or made_images if each.name not in names]
    for layer in (call.layer for call in calls if targets):
        moves = isinstance(layer, (*MOVING, keras.layers.CenterCrop))
        problem = f"In `transform`, `{type(layer).__name__}` changes images"
        if isinstance(layer, MIXING) or (moves and has_overlays):
            raise ValueError(f"{problem} but not their labels. Pass it as `augment`.")
        for image in images if moves else ():
            refuse_unmoved(f"{problem} (pass it as `augment`)", image, targets, description)


def refuse_unmoved(change: str, image: Feature, others: Sequence[Feature], description: FilesDescription) -> None:
    """A layer moves `image`, and of `others` only those that are `like` it.

    If `record_transform` has used up something that lies in a picture, any array that it makes may be that.
    """
    inference, transform = description.catalog.inference, description.record_transform
    refuse_left_behind(change, image, others, inference)
    if transform is None:
        return
    arrays = (each for each in others if each.shape and not each.is_derived)
    made = [each for each in arrays if each.name not in (image.name, *transform.passed_on)]
    for stored in (each for each in description.features if made and each.name not in transform.passed_on.values()):
        pictures = (each for each in leaders_in(description.features) if each.name != stored.name)
        if _lies_over(stored) or any(fix_for(stored, each, False, inference) for each in pictures):
            raise ValueError(
                f"{change}, but {made[0].name!r} would stay as it is, and may be made from {stored.name!r}. Leave the "
                "layer out, and move both in `record_transform`."
            )


def _lies_over(feature: Feature) -> bool:
    """Whether it belongs to the pixels of an image, as a mask or boxes do."""
    return bool(feature.leader) or isinstance(item_of(feature.spec), Mask)


def pools_padding(layer: keras.Layer) -> bool:
    """Whether it makes one vector of a whole list, in which no mask can tell the padding from a value any more."""
    if isinstance(layer, keras.layers.Hashing) and layer.mask_value is not None:
        return False  # It keeps a bin for the padding alone.
    return isinstance(layer, ENCODING) and layer.output_mode in _POOLING_MODES


def has_unstated_padding(feature: Feature, description: FilesDescription) -> bool:
    """Whether it is `Padded(length)` with no `value`, unless every record is known to fill that length.

    Such padding is the same in every batch, so it does harm only where a layer pools it with the values.
    """
    if not (isinstance(feature.spec, Padded) and feature.spec.length and feature.spec.value is None):
        return False
    inference = description.catalog.inference
    counts, name, length = inference.feature_counts, feature.name, feature.list_length
    if feature.is_list or not (length and length.measure == "count"):  # The counts are then not of its steps.
        return True
    if not (inference.is_exact and counts.has(name)) or counts.missing(name):
        return True
    return counts.main_usage(name)[1].fewest // length.unit < feature.spec.length


def check_normalization(layer: keras.layers.Normalization, feature: Feature) -> None:
    """`layer` is called on the padded list `feature`."""
    if (size := math.prod(layer.mean.shape)) > 1:
        raise short_vector_error(feature.name, size)


def check_encoding(
    layer: keras.Layer, feature: Feature, padding: np.ndarray, keeps_steps: bool, description: FilesDescription
) -> None:
    """`layer` is called on a list that is made from `feature`, and padded with the one value `padding`.

    That has to come out as zeros, unless each value keeps its place and the model is given the mask.
    """
    names = [*names_in(description.selectors.inputs, "inputs"), *description.arguments.targets]
    is_masked = any(
        each.is_derived and each.spec.source == feature.name for each in description.delivered if each.name in names
    )
    if (is_masked and keeps_steps) or _gives_zeros(layer, padding.reshape(1, 1)):
        return
    value = "" if padding.dtype == object else padding.item()
    if isinstance(layer, keras.layers.CategoryEncoding):
        fix = f"Give {feature.name!r} the spec `ClassLabel(names, one_hot=True)` in its place"
    elif isinstance(layer, keras.layers.Hashing) and layer.output_mode != "int":
        fix = f"Give it `mask_value={value!r}` and `output_mode='int'`, and pool its results under their mask"
    else:
        fix = f"Give it `{'mask_value' if isinstance(layer, keras.layers.Hashing) else 'mask_token'}={value!r}`"
        fix += f", or if that is a real value, -1 and `features={{{feature.name!r}: Padded(value=-1)}}`" * (value == 0)
    if has_unstated_padding(feature, description) and feature.name not in description.limits:
        stated = "" if padding.dtype == object else 0
        fix += f". If that is what you want, add `value={stated!r}` to its `Padded`"
    raise ValueError(
        f"`{type(layer).__name__}` would take the padding of {feature.name!r} for a value that the record has. {fix}."
    )


def _gives_zeros(layer: keras.Layer, values: np.ndarray) -> bool:
    try:
        result = layer(values)
    except Exception:  # A layer that has no place for the value raises an error of its backend.
        return False
    return not np.any(keras.ops.convert_to_numpy(result))
