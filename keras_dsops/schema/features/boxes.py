"""`Boxes`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.messages import check_choice, check_int
from keras_dsops.ops.common import require
from keras_dsops.options import MAX_WIDTH
from keras_dsops.records.columns import Values
from keras_dsops.schema.features.base import Feature, ListLength
from keras_dsops.schema.features.dense import PaddedSteps
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.picture import Picture, check_name, leader_in
from keras_dsops.schema.features.shaping import as_ragged, padded_to
from keras_dsops.schema.requirements import Requirement

_SHAPES = ("yxyx", "xyxy", "xywh", "center_xywh", "center_yxhw")
FORMATS = (*_SHAPES, *(f"rel_{shape}" for shape in _SHAPES if shape != "center_yxhw"))
_FURTHEST_OUTSIDE = 1.0  # In sides of the image. Coordinates beyond that are pixels.


def _are_fractions(corners: Any) -> Any:
    return (corners >= -_FURTHEST_OUTSIDE) & (corners <= 1 + _FURTHEST_OUTSIDE)


def _are_in_order(corners: Any) -> Any:
    return corners[:, 2:] >= corners[:, :2]


# What is wrong with a box that breaks each rule. They take arrays and tensors alike.
_RULES: dict[str, Callable[[Any], Any]] = {
    "is not in fractions from 0 to 1; divide pixels by the image size": _are_fractions,
    "has a `min` above its `max`; store two corners, not a corner and a size": _are_in_order,
}


@dataclasses.dataclass(frozen=True)
class Boxes:
    """The boxes of an image, as Keras's `{"boxes": [n, 4], "labels": [n]}`, padded with -1.

    They move with the image, and are clipped to it. One that leaves the picture goes, with its label.

    >>> boxes = Boxes("image/object/bbox", like="image/encoded", labels="image/object/class/label")

    Args:
        prefix: What comes before `/xmin`, `/ymin`, `/xmax` and `/ymax`, which are lists of floats from 0 to 1.
        like: The name of the `Image` that they lie in.
        labels: The name of a list with a class for each box. Strings become a `ClassLabel`. `None`: all are 0.
        format: One of Keras's, such as `"xyxy"` for pixels of the delivered image, or `"rel_yxyx"` for fractions of it.
        max_boxes: A static `n`. A record with more is an error. `None`: the most that a record of the batch has.
    """

    prefix: str
    _: dataclasses.KW_ONLY
    like: str
    labels: str | None = None
    format: str = "rel_yxyx"
    max_boxes: int | None = None

    dtype = "float32"

    def __post_init__(self) -> None:
        for name in ("prefix", "like", *["labels"] * (self.labels is not None)):
            check_name(name, getattr(self, name))
        check_choice("format", self.format, FORMATS)
        if self.max_boxes is not None:
            object.__setattr__(self, "max_boxes", check_int("max_boxes", self.max_boxes, 1, MAX_WIDTH))


@dataclasses.dataclass(frozen=True)
class BoxesFeature(Feature):
    """Its column is the stored corners. A `ImageGroup` calls `placed` on them, and that gives what `finish` takes."""

    leader: Picture | None = dataclasses.field(default=None, kw_only=True)
    labels: Feature | None = dataclasses.field(default=None, kw_only=True)

    spec_types = (Boxes,)

    @property
    def stored_keys(self) -> list[str]:
        prefix = self.spec.prefix.rstrip("/")
        return [f"{prefix}/{side}" if prefix else side for side in ("ymin", "xmin", "ymax", "xmax")]

    @property
    def sides(self) -> list[Feature]:
        spec = tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True)
        return [PaddedSteps(key, spec) for key in self.stored_keys]

    @property
    def lists(self) -> list[Feature]:
        """All that must have an entry for each box."""
        return [*self.sides, *filter(None, [self.labels])]

    @property
    def sources(self) -> list[str]:
        return [self.spec.like, *filter(None, [self.spec.labels])]

    def linked(self, features: Mapping[str, Feature]) -> "BoxesFeature":
        leader, labels = leader_in(features, self.name, self.spec.like), features.get(self.spec.labels)
        if features[self.spec.like].list_length:
            raise ValueError(f"The boxes {self.name!r} need one image a record, but {leader.name!r} has several.")
        is_list_of_numbers = labels and labels.dtype.is_integer and labels.list_length == ListLength((), labels.name)
        if self.spec.labels and not is_list_of_numbers:
            raise ValueError(
                f"The boxes {self.name!r} need a class number for each, so give {self.spec.labels!r} the spec "
                "`ClassLabel()`, without `one_hot`, or that of a list of integers."
            )
        return dataclasses.replace(self, leader=leader, labels=labels)

    def requirements(self) -> list[Requirement]:
        return [Requirement(key, tf.float32, False) for key in self.stored_keys]

    def column(self, parsed: Mapping[str, Any]) -> Any:
        sides = [parsed[key] for key in self.stored_keys]
        with self._require_one_each(sides):
            corners = tf.stack([side.values for side in sides], 1)
        for problem, holds in _RULES.items():
            with require(holds(corners), f"A box of {self.name!r} {problem}."):
                corners = tf.identity(corners)
        return sides[0].with_values(corners)

    def faults_in(self, sides: Sequence[Values]) -> list[tuple[int, str]]:
        """The records that `column` would refuse, each with the cause. All `sides` have the same counts."""
        corners, causes = np.stack([side.items for side in sides], 1), dict[int, str]()
        records = np.repeat(np.arange(len(sides[0].counts)), sides[0].counts)
        for problem, holds in _RULES.items():
            for record in np.unique(records[~holds(corners).all(1)]).tolist():
                causes.setdefault(record, f"a box of {self.name!r} {problem}")
        return sorted(causes.items())

    def _require_one_each(self, lists: list[tf.RaggedTensor]) -> Any:
        message = f"The boxes {self.name!r} of a record do not have as many of each coordinate, and of labels."
        return require([lists[0].row_splits == other.row_splits for other in lists[1:]], message)

    def placed(self, stored: tf.RaggedTensor, labels: Any, places: Placement) -> dict[str, tf.RaggedTensor]:
        classes = stored.with_values(tf.zeros_like(stored.values[:, 0])) if labels is None else as_ragged(labels)
        with self._require_one_each([stored, classes]):
            records = tf.identity(stored.value_rowids())
        frame, corner, region, inner, target, margin = (
            tf.tile(tf.cast(tf.gather(pairs, records), tf.float32), [1, 2]) for pairs in (*places[:5], places.margin)
        )
        in_region = tf.clip_by_value((stored.values * frame - corner) / region, 0, 1)
        top, left, bottom, right = tf.unstack((in_region * inner + margin) / target, axis=1)
        is_mirrored = tf.gather(places.is_mirrored, records)
        left, right = tf.where(is_mirrored, 1 - right, left), tf.where(is_mirrored, 1 - left, right)
        boxes = in_format(tf.stack([top, left, bottom, right], 1), self.spec.format, target[:, :2])
        is_seen, parts = (bottom > top) & (right > left), {"boxes": boxes, "labels": tf.cast(classes.values, tf.int32)}
        return {
            name: tf.RaggedTensor.from_value_rowids(values[is_seen], records[is_seen], stored.nrows(), validate=False)
            for name, values in parts.items()
        }

    def finish(self, column: Any) -> Any:
        most, limit = tf.reduce_max(tf.concat([column["labels"].row_lengths(), [1]], 0)), self.spec.max_boxes
        problem = f" boxes in {self.name!r}, but `max_boxes` is {limit}. Raise that."
        with require(most <= (limit or most), "A record has ", tf.as_string(most), problem):
            return {name: padded_to(lists, limit or most, -1) for name, lists in column.items()}

    def describe(self) -> tuple[str, str]:
        return str([self.spec.max_boxes, 4]), f"{self.spec.format} boxes and labels like {self.spec.like!r}"

    @property
    def padding(self) -> Any:
        return {"boxes": -1, "labels": -1}

    @property
    def is_dense(self) -> bool:
        return self.spec.max_boxes is not None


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
