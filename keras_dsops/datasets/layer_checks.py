"""Keras's image layers that must not run without the labels."""

from collections.abc import Sequence

import keras

from keras_dsops.internals.layers import LayerCall
from keras_dsops.loader.arguments import names_in
from keras_dsops.loader.description import FilesDescription
from keras_dsops.schema.belongings import refuse_left_behind
from keras_dsops.schema.lists import item_of
from keras_dsops.schema.pictures import Mask, leaders_in

MOSAIC = (keras.layers.Mosaic,) if hasattr(keras.layers, "Mosaic") else ()  # It came with Keras 3.16.
MIXING: tuple[type, ...] = (keras.layers.MixUp, keras.layers.CutMix, *MOSAIC)
MOVING: tuple[type, ...] = tuple(
    getattr(keras.layers, f"Random{name}")
    for name in ("Flip", "Crop", "Rotation", "Translation", "Zoom", "Shear", "Perspective", "ElasticTransform")
)


def refuse_labels_left_behind(calls: Sequence[LayerCall], description: FilesDescription) -> None:
    """`transform` gets only `x`."""
    labels, features = names_in(description.selectors.label, "label"), description.delivered
    pictures = [each for each in features if each.leader or isinstance(item_of(each.spec), Mask)]
    has_pictures = any(each.name in labels or (each.leader and each.leader.name in labels) for each in pictures)
    for layer in (call.layer for call in calls if labels):
        moves = isinstance(layer, (*MOVING, keras.layers.CenterCrop))
        problem = f"In `transform`, `{type(layer).__name__}` changes images"
        if isinstance(layer, MIXING) or (moves and has_pictures):
            raise ValueError(f"{problem} but not their labels. Pass it as `augment`.")
        for image in (each for each in leaders_in(features) if moves and each.name not in labels):
            targets = [each for each in features if each.name in labels]
            refuse_left_behind(f"{problem} (pass it as `augment`)", image, targets, description.catalog.inference)
