"""Gives Keras's image layers the dict that they expect, and puts what they return back into the element."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_dsops.batches.roles import Roles, Selector
from keras_dsops.features.base import Feature
from keras_dsops.features.boxes import BoxesFeature, from_format, in_format
from keras_dsops.features.mask import MaskFeature
from keras_dsops.features.picture import Picture
from keras_dsops.internals.keras_boxes import boxes_following_pixels
from keras_dsops.internals.keras_layers import SeededLayers
from keras_dsops.messages import listing

_USE_A_FUNCTION = "Pass a function of `(batch, seed)` as `augment`."
Path = tuple[Any, ...]


class ImageLayers:
    """A function of an element and a seed. All pictures of the element must be one image, and what is `like` it."""

    def __init__(self, layers: Sequence[keras.Layer], roles: Roles, features: Mapping[str, Feature]) -> None:
        self._layers = [inner for layer in layers for inner in _steps_of(layer)]
        parts = {path: features[name] for path, name in _paths_of(roles).items()}
        self._pictures = {path: each.decoder for path, each in parts.items() if isinstance(each.decoder, Picture)}
        self._boxes = {path: each for path, each in parts.items() if isinstance(each, BoxesFeature)}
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
                f"{listing(sorted(names)) or 'none'}. Say which is which in `features`. Or else: {_USE_A_FUNCTION}"
            )
        self._image = leaders[0]
        self._followers = [path for path in followers if path in self._pictures]

    def __call__(self, element: Any, seed: tf.Tensor) -> Any:
        batch = keras.tree.map_structure(lambda part: part, list(element) if type(element) is tuple else [element])
        images, placed = _at(batch, self._image), [self._image, *self._followers, *self._boxes]
        labels = [path for path, _ in keras.tree.flatten_with_path(batch[:2]) if path[0] == 1]
        # The seed is the same in each call, so each part is moved in the same way.
        changes = {path: self._picture(images, path, _at(batch, path), seed) for path in self._followers}
        changes |= {path: self._moved_boxes(images, self._boxes[path], _at(batch, path), seed) for path in self._boxes}
        for path in (path for path in labels if not any(path[: len(own)] == own for own in placed)):
            changes[path] = self._label(images, _at(batch, path), seed)
        changes[self._image] = _as_type_of(images, self._run({"images": images}, seed)["images"])
        for path, value in changes.items():
            _at(batch, path[:-1])[path[-1]] = value
        return tuple(batch) if type(element) is tuple else batch[0]

    def _run(self, data: dict[str, Any], seed: tf.Tensor) -> dict[str, Any]:
        data = keras.tree.map_structure(lambda part: tf.cast(part, tf.float32), data)
        with SeededLayers(seed):
            for layer in self._layers:
                data = layer(dict(data), training=True)
                if "bounding_boxes" in data:
                    data["bounding_boxes"] = dict(data["bounding_boxes"])
                if "segmentation_masks" in data:  # `CutMix` gives it the image's channels.
                    data["segmentation_masks"] = data["segmentation_masks"][..., :1]
        return data

    def _refuse(self, kinds: Any, part: str) -> None:
        if found := [layer for layer in self._layers if isinstance(layer, kinds)]:
            raise ValueError(f"`{type(found[0]).__name__}` blends images, which it cannot do to {part}. Leave it out.")

    def _picture(self, images: tf.Tensor, path: Path, picture: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        if picture.shape[1:3] != images.shape[1:3]:
            raise ValueError(f"Layers move pixels, so {self._pictures[path].name!r} needs the `size` of its image.")
        if not isinstance(self._pictures[path], MaskFeature):
            return _as_type_of(picture, self._run({"images": picture}, seed)["images"])
        self._refuse(keras.layers.MixUp | keras.layers.AugMix, "a mask")
        return _as_type_of(
            picture, self._run({"images": images, "segmentation_masks": picture}, seed)["segmentation_masks"]
        )

    def _label(self, images: tf.Tensor, label: Any, seed: tf.Tensor) -> Any:
        """Only layers that mix images change it."""
        if not any(isinstance(layer, keras.layers.MixUp | keras.layers.CutMix) for layer in self._layers):
            return label
        if not (isinstance(label, tf.Tensor) and label.dtype.is_floating and label.shape[1:].is_fully_defined()):
            raise ValueError(
                "`MixUp` and `CutMix` blend labels, so those must be floats of one shape, not class numbers. Give the "
                "label the spec `ClassLabel(one_hot=True)`, and use a loss that is not sparse."
            )
        vectors = tf.reshape(label, [-1, label.shape[1:].num_elements()])
        mixed = self._run({"images": images, "labels": vectors}, seed)["labels"]
        return tf.ensure_shape(tf.reshape(tf.cast(mixed, label.dtype), tf.shape(label)), label.shape)

    def _moved_boxes(self, images: tf.Tensor, feature: BoxesFeature, given: Any, seed: tf.Tensor) -> Any:
        self._refuse(keras.layers.MixUp | keras.layers.CutMix | keras.layers.AugMix, "boxes")
        corners = from_format(given["boxes"], feature.spec.format, _size_of(images))
        boxes = {"boxes": in_format(corners, "xyxy", _size_of(images)), "labels": given["labels"]}
        with boxes_following_pixels(self._layers):
            moved = self._run({"images": images, "bounding_boxes": boxes}, seed)
        size, boxes = _size_of(moved["images"]), moved["bounding_boxes"]
        corners = tf.clip_by_value(from_format(tf.cast(boxes["boxes"], tf.float32), "xyxy", size), 0, 1)
        is_seen = (
            (given["labels"] >= 0) & (boxes["labels"] >= 0) & tf.reduce_all(corners[..., 2:] > corners[..., :2], -1)
        )
        kept = {
            "boxes": tf.where(is_seen[..., None], in_format(corners, feature.spec.format, size), -1.0),
            "labels": tf.where(is_seen, given["labels"], -1),
        }
        order = tf.argsort(tf.cast(~is_seen, tf.int32), stable=True)
        return {name: tf.ensure_shape(tf.gather(kept[name], order, batch_dims=1), given[name].shape) for name in kept}


def _steps_of(layer: Any) -> list[Any]:
    if isinstance(layer, keras.layers.Pipeline | keras.Sequential):
        return [step for inner in layer.layers for step in _steps_of(inner)]
    if not hasattr(layer, "transform_images"):
        raise TypeError(
            f"`augment` takes Keras's image layers, such as `RandomFlip`, but got a `{type(layer).__name__}`. A layer "
            f"that all data needs belongs in `transform`. Or else: {_USE_A_FUNCTION}"
        )
    return [layer]


def _paths_of(roles: Roles) -> dict[Path, str]:
    """Where in `[x, y]` each feature lies that stands alone."""

    def within(selector: Selector | None, path: Path) -> dict[Path, str]:
        if isinstance(selector, Mapping):
            return {(*path, key): name for key, name in selector.items() if isinstance(name, str)}
        return {path: selector} if isinstance(selector, str) else {}

    return within(roles.inputs, (0,)) | within(roles.label, (1,)) | within(roles.sample_weight, (2,))


def _has_two_sides(feature: Feature) -> bool:
    return feature.is_dense and feature.list_length is not None and len(feature.list_length.step_shape) == 2


def _at(batch: Any, path: Path) -> Any:
    return _at(batch[path[0]], path[1:]) if path else batch


def _size_of(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(images)[1:3], tf.float32)


def _as_type_of(original: tf.Tensor, changed: tf.Tensor) -> tf.Tensor:
    """Layers give floats, but training data should look like all other data to `transform` and to the model."""
    if original.dtype.is_floating:
        return tf.cast(changed, original.dtype)
    return tf.saturate_cast(tf.round(tf.cast(changed, tf.float32)), original.dtype)
