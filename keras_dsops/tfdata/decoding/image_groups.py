"""Decodes a `PictureGroup` in the graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dsops.images import resizing
from keras_dsops.images.geometry import Placement
from keras_dsops.ops.python_calls import call_python
from keras_dsops.ops.rows import row_count
from keras_dsops.ops.stages import require
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.picture_groups import PictureGroup
from keras_dsops.storage.buffers import Buffers
from keras_dsops.tfdata.decoding.boxes import geometry, placed_boxes
from keras_dsops.tfdata.decoding.images import PictureDecoder
from keras_dsops.tfdata.decoding.kinds import stacked
from keras_dsops.tfdata.decoding.shaping import pad_value

Columns = dict[str, Any]

# Prescaled images vary in size. Cut into tiles, they are a ragged tensor whose values the cache can copy in bulk.
_TILE = 4096
_SPARE_CHUNKS = 8


class ImageGroup(PictureGroup):
    def __init__(self, members: Sequence[Feature], is_training: bool, is_cached: bool) -> None:
        super().__init__(members, is_training, is_cached)
        self._pixels = {
            name: _Pixels(PictureDecoder.of(picture), self.is_whole) for name, picture in self.pictures.items()
        }

    def decoded(self, columns: Columns) -> Columns:
        """What takes the place of its pictures' strings."""
        if self.stays_encoded:
            return {}
        sizes, columns = self._measured(columns)
        encoded = {name: columns[name] for name in self.pictures}
        pixels = self._each(encoded, sizes, None, _Pixels.tiles if self.is_cropped else _Pixels.decoded)
        return pixels | ({self.sizes_key: sizes} if self.keeps_sizes else {})

    def drawn(self, columns: Columns, draws: tf.Tensor | None) -> Columns:
        """The columns that its features can `finish`. There may be more `draws` than records."""
        sizes, columns = self._measured(columns) if self.stays_encoded else (columns.get(self.sizes_key), columns)
        pixels = {name: columns[name] for name in self.pictures}
        draws = None if draws is None else draws[: row_count(sizes)]
        if self.stays_encoded:
            pixels = self._each(pixels, sizes, draws, functools.partial(_Pixels.decoded, is_random=self.is_random))
        elif self.is_random:
            pixels = self._each(pixels, sizes, draws, _Pixels.from_tiles if self.is_cropped else _Pixels.mirrored)
        drawn = {name: stacked(self.members[name], column) for name, column in pixels.items()}
        if self.boxes or self.tensors:
            places = geometry.placements(self.spec, self._of_records(sizes), draws)
            for boxes in self.boxes:
                drawn[boxes.name] = placed_boxes(boxes, columns[boxes.name], columns.get(boxes.spec.labels), places)
            drawn |= {each.name: self._placed_tensors(each, columns[each.name], places) for each in self.tensors}
        return drawn

    def _placed_tensors(self, feature: Feature, stored: tf.Tensor, places: Placement) -> tf.Tensor:
        places = geometry.at_size(places, tf.zeros_like(places.full_size) + stored.shape[1:3])
        (rows, is_row), (columns, is_column) = (
            geometry.nearest_lines(places, axis, tf.reduce_max(places.target[:, axis])) for axis in (0, 1)
        )
        placed = tf.gather(tf.gather(stored, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
        if self.spec.resize == "pad":
            is_inside = (is_row[:, :, None] & is_column[:, None])[(..., *[None] * (placed.shape.rank - 3))]
            placed = tf.where(is_inside, placed, pad_value(feature.padding, placed.dtype))
        return tf.ensure_shape(placed, [None, *feature.shape])

    def headers(self, columns: Columns) -> Columns:
        """For pictures that are decoded record by record: the sizes that they declare, which are cheaper in bulk."""
        return {header_key_of(name): self._declared_sizes(name, columns) for name in self.single_pictures}

    @property
    def single_pictures(self) -> list[str]:
        return [name for name in self.pictures if not self.is_clip(name)]

    def _declared_sizes(self, name: str, columns: Columns) -> Any:
        if (key := header_key_of(name)) in columns:
            return columns[key]
        return tf.ragged.map_flat_values(self._pixels[name].picture.declared_sizes, columns[name])

    def _measured(self, columns: Columns) -> tuple[Any, Columns]:
        """The leader's full sizes, which are ragged for a clip, and columns that fail unless their sizes fit."""
        declared = self._declared_sizes(self.leader, columns)
        sizes = tf.ragged.map_flat_values(self._pixels[self.leader].picture.full_sizes, declared)
        with tf.control_dependencies(tf.nest.flatten(sizes, expand_composites=True)):
            checked = {self.leader: tf.ragged.map_flat_values(tf.identity, columns[self.leader])}
        for name in self.followers:
            if name in self.pictures:
                own, records = values_and_records(self._declared_sizes(name, columns))
                full_sizes = tf.gather(self._of_records(sizes), records)
            else:
                own, full_sizes = tf.constant([self.members[name].spec.shape[:2]]), self._of_records(sizes)
            sides = tf.unstack(tf.cast(own, tf.int64), 2, 1) + tf.unstack(tf.cast(full_sizes, tf.int64), 2, 1)
            with require(geometry.have_one_shape(*sides), f"In a record, {self.misfit(name)}."):
                checked[name] = tf.ragged.map_flat_values(tf.identity, columns[name])
        return sizes, columns | checked

    def _of_records(self, sizes: Any) -> tf.Tensor:
        """What is `like` a clip follows its first frame."""
        if not self.is_clip(self.leader):
            return sizes
        firsts = tf.where(sizes.row_lengths() > 0, sizes.row_starts(), sizes.row_splits[-1])
        return tf.gather(tf.concat([sizes.values, [[1, 1]]], 0), firsts)

    def _each(self, columns: Columns, sizes: Any, draws: tf.Tensor | None, change: Callable[..., Any]) -> Columns:
        """Calls `change` with each feature's `_Pixels`, all of its pictures, and the place of each."""
        changed = {}
        for name, column in columns.items():
            items, full_sizes, own_draws = column, self._of_records(sizes), draws
            if self.is_clip(name):
                items, records = column.values, column.value_rowids()
                full_sizes = sizes.values if name == self.leader else tf.gather(full_sizes, records)
                own_draws = None if draws is None else tf.gather(draws, records)
            result = change(self._pixels[name], items, geometry.placements(self.spec, full_sizes, own_draws))
            if self.is_clip(name):
                result = tf.RaggedTensor.from_row_splits(result, column.row_splits, validate=False)
            changed[name] = result
        return changed


def header_key_of(picture: str) -> str:
    return f"\0header\0{picture}"


def values_and_records(column: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Of a column with one or several pictures a record: the value of each picture, and its row."""
    if isinstance(column, tf.RaggedTensor):
        return column.values, column.value_rowids()
    return column, tf.range(tf.shape(column, tf.int64)[0])


class _Pixels:
    """The steps from one feature's strings to its pictures. Those that start from a cache's pixels call Python."""

    def __init__(self, picture: PictureDecoder, is_whole: bool) -> None:
        self.picture, self._is_whole, self._buffers = picture, is_whole, Buffers(_SPARE_CHUNKS)

    def decoded(self, encoded: tf.Tensor, places: Placement, is_random: bool = False) -> tf.Tensor:
        return self.picture.placed(encoded, places, is_random, self._is_whole)

    def tiles(self, encoded: tf.Tensor, places: Placement) -> tf.RaggedTensor:
        picture = self.picture

        def tiles_of(item: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            flat = tf.reshape(picture.prescaled(*item), [-1])
            return tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % _TILE]]), [-1, _TILE])

        result = tf.RaggedTensorSpec([None, _TILE], picture.kept_dtype, 0)
        tiles = tf.map_fn(tiles_of, (encoded, places.full_size), fn_output_signature=result)
        # For no pictures, the values have one axis, whatever the spec says.
        return tiles.with_values(tf.reshape(tiles.values, [tiles.row_splits[-1], _TILE]))

    def from_tiles(self, tiles: tf.RaggedTensor, places: Placement) -> tf.Tensor:
        picture, starts = self.picture, tiles.row_starts() * _TILE
        places, flat = (
            geometry.in_target(places, picture.spec.size if picture.leader else None),
            tf.reshape(tiles.values, [-1]),
        )
        if picture.kept_dtype == tf.uint8:
            resized = call_python(self._resize, [flat, _jobs(starts, places, picture.channels)], tf.uint8)
            return tf.cast(tf.reshape(resized, [-1, *picture.shape]), picture.dtype)

        def place_one(start: tf.Tensor, place: Placement) -> tf.Tensor:
            shape = tf.concat([place.full_size, [picture.channels]], 0)
            pixels = tf.reshape(flat[start : start + tf.cast(tf.reduce_prod(shape), tf.int64)], shape)
            return picture.placed_pixels(pixels, place, True)

        return picture.map(place_one, starts, places)

    def _resize(self, pixels: np.ndarray, jobs: np.ndarray) -> np.ndarray:
        shape: Any = self.picture.shape
        out = self._buffers.lend(len(jobs) * math.prod(shape))
        if self.picture.geometry.resize == "pad":
            out.fill(0)
        resizing.resize_bytes(pixels, jobs, out.reshape(-1, *shape))
        return out

    def mirrored(self, pictures: tf.Tensor, places: Placement) -> tf.Tensor:
        mirrored = call_python(self._mirror, [pictures, places.is_mirrored], pictures.dtype)
        return tf.ensure_shape(mirrored, pictures.shape)

    def _mirror(self, pictures: np.ndarray, is_mirrored: np.ndarray) -> np.ndarray:
        out = self._buffers.empty(pictures.shape, pictures.dtype)
        resizing.mirror(pictures, is_mirrored, out)
        return out


def _jobs(starts: tf.Tensor, places: Placement, channels: int) -> tf.Tensor:
    """As `resizer.resize` takes them."""
    stride = places.full_size[:, 1:] * channels
    first = tf.cast(places.corner[:, :1] * stride + places.corner[:, 1:] * channels, tf.int64) + starts[:, None]
    rest = [stride, places.region, places.inner, places.margin, tf.cast(places.is_mirrored[:, None], tf.int32)]
    return tf.concat([first, tf.cast(tf.concat(rest, 1), tf.int64)], 1)
