"""Decodes a `PictureGroup` in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_dsops.arrays.kinds import check_one_each, stacked
from keras_dsops.arrays.ragged import Ragged, as_ragged, map_flat
from keras_dsops.images.geometry import Placement, geometry
from keras_dsops.schema.feature import Feature
from keras_dsops.schema.picture_groups import PictureGroup
from keras_dsops.schema.pixels import PictureReader

Columns = dict[str, Any]


class Pictures(PictureGroup):
    def __init__(self, members: Sequence[Feature], augment: bool, is_cached: bool) -> None:
        super().__init__(members, augment, is_cached)
        self._readers = {name: PictureReader(picture) for name, picture in self.pictures.items()}

    def decoded(self, columns: Columns) -> Columns:
        """What takes the place of its pictures' strings."""
        if self.stays_encoded:
            return {}
        sizes = self._full_sizes(columns)
        pixels = self._each(columns, sizes, None, _prescaled if self.is_cropped else PictureReader.placed)
        return pixels | ({self.sizes_key: sizes} if self.is_random or self.boxes else {})

    def drawn(self, columns: Columns, draws: np.ndarray | None) -> Columns:
        """The columns that its features can be finished from."""
        sizes = self._full_sizes(columns) if self.stays_encoded else columns.get(self.sizes_key)
        pixels = {name: columns[name] for name in self.pictures}
        if self.stays_encoded:
            pixels = self._each(columns, sizes, draws, PictureReader.placed)
        elif self.is_random:
            pixels = self._each(columns, sizes, draws, _from_prescaled if self.is_cropped else PictureReader.mirrored)
        drawn = {name: stacked(self.members[name], column) for name, column in pixels.items()}
        for boxes in self.boxes:
            labels, places = columns.get(boxes.spec.labels), geometry.placements(self.spec, sizes, draws)
            drawn[boxes.name] = _placed_boxes(boxes, columns[boxes.name], labels, places)
        return drawn

    def _full_sizes(self, columns: Columns) -> Any:
        """Those of the leader, which are ragged if it is a clip."""
        return map_flat(self._readers[self.leader].full_sizes, columns[self.leader])

    def _each(self, columns: Columns, sizes: Any, draws: np.ndarray | None, change: Callable[..., Any]) -> Columns:
        """Calls `change` with each feature's reader, all of its pictures, and the place of each."""
        # What is `like` a clip follows its first frame.
        changed, of_records = {}, sizes.padded(1, 1)[:, 0] if self.is_clip(self.leader) else sizes
        for name, reader in self._readers.items():
            items, full_sizes, own_draws = columns[name], of_records, draws
            if self.is_clip(name):
                items, records = items.flat(), items.row_numbers
                full_sizes = sizes.flat() if name == self.leader else of_records[records]
                own_draws = None if draws is None else draws[records]
            result = change(reader, items, geometry.placements(self.spec, full_sizes, own_draws))
            changed[name] = Ragged.of_lengths(result, columns[name].lengths) if self.is_clip(name) else result
        return changed


def _prescaled(reader: PictureReader, values: np.ndarray, places: Placement) -> Ragged:
    return Ragged(*reader.prescaled(values, places.full_size))


def _from_prescaled(reader: PictureReader, pixels: Ragged, places: Placement) -> np.ndarray:
    return reader.from_prescaled(pixels.values, pixels.starts, places)


def _placed_boxes(feature: Feature, stored: Ragged, labels: Any, places: Placement) -> dict[str, Ragged]:
    classes = stored.map_flat(lambda corners: np.zeros(len(corners))) if labels is None else as_ragged(labels)
    check_one_each(feature, [stored, classes])
    boxes, is_seen = geometry.moved_boxes(stored.flat(), stored.row_numbers, places, feature.spec.format)
    lengths = np.bincount(stored.row_numbers[is_seen], minlength=len(stored))
    parts = {"boxes": boxes, "labels": classes.flat().astype(np.int32)}
    return {name: Ragged.of_lengths(values[is_seen], lengths) for name, values in parts.items()}
