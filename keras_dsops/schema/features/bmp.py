"""Decodes a BMP in graph ops. TensorFlow's decoder ignores palettes and bit masks, and so gives wrong colours."""

import numpy as np
import tensorflow as tf

from keras_dsops.ops.common import require
from keras_dsops.schema.features.headers import BMP_CORE_HEADER, bmp_sizes, head_of, little_endian

_FILE_HEADER = 14
_INFO_HEADERS = (40, 52, 56, 64, 108, 124)
_WITH_ALPHA_MASK = 56  # The shortest header that has one.
_MASKS_END = 70
_PLAIN, _BITFIELDS = 0, 3  # Two of the kinds of compression.
_MASKS_OF_16_BITS = (0x7C00, 0x3E0, 0x1F, 0)


def decode_bmp(name: str, encoded: tf.Tensor) -> tf.Tensor:
    """As uint8: 1 channel if its palette is grey, 4 if it has an alpha mask, and else 3."""
    head = head_of(encoded, _MASKS_END)
    fields = little_endian(head, *(range(at, at + 4) for at in (10, 14, 30, 46, 54, 58, 62, 66)))
    (start, header, compression, colours), masks = tf.unstack(fields[:4]), fields[4:]
    is_core, (height, width) = header == BMP_CORE_HEADER, tf.unstack(bmp_sizes(head))
    depth = tf.where(is_core, head[24], head[28])
    compression, colours = (tf.where(is_core, tf.zeros_like(each), each) for each in (compression, colours))
    has_masks = (compression == _BITFIELDS) & _is_in(depth, (16, 32))
    is_known = (is_core | _is_in(header, _INFO_HEADERS)) & _is_in(depth, (1, 2, 4, 8, 16, 24, 32))
    row_bytes = (width * depth + 31) // 32 * 4
    is_whole = (start >= _FILE_HEADER + header) & (start + height * row_bytes <= _length(encoded))
    problem = tf.where(
        is_known & (compression != _PLAIN) & ~has_masks,
        "is a compressed BMP, such as one with a palette and RLE",
        "is a BMP that is cut short or damaged, or unusual",
    )
    is_sound = is_known & ((compression == _PLAIN) | has_masks) & is_whole & (height * width > 0)
    with require(is_sound, f"Feature {name!r} ", problem, ". Encode it again, as a PNG."):
        rows = tf.reshape(_bytes_at(encoded, start, height * row_bytes), [height, row_bytes])

    def from_palette() -> tf.Tensor:
        entry, first = 4 - tf.cast(is_core, tf.int64), _FILE_HEADER + header
        count = tf.minimum(tf.where(colours > 0, tf.minimum(colours, 2**depth), 2**depth), (start - first) // entry)
        with require(count > 0, f"Feature {name!r} is a BMP that lacks its palette. Encode it again."):
            palette = tf.reshape(_bytes_at(encoded, first, count * entry), [count, entry])[:, 2::-1]
        return _looked_up(rows, depth, palette)[:, :width]

    def whole_bytes() -> tf.Tensor:
        return tf.reshape(rows[:, : width * depth // 8], [height, width, depth // 8])

    def from_masks() -> tf.Tensor:
        own = tf.where([True, True, True, False] | (header >= _WITH_ALPHA_MASK), masks, 0)
        with require(~has_masks | (own[:3] > 0), f"Feature {name!r} is a BMP with an empty mask. Encode it again."):
            return _masked(whole_bytes(), tf.where(has_masks, own, _MASKS_OF_16_BITS))

    branch = tf.where(depth <= 8, 0, tf.where(has_masks | (depth == 16), 1, 2))
    pixels = tf.switch_case(branch, [from_palette, from_masks, lambda: tf.reverse(whole_bytes()[..., :3], [2])])
    is_top_down = ~is_core & (head[25] >= 128)
    return tf.cond(is_top_down, lambda: pixels, lambda: tf.reverse(pixels, [0]))


def _is_in(number: tf.Tensor, choices: tuple[int, ...]) -> tf.Tensor:
    return tf.reduce_any(number == choices)


def _length(encoded: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(encoded), tf.int64)


def _bytes_at(encoded: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_raw(tf.strings.substr(encoded, start, count), tf.uint8)


def _looked_up(rows: tf.Tensor, depth: tf.Tensor, palette: tf.Tensor) -> tf.Tensor:
    """A table has the pixels that each byte stands for. An index beyond the palette is black."""
    palette = palette[:, : tf.where(tf.reduce_all(palette == palette[:, :1]), 1, 3)]
    indices = np.arange(256)[:, None] // 2 ** tf.range(8 - depth, -1, -depth) % 2**depth
    table = tf.gather(tf.pad(palette, [[0, 256], [0, 0]]), indices)
    return tf.reshape(tf.gather(table, tf.cast(rows, tf.int16)), [tf.shape(rows)[0], -1, tf.shape(palette)[1]])


def _masked(pixels: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """Each mask picks the bits of one channel, which are stretched to 8. That of alpha may be 0."""
    words = tf.bitcast(tf.pad(pixels, [[0, 0], [0, 0], [0, 4 - tf.shape(pixels)[2]]]), tf.uint32)
    masks = tf.cast(masks[masks > 0], tf.uint32)
    levels = tf.cast(tf.bitwise.bitwise_and(words[..., None], masks), tf.float32)
    return tf.cast(levels * (255 / tf.cast(masks, tf.float32)) + 0.5, tf.uint8)
