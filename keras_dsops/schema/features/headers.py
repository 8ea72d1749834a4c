"""What the first bytes of encoded images say, for a whole batch at once and in graph ops alone."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops import internals, stages
from keras_dsops.ops.common import require

JPEG, PNG, GIF, BMP, WEBP = b"\xff\xd8", b"\x89P", b"GI", b"BM", b"RI"
DECODES_WEBP = hasattr(tf.io, "decode_webp")
FORMATS = "JPEG, PNG, GIF, BMP or WebP" if DECODES_WEBP else "JPEG, PNG, GIF or BMP"
MAX_PIXELS = 2**29 // 3  # TensorFlow decodes up to 2**29 bytes, but may take the memory before it finds that out.
PNG_DEPTH_AT, PNG_COLOURS_AT = 24, 25
BMP_CORE_HEADER = 12  # The size of the oldest kind, whose numbers have 16 bits.

_HEAD_BYTES = 32
_WEBP_CHUNKS = [list(name) for name in (b"VP8 ", b"VP8L", b"VP8X")]
_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG", b"GIF8": "GIF"}


def image_format(value: bytes) -> str | None:
    """For telling images from other bytes, so it looks at more than the decoder needs to."""
    if value.startswith(BMP) and int.from_bytes(value[2:6], "little") == len(value):
        return "BMP"
    if value.startswith(b"RIFF") and value[8:12] == b"WEBP":
        return "WebP"
    return next((name for signature, name in _SIGNATURES.items() if value.startswith(signature)), None)


def magic_of(encoded: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(encoded, 0, 2)


def head_of(encoded: tf.Tensor, count: int = _HEAD_BYTES) -> tf.Tensor:
    """The first bytes of each, as numbers, with zeros after the end of a shorter one."""
    head = tf.io.decode_raw(tf.strings.substr(encoded, 0, count), tf.uint8, fixed_length=count)
    return tf.cast(tf.ensure_shape(head, [*encoded.shape, count]), tf.int64)


def little_endian(head: tf.Tensor, *places: range) -> tf.Tensor:
    """A number from the bytes at each of these places, the lowest first."""
    return tf.reduce_sum(tf.gather(head, list(map(list, places)), axis=-1) * 256 ** np.arange(len(places[0])), -1)


def bmp_sizes(head: tf.Tensor) -> tf.Tensor:
    usual = little_endian(head, range(22, 26), range(18, 22))
    usual = tf.minimum(usual, 2**32 - usual)  # A negative height means that the top row comes first.
    return tf.where(head[..., 14:15] == BMP_CORE_HEADER, little_endian(head, range(20, 22), range(18, 20)), usual)


def has_16_bits(encoded: tf.Tensor) -> tf.Tensor:
    return (magic_of(encoded) == PNG) & (head_of(encoded)[..., PNG_DEPTH_AT] == 16)


def declared_sizes(name: str, encoded: tf.Tensor) -> tf.Tensor:
    """`[n, 2]`: the height and width of each. It fails if one is no image, or is too large to decode."""
    magic, head, known = magic_of(encoded), head_of(encoded), [JPEG, PNG, GIF, BMP, *[WEBP] * DECODES_WEBP]
    message = f"Feature {name!r} holds a value that is not a {FORMATS} image. For raw pixels, use `Tensor`."
    # The sizes are read from the first chunk. Decoders would pass over another kind, and find other sizes after it.
    chunk = head[:, 12:16]
    is_odd_png = (magic == PNG) & tf.reduce_any(chunk != list(b"IHDR"), 1)
    is_odd_webp = (magic == WEBP) & ~tf.reduce_any(tf.reduce_all(chunk[:, None] == _WEBP_CHUNKS, 2), 1)
    with require(tf.reduce_any(magic[:, None] == known, axis=1) & ~is_odd_png & ~is_odd_webp, message):
        encoded = tf.identity(encoded)
    with internals.tracing(own_code=True):
        sizes = tf.cast(stages.map_rows(_jpeg_size, encoded), tf.int64)
    for start, own in _other_sizes(head).items():
        sizes = tf.where(magic[:, None] == start, own, sizes)
    pixels = tf.reduce_prod(tf.cast(sizes, tf.float64), 1)
    most = tf.as_string(tf.reduce_max(pixels), precision=0)
    with require(pixels <= MAX_PIXELS, f"Feature {name!r} declares ", most, f" pixels; the limit is {MAX_PIXELS:,}."):
        return tf.cast(tf.maximum(sizes, 1), tf.int32)


def sizes_or_none(images: list[bytes]) -> list[tuple[int, int] | None]:
    """Outside a graph: the height and width of each whose header can be read."""
    try:
        return [(height, width) for height, width in _traced_sizes()(np.array(images, object)).numpy().tolist()]
    except tf.errors.InvalidArgumentError:
        return [None] if len(images) == 1 else [size for image in images for size in sizes_or_none([image])]


@functools.cache
def _traced_sizes() -> Any:
    sizes = tf.function(lambda encoded: declared_sizes("", encoded), autograph=False)
    with tf.init_scope(), tf.device("CPU"):
        return sizes.get_concrete_function(tf.TensorSpec([None], tf.string))


def _jpeg_size(encoded: tf.Tensor) -> tf.Tensor:
    size = tf.cond(
        magic_of(encoded) == JPEG, lambda: tf.image.extract_jpeg_shape(encoded)[:2], lambda: tf.constant([0, 0])
    )
    return tf.ensure_shape(size, [2])


def _other_sizes(head: tf.Tensor) -> dict[bytes, tf.Tensor]:
    numbers, webp_kind = functools.partial(little_endian, head), head[:, 15:16]
    lossless = numbers(range(21, 25)) // [2**14, 1] % 2**14 + 1
    lossy, extended = numbers(range(28, 30), range(26, 28)) % 2**14, numbers(range(27, 30), range(24, 27)) + 1
    return {
        PNG: numbers(range(23, 19, -1), range(19, 15, -1)),
        GIF: numbers(range(8, 10), range(6, 8)),
        BMP: bmp_sizes(head),
        WEBP: tf.where(webp_kind == ord("L"), lossless, tf.where(webp_kind == ord("X"), extended, lossy)),
    }
