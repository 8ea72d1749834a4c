"""Decodes one image, in graph ops alone."""

import functools

import tensorflow as tf

from keras_dsops.features.geometry import Placement
from keras_dsops.features.headers import DECODES_WEBP, PNG, PNG_DEPTH_AT, WEBP, head_of, magic_of
from keras_dsops.ops.common import require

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


def converted(encoded: tf.Tensor, channels: int, dtype: tf.DType) -> tf.Tensor:
    """Any format, with these channels. `dtype` is uint8 or uint16."""

    def decode(count: int) -> tf.Tensor:
        return tf.ensure_shape(tf.io.decode_image(encoded, count, dtype, expand_animations=False), [None, None, count])

    def any_but_webp() -> tf.Tensor:
        if channels == 3:
            return decode(3)
        # Only the PNG decoder converts from and to every number of channels.
        is_native = magic_of(encoded) == PNG
        if channels == 4:
            # It makes up a wrong alpha channel for a PNG of under 8 bits that has none.
            has_palette_alpha = tf.size(tf.strings.split(tf.strings.substr(encoded, 0, 4096), "tRNS")) > 1
            is_native &= has_palette_alpha | (head_of(encoded)[PNG_DEPTH_AT] >= 8)
        return tf.cond(is_native, lambda: decode(channels), lambda: _from_colours(decode(3), channels))

    def webp() -> tf.Tensor:
        """Its decoder converts nothing."""
        colours = tf.ensure_shape(tf.io.decode_image(encoded, expand_animations=False), [None, None, None])
        return _from_colours(tf.image.convert_image_dtype(colours, dtype), channels)

    return tf.cond(magic_of(encoded) == WEBP, webp, any_but_webp) if DECODES_WEBP else any_but_webp()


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
    image = tf.io.decode_image(encoded, dtype=dtype, expand_animations=False)
    found = tf.shape(image)[2]
    problem = f"Feature {name!r} has images with differing numbers of channels: {channels} and "
    fix = ". To convert them all, give it `Image(channels=3)` in `features`, or `Image(channels=4)` to keep alpha."
    with require(found == channels, problem, tf.as_string(found), fix):
        return tf.ensure_shape(tf.identity(image), [None, None, channels])
