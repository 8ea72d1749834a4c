"""Which part of each image is used, and where it lands. An image, its masks and its boxes all follow one answer."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from keras_dsops.ops import internals, stages


class Placement(NamedTuple):
    """For one image, or with a first axis, for many. All but `is_mirrored` are pairs of a height and a width.

    Attributes:
        frame: The size of the whole image, after any `prescale`.
        corner, region: The part of the frame that is used.
        inner: The size that the part is resized to.
        target: The size of the result, in whose middle the part lies. It is larger only with `resize="pad"`.
        is_mirrored: Whether the result is then flipped left to right.
    """

    frame: tf.Tensor
    corner: tf.Tensor
    region: tf.Tensor
    inner: tf.Tensor
    target: tf.Tensor
    is_mirrored: tf.Tensor

    @property
    def margin(self) -> tf.Tensor:
        return (self.target - self.inner) // 2

    def in_frame(self, frame: tf.Tensor) -> "Placement":
        """The same part of a picture that has another resolution."""
        corner = tf.minimum(_rescaled(self.corner, frame, self.frame), frame - 1)
        region = tf.maximum(_rescaled(self.corner + self.region, frame, self.frame) - corner, 1)
        return self._replace(frame=frame, corner=corner, region=region)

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


def draws_for(spec: Any, keys: tf.Tensor, epoch_seed: tf.Tensor) -> tf.Tensor:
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


def is_mirrored(spec: Any, draws: tf.Tensor) -> tf.Tensor:
    return (draws[:, 4] < 0.5) & spec.random_flip


def frames_of(spec: Any, sizes: tf.Tensor) -> tf.Tensor:
    """The stored sizes, with the shorter side cut down to `prescale`."""
    if not spec.prescale:
        return sizes
    shorter = tf.reduce_min(sizes, 1, keepdims=True)
    return _rescaled(sizes, tf.minimum(shorter, spec.prescale), shorter)


def placements(spec: Any, frames: tf.Tensor, draws: tf.Tensor | None) -> Placement:
    """`spec` is an `Image`. With no `draws`, nothing is random."""
    target = frames if spec.size is None else tf.zeros_like(frames) + spec.size
    region = _largest_within(frames, target) if spec.resize == "crop" else frames
    corner = (frames - region) // 2
    if draws is not None and spec.is_cropped_at_random:
        region = tf.clip_by_value(tf.cast(tf.cast(region, tf.float32) * draws[:, 2:4], tf.int32), 1, frames)
        room = frames - region
        corner = tf.minimum(tf.cast(draws[:, :2] * tf.cast(room + 1, tf.float32), tf.int32), room)
    inner = _largest_within(target, region) if spec.resize == "pad" else target
    mirrored = tf.zeros_like(frames[:, 0], tf.bool) if draws is None else is_mirrored(spec, draws)
    return Placement(frames, corner, region, inner, target, mirrored)


def _largest_within(bounds: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    """The largest sizes that have the proportions of `shapes` and fit `bounds`."""
    sides = tf.cast(shapes, tf.float32)
    scaled = tf.round(sides * tf.reduce_min(tf.cast(bounds, tf.float32) / sides, 1, keepdims=True))
    return tf.clip_by_value(tf.cast(scaled, tf.int32), 1, bounds)
