"""Keras's image layers that must not run without the labels."""

from collections.abc import Sequence

import keras

from keras_dsops.internals.layers import LayerCall
from keras_dsops.loader.arguments import names_in
from keras_dsops.loader.description import FilesDescription

MOSAIC = (keras.layers.Mosaic,) if hasattr(keras.layers, "Mosaic") else ()  # It came with Keras 3.16.
MIXING: tuple[type, ...] = (keras.layers.MixUp, keras.layers.CutMix, *MOSAIC)
MOVING: tuple[type, ...] = tuple(
    getattr(keras.layers, f"Random{name}")
    for name in ("Flip", "Crop", "Rotation", "Translation", "Zoom", "Shear", "Perspective", "ElasticTransform")
)


def refuse_labels_left_behind(calls: Sequence[LayerCall], description: FilesDescription) -> None:
    """`transform` gets only `x`."""
    labels = names_in(description.selectors.label, "label")
    followers = [each for each in description.features if each.leader]
    has_pictures = any(each.name in labels or (each.leader and each.leader.name in labels) for each in followers)
    kinds = MIXING + MOVING if has_pictures else MIXING if labels else ()
    if found := [call.layer for call in calls if isinstance(call.layer, kinds)]:
        raise ValueError(
            f"In `transform`, `{type(found[0]).__name__}` changes images but not their labels. Pass it as `augment`."
        )
