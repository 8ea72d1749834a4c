"""An image, with the images, masks and boxes that are `like` it. One draw a record moves them all."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.ops.python_calls import call_python
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.pictures import Boxes, picture_in
from keras_dsops.storage.buffers import Buffers
from keras_dsops.tfdata.decoding import geometry
from keras_dsops.tfdata.decoding.formats import declared_sizes
from keras_dsops.tfdata.decoding.geometry import Placement
from keras_dsops.tfdata.decoding.images import PictureDecoder
from keras_dsops.tfdata.decoding.kinds import stacked

Columns = dict[str, Any]

# Prescaled images vary in size. Cut into tiles, they are a ragged tensor whose values the cache can copy in bulk.
_TILE = 4096
_SPARE_CHUNKS = 8


class ImageGroup:
    """The columns of its pictures hold as much as stays the same from epoch to epoch:

    | Randomness | Without a cache | With one |
    |---|---|---|
    | None | Finished pixels | The same |
    | Flips | Encoded bytes | Pixels that are finished but for the flip |
    | Crops | Encoded bytes | With `prescale`, prescaled pixels; else the bytes |

    A picture's column has an entry for each record, or for a clip, is ragged with one for each frame.
    """

    def __init__(self, members: Sequence[Feature], augment: bool, is_cached: bool) -> None:
        self.pictures = {each.name: PictureDecoder.of(picture) for each in members if (picture := picture_in(each))}
        self.boxes = [each for each in members if isinstance(each.spec, Boxes)]
        self.names, self._features = [each.name for each in members], {each.name: each for each in members}
        self.leader = next(picture for picture in self.pictures.values() if not picture.leader)
        self._spec, self._key = self.leader.geometry, f"\0{self.leader.name}"
        self.is_random = augment and self._features[self.leader.name].is_random
        self._is_cropped = self.is_random and self._spec.is_cropped_at_random
        can_keep_pixels = is_cached and (self._spec.prescale or not self._is_cropped)
        self.stays_encoded = self._spec.size is None or (self.is_random and not can_keep_pixels)
        self._pixels = {name: _Pixels(picture) for name, picture in self.pictures.items()}

    @classmethod
    def all_of(cls, features: Sequence[Feature], augment: bool, is_cached: bool) -> list["ImageGroup"]:
        members: dict[str, list[Feature]] = {}
        for feature in features:
            if part := feature if isinstance(feature.spec, Boxes) else picture_in(feature):
                members.setdefault((part.leader or part).name, []).append(feature)
        return [cls(each, augment, is_cached) for each in members.values()]

    def decoded(self, columns: Columns) -> Columns:
        """What takes the place of its pictures' strings."""
        if self.stays_encoded:
            return {}
        encoded = {name: columns[name] for name in self.pictures}
        facts = self._facts(encoded)
        pixels = self._each(encoded, facts, None, _Pixels.tiles if self._is_cropped else _Pixels.decoded)
        return pixels | ({self._key: facts} if self.is_random or self.boxes else {})

    def drawn(self, columns: Columns, epoch_seed: tf.Tensor | None) -> Columns:
        """The columns that its features can `finish`."""
        pixels = {name: columns[name] for name in self.pictures}
        facts = self._facts(pixels) if self.stays_encoded else columns.get(self._key, {})
        draws = geometry.draws_for(self._spec, facts["keys"], epoch_seed) if self.is_random else None
        if self.stays_encoded:
            pixels = self._each(pixels, facts, draws, functools.partial(_Pixels.decoded, is_random=self.is_random))
        elif self.is_random:
            pixels = self._each(pixels, facts, draws, _Pixels.from_tiles if self._is_cropped else _Pixels.mirrored)
        drawn = {name: stacked(self._features[name], column) for name, column in pixels.items()}
        for boxes in self.boxes:
            labels, places = columns.get(boxes.spec.labels), geometry.placements(self._spec, facts["full_sizes"], draws)
            drawn[boxes.name] = geometry.placed_boxes(boxes, columns[boxes.name], labels, places)
        return drawn

    def _facts(self, encoded: Columns) -> Columns:
        """For each record, what its draws and its geometry follow from: the leader, or the first frame of that."""
        images = encoded[self.leader.name]
        if not self._is_clip(self.leader.name):
            return {"full_sizes": self.leader.full_sizes(images), "keys": geometry.keys_of(images)}
        full_sizes, keys = self.leader.full_sizes(images.values), geometry.keys_of(images.values)
        firsts = tf.where(images.row_lengths() > 0, images.row_starts(), images.row_splits[-1])
        return {
            "full_sizes": tf.gather(tf.concat([full_sizes, [[1, 1]]], 0), firsts),
            "keys": tf.gather(tf.concat([keys, [0]], 0), firsts),
            "all full_sizes": images.with_values(full_sizes),
        }

    def _is_clip(self, name: str) -> bool:
        return self._features[name].list_length is not None

    def _each(self, columns: Columns, facts: Columns, draws: tf.Tensor | None, change: Callable[..., Any]) -> Columns:
        """Calls `change` with each feature's `_Pixels`, all of its pictures, and the place of each."""
        changed = {}
        for name, column in columns.items():
            items, full_sizes, own_draws = column, facts["full_sizes"], draws
            if self._is_clip(name):
                items, records = column.values, column.value_rowids()
                full_sizes = (
                    facts["all full_sizes"].values if name == self.leader.name else tf.gather(full_sizes, records)
                )
                own_draws = None if draws is None else tf.gather(draws, records)
            if items.dtype == tf.string and name != self.leader.name:
                with tf.control_dependencies([declared_sizes(name, items)]):
                    items = tf.identity(items)
            result = change(self._pixels[name], items, geometry.placements(self._spec, full_sizes, own_draws))
            if self._is_clip(name):
                result = tf.RaggedTensor.from_row_splits(result, column.row_splits, validate=False)
            changed[name] = result
        return changed


class _Pixels:
    """The steps from one feature's strings to its pictures. Those that start from a cache's pixels call Python."""

    def __init__(self, picture: PictureDecoder) -> None:
        self._picture, self._buffers = picture, Buffers(_SPARE_CHUNKS)

    def decoded(self, encoded: tf.Tensor, places: Placement, is_random: bool = False) -> tf.Tensor:
        return self._picture.placed(encoded, places, is_random)

    def tiles(self, encoded: tf.Tensor, places: Placement) -> tf.RaggedTensor:
        picture = self._picture

        def tiles_of(item: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            flat = tf.reshape(picture.prescaled(*item), [-1])
            return tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % _TILE]]), [-1, _TILE])

        result = tf.RaggedTensorSpec([None, _TILE], picture.kept_dtype, 0)
        return tf.map_fn(tiles_of, (picture.checked(encoded), places.full_size), fn_output_signature=result)

    def from_tiles(self, tiles: tf.RaggedTensor, places: Placement) -> tf.Tensor:
        picture, starts = self._picture, tiles.row_starts() * _TILE
        places, flat = places.in_target(picture.spec.size if picture.leader else None), tf.reshape(tiles.values, [-1])
        if picture.kept_dtype == tf.uint8:
            resized = call_python(self._resize, [flat, _jobs(starts, places, picture.channels)], tf.uint8)
            return tf.cast(tf.reshape(resized, [-1, *picture.shape]), picture.dtype)

        def place_one(start: tf.Tensor, place: Placement) -> tf.Tensor:
            shape = tf.concat([place.full_size, [picture.channels]], 0)
            pixels = tf.reshape(flat[start : start + tf.cast(tf.reduce_prod(shape), tf.int64)], shape)
            return picture.placed_pixels(pixels, place, True)

        return picture.map(place_one, starts, places)

    def _resize(self, pixels: np.ndarray, jobs: np.ndarray) -> np.ndarray:
        from keras_dsops.records.kernels import resizer

        shape: Any = self._picture.shape
        out = self._buffers.lend(len(jobs) * math.prod(shape))
        if self._picture.geometry.resize == "pad":
            out.fill(0)
        blended, taps = np.zeros(jobs[:, 1].max(initial=0) + 4, np.uint16), np.empty(3 * shape[1], np.int64)
        resizer.resize(pixels, jobs, *shape, blended, taps, out)
        return out

    def mirrored(self, pictures: tf.Tensor, places: Placement) -> tf.Tensor:
        mirrored = call_python(self._mirror, [pictures, places.is_mirrored], pictures.dtype)
        return tf.ensure_shape(mirrored, pictures.shape)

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
    stride = places.full_size[:, 1:] * channels
    first = tf.cast(places.corner[:, :1] * stride + places.corner[:, 1:] * channels, tf.int64) + starts[:, None]
    rest = [stride, places.region, places.inner, places.margin, tf.cast(places.is_mirrored[:, None], tf.int32)]
    return tf.concat([first, tf.cast(tf.concat(rest, 1), tf.int64)], 1)
