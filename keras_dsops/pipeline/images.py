"""Decodes and resizes images, in graph ops alone."""

import re

import tensorflow as tf

from keras_dsops.ops.common import require
from keras_dsops.schema.features import Image

_JPEG, _PNG, _GIF, _BMP = b"\xff\xd8", b"\x89P", b"GI", b"BM"
_PNG_DEPTH_AT = 24


def scope_for(name: str, problem: str) -> tf.name_scope:
    """An op's own error names only its node, so the node's name has to carry the feature and the fix."""
    return tf.name_scope(f"feature_{re.sub(r'[^A-Za-z0-9_./-]', '_', name)}__{problem}")


def decode_images(name: str, feature: Image, encoded: tf.Tensor) -> tf.Tensor:
    """From `[n]` strings to `[n, height, width, channels]`."""
    magic = tf.strings.substr(encoded, 0, 2)
    message = (
        f"Feature {name!r} holds a value that is not a JPEG, PNG, GIF or BMP image. "
        "Re-encode or remove that record; for raw pixels use `Tensor`."
    )
    with require(tf.reduce_any(magic[:, None] == [_JPEG, _PNG, _GIF, _BMP], axis=1), message):
        encoded = tf.identity(encoded)
    spec = tf.TensorSpec([*feature.size, feature.channels], feature.dtype)
    with scope_for(name, "cannot_be_decoded__re-encode_or_remove_the_record"):
        return tf.map_fn(lambda one: _decode(name, feature, one), encoded, fn_output_signature=spec)


def _decode(name: str, feature: Image, encoded: tf.Tensor) -> tf.Tensor:
    pixels = _fit(name, feature, _pixels(feature, encoded))
    if pixels.dtype.is_floating and not tf.as_dtype(feature.dtype).is_floating:
        pixels += 0.5  # The cast truncates.
    return tf.ensure_shape(tf.cast(pixels, feature.dtype), [*feature.size, feature.channels])


def _pixels(feature: Image, encoded: tf.Tensor) -> tf.Tensor:
    dtype = tf.uint16 if feature.dtype == "uint16" else tf.uint8

    def decode(channels: int) -> tf.Tensor:
        image = tf.io.decode_image(encoded, channels, dtype, expand_animations=False)
        return tf.ensure_shape(image, [None, None, channels])

    def through_rgb() -> tf.Tensor:
        rgb = decode(3)
        if feature.channels == 4:
            return tf.concat([rgb, tf.fill(tf.shape(rgb[..., :1]), tf.constant(dtype.max, dtype))], -1)
        return tf.cast(tf.tensordot(tf.cast(rgb, tf.float32), [[0.299], [0.587], [0.114]], 1) + 0.5, dtype)

    if feature.channels == 3:
        return decode(3)
    # Only the PNG decoder converts from and to every number of channels.
    is_native = tf.strings.substr(encoded, 0, 2) == _PNG
    if feature.channels == 4:
        # It makes up a wrong alpha channel for a PNG of under 8 bits that has none.
        head = tf.strings.substr(encoded + " " * _PNG_DEPTH_AT, 0, 4096)
        has_palette_alpha = tf.size(tf.strings.split(head, "tRNS")) > 1
        is_native &= has_palette_alpha | (tf.io.decode_raw(head, tf.uint8)[_PNG_DEPTH_AT] >= 8)
    return tf.cond(is_native, lambda: decode(feature.channels), through_rgb)


def _fit(name: str, feature: Image, image: tf.Tensor) -> tf.Tensor:
    size = tf.shape(image)[:2]
    if feature.resize == "none":
        found = tf.strings.reduce_join(tf.as_string(size), separator=", ")
        problem = f"Feature {name!r} has images of differing sizes: {feature.size} and ("
        with require(size == feature.size, problem, found, "). Pass `Image(size=(height, width))` to resize them."):
            return tf.identity(image)
    target = tf.constant(feature.size)
    if feature.resize == "pad":
        inner = _largest_within(target, size)
        before, after = (target - inner) // 2, target - inner - (target - inner) // 2
        return tf.pad(_resize(image, inner), [[before[0], after[0]], [before[1], after[1]], [0, 0]])
    if feature.resize == "crop":
        inner = _largest_within(size, target)
        image = tf.slice(image, tf.concat([(size - inner) // 2, [0]], 0), tf.concat([inner, [-1]], 0))
    return _resize(image, target)


def _largest_within(bounds: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """The largest size that has the proportions of `shape` and fits `bounds`."""
    sides = tf.cast(shape, tf.float32)
    scaled = tf.round(sides * tf.reduce_min(tf.cast(bounds, tf.float32) / sides))
    return tf.clip_by_value(tf.cast(scaled, tf.int32), 1, bounds)


def _resize(image: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.image.resize(image, size)
