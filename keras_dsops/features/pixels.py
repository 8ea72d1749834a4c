"""Decodes, crops and resizes images, in graph ops alone."""

import functools
from typing import Any, Protocol

import tensorflow as tf

from keras_dsops import internals
from keras_dsops.ops import stages
from keras_dsops.ops.common import require, scope_for

_JPEG, _PNG, _GIF, _BMP = b"\xff\xd8", b"\x89P", b"GI", b"BM"
_PNG_DEPTH_AT = 24
_JPEG_RATIOS = (1, 2, 4, 8)


class ImageSpec(Protocol):
    """The fields of an `Image`."""

    @property
    def size(self) -> Any: ...
    @property
    def channels(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def resize(self) -> str: ...
    @property
    def random_crop(self) -> float | None: ...
    @property
    def random_flip(self) -> bool: ...


def decode_images(
    name: str, spec: ImageSpec, encoded: tf.Tensor, epoch_seed: tf.Tensor | None, keep_channels: bool
) -> tf.Tensor:
    """From `[n]` strings to `[n, height, width, channels]`. With `epoch_seed`, crops and flips are random."""
    magic = tf.strings.substr(encoded, 0, 2)
    message = (
        f"Feature {name!r} holds a value that is not a JPEG, PNG, GIF or BMP image. "
        "Re-encode or remove that record; for raw pixels use `Tensor`."
    )
    with require(tf.reduce_any(magic[:, None] == [_JPEG, _PNG, _GIF, _BMP], axis=1), message):
        encoded = tf.identity(encoded)

    def decode(one: tf.Tensor) -> tf.Tensor:
        with scope_for(name, "cannot_be_decoded__re-encode_or_remove_the_record"):
            return _decode(name, spec, one, epoch_seed, keep_channels)

    with internals.tracing(own_code=True):
        return stages.map_rows(decode, encoded)


def _decode(
    name: str, spec: ImageSpec, encoded: tf.Tensor, epoch_seed: tf.Tensor | None, keep_channels: bool
) -> tf.Tensor:
    draws = None
    if epoch_seed is not None:
        # Seeded by content, an image's crop does not depend on its batch, its worker, or a resume.
        content = tf.bitcast(tf.fingerprint(encoded[None])[0], tf.int64)
        draws = tf.random.stateless_uniform([4], tf.stack([epoch_seed, content]), alg="philox")
    if spec.resize == "none":
        pixels = _stored_pixels(name, spec, encoded) if keep_channels else _pixels(spec, encoded)
        pixels = _of_exact_size(name, spec, pixels)
    else:
        crop_draws = draws if spec.random_crop else None

        def any_format() -> tuple[tf.Tensor, tf.Tensor]:
            image = _pixels(spec, encoded)
            corner, size = _region(spec, tf.shape(image)[:2], crop_draws)
            return tf.slice(image, tf.concat([corner, [0]], 0), tf.concat([size, [spec.channels]], 0)), size

        is_jpeg = tf.strings.substr(encoded, 0, 2) == _JPEG
        can_scale = spec.channels == 3 and spec.dtype != "uint16"
        region, size = (
            tf.cond(is_jpeg, lambda: _jpeg_region(spec, encoded, crop_draws), any_format) if can_scale else any_format()
        )
        pixels = _resized(spec, tf.ensure_shape(region, [None, None, spec.channels]), size)
    if pixels.dtype.is_floating and not tf.as_dtype(spec.dtype).is_floating:
        pixels += 0.5  # The cast truncates.
    image = tf.ensure_shape(tf.cast(pixels, spec.dtype), [*spec.size, spec.channels])
    if draws is None or not spec.random_flip:
        return image
    return tf.cond(draws[3] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)


def _region(spec: ImageSpec, size: tf.Tensor, draws: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """The corner and size of the part of an image that is used."""
    inner = _largest_within(size, tf.constant(spec.size)) if spec.resize == "crop" else size
    if draws is None:
        return (size - inner) // 2, inner
    area = 1 - draws[2] * (1 - (spec.random_crop or 1))
    inner = tf.maximum(tf.cast(tf.cast(inner, tf.float32) * tf.sqrt(area), tf.int32), 1)
    return tf.minimum(tf.cast(draws[:2] * tf.cast(size - inner + 1, tf.float32), tf.int32), size - inner), inner


def _jpeg_region(spec: ImageSpec, encoded: tf.Tensor, draws: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Decodes only the region, at the smallest scale that is still at least the target's size."""
    corner, size = _region(spec, tf.image.extract_jpeg_shape(encoded)[:2], draws)

    def decode(ratio: int) -> tf.Tensor:
        if draws is None and spec.resize != "crop":
            return tf.io.decode_jpeg(encoded, 3, ratio)
        return tf.image.decode_and_crop_jpeg(encoded, tf.concat([corner, size], 0) // ratio, 3, ratio)

    halvings = tf.reduce_sum(tf.cast(tf.reduce_min(size // spec.size) >= _JPEG_RATIOS[1:], tf.int32))
    return tf.switch_case(halvings, [functools.partial(decode, ratio) for ratio in _JPEG_RATIOS]), size


def _pixels(spec: ImageSpec, encoded: tf.Tensor) -> tf.Tensor:
    dtype = tf.uint16 if spec.dtype == "uint16" else tf.uint8

    def decode(channels: int) -> tf.Tensor:
        return tf.ensure_shape(
            tf.io.decode_image(encoded, channels, dtype, expand_animations=False), [None, None, channels]
        )

    def through_rgb() -> tf.Tensor:
        rgb = decode(3)
        if spec.channels == 4:
            return tf.concat([rgb, tf.fill(tf.shape(rgb[..., :1]), tf.constant(dtype.max, dtype))], -1)
        return tf.cast(tf.tensordot(tf.cast(rgb, tf.float32), [[0.299], [0.587], [0.114]], 1) + 0.5, dtype)

    if spec.channels == 3:
        return decode(3)
    # Only the PNG decoder converts from and to every number of channels.
    is_native = tf.strings.substr(encoded, 0, 2) == _PNG
    if spec.channels == 4:
        # It makes up a wrong alpha channel for a PNG of under 8 bits that has none.
        head = tf.strings.substr(encoded + " " * _PNG_DEPTH_AT, 0, 4096)
        has_palette_alpha = tf.size(tf.strings.split(head, "tRNS")) > 1
        is_native &= has_palette_alpha | (tf.io.decode_raw(head, tf.uint8)[_PNG_DEPTH_AT] >= 8)
    return tf.cond(is_native, lambda: decode(spec.channels), through_rgb)


def _stored_pixels(name: str, spec: ImageSpec, encoded: tf.Tensor) -> tf.Tensor:
    image = tf.io.decode_image(encoded, dtype=tf.as_dtype(spec.dtype), expand_animations=False)
    channels = tf.shape(image)[2]
    problem = f"Feature {name!r} has images with differing numbers of channels: {spec.channels} and "
    fix = ". To convert them all, give it `Image(channels=3)` in `features`, or `Image(channels=4)` to keep alpha."
    with require(channels == spec.channels, problem, tf.as_string(channels), fix):
        return tf.identity(image)


def _of_exact_size(name: str, spec: ImageSpec, image: tf.Tensor) -> tf.Tensor:
    size = tf.shape(image)[:2]
    found = tf.strings.reduce_join(tf.as_string(size), separator=", ")
    problem = f"Feature {name!r} has images of differing sizes: {spec.size} and ("
    with require(size == spec.size, problem, found, "). Pass `Image(size=(height, width))` to resize them."):
        return tf.identity(image)


def _resized(spec: ImageSpec, image: tf.Tensor, stored_size: tf.Tensor) -> tf.Tensor:
    if spec.resize != "pad":
        return tf.image.resize(image, spec.size)
    target = tf.constant(spec.size)
    inner = _largest_within(target, stored_size)
    before, after = (target - inner) // 2, target - inner - (target - inner) // 2
    return tf.pad(tf.image.resize(image, inner), [[before[0], after[0]], [before[1], after[1]], [0, 0]])


def _largest_within(bounds: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """The largest size that has the proportions of `shape` and fits `bounds`."""
    sides = tf.cast(shape, tf.float32)
    scaled = tf.round(sides * tf.reduce_min(tf.cast(bounds, tf.float32) / sides))
    return tf.clip_by_value(tf.cast(scaled, tf.int32), 1, bounds)
