"""Decodes the first frame of a GIF in graph ops.

TensorFlow's decoder unpacks every frame, at whatever size that frame claims, even if it is asked only for the first.
So it is given a file that has no other.
"""

import functools

import tensorflow as tf

from keras_dsops.ops.common import require
from keras_dsops.schema.features.headers import head_of, little_endian

_HEADER, _DESCRIPTOR = 13, 10
_END = ";"
# A block is a length from 1 to 255 and that many bytes, and a 0 ends a series of them. With the lengths nested, as in
# `((\x03.|\x02).|\x01).`, the pattern is small and takes one pass. A loop in the graph would be far slower.
_BLOCK = functools.reduce(lambda longer, size: rf"(?:{longer}|\x{size:02x}).", range(254, 0, -1), r"\xff.")
_BLOCKS = rf"(?:{_BLOCK})*\x00"


def decode_gif(name: str, encoded: tf.Tensor) -> tf.Tensor:
    """As RGB of the size that its header gives. Around a smaller frame, that is black."""
    head = head_of(encoded)
    palette_end = _HEADER + _palette_bytes(head[10])
    frame_start = _end_of(rf"(?:!.{_BLOCKS})*", encoded, palette_end)  # Extensions come before it.
    descriptor = head_of(tf.strings.substr(encoded, frame_start, _DESCRIPTOR))
    data_start = frame_start + _DESCRIPTOR + _palette_bytes(descriptor[9])
    frame_end = _end_of(f".{_BLOCKS}", encoded, data_start)
    screen = little_endian(head, range(8, 10), range(6, 8))
    corner, size = (little_endian(descriptor, range(at + 2, at + 4), range(at, at + 2)) for at in (1, 5))
    is_whole = (descriptor[0] == ord(",")) & (frame_end > data_start)
    problem = tf.where(is_whole, "whose first frame is larger than its header says", "that is cut short or damaged")
    with require(is_whole & (corner + size <= screen), f"Feature {name!r} is a GIF ", problem, ". Encode it again."):
        before = tf.strings.substr(encoded, 0, frame_start + 1)
    at_origin = [before, bytes(4), tf.strings.substr(encoded, frame_start + 5, frame_end - frame_start - 5), _END]
    frame = tf.io.decode_gif(tf.strings.join(at_origin))[0]
    margins = tf.stack([corner, screen - corner - tf.shape(frame, tf.int64)[:2]], 1)
    return tf.pad(frame, tf.concat([margins, [[0, 0]]], 0))


def _palette_bytes(flags: tf.Tensor) -> tf.Tensor:
    return tf.cast(flags // 128 * 3 * 2 ** (flags % 8 + 1), tf.int32)


def _end_of(pattern: str, encoded: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Of its match at `start`, or `start` if there is none. Patterns match UTF-8, so each byte becomes a character."""
    rest = tf.strings.substr(encoded, start, -1)
    rest = tf.strings.regex_replace(
        tf.strings.unicode_transcode(rest, "ISO-8859-1", "UTF-8"), f"(?s)^{pattern}", "", False
    )
    return tf.strings.length(encoded) - tf.strings.length(rest, "UTF8_CHAR")
