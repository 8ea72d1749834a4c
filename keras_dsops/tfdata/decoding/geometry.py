"""Which part of each image is used, and where it lands. An image, its masks and its boxes all follow one answer."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_dsops.ops import internals, stages
from keras_dsops.ops.stages import require
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.pictures import BOX_RULES, Image
from keras_dsops.tfdata.decoding.shaping import as_ragged, longest_of, padded_to


class Placement(NamedTuple):
    """For one image, or with a first axis, for many. All but `is_mirrored` are pairs of a height and a width.

    Attributes:
        full_size: The size of the whole image, after any `prescale`.
        corner, region: The part of it that is used.
        inner: The size that the part is resized to.
        target: The size of the result, in whose middle the part lies. It is larger only with `resize="pad"`.
        is_mirrored: Whether the result is then flipped left to right.
    """

    full_size: tf.Tensor
    corner: tf.Tensor
    region: tf.Tensor
    inner: tf.Tensor
    target: tf.Tensor
    is_mirrored: tf.Tensor

    @property
    def margin(self) -> tf.Tensor:
        return (self.target - self.inner) // 2

    def at_size(self, full_size: tf.Tensor) -> "Placement":
        """The same part of a picture that has another resolution."""
        corner = tf.minimum(_rescaled(self.corner, full_size, self.full_size), full_size - 1)
        region = tf.maximum(_rescaled(self.corner + self.region, full_size, self.full_size) - corner, 1)
        return self._replace(full_size=full_size, corner=corner, region=region)

    def in_target(self, size: tuple[int, int] | None) -> "Placement":
        if size is None:
            return self
        target = tf.zeros_like(self.target) + size
        return self._replace(inner=tf.maximum(_rescaled(self.inner, target, self.target), 1), target=target)


def _rescaled(sides: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    sides, new, old = (tf.cast(each, tf.int64) for each in (sides, new, old))
    return tf.cast((sides * new + old // 2) // old, tf.int32)


def keys_of(encoded: tf.Tensor) -> tf.Tensor:
    """Seeded by its content, an image's crop does not depend on its batch, its worker, or a resume."""
    return tf.bitcast(tf.fingerprint(encoded), tf.int64)


def draws_for(spec: Image, keys: tf.Tensor, epoch_seed: tf.Tensor) -> tf.Tensor:
    """For each key: how far down and right the crop lies, its share of each side, and a number that decides the flip.

    They are made one by one, since the last bit of a vector's square roots can depend on the place in the vector.
    """

    def draw(key: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform([5], tf.stack([epoch_seed, key]), alg="philox")
        side = tf.sqrt(1 - uniform[2] * (1 - (spec.random_crop or 1)))
        skew = tf.exp((uniform[4] - 0.5) * math.log(spec.random_aspect)) if spec.random_aspect else 1.0
        return tf.stack([uniform[0], uniform[1], side / skew, side * skew, uniform[3]])

    with internals.tracing(own_code=True):
        return stages.map_rows(draw, keys)


def is_mirrored(spec: Image, draws: tf.Tensor) -> tf.Tensor:
    return (draws[:, 4] < 0.5) & spec.random_flip


def full_sizes_of(spec: Image, sizes: tf.Tensor) -> tf.Tensor:
    """The stored sizes, with the shorter side cut down to `prescale`."""
    if not spec.prescale:
        return sizes
    shorter = tf.reduce_min(sizes, 1, keepdims=True)
    return _rescaled(sizes, tf.minimum(shorter, spec.prescale), shorter)


def placements(spec: Image, full_sizes: tf.Tensor, draws: tf.Tensor | None) -> Placement:
    """With no `draws`, nothing is random."""
    target = full_sizes if spec.size is None else tf.zeros_like(full_sizes) + spec.size
    region = _largest_within(full_sizes, target) if spec.resize == "crop" else full_sizes
    corner = (full_sizes - region) // 2
    if draws is not None and spec.is_cropped_at_random:
        region = tf.clip_by_value(tf.cast(tf.cast(region, tf.float32) * draws[:, 2:4], tf.int32), 1, full_sizes)
        room = full_sizes - region
        corner = tf.minimum(tf.cast(draws[:, :2] * tf.cast(room + 1, tf.float32), tf.int32), room)
    inner = _largest_within(target, region) if spec.resize == "pad" else target
    mirrored = tf.zeros_like(full_sizes[:, 0], tf.bool) if draws is None else is_mirrored(spec, draws)
    return Placement(full_sizes, corner, region, inner, target, mirrored)


def _largest_within(bounds: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    """The largest sizes that have the proportions of `shapes` and fit `bounds`."""
    sides = tf.cast(shapes, tf.float32)
    scaled = tf.round(sides * tf.reduce_min(tf.cast(bounds, tf.float32) / sides, 1, keepdims=True))
    return tf.clip_by_value(tf.cast(scaled, tf.int32), 1, bounds)


def boxes_column(feature: Feature, parsed: Mapping[str, Any]) -> Any:
    sides = [parsed[key] for key in feature.stored_keys]
    with _require_one_each(feature, sides):
        corners = tf.stack([side.values for side in sides], 1)
    for problem, holds in BOX_RULES.items():
        with require(holds(corners), f"A box of {feature.name!r} {problem}."):
            corners = tf.identity(corners)
    return sides[0].with_values(corners)


def _require_one_each(feature: Feature, lists: list[tf.RaggedTensor]) -> Any:
    message = f"The boxes {feature.name!r} of a record do not have as many of each coordinate, and of labels."
    return require([lists[0].row_splits == other.row_splits for other in lists[1:]], message)


def placed_boxes(
    feature: Feature, stored: tf.RaggedTensor, labels: Any, places: Placement
) -> dict[str, tf.RaggedTensor]:
    classes = stored.with_values(tf.zeros_like(stored.values[:, 0])) if labels is None else as_ragged(labels)
    with _require_one_each(feature, [stored, classes]):
        records = tf.identity(stored.value_rowids())
    full_size, corner, region, inner, target, margin = (
        tf.tile(tf.cast(tf.gather(pairs, records), tf.float32), [1, 2]) for pairs in (*places[:5], places.margin)
    )
    in_region = tf.clip_by_value((stored.values * full_size - corner) / region, 0, 1)
    top, left, bottom, right = tf.unstack((in_region * inner + margin) / target, axis=1)
    is_mirrored = tf.gather(places.is_mirrored, records)
    left, right = tf.where(is_mirrored, 1 - right, left), tf.where(is_mirrored, 1 - left, right)
    boxes = in_format(tf.stack([top, left, bottom, right], 1), feature.spec.format, target[:, :2])
    is_seen, parts = (bottom > top) & (right > left), {"boxes": boxes, "labels": tf.cast(classes.values, tf.int32)}
    return {
        name: tf.RaggedTensor.from_value_rowids(values[is_seen], records[is_seen], stored.nrows(), validate=False)
        for name, values in parts.items()
    }


def finish_boxes(feature: Feature, column: Any) -> Any:
    most, limit = longest_of(column["labels"]), feature.spec.max_boxes
    problem = f" boxes in {feature.name!r}, but `max_boxes` is {limit}. Raise that."
    with require(most <= (limit or most), "A record has ", tf.as_string(most), problem):
        return {name: padded_to(lists, limit or most, -1) for name, lists in column.items()}


def in_format(corners: tf.Tensor, format: str, size: tf.Tensor) -> tf.Tensor:
    """From `"rel_yxyx"`. `size` is the image's height and width."""
    if not format.startswith("rel_"):
        corners *= tf.concat([size, size], -1)
    low, high = tf.split(corners, 2, -1)
    shape = format.removeprefix("rel_")
    pairs = [low, high] if shape in ("yxyx", "xyxy") else [low if shape == "xywh" else (low + high) / 2, high - low]
    return tf.concat([pair[..., ::-1] if "xy" in shape and shape != "yxyx" else pair for pair in pairs], -1)


def from_format(boxes: tf.Tensor, format: str, size: tf.Tensor) -> tf.Tensor:
    """The reverse of `in_format`."""
    shape = format.removeprefix("rel_")
    first, second = (pair[..., ::-1] if "xy" in shape and shape != "yxyx" else pair for pair in tf.split(boxes, 2, -1))
    low = first - second / 2 if shape.startswith("center") else first
    corners = tf.concat([low, second if shape in ("yxyx", "xyxy") else low + second], -1)
    return corners if format.startswith("rel_") else corners / tf.concat([size, size], -1)
