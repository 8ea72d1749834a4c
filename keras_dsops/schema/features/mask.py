"""`Mask`."""

import dataclasses
import zlib
from typing import Any

import tensorflow as tf

from keras_dsops.messages import check_int
from keras_dsops.ops.common import require
from keras_dsops.schema.features.base import Samples
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.headers import PNG, PNG_COLOURS_AT, PNG_DEPTH_AT, head_of, magic_of
from keras_dsops.schema.features.image import Image, stored_sizes
from keras_dsops.schema.features.picture import Picture, check_name, checked_size

_PALETTE, _HAS_COLOURS = 3, 2  # A PNG's colour type, and one of its bits.
_RAMP = b"PLTE" + bytes(level for level in range(256) for _ in range(3))
_RAMP_CHUNK = (768).to_bytes(4) + _RAMP + zlib.crc32(_RAMP).to_bytes(4)


@dataclasses.dataclass(frozen=True)
class Mask:
    """A class id for each pixel, from a grey or palette PNG of any depth, as int32 of `[height, width, 1]`.

    It is resized by nearest neighbour, so it has only ids that were stored.

    >>> features = {"image": Image(256, random_flip=True), "mask": Mask(like="image")}

    Args:
        like: The name of the `Image` whose size, crop and flip it shares.
        size: `(height, width)`, or one number for both. `None`: that image's, or else the first mask's.
        fill: The id of the margins that `resize="pad"` adds, such as one that the loss ignores.
    """

    like: str | None = None
    _: dataclasses.KW_ONLY
    size: Any = None
    fill: int = 0

    dtype = "int32"

    def __post_init__(self) -> None:
        if self.like is not None:
            check_name("like", self.like)
        object.__setattr__(self, "size", checked_size(self.size))
        object.__setattr__(self, "fill", check_int("fill", self.fill, -(2**24), 2**24))


class MaskFeature(Picture):
    spec_types = (Mask,)

    @property
    def channels(self) -> int:
        return 1

    @property
    def own_geometry(self) -> Image:
        return Image(self.spec.size)

    @property
    def fill(self) -> int:
        return self.spec.fill

    @property
    def padding(self) -> Any:
        return self.spec.fill

    def checked(self, encoded: tf.Tensor) -> tf.Tensor:
        message = f"Feature {self.name!r} is a mask, but not a PNG. Store its ids in a grey or palette PNG."
        with require(magic_of(encoded) == PNG, message):
            return tf.identity(encoded)

    def resized_part(self, encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
        ids = _ids(self.name, encoded)
        return self.resized(ids if is_whole else self.cut(ids, place), place.inner)

    def resized(self, pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(pixels, size, "nearest")

    def describe(self) -> tuple[str, str]:
        return str(list(self.item_shape)), f"mask like {self.spec.like!r}" if self.spec.like else "mask"

    def completed_item(self, samples: Samples) -> Mask:
        if self.spec.like or self.spec.size:
            return self.spec
        return dataclasses.replace(self.spec, size=stored_sizes(self.name, samples)[0])


def _ids(name: str, png: tf.Tensor) -> tf.Tensor:
    """The decoder stretches a sample of any depth over all 16 bits, and looks a palette's indices up."""
    head = head_of(png)
    depth, colours = tf.cast(head[PNG_DEPTH_AT], tf.int32), head[PNG_COLOURS_AT]

    def from_grey(levels: tf.Tensor) -> tf.Tensor:
        return tf.cast(levels, tf.int32) // (65535 // (2**depth - 1))

    def from_palette() -> tf.Tensor:
        return tf.cast(tf.io.decode_png(_with_grey_ramp(png), 3)[..., :1], tf.int32)

    def from_colours() -> tf.Tensor:
        rgb = tf.cast(tf.io.decode_png(png, 3, tf.uint16), tf.int32)
        message = f"Feature {name!r} is a mask, but holds colours. Store class ids in a grey or palette PNG."
        with require(rgb == rgb[..., :1], message):
            return from_grey(rgb[..., :1])

    branch = tf.cast(colours // _HAS_COLOURS % 2 + tf.cast(colours == _PALETTE, tf.int64), tf.int32)
    ids = tf.switch_case(branch, [lambda: from_grey(tf.io.decode_png(png, 1, tf.uint16)), from_colours, from_palette])
    return tf.ensure_shape(ids, [None, None, 1])


def _with_grey_ramp(png: tf.Tensor) -> tf.Tensor:
    """A chunk is its length, its name, its data and a checksum."""

    def after(start: tf.Tensor) -> tf.Tensor:
        digits = tf.cast(tf.io.decode_raw(tf.strings.substr(png, start, 4), tf.uint8, fixed_length=4), tf.int64)
        return start + 12 + tf.reduce_sum(digits * [2**24, 2**16, 2**8, 1])

    [start] = tf.while_loop(
        lambda start: tf.strings.substr(png, start + 4, 4) != b"PLTE",
        lambda start: [after(start)],
        [tf.constant(8, tf.int64)],
    )
    return tf.strings.join(
        [tf.strings.substr(png, tf.zeros_like(start), start), _RAMP_CHUNK, tf.strings.substr(png, after(start), -1)]
    )
