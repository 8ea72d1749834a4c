"""Decodes one image, in graph ops alone."""

import functools

import tensorflow as tf

from keras_dsops.ops.common import require
from keras_dsops.schema.features.bmp import decode_bmp
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.gif import decode_gif
from keras_dsops.schema.features.headers import BMP, GIF, JPEG, PNG, PNG_DEPTH_AT, WEBP, head_of, magic_of

_JPEG_RATIOS = (1, 2, 4, 8)


def jpeg_region(encoded: tf.Tensor, place: Placement, is_whole: bool) -> tf.Tensor:
    """Decodes only the region, at the smallest scale that is still at least the target's size."""

    def decode(ratio: int) -> tf.Tensor:
        if is_whole:
            return tf.io.decode_jpeg(encoded, 3, ratio)
        return tf.image.decode_and_crop_jpeg(encoded, tf.concat([place.corner, place.region], 0) // ratio, 3, ratio)

    halvings = tf.reduce_sum(tf.cast(tf.reduce_min(place.region // place.target) >= _JPEG_RATIOS[1:], tf.int32))
    region = tf.switch_case(halvings, [functools.partial(decode, ratio) for ratio in _JPEG_RATIOS])
    return tf.ensure_shape(region, [None, None, 3])


def as_stored(name: str, encoded: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Any format, with the channels that it has. `dtype` is uint8 or uint16."""
    return tf.cond(
        _is_jpeg_or_png(encoded),
        lambda: tf.io.decode_image(encoded, dtype=dtype, expand_animations=False),
        lambda: _other_format(name, encoded, dtype),
    )


def converted(name: str, encoded: tf.Tensor, channels: int, dtype: tf.DType) -> tf.Tensor:
    """Any format, with these channels."""

    def decode(count: int) -> tf.Tensor:
        return tf.ensure_shape(tf.io.decode_image(encoded, count, dtype, expand_animations=False), [None, None, count])

    def jpeg_or_png() -> tf.Tensor:
        if channels == 3:
            return decode(3)
        # Only the PNG decoder converts from and to every number of channels.
        is_native = magic_of(encoded) == PNG
        if channels == 4:
            # It makes up a wrong alpha channel for a PNG of under 8 bits that has none.
            has_palette_alpha = tf.size(tf.strings.split(tf.strings.substr(encoded, 0, 4096), "tRNS")) > 1
            is_native &= has_palette_alpha | (head_of(encoded)[PNG_DEPTH_AT] >= 8)
        return tf.cond(is_native, lambda: decode(channels), lambda: _from_colours(decode(3), channels))

    def other_format() -> tf.Tensor:
        image = _other_format(name, encoded, dtype)
        return _from_colours(
            tf.cond(tf.shape(image)[2] == 1, lambda: tf.concat([image] * 3, 2), lambda: image), channels
        )

    return tf.cond(_is_jpeg_or_png(encoded), jpeg_or_png, other_format)


def _is_jpeg_or_png(encoded: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(magic_of(encoded) == [JPEG, PNG])


def _other_format(name: str, encoded: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """These have 8 bits, and their decoders convert nothing."""
    decoders = [
        lambda: decode_gif(name, encoded),
        lambda: decode_bmp(name, encoded),
        lambda: tf.io.decode_image(encoded, expand_animations=False),
    ]
    image = tf.switch_case(tf.argmax(magic_of(encoded) == [GIF, BMP, WEBP], output_type=tf.int32), decoders)
    return tf.image.convert_image_dtype(tf.ensure_shape(image, [None, None, None]), dtype)


def _from_colours(colours: tf.Tensor, channels: int) -> tf.Tensor:
    """From RGB or RGBA."""
    dtype = colours.dtype
    if channels == 1:
        grey = tf.tensordot(tf.cast(colours[..., :3], tf.float32), [[0.299], [0.587], [0.114]], 1)
        colours = tf.cast(grey + 0.5, dtype)
    elif channels == 4:
        colours = tf.concat([colours, tf.fill(tf.shape(colours[..., :1]), tf.constant(dtype.max, dtype))], -1)
    return tf.ensure_shape(colours[..., :channels], [None, None, channels])


def unconverted(name: str, encoded: tf.Tensor, channels: int, dtype: tf.DType) -> tf.Tensor:
    image = as_stored(name, encoded, dtype)
    found = tf.shape(image)[2]
    problem = f"Feature {name!r} has images with differing numbers of channels: {channels} and "
    fix = ". To convert them all, give it `Image(channels=3)` in `features`, or `Image(channels=4)` to keep alpha."
    with require(found == channels, problem, tf.as_string(found), fix):
        return tf.ensure_shape(tf.identity(image), [None, None, channels])
