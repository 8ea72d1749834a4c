"""Decodes images and masks: each is cut to a region, resized, padded and mirrored."""

import abc
import functools
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_dsops.images.geometry import Placement
from keras_dsops.images.headers import JPEG, PNG, PNG_COLOURS_AT, PNG_DEPTH_AT
from keras_dsops.ops import internals, stages
from keras_dsops.ops.stages import require
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.pictures import Mask, UnconvertedImage, geometry_of
from keras_dsops.schema.pixels import JPEG_RATIOS
from keras_dsops.tfdata.decoding import formats
from keras_dsops.tfdata.decoding.boxes import geometry
from keras_dsops.tfdata.decoding.formats import has_16_bits, head_of, magic_of

_PALETTE, _HAS_COLOURS = 3, 2  # A PNG's colour type, and one of its bits.
_RAMP = b"PLTE" + bytes(level for level in range(256) for _ in range(3))
_RAMP_CHUNK = (768).to_bytes(4) + _RAMP + zlib.crc32(_RAMP).to_bytes(4)


class PictureDecoder(abc.ABC):
    """For one feature. `geometry` is the `Image` that says how it is cropped and resized."""

    def __init__(self, picture: Feature) -> None:
        self.name, self.spec, self.leader, self.shape = picture.name, picture.spec, picture.leader, picture.shape
        self.geometry, self.channels = geometry_of(picture), picture.spec.channels
        self.dtype, self._fill = tf.as_dtype(picture.dtype), picture.padding or 0
        # Of its pixels after `prescale`.
        self.kept_dtype = tf.uint16 if self.dtype in (tf.uint16, tf.int32) else tf.uint8

    @staticmethod
    def of(picture: Feature) -> "PictureDecoder":
        return _MaskDecoder(picture) if isinstance(picture.spec, Mask) else _ImageDecoder(picture)

    @abc.abstractmethod
    def resized_part(self, encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
        """Decodes the region of one picture, at the size `inner`. `is_whole` says that the region is all of it."""

    @abc.abstractmethod
    def resized(self, pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def checked(self, encoded: tf.Tensor) -> tf.Tensor:
        """A batch of them, which fails if their headers show that they would be misread."""

    def declared_sizes(self, encoded: tf.Tensor) -> tf.Tensor:
        """It fails if their headers show that they cannot be decoded, or would be misread."""
        with tf.control_dependencies([sizes := formats.declared_sizes(self.name, encoded)]):
            checked = self.checked(encoded)
        with tf.control_dependencies([checked]):
            return tf.identity(sizes)

    def full_sizes(self, sizes: tf.Tensor) -> tf.Tensor:
        """From the sizes that they declare to the `full_size` of each one's `Placement`."""
        resize = self.geometry.resize
        if self.leader or resize not in ("none", "keep") or (resize == "keep" and sizes.shape[0] == 1):
            return geometry.full_sizes_of(self.geometry, sizes)
        expected = sizes[:1] if resize == "keep" else tf.constant([self.shape[:2]])
        fits = tf.reduce_all(sizes == expected, 1)
        fix = f"). Pass `{type(self.spec).__name__.removeprefix('Unconverted')}(size=(height, width))` to resize them."

        def refused() -> tf.Tensor:
            shown = tf.as_string(tf.concat([expected, sizes[~fits][:1]], 0))
            first, other = (tf.strings.reduce_join(shown[row], separator=", ") for row in (0, 1))
            with require(fits, f"Feature {self.name!r} has images of differing sizes: (", first, ") and (", other, fix):
                return tf.identity(sizes)

        return tf.cond(tf.reduce_all(fits), lambda: sizes, refused)

    def placed(self, encoded: tf.Tensor, places: Placement, is_random: bool, is_whole: bool) -> tf.Tensor:
        """From `[n]` strings to `[n, height, width, channels]`."""

        def place_one(one: tf.Tensor, place: Placement) -> tf.Tensor:
            if self.geometry.prescale:
                return self.placed_pixels(self.prescaled(one, place.full_size), place, is_random)
            return self._finished(self.resized_part(one, place, is_whole), place, is_random)

        return self.map(place_one, encoded, geometry.in_target(places, self.spec.size if self.leader else None))

    def map(self, function: Callable[..., tf.Tensor], *rows: Any) -> tf.Tensor:
        def named(*row: Any) -> tf.Tensor:
            with formats.decoding_scope(self.name):
                return function(*row)

        with internals.tracing(own_code=True):
            return stages.map_rows(named, *rows)

    def prescaled(self, encoded: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        place = Placement(size, tf.zeros_like(size), size, size, size, tf.constant(False))
        return _rounded(self.resized_part(encoded, place, True), self.kept_dtype)

    def placed_pixels(self, pixels: tf.Tensor, place: Placement, is_random: bool) -> tf.Tensor:
        return self._finished(self.resized(self.cut(pixels, place), place.inner), place, is_random)

    def cut(self, pixels: tf.Tensor, place: Placement) -> tf.Tensor:
        own = geometry.at_size(place, tf.shape(pixels)[:2])
        part = tf.slice(pixels, tf.concat([own.corner, [0]], 0), tf.concat([own.region, [self.channels]], 0))
        return tf.ensure_shape(part, [None, None, self.channels])

    def _finished(self, part: tf.Tensor, place: Placement, is_random: bool) -> tf.Tensor:
        picture = _rounded(part, self.dtype)
        if self.geometry.resize == "pad":
            margins = tf.stack([place.margin, place.target - place.inner - place.margin], 1)
            picture = tf.pad(picture, tf.concat([margins, [[0, 0]]], 0), constant_values=self._fill)
        picture = tf.ensure_shape(picture, self.shape)
        if not (is_random and self.geometry.random_flip):
            return picture
        return tf.cond(place.is_mirrored, lambda: tf.reverse(picture, [1]), lambda: picture)


class _ImageDecoder(PictureDecoder):
    @property
    def _has_room_for_16_bits(self) -> bool:
        return self.dtype == tf.uint16 or (self.dtype.is_floating and not self.geometry.prescale)

    def checked(self, encoded: tf.Tensor) -> tf.Tensor:
        if self._has_room_for_16_bits:
            return encoded
        fix = '`dtype="uint16"`' if self.geometry.prescale else '`dtype="uint16"`, or a float type for 0 to 255'
        with require(~has_16_bits(encoded), f"Feature {self.name!r} is a PNG of 16 bits, not 8. Give it {fix}."):
            return tf.identity(encoded)

    def resized_part(self, encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
        is_resized = bool(self.leader) or self.spec.resize not in ("none", "keep")

        def part(dtype: tf.DType) -> tf.Tensor:
            if isinstance(self.spec, UnconvertedImage):
                image = formats.unconverted(self.name, encoded, self.channels, dtype)
            else:
                image = formats.converted(self.name, encoded, self.channels, dtype)
            return self.resized(image if is_whole else self.cut(image, place), place.inner) if is_resized else image

        def any_format() -> tf.Tensor:
            if not (self.dtype.is_floating and self._has_room_for_16_bits):
                return part(self.kept_dtype)
            deep, usual = (
                (lambda: tf.cast(part(tf.uint16), tf.float32) / 257),
                (lambda: tf.cast(part(tf.uint8), tf.float32)),
            )
            return tf.cond(has_16_bits(encoded), deep, usual)

        def jpeg() -> tf.Tensor:
            has_own_size = not (self.leader or self.spec.prescale)
            own = place if has_own_size else geometry.at_size(place, tf.image.extract_jpeg_shape(encoded)[:2])
            return self.resized(_jpeg_region(encoded, own, is_whole), place.inner)

        can_scale = is_resized and self.channels == 3 and self.dtype != tf.uint16
        return tf.cond(magic_of(encoded) == JPEG, jpeg, any_format) if can_scale else any_format()

    def resized(self, pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(pixels, size)


class _MaskDecoder(PictureDecoder):
    def checked(self, encoded: tf.Tensor) -> tf.Tensor:
        message = f"Feature {self.name!r} is a mask, but not a PNG. Store its ids in a grey or palette PNG."
        with require(magic_of(encoded) == PNG, message):
            return tf.identity(encoded)

    def resized_part(self, encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
        ids = _ids(self.name, encoded)
        return self.resized(ids if is_whole else self.cut(ids, place), place.inner)

    def resized(self, pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(pixels, size, "nearest")


def _rounded(pixels: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(pixels + 0.5 if pixels.dtype.is_floating and not dtype.is_floating else pixels, dtype)


def _jpeg_region(encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
    """Decodes only the region, at the smallest scale that is still at least the target's size."""

    def decode(ratio: int) -> tf.Tensor:
        if is_whole:
            return tf.io.decode_jpeg(encoded, 3, ratio)
        return tf.image.decode_and_crop_jpeg(encoded, tf.concat([place.corner, place.region], 0) // ratio, 3, ratio)

    halvings = tf.reduce_sum(tf.cast(tf.reduce_min(place.region // place.target) >= JPEG_RATIOS[1:], tf.int32))
    region = tf.switch_case(halvings, [functools.partial(decode, ratio) for ratio in JPEG_RATIOS])
    return tf.ensure_shape(region, [None, None, 3])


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
