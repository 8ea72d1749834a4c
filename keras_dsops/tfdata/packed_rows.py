"""One batch of `Pack`, in the graph."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_dsops.schema.feature import Feature
from keras_dsops.tfdata.decoding.parser import Columns
from keras_dsops.tfdata.decoding.shaping import as_ragged, pad_value, padded_to


class BatchPieces(NamedTuple):
    """As in `Arrangement`, for one batch. `records` are rows of the columns, and `row_starts` begins with 0."""

    row_starts: tf.Tensor
    records: tf.Tensor
    skipped: tf.Tensor
    taken: tf.Tensor
    continues: tf.Tensor

    @classmethod
    def one_to_a_row(cls, lengths: tf.Tensor) -> "BatchPieces":
        count, zeros = tf.size(lengths, tf.int64), tf.zeros_like(lengths)
        return cls(tf.range(count + 1), tf.range(count), zeros, lengths, zeros)


def packed(
    features: Sequence[Feature], columns: Columns, lists: Collection[str], pieces: BatchPieces, width: int
) -> dict[str, Any]:
    """The features that are not `lists` have one value a record, which is repeated beside each of the list's."""
    layout = _RowLayout(pieces, width)
    rows = {each.name: PackedRows(layout, columns[each.name], each.padding) for each in features if each.name in lists}

    def finished(feature: Feature) -> tf.Tensor:
        if feature.is_derived:
            return getattr(rows[feature.spec.source], feature.spec.kind)()
        if feature.name in rows:
            return rows[feature.name].values()
        return layout.in_rows(layout.repeated(tf.gather(columns[feature.name], pieces.records)))

    return {feature.name: finished(feature) for feature in features}


class _RowLayout:
    """Where a batch's real values go. They are counted row after row, without the padding."""

    def __init__(self, pieces: BatchPieces, width: int) -> None:
        self.pieces, self._width = pieces, width
        self.piece_starts = tf.concat([tf.zeros([1], tf.int64), tf.cumsum(pieces.taken)], 0)
        self.count = self.piece_starts[-1]
        self.row_starts = tf.gather(self.piece_starts, pieces.row_starts)

    def in_rows(self, values: Any, padding: Any = None) -> tf.Tensor:
        return padded_to(tf.RaggedTensor.from_row_splits(values, self.row_starts, validate=False), self._width, padding)

    def counting_from(self, firsts: tf.Tensor) -> tf.Tensor:
        """For each value, its place in its piece plus the piece's entry of `firsts`."""
        return tf.ragged.range(firsts, firsts + tf.cast(self.pieces.taken, firsts.dtype)).values

    def repeated(self, of_pieces: tf.Tensor) -> tf.Tensor:
        return tf.gather(of_pieces, self._piece_of_each)

    @functools.cached_property
    def _piece_of_each(self) -> tf.Tensor:
        """Counts the pieces that have ended, which takes a fraction of the time of `tf.repeat`."""
        ends = self.piece_starts[1:]
        return tf.cumsum(tf.scatter_nd(ends[:, None], tf.ones_like(ends, tf.int32), [self.count + 1]))[:-1]

    @functools.cached_property
    def has_next(self) -> tf.Tensor:
        is_final = (self.pieces.continues == 0) & (self.pieces.taken > 0)
        finals = tf.boolean_mask(self.piece_starts[1:] - 1, is_final)
        return ~tf.cast(tf.scatter_nd(finals[:, None], tf.ones_like(finals, tf.uint8), [self.count]), tf.bool)


class PackedRows:
    """Lists that share rows. Its methods are those of `PaddedRows`."""

    def __init__(self, layout: _RowLayout, column: Any, padding: Any) -> None:
        self._layout, self._pieces, self._lists, self._padding = layout, layout.pieces, as_ragged(column), padding

    @functools.cached_property
    def _sources(self) -> tf.Tensor:
        starts = tf.gather(self._lists.row_splits, self._pieces.records)
        return self._layout.counting_from(tf.cast(starts, tf.int64) + self._pieces.skipped)

    def values(self) -> tf.Tensor:
        return self._layout.in_rows(tf.gather(self._lists.values, self._sources), self._padding)

    def length(self) -> tf.Tensor:
        return tf.cast(self._layout.row_starts[1:] - self._layout.row_starts[:-1], tf.int32)

    def mask(self) -> tf.Tensor:
        return self._layout.in_rows(tf.ones([self._layout.count], tf.bool))

    def segments(self) -> tf.Tensor:
        counts = tf.cast(self._pieces.row_starts[1:] - self._pieces.row_starts[:-1], tf.int32)
        return self._layout.in_rows(self._layout.repeated(tf.ragged.range(1, counts + 1).values))

    def positions(self) -> tf.Tensor:
        return self._layout.in_rows(self._layout.counting_from(tf.cast(self._pieces.skipped, tf.int32)))

    def has_next(self) -> tf.Tensor:
        return self._layout.in_rows(tf.cast(self._layout.has_next, tf.float32))

    def next(self) -> tf.Tensor:
        layout, has_next = self._layout, self._layout.has_next
        following = layout.in_rows(
            tf.gather(self._lists.values, self._sources + tf.cast(has_next, tf.int64)), self._padding
        )
        is_real = layout.in_rows(has_next)[(..., *[None] * (following.shape.rank - 2))]
        return tf.ensure_shape(tf.where(is_real, following, pad_value(self._padding, following.dtype)), following.shape)
