"""Turns a photo as its EXIF orientation says, since TensorFlow's decoders ignore that."""

import io
import struct

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, JpegImagePlugin

from keras_dsops.features.headers import PNG_DEPTH_AT, image_format

_EXIF_MARKS = {"JPEG": b"Exif\0\0", "PNG": b"eXIf", "WebP": b"EXIF"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_QUALITY = 95
_FULL_COLOUR, _HALVED_BOTH_WAYS = 0, 2  # Pillow's numbers for 4:4:4 and 4:2:0.


def upright(encoded: bytes) -> bytes:
    """The same bytes if they need no turn. Else a JPEG gives a JPEG, and others a PNG, with no orientation in it."""
    kind = image_format(encoded)
    if kind not in _EXIF_MARKS or _EXIF_MARKS[kind] not in encoded:
        return encoded
    with Image.open(io.BytesIO(encoded)) as stored:
        if kind == "PNG":  # Its EXIF may follow the pixels.
            stored.load()
        if (turn := _turn_in(stored.info.get("exif", b""))) is None:
            return encoded
        if kind == "PNG" and encoded[PNG_DEPTH_AT] == 16:
            return _turned_png_of_16_bits(encoded, turn)
        turned, file = stored.transpose(turn), io.BytesIO()
        if kind == "JPEG":
            sampling = _HALVED_BOTH_WAYS if JpegImagePlugin.get_sampling(stored) == _HALVED_BOTH_WAYS else _FULL_COLOUR
            turned.save(
                file, kind, quality=_JPEG_QUALITY, subsampling=sampling, icc_profile=stored.info.get("icc_profile")
            )
        else:
            turned.save(file, "PNG")
        return file.getvalue()


def _turn_in(exif: bytes) -> Image.Transpose | None:
    """If the EXIF data is damaged, viewers too show the photo as it is stored."""
    tags = Image.Exif()
    try:
        tags.load(exif)
        return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None


def _turned_png_of_16_bits(encoded: bytes, turn: Image.Transpose) -> bytes:
    """Pillow keeps 16 bits only in an image of one channel."""
    with tf.device("CPU"):
        channels = np.moveaxis(tf.io.decode_png(encoded, dtype=tf.uint16).numpy(), -1, 0)
        turned = [np.asarray(Image.fromarray(channel).transpose(turn)) for channel in channels]
        return tf.io.encode_png(np.dstack(turned)).numpy()
