"""Gives Keras's image layers the dict that they expect, and puts what they return back into the element."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_dsops.datasets.layer_checks import MIXING, MOSAIC, MOVING
from keras_dsops.internals.graph_layers import SeededLayers, mended
from keras_dsops.loader.arguments import PartKeys, Selectors
from keras_dsops.messages import listing
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.pictures import Boxes, Mask, picture_in
from keras_dsops.tfdata.decoding.boxes import geometry

_RESIZING = (keras.layers.Resizing, keras.layers.CenterCrop)
_CROPPING = (keras.layers.RandomCrop, keras.layers.CenterCrop)
_USE_A_FUNCTION = "For anything else, `augment` takes a function of `(batch, seed)`."


class _LayerInput(NamedTuple):
    """What lies at `path` in the element, as the layers take it under `key`. `restore` gets the dict that they give."""

    path: PartKeys
    key: str
    value: Any
    restore: Callable[[dict[str, Any]], Any]


class ImageLayers:
    """A function of an element and a seed. All pictures of the element must be one image, and what is `like` it."""

    def __init__(self, layers: Sequence[keras.Layer], selectors: Selectors, features: Mapping[str, Feature]) -> None:
        self._layers = [inner for layer in layers for inner in _steps_of(layer)]
        parts = {path: features[name] for path, name in selectors.paths().items()}
        self._pictures = {path: picture for path, each in parts.items() if (picture := picture_in(each))}
        self._boxes = {path: each for path, each in parts.items() if isinstance(each.spec, Boxes)}
        if clips := [parts[path].name for path in self._pictures if parts[path].list_length]:
            raise ValueError(f"Keras's layers take one image a record, but {clips[0]!r} has several. {_USE_A_FUNCTION}")
        followers = {path: each for path, each in (self._pictures | self._boxes).items() if each.leader}
        leaders = [path for path in self._pictures if path not in followers]
        if not self._pictures:  # Raw pixels count too.
            leaders = [path for path, each in parts.items() if path[0] == 0 and _has_two_sides(each)]
        names = {parts[path].name for path in leaders} | {
            each.leader.name for each in followers.values() if each.leader
        }
        if len(leaders) != 1 or len(names) != 1:
            raise ValueError(
                "With layers, `augment` needs one image in `inputs`, and any other picture to be `like` it. It found "
                f"{listing(sorted(names)) or 'none'}. Say which is which in `features`. {_USE_A_FUNCTION}"
            )
        self._image = leaders[0]
        self._followers = [path for path in followers if path in self._pictures]
        targets = [path for path in self._followers if path[0] and not isinstance(self._pictures[path].spec, Mask)]
        recolouring = [layer for layer in self._layers if not isinstance(layer, (*MIXING, *MOVING, *_RESIZING))]
        if targets and recolouring:
            raise ValueError(
                f"`{type(recolouring[0]).__name__}` would also change the label {parts[targets[0]].name!r}. "
                "To change only the input, pass that layer as `transform`. To change both, give `augment` a function."
            )

    def __call__(self, element: Any, seed: tf.Tensor) -> Any:
        batch = keras.tree.map_structure(lambda part: part, list(element) if type(element) is tuple else [element])
        images, placed = _at(batch, self._image), [self._image, *self._followers, *self._boxes]
        parts = [self._picture(images, path, _at(batch, path)) for path in (self._image, *self._followers)]
        parts += [self._box_part(images, path, _at(batch, path)) for path in self._boxes]
        if any(isinstance(layer, MIXING) for layer in self._layers):  # No other layer changes a label.
            labels = [path for path, _ in keras.tree.flatten_with_path(batch[:2]) if path[0] == 1]
            unplaced = [path for path in labels if not any(path[: len(own)] == own for own in placed)]
            parts += [_label_part(path, _at(batch, path)) for path in unplaced]
        # A call takes one part of each kind. The seed is the same in all calls, so all parts are moved alike.
        by_key = {key: [part for part in parts if part.key == key] for key in dict.fromkeys(part.key for part in parts)}
        for together in itertools.zip_longest(*by_key.values()):
            given = [part for part in together if part]
            result = self._run({"images": images} | {part.key: part.value for part in given}, seed)
            for part in given:
                _at(batch, part.path[:-1])[part.path[-1]] = part.restore(result)
        return tuple(batch) if type(element) is tuple else batch[0]

    def _run(self, data: dict[str, Any], seed: tf.Tensor) -> dict[str, Any]:
        data = keras.tree.map_structure(lambda part: tf.cast(part, tf.float32), data)
        with SeededLayers(seed), mended(self._layers):
            for layer in self._layers:
                _refuse_enlarging_crop(layer, data)
                data = layer(dict(data), training=True)
                if "bounding_boxes" in data:
                    data["bounding_boxes"] = dict(data["bounding_boxes"])
                if "segmentation_masks" in data:  # `CutMix` gives it the image's channels.
                    data["segmentation_masks"] = data["segmentation_masks"][..., :1]
        return data

    def _refuse(self, kinds: Any, part: str) -> None:
        if found := [layer for layer in self._layers if isinstance(layer, kinds)]:
            raise ValueError(
                f"`{type(found[0]).__name__}` changes images in a way that {part} cannot follow. Leave it out."
            )

    def _picture(self, images: tf.Tensor, path: PartKeys, picture: tf.Tensor) -> _LayerInput:
        if path != self._image and picture.shape[1:3] != images.shape[1:3]:
            raise ValueError(f"Layers move pixels, so {self._pictures[path].name!r} needs the `size` of its image.")
        is_mask = path != self._image and isinstance(self._pictures[path].spec, Mask)
        if is_mask:
            self._refuse(keras.layers.MixUp | keras.layers.AugMix, "a mask")
        key = "segmentation_masks" if is_mask else "images"
        return _LayerInput(path, key, picture, lambda result: _as_type_of(picture, result[key]))

    def _box_part(self, images: tf.Tensor, path: PartKeys, given: Any) -> _LayerInput:
        self._refuse(
            (keras.layers.MixUp, keras.layers.CutMix, keras.layers.AugMix, keras.layers.RandomElasticTransform), "boxes"
        )
        format, count = self._boxes[path].spec.format, given["labels"].shape[1]
        mosaics = sum(isinstance(layer, MOSAIC) for layer in self._layers)  # Each joins four images.
        shape = [given["labels"].shape[0], count and count * 4**mosaics]

        def restore(result: dict[str, Any]) -> dict[str, tf.Tensor]:
            size, moved = _size_of(result["images"]), result["bounding_boxes"]
            corners = tf.clip_by_value(geometry.from_format(tf.cast(moved["boxes"], tf.float32), "xyxy", size), 0, 1)
            has_area = tf.reduce_all(corners[..., 2:] > corners[..., :2], -1)
            labels = tf.cast(moved["labels"], tf.int32) if mosaics else given["labels"]
            is_seen = (labels >= 0) & (moved["labels"] >= 0) & has_area
            order = tf.argsort(tf.cast(~is_seen, tf.int32), stable=True)
            boxes = tf.where(is_seen[..., None], geometry.in_format(corners, format, size), -1.0)
            return {
                "boxes": tf.ensure_shape(tf.gather(boxes, order, batch_dims=1), [*shape, 4]),
                "labels": tf.ensure_shape(tf.gather(tf.where(is_seen, labels, -1), order, batch_dims=1), shape),
            }

        in_pixels = geometry.in_format(
            geometry.from_format(given["boxes"], format, _size_of(images)), "xyxy", _size_of(images)
        )
        return _LayerInput(path, "bounding_boxes", {"boxes": in_pixels, "labels": given["labels"]}, restore)


def _refuse_enlarging_crop(layer: keras.Layer, data: dict[str, Any]) -> None:
    """Keras then resizes the image, but leaves its boxes as they were, and in older versions blends its mask."""
    if isinstance(layer, _CROPPING) and data.keys() & {"bounding_boxes", "segmentation_masks"}:
        size, crop = tuple(data["images"].shape[1:3]), (layer.height, layer.width)
        if any(side is not None and side < wanted for side, wanted in zip(size, crop, strict=True)):
            raise ValueError(f"`{type(layer).__name__}` cuts {crop} out of images of {size}. Give them a larger size.")


def _label_part(path: PartKeys, label: Any) -> _LayerInput:
    if not (isinstance(label, tf.Tensor) and label.dtype.is_floating and label.shape[1:].is_fully_defined()):
        raise ValueError(
            "`MixUp`, `CutMix` and `Mosaic` blend labels, which must be floats of one shape, not class numbers. Give "
            "the label the spec `ClassLabel(one_hot=True)`, and use a loss that is not sparse."
        )

    def restore(result: dict[str, Any]) -> tf.Tensor:
        return tf.ensure_shape(tf.reshape(tf.cast(result["labels"], label.dtype), tf.shape(label)), label.shape)

    return _LayerInput(path, "labels", tf.reshape(label, [-1, label.shape[1:].num_elements()]), restore)


def _steps_of(layer: Any) -> list[Any]:
    if isinstance(layer, keras.layers.Pipeline | keras.Sequential):
        return [step for inner in layer.layers for step in _steps_of(inner)]
    if not hasattr(layer, "transform_images"):
        raise TypeError(
            f"`augment` takes Keras's image layers, such as `RandomFlip`, but got a `{type(layer).__name__}`. A layer "
            f"that all data needs belongs in `transform`. {_USE_A_FUNCTION}"
        )
    return [layer]


def _has_two_sides(feature: Feature) -> bool:
    return feature.is_dense and feature.list_length is not None and len(feature.list_length.step_shape) == 2


def _at(batch: Any, path: PartKeys) -> Any:
    return _at(batch[path[0]], path[1:]) if path else batch


def _size_of(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(images)[1:3], tf.float32)


def _as_type_of(original: tf.Tensor, changed: tf.Tensor) -> tf.Tensor:
    """Layers give floats, but training data should look like all other data to `transform` and to the model."""
    if original.dtype.is_floating:
        return tf.cast(changed, original.dtype)
    return tf.saturate_cast(tf.round(tf.cast(changed, tf.float32)), original.dtype)
