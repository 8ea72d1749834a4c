"""An image, with the images, masks and boxes that are `like` it. One draw a record moves them all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.schema.features import geometry
from keras_dsops.schema.features.base import Feature
from keras_dsops.schema.features.boxes import BoxesFeature
from keras_dsops.schema.features.geometry import Placement
from keras_dsops.schema.features.headers import declared_sizes
from keras_dsops.schema.features.picture import Picture
from keras_dsops.tfdata.decoding.kept_pixels import KeptPixels

Columns = dict[str, Any]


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
        self.pictures = {each.name: each.decoder for each in members if isinstance(each.decoder, Picture)}
        self.boxes = [each for each in members if isinstance(each, BoxesFeature)]
        self.names, self._features = [each.name for each in members], {each.name: each for each in members}
        self.leader = next(picture for picture in self.pictures.values() if not picture.leader)
        self._spec, self._key = self.leader.geometry, f"\0{self.leader.name}"
        self.is_random = augment and self.leader.is_random
        self._is_cropped = self.is_random and self._spec.is_cropped_at_random
        can_keep_pixels = is_cached and (self._spec.prescale or not self._is_cropped)
        self.stays_encoded = self._spec.size is None or (self.is_random and not can_keep_pixels)
        self._kept = {name: KeptPixels(picture) for name, picture in self.pictures.items()}

    @classmethod
    def all_of(cls, features: Sequence[Feature], augment: bool, is_cached: bool) -> list["ImageGroup"]:
        members: dict[str, list[Feature]] = {}
        for feature in features:
            part = feature if isinstance(feature, BoxesFeature) else feature.decoder
            if isinstance(part, Picture | BoxesFeature):
                members.setdefault((part.leader or part).name, []).append(feature)
        return [cls(each, augment, is_cached) for each in members.values()]

    def columns(self, parsed: Mapping[str, Any]) -> Columns:
        boxes = {each.name: each.column(parsed) for each in self.boxes}
        encoded = {name: self._features[name].encoded(parsed) for name in self.pictures}
        if self.stays_encoded:
            return boxes | encoded
        facts = self._facts(encoded)
        if self._is_cropped:
            pixels = self._each(
                encoded, facts, None, lambda name, items, places: self._kept[name].tiles(items, places.frame)
            )
        else:
            pixels = self._decoded(encoded, facts, None)
        return boxes | pixels | ({self._key: facts} if self.is_random or self.boxes else {})

    def drawn(self, columns: Columns, epoch_seed: tf.Tensor | None) -> Columns:
        """The columns that its features can `finish`."""
        pixels = {name: columns[name] for name in self.pictures}
        facts = self._facts(pixels) if self.stays_encoded else columns.get(self._key, {})
        draws = geometry.draws_for(self._spec, facts["keys"], epoch_seed) if self.is_random else None
        if self.stays_encoded:
            pixels = self._decoded(pixels, facts, draws)
        elif self._is_cropped:
            pixels = self._each(
                pixels, facts, draws, lambda name, tiles, places: self._kept[name].placed(tiles, places)
            )
        elif self.is_random:
            pixels = self._each(
                pixels, facts, draws, lambda name, items, places: self._kept[name].mirrored(items, places.is_mirrored)
            )
        drawn = {name: self._features[name].from_decoded(column) for name, column in pixels.items()}
        for boxes in self.boxes:
            places = geometry.placements(self._spec, facts["frames"], draws)
            drawn[boxes.name] = boxes.placed(columns[boxes.name], columns.get(boxes.spec.labels), places)
        return drawn

    def _facts(self, encoded: Columns) -> Columns:
        """For each record, what its draws and its geometry follow from: the leader, or the first frame of that."""
        images = encoded[self.leader.name]
        if not self._is_clip(self.leader.name):
            return {"frames": self.leader.frames(images), "keys": geometry.keys_of(images)}
        frames, keys = self.leader.frames(images.values), geometry.keys_of(images.values)
        firsts = tf.where(images.row_lengths() > 0, images.row_starts(), images.row_splits[-1])
        return {
            "frames": tf.gather(tf.concat([frames, [[1, 1]]], 0), firsts),
            "keys": tf.gather(tf.concat([keys, [0]], 0), firsts),
            "all frames": images.with_values(frames),
        }

    def _is_clip(self, name: str) -> bool:
        return self._features[name].list_length is not None

    def _decoded(self, encoded: Columns, facts: Columns, draws: tf.Tensor | None) -> Columns:
        return self._each(
            encoded, facts, draws, lambda name, items, at: self.pictures[name].placed(items, at, draws is not None)
        )

    def _each(
        self, columns: Columns, facts: Columns, draws: tf.Tensor | None, change: Callable[[str, Any, Placement], Any]
    ) -> Columns:
        """Calls `change` with each feature's name, all of its pictures, and the place of each."""
        changed = {}
        for name, column in columns.items():
            items, frames, own_draws = column, facts["frames"], draws
            if self._is_clip(name):
                items, records = column.values, column.value_rowids()
                frames = facts["all frames"].values if name == self.leader.name else tf.gather(frames, records)
                own_draws = None if draws is None else tf.gather(draws, records)
            if items.dtype == tf.string and name != self.leader.name:
                with tf.control_dependencies([declared_sizes(name, items)]):
                    items = tf.identity(items)
            result = change(name, items, geometry.placements(self._spec, frames, own_draws))
            changed[name] = (
                tf.RaggedTensor.from_row_splits(result, column.row_splits, validate=False)
                if self._is_clip(name)
                else result
            )
        return changed
