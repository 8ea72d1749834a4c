"""Pictures that a cache keeps decoded, and that each epoch crops or mirrors anew. Only these stages call Python."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops.python_calls import call_python
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.picture import Picture
from keras_dsops.storage.buffers import Buffers

# Prescaled images vary in size. Cut into tiles, they are a ragged tensor whose values the cache can copy in bulk.
_TILE = 4096
_SPARE_CHUNKS = 8


class KeptPixels:
    """For one feature."""

    def __init__(self, picture: Picture) -> None:
        self._picture, self._buffers = picture, Buffers(_SPARE_CHUNKS)

    def tiles(self, encoded: tf.Tensor, frames: tf.Tensor) -> tf.RaggedTensor:
        picture = self._picture

        def tiles_of(item: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            flat = tf.reshape(picture.prescaled(*item), [-1])
            return tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % _TILE]]), [-1, _TILE])

        result = tf.RaggedTensorSpec([None, _TILE], picture.kept_dtype, 0)
        return tf.map_fn(tiles_of, (picture.checked(encoded), frames), fn_output_signature=result)

    def placed(self, tiles: tf.RaggedTensor, places: Placement) -> tf.Tensor:
        picture, starts = self._picture, tiles.row_starts() * _TILE
        places, flat = places.in_target(picture.spec.size if picture.leader else None), tf.reshape(tiles.values, [-1])
        if picture.kept_dtype == tf.uint8:
            resized = call_python(self._resize, [flat, _jobs(starts, places, picture.channels)], tf.uint8)
            return tf.cast(tf.reshape(resized, [-1, *picture.item_shape]), picture.dtype)

        def place_one(start: tf.Tensor, place: Placement) -> tf.Tensor:
            shape = tf.concat([place.frame, [picture.channels]], 0)
            pixels = tf.reshape(flat[start : start + tf.cast(tf.reduce_prod(shape), tf.int64)], shape)
            return picture.placed_pixels(pixels, place, True)

        return picture.map(place_one, starts, places)

    def _resize(self, pixels: np.ndarray, jobs: np.ndarray) -> np.ndarray:
        from keras_dsops.records.kernels import resizer

        shape: Any = self._picture.item_shape
        out = self._buffers.lend(len(jobs) * math.prod(shape))
        if self._picture.geometry.resize == "pad":
            out.fill(0)
        blended, taps = np.zeros(jobs[:, 1].max(initial=0) + 4, np.uint16), np.empty(3 * shape[1], np.int64)
        resizer.resize(pixels, jobs, *shape, blended, taps, out)
        return out

    def mirrored(self, pictures: tf.Tensor, is_mirrored: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(call_python(self._mirror, [pictures, is_mirrored], pictures.dtype), pictures.shape)

    def _mirror(self, pictures: np.ndarray, is_mirrored: np.ndarray) -> np.ndarray:
        from keras_dsops.records.kernels import resizer

        out = self._buffers.lend(pictures.nbytes).view(pictures.dtype).reshape(pictures.shape)
        for picture, own, flips in zip(pictures, out, is_mirrored.tolist(), strict=True):
            if flips:
                sizes = picture[0].nbytes, picture[0, 0].nbytes
                resizer.mirror(picture.reshape(-1).view(np.uint8), *sizes, own.reshape(-1).view(np.uint8))
            else:
                own[:] = picture
        return out


def _jobs(starts: tf.Tensor, places: Placement, channels: int) -> tf.Tensor:
    """As `resizer.resize` takes them."""
    stride = places.frame[:, 1:] * channels
    first = tf.cast(places.corner[:, :1] * stride + places.corner[:, 1:] * channels, tf.int64) + starts[:, None]
    rest = [stride, places.region, places.inner, places.margin, tf.cast(places.is_mirrored[:, None], tf.int32)]
    return tf.concat([first, tf.cast(tf.concat(rest, 1), tf.int64)], 1)
